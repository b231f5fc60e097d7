"""Small optimizer state and Muon, each beside its peer.

python -m benchmarks.optimizers update      AdamW and LAMB on llama-1b's tensors, in each width
python -m benchmarks.optimizers muon        Muon on llama-1b's matrices, and torch's, compiled
python -m benchmarks.optimizers train       all of an 8B Llama with int8 state, within 80 GB
python -m benchmarks.optimizers train --peer        likewise, with torchao's 8-bit AdamW
"""

from __future__ import annotations

import contextlib
import gc
import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from torch import Tensor, nn
from torch.optim._muon import muon as torch_muon

import stepgraph as sg
from stepgraph import passes as P

from . import peers
from .timing import Step, captured, copy_bandwidth, kernel_times, milliseconds
from .workers import locked
from .workloads import MAX_NORM, WEIGHT_DECAY, WORKLOADS, next_tokens

RATE = 1e-5
# Read the half gradient twice, and read and write the master, its copy and the moments.
FLOOR_BYTES = {"fp32": 30, "bf16": 20, "int8": 14.125}
H100_GIB = 78.5  # what torch can allocate of its 80 GB

app = typer.Typer()
Layers = Annotated[int, typer.Option(min=1)]
Lock = Annotated[Path | None, typer.Option(help="A file to lock while timing.")]
Profile = Annotated[bool, typer.Option(help="Also list the longest kernels.")]


def _timed(step: Step, lock: Path | None, profile: bool = False) -> float:
    with locked(lock):
        for name, (ms, launches) in list(kernel_times(step).items())[:14] if profile else ():
            print(f"{ms:9.3f} {launches:4} {name[:110]}")
        return milliseconds(step)


def _weights(layers: int, keep: Callable[[str], bool]) -> list[Tensor]:
    with torch.device("meta"):
        named = WORKLOADS["llama-1b"].model(layers).named_parameters()
    return [0.02 * torch.randn_like(p, device="cuda").bfloat16() for name, p in named if keep(name)]


def _update_of(weights: list[Tensor]) -> sg.Program:
    held = nn.ParameterList(weights)
    forward = sg.export(held, {"x": torch.ones(2)}, fn=lambda _, x: x.sum(), check=False)
    return forward.apply(P.FeedGradients(), P.ClipByGlobalNorm(MAX_NORM))


def _replay_of(exe: sg.Executor, gradients: list[Tensor]) -> Step:
    """The CUDA graph itself: `run` would also copy the gradients in, which a backward does not."""
    for _ in range(2):
        exe.run({f"{index}@GRAD": gradient for index, gradient in enumerate(gradients)})
    (replayable,) = exe._backend.graphs._captured.values()  # type: ignore[attr-defined]
    (recorded,) = replayable.recorded.values()
    return recorded.graph.replay


def _torchao(parameters: Any) -> torch.optim.Optimizer:
    """It keeps no master, but rounds the bf16 weights stochastically."""
    from torchao.optim import AdamW8bit

    return AdamW8bit(parameters, RATE, weight_decay=WEIGHT_DECAY, bf16_stochastic_round=True)


def _free() -> None:
    gc.collect()
    torch.cuda.empty_cache()


@app.command()
def update(layers: Layers = 16, lock: Lock = None, profile: Profile = False) -> None:
    """The clip and the update. The floor is their bytes at the speed of a copy."""
    weights = _weights(layers, lambda name: layers == 16 or "embed" not in name)
    gradients, count = list(map(torch.randn_like, weights)), sum(map(torch.numel, weights))
    fed = _update_of(weights)
    with locked(lock):
        bandwidth = copy_bandwidth()
    print(f"{count / 1e6:.0f} M parameters on one {torch.cuda.get_device_name()}")
    for kind, state in itertools.product((P.AdamW, P.Lamb), FLOOR_BYTES):
        exe = sg.Executor(fed.apply(kind(RATE, state=state), P.FuseOptimizer()))
        ms = _timed(_replay_of(exe, gradients), lock, profile)
        floor = FLOOR_BYTES[state] * count / bandwidth
        print(f"{kind.__name__}, {state}: {ms:.2f} ms; the floor is {floor:.2f}", flush=True)
        del exe
        _free()
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.grad = gradient
    optimizer = _torchao(weights)

    def step() -> None:
        nn.utils.clip_grad_norm_(weights, MAX_NORM)
        optimizer.step()

    step(), step()
    print(f"torchao's AdamW8bit: {_timed(step, lock, profile):.2f} ms")


