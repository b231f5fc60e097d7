"""Trains a small decoder on real text, with each option that changes the numbers.

python -m benchmarks.convergence                  all runs; the results and the plot go to out/
python -m benchmarks.convergence int8-state       one, and the run that it is held to

The text is the Python source of the standard library and of torch, as bytes. A seed fixes the
weights and the batches, so a run differs from its reference only in the option. Finished runs are
kept, and not made again.
"""

from __future__ import annotations

import json
import math
import statistics
import sysconfig
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
import transformers
import typer
from torch import Tensor, nn

import stepgraph as sg
from stepgraph import passes as P

from .fewer_bits import with_bitsandbytes
from .workloads import Batch, own_loss

ROWS, LENGTH, SEEDS, MAX_NORM, TOLERANCE = 32, 256, (0, 1), 1.0, 0.01
ADAM: dict[str, Any] = {"betas": (0.9, 0.999), "weight_decay": 0.1}
ADAM_RATE, LAMB_RATE, MUON_RATE = 1e-3, 5e-3, 1e-2

Step = Callable[[Batch, float], Tensor]  # given the schedule's factor; returns the loss
Losses = dict[str, list[list[float]]]  # by run, seed and step


@dataclass(frozen=True)
class Run:
    start: Callable[[nn.Module, Batch], Step]
    reference: str | None = None
    adapts: bool = False  # it trains LoRA on a base that has learned the text backwards


def with_stepgraph(
    optimizer: Any, model: nn.Module, batch: Batch, first: Sequence[sg.Pass] = (), **options: Any
) -> Step:
    passes = P.training(optimizer, **{"precision": "bf16", "max_norm": MAX_NORM, **options})
    exe = sg.Executor(sg.export(model, batch, fn=own_loss).apply(*first, *passes))

    def step(batch: Batch, factor: float) -> Tensor:
        exe.scope["@lr"] = optimizer.lr * factor
        return exe.run(batch)["loss"]

    return step


def with_torch(model: nn.Module, *optimizers: torch.optim.Optimizer) -> Step:
    """An eager loop under autocast."""
    groups = [(group, group["lr"]) for each in optimizers for group in each.param_groups]

    def step(batch: Batch, factor: float) -> Tensor:
        for group, rate in groups:
            group["lr"] = rate * factor
        model.zero_grad()
        with torch.autocast(batch["labels"].device.type, torch.bfloat16):
            loss = own_loss(model, **batch)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        for optimizer in optimizers:
            optimizer.step()
        return loss.detach()

    return step


def _torch_muon(model: nn.Module, batch: Batch) -> Step:
    rest = dict(model.named_parameters())
    matrices = [rest.pop(name) for name in list(rest) if name.endswith("_proj.weight")]
    adamw = torch.optim.AdamW(rest.values(), ADAM_RATE, fused=True, **ADAM)
    return with_torch(model, torch.optim.Muon(matrices, MUON_RATE), adamw)


def _torch_adamw(model: nn.Module, batch: Batch) -> Step:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return with_torch(model, torch.optim.AdamW(trained, ADAM_RATE, fused=True, **ADAM))


def _ours(
    optimizer: Any, reference: str | None = None, adapts: bool = False, **options: Any
) -> Run:
    return Run(partial(with_stepgraph, optimizer, **options), reference, adapts)


RUNS = {
    "adamw": _ours(P.AdamW(ADAM_RATE, **ADAM)),
    "bf16-state": _ours(P.AdamW(ADAM_RATE, **ADAM, state="bf16"), "adamw"),
    "int8-state": _ours(P.AdamW(ADAM_RATE, **ADAM, state="int8"), "adamw"),
    "float8": _ours(P.AdamW(ADAM_RATE, **ADAM), "adamw", precision="fp8"),
    "lamb": _ours(P.Lamb(LAMB_RATE)),
    "lamb-bf16-state": _ours(P.Lamb(LAMB_RATE, state="bf16"), "lamb"),
    "lamb-int8-state": _ours(P.Lamb(LAMB_RATE, state="int8"), "lamb"),
    "torch-muon": Run(_torch_muon),
    "muon": _ours(P.Muon(MUON_RATE, rest=P.AdamW(ADAM_RATE, **ADAM)), "torch-muon"),
    "peft-bitsandbytes": Run(
        lambda m, batch: _torch_adamw(with_bitsandbytes(m), batch), adapts=True
    ),
    "qlora": _ours(
        P.AdamW(ADAM_RATE, **ADAM), "peft-bitsandbytes", True, first=[P.QuantizeFrozen()]
    ),
}


def decoder(width: int, layers: int) -> nn.Module:
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=layers,
        num_attention_heads=max(width // 64, 1),
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config)


def source_code() -> Tensor:
    """About 50 MB, so that a run hardly meets the same text twice."""
    library, left_out = (
        Path(sysconfig.get_path("stdlib")),
        {"site-packages", "dist-packages", "test"},
    )
    own = (p for p in library.rglob("*.py") if left_out.isdisjoint(p.relative_to(library).parts))
    files = *sorted(own), *sorted(Path(torch.__file__).parent.rglob("*.py"))
    return torch.frombuffer(bytearray().join(map(Path.read_bytes, files)), dtype=torch.uint8)


def train(run: Run, model: nn.Module, text: Tensor, steps: int) -> list[float]:
    """The rate rises for a twentieth of the steps, and falls along a cosine."""
    starts = torch.randint(len(text) - LENGTH, (steps, ROWS, 1)).to(text.device)

    def batch(index: int) -> Batch:
        tokens = text[starts[index] + torch.arange(LENGTH, device=text.device)].long()
        return {"input_ids": tokens, "labels": tokens.clone()}

    step, losses = run.start(model.to(text.device), batch(0)), []
    for index in range(steps):
        factor = min(20 * (index + 1) / steps, (1 + math.cos(math.pi * index / steps)) / 2)
        losses.append(step(batch(index), factor))
    return torch.stack(losses).tolist()


