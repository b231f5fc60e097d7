"""Hugging Face's Trainer on batches of changing lengths: stock, compiled, with Liger and attached.

python -m benchmarks.trainer                        the results go to out/trainer.md
python -m benchmarks.trainer --only attached --layers 4
"""

from __future__ import annotations

import random
import tempfile
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from torch import Tensor, nn
from transformers import Trainer, TrainerCallback, TrainingArguments

import stepgraph as sg
from stepgraph import passes as P
from stepgraph.integrations.transformers import attach

from .timing import wait_for_quiet
from .workers import Contest, Figures, Job, Need, Pool, clock, locked, wait_for
from .workloads import MAX_NORM, WEIGHT_DECAY, WORKLOADS, Batch, Workload, own_loss

# Each with its memory, as a multiple of the workload's. The longest set-up comes first.
CONTESTANTS = {"torch_compile": 1.3, "attached": 0.75, "executor": 0.75, "stock": 1.8, "liger": 1.2}
RATE, ROWS = 1e-5, 8
MULTIPLE, LONGEST = 8, 1024  # as collators pad for tensor cores, and as TRL truncates


def batches(count: int) -> list[Batch]:
    """Log-normal lengths with a median of 400 tokens, padded to the longest of each batch."""
    chooser, found = random.Random(0), []
    torch.manual_seed(0)
    for _ in range(count):
        lengths = [min(int(chooser.lognormvariate(6.0, 0.6)) + 2, LONGEST) for _ in range(ROWS)]
        padded = -(-max(lengths) // MULTIPLE) * MULTIPLE
        present = torch.arange(padded) < torch.tensor(lengths)[:, None]
        tokens = torch.randint(32000, present.shape) * present
        labels = tokens.where(present, -100)
        found.append({"input_ids": tokens, "attention_mask": present.long(), "labels": labels})
    return found


class Stopwatch(TrainerCallback):
    """Times two epochs, the second with the GPU to itself. By then every shape has occurred, as in
    a long run, so no contestant pays for a plan or a CUDA graph that it makes once."""

    def __init__(self, epoch: int, gigabytes: float) -> None:
        self._marks = {1: "first step", epoch: "first epoch", 2 * epoch: "second epoch"}
        self._gigabytes, self._steps, self._start = gigabytes, 0, clock()
        self.seconds: dict[str, float] = {}
        self.is_alone = False

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self._steps += 1
        if name := self._marks.get(self._steps):
            torch.cuda.synchronize()
            self.seconds[name] = clock() - self._start
        if name == "first epoch":
            wait_for(Need(self._gigabytes, alone=True, keeps_cache=True))
            self.is_alone = wait_for_quiet()
            self._start = clock()


def _with_executor(model: nn.Module, data: list[Batch], watch: Stopwatch) -> tuple[Any, float]:
    dynamic = {name: ["batch", "seq"] for name in data[0]}
    forward = sg.export(model, data[0], fn=own_loss, dynamic=dynamic)
    model.cpu()
    optimizer = P.AdamW(RATE, weight_decay=WEIGHT_DECAY)
    exe = sg.Executor(forward.apply(*P.training(optimizer, precision="bf16", max_norm=MAX_NORM)))
    losses: list[Tensor] = []
    for batch in data:
        losses.append(exe.run(batch)["loss"])
        watch.on_step_end()
    return exe, torch.stack(losses).mean().item()


def _with_trainer(
    name: str, model: nn.Module, data: list[Batch], watch: Stopwatch
) -> tuple[Any, float]:
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            per_device_train_batch_size=1,  # of the batches that are made already
            train_sampling_strategy="sequential",
            num_train_epochs=1,
            learning_rate=RATE,
            lr_scheduler_type="constant",
            weight_decay=WEIGHT_DECAY,
            max_grad_norm=MAX_NORM,
            bf16=True,
            torch_compile=name == "torch_compile",
            use_liger_kernel=name == "liger",
            logging_steps=10,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        trainer: Any = Trainer(model, arguments, lambda rows: rows[0], data, callbacks=[watch])
        if name == "torch_compile":
            trainer.compute_loss = partial(_with_dynamic_length, trainer.compute_loss)
        loss = (attach(trainer) if name == "attached" else trainer).train().training_loss
    return trainer.stepgraph.executor if name == "attached" else None, loss


def _with_dynamic_length(compute_loss: Any, model: Any, batch: Batch, **options: Any) -> Any:
    """Otherwise torch would compile for the first length, and only then for all."""
    for x in batch.values():
        torch._dynamo.maybe_mark_dynamic(x, 1)
    return compute_loss(model, batch, **options)


def _contest(name: str, workload: str, layers: int, steps: int) -> Contest:
    chosen = WORKLOADS[workload].with_layers(layers)
    yield Need(gigabytes := _gigabytes(name, chosen))
    model, data = chosen.build()[0], batches(steps)
    train = _with_executor if name == "executor" else partial(_with_trainer, name)
    exe, loss = train(model, 2 * data, watch := Stopwatch(steps, gigabytes))
    if exe:
        compilations = sum(map(len, exe._backend.lowered.values()))
    else:
        compilations = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    tokens = sum(int(batch["attention_mask"].sum()) for batch in data)
    return {
        "Tokens/s": round(tokens / watch.seconds["second epoch"]),
        "First step, s": round(watch.seconds["first step"]),
        "First epoch, s": round(watch.seconds["first epoch"]),
        "Compilations": compilations,
        "Reserved, GiB": round(torch.cuda.max_memory_reserved() / 2**30, 1),
        "Mean loss": round(loss, 3),
        "Alone on the GPU": watch.is_alone,
    }


def _gigabytes(name: str, workload: Workload) -> float:
    return CONTESTANTS[name] * workload.gigabytes[1]


def table(results: dict[str, Figures]) -> str:
    ours = results.get("attached", {}).get("Tokens/s")
    columns = [*next(iter(results.values())), "Attached, against it"]
    lines = [["", *columns], ["---"] * (len(columns) + 1)]
    for name, row in results.items():
        ratio = f"{ours / row['Tokens/s']:.2f}x" if ours else ""
        lines.append([name, *map(str, row.values()), ratio])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def main(
    workload: Annotated[str, typer.Argument(help="One of the decoders.")] = "qwen3-0.6b",
    only: Annotated[list[str] | None, typer.Option(help=", ".join(CONTESTANTS))] = None,
    layers: Annotated[int | None, typer.Option(min=1, help="Build at most this many.")] = None,
    steps: Annotated[int, typer.Option(min=2, help="In each of the two epochs.")] = 50,
    memory: Annotated[float, typer.Option(min=1, help="The GiB that they may share.")] = 78,
    lock: Annotated[Path | None, typer.Option(help="A file to lock while timing.")] = None,
    out: Annotated[Path, typer.Option(help="The folder for the results.")] = Path("out"),
) -> None:
    """Train on the same batches in each way, and give the tokens per second."""
    decoders = [name for name, each in WORKLOADS.items() if each.decoder]
    for given, known in (([workload], decoders), (only, CONTESTANTS)):
        if unknown := set(given or ()) - set(known):
            raise typer.BadParameter(f"{sorted(unknown)} is not among {list(known)}")
    chosen = WORKLOADS[workload].with_layers(layers or WORKLOADS[workload].layers)
    jobs = [
        Job(name, partial(_contest, name, workload, chosen.layers, steps), _gigabytes(name, chosen))
        for name in only or CONTESTANTS
    ]
    results: dict[str, Figures] = {}
    (logs := out / "trainer").mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        pool = Pool(Path(scratch), len(jobs), memory, partial(locked, lock), logs=logs)
        for job, found in pool.run(jobs):
            if found:
                results[job.name] = found
                (out / "trainer.md").write_text(table(results))
                print(table(results), flush=True)
    raise typer.Exit(int(len(results) < len(jobs)))


if __name__ == "__main__":
    typer.run(main)