def _torch_muon(masters: list[Tensor], gradients: list[Tensor], layers: int) -> Step:
    """The function behind `torch.optim.Muon.step`, compiled for one layer and called for each."""
    options = torch.optim.Muon(masters, 0.02).defaults | {"has_complex": False}
    compiled = torch.compile(partial(torch_muon, **options), dynamic=False, fullgraph=True)
    lists, count = (
        (masters, gradients, list(map(torch.zeros_like, masters))),
        len(masters) // layers,
    )

    def step() -> None:
        for first in range(0, len(masters), count):
            compiled(*(tensors[first : first + count] for tensors in lists))

    return step


@app.command()
def muon(layers: Layers = 16, lock: Lock = None, profile: Profile = False) -> None:
    """Both make two updates from the same gradients, which are compared, and are then timed."""
    weights = _weights(layers, lambda name: "_proj" in name)
    gradients = list(map(torch.randn_like, weights))
    exe = sg.Executor(_update_of(weights).apply(P.Muon(0.02, params="*"), P.FuseOptimizer()))
    ours = _replay_of(exe, gradients)
    moved = [(exe.scope[str(index)] - start).cpu() for index, start in enumerate(weights)]
    print(f"stepgraph: {(own := _timed(ours, lock, profile)):.2f} ms", flush=True)
    del exe, ours
    _free()
    masters = [weight.float() for weight in weights]
    step = _torch_muon(masters, [gradient.float() for gradient in gradients], layers)
    step(), step()
    theirs = ((new - start).cpu() for new, start in zip(masters, weights, strict=True))
    apart = max(float((a - b).norm() / b.norm()) for a, b in zip(moved, theirs, strict=True))
    ms = _timed(captured(step), lock, profile)
    print(f"torch, compiled: {ms:.2f} ms, or {ms / own:.2f}x; the updates differ by {apart:.1%}")
    raise typer.Exit(int(apart > 0.03))


@contextlib.contextmanager
def _phase(name: str) -> Iterator[None]:
    _free()
    torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    yield
    torch.cuda.synchronize()
    allocated, reserved = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
    peak = f"{allocated / 2**30:.1f} GiB allocated, {reserved / 2**30:.1f} reserved"
    print(f"{name}: {time.perf_counter() - start:.0f} s, {peak}", flush=True)


@app.command()
def train(
    layers: Layers = 32,
    rows: Annotated[int, typer.Option(min=1, help="Of 2,048 tokens.")] = 2,
    peer: bool = False,
    gib: Annotated[float, typer.Option(help="The most that it may allocate.")] = H100_GIB,
    lock: Lock = None,
    profile: Profile = False,
) -> None:
    """From the model in bf16 on the GPU.

    torchao's loss falls sooner. Its weights are rounded stochastically, whereas a master's copy
    shows these tiny updates only once they add up to half of its last bit.
    """
    torch.cuda.set_per_process_memory_fraction(min(gib * 2**30 / torch.cuda.mem_get_info()[1], 1))
    sliced = WORKLOADS["llama-8b-slice"]
    workload = replace(
        sliced,
        model=partial(sliced.model, dtype=torch.bfloat16),  # type: ignore[call-arg]
        batch=partial(next_tokens, rows, 2048),
        layers=layers,
    )
    with _phase("build"):
        model, batch = workload.build()
    if peer:
        trainer = peers.Trainer(workload, model, peers.compiled(workload, model, batch))
        parameters = list(trainer.trained.values())
        optimizer = _torchao(parameters)

        def step() -> Tensor:
            loss = trainer.backward(batch)
            nn.utils.clip_grad_norm_(parameters, MAX_NORM)
            optimizer.step()
            return loss
    else:
        with _phase("export"):
            forward = sg.export(model, batch, fn=workload.loss)
        del model
        with _phase("passes and executor"):
            adamw = P.AdamW(RATE, weight_decay=WEIGHT_DECAY, state="int8")
            passes = P.training(adamw, precision="bf16", max_norm=MAX_NORM)
            exe = sg.Executor(forward.apply(*passes))

        def step() -> Tensor:
            return exe.run(batch)["loss"]

    with _phase("four steps"):
        print("losses:", *(f"{step().item():.3f}" for _ in range(4)))
    ms = _timed(step, lock, profile)
    rate = batch["labels"].numel() / ms * 1000
    print(f"{ms:.1f} ms a step, {rate:,.0f} tokens a second, on one {torch.cuda.get_device_name()}")


if __name__ == "__main__":
    app()