def adapt(run: Run, model: nn.Module, text: Tensor, steps: int, base: Path) -> list[float]:
    """For a quarter of the steps. Runs share their `base`, so that it adds no noise of its own."""
    import peft

    if not base.exists():
        with torch.random.fork_rng():
            train(Run(_torch_adamw), model, text.flip(0), -(-steps // 6))
        torch.save(model.state_dict(), base)
    model.cpu().load_state_dict(torch.load(base))
    config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    return train(run, peft.get_peft_model(model.bfloat16(), config), text, -(-steps // 4))  # type: ignore[arg-type]


def final(losses: list[float]) -> float:
    """The mean over the last tenth of the steps."""
    return statistics.fmean(losses[-max(len(losses) // 10, 1) :])


def table(results: Losses) -> tuple[str, bool]:
    """And whether every run ends within the tolerance of its reference, for each seed."""
    lines = ["| Run | Final loss, two seeds | Between the seeds | Against |", "|---|---|---|---|"]
    ok = True
    for name, seeds in results.items():
        ends, against = list(map(final, seeds)), ""
        if (reference := RUNS[name].reference) in results:
            gaps = [a / final(b) - 1 for a, b in zip(ends, results[reference], strict=True)]
            against = f"{reference}: {', '.join(f'{gap:+.2%}' for gap in gaps)}"
            ok &= all(abs(gap) <= TOLERANCE for gap in gaps)
        shown, spread = ", ".join(f"{end:.4f}" for end in ends), max(ends) / min(ends) - 1
        lines.append(f"| {name} | {shown} | {spread:.2%} | {against} |")
    return "\n".join(lines), ok


def draw(results: Losses, path: Path) -> None:
    """For each reference, the losses above, and below how far the others lie from it."""
    from matplotlib.figure import Figure

    references = [name for name in results if not RUNS[name].reference]
    figure = Figure(figsize=(3.4 * len(references), 5), dpi=100, layout="constrained")
    panels = figure.subplots(2, len(references), squeeze=False, sharex="col", sharey=False)
    for reference, (above, below) in zip(references, panels.T, strict=True):
        names = [reference, *(name for name in results if RUNS[name].reference == reference)]
        curves = {name: torch.tensor(results[name]) for name in names}
        window = max(curves[reference].shape[1] // 40, 1)
        curves = {name: x.unfold(1, window, window).mean(2) for name, x in curves.items()}
        steps = window * torch.arange(1, curves[reference].shape[1] + 1)
        below.axhspan(-100 * TOLERANCE, 100 * TOLERANCE, color="0.92")
        for index, (name, curve) in enumerate(curves.items()):
            for seed, style in enumerate(("-", "--")):
                options = {"color": f"C{index}", "linestyle": style, "linewidth": 1}
                above.plot(steps, curve[seed], label=None if seed else name, **options)
                below.plot(steps, 100 * (curve / curves[reference] - 1)[seed], **options)
        least = float(curves[reference][0].min())
        above.set(ylim=(0.9 * least, 2.5 * least))
        below.set(xlabel="step", ylim=(-4, 4))
        above.legend(frameon=False, fontsize=9)
    panels[0, 0].set(ylabel="loss, nats a byte")
    panels[1, 0].set(ylabel="% above the reference")
    figure.suptitle("A small Llama on Python source; the second seed is dashed")
    figure.savefig(path)


def main(
    runs: Annotated[list[str] | None, typer.Argument(help=", ".join(RUNS))] = None,
    steps: Annotated[int, typer.Option(min=1)] = 3000,
    width: Annotated[int, typer.Option(min=8)] = 512,
    layers: Annotated[int, typer.Option(min=1)] = 4,
    out: Annotated[Path, typer.Option(help="The folder for the results.")] = Path("out"),
) -> None:
    """Fails if a final loss lies more than 1% from its reference's."""
    if unknown := set(runs or ()) - set(RUNS):
        raise typer.BadParameter(f"{sorted(unknown)} is not among {list(RUNS)}")
    wanted = {each for name in runs or RUNS for each in (name, RUNS[name].reference)}
    text = source_code().to("cuda" if torch.cuda.is_available() else "cpu")
    print(f"{len(text) / 1e6:.1f} MB of text; {steps * ROWS * LENGTH / 1e6:.1f} M bytes a run")
    folder, results = out / f"convergence-{layers}x{width}-{steps}", Losses()
    folder.mkdir(parents=True, exist_ok=True)
    for name in (name for name in RUNS if name in wanted):
        for seed in SEEDS:
            if not (file := folder / f"{name}-{seed}.json").exists():
                torch.manual_seed(seed)
                start = time.perf_counter()
                given = RUNS[name], decoder(width, layers), text, steps
                base = folder / f"base-{seed}.pt"
                losses = adapt(*given, base) if RUNS[name].adapts else train(*given)
                file.write_text(json.dumps([round(loss, 5) for loss in losses]))
                seconds = time.perf_counter() - start
                print(f"{name}, seed {seed}: {final(losses):.4f} in {seconds:.0f} s", flush=True)
            results.setdefault(name, []).append(json.loads(file.read_text()))
    lines, ok = table(results)
    print(lines)
    draw(results, folder / "convergence.png")
    raise typer.Exit(int(not ok))


if __name__ == "__main__":
    typer.run(main)
