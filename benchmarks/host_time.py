"""The host time of a TrainStep's call, beside that of a bare executor's run.

python -m benchmarks.host_time
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
import typer

import stepgraph as sg
from stepgraph import passes as P

from .workers import locked
from .workloads import LEARNING_RATE, MAX_NORM, WORKLOADS, own_loss


def main(workload: str = "llama-1b", lock: Path | None = None) -> None:
    """Both replay a CUDA graph on a short batch, and take a new learning rate in each step."""
    model, batch = WORKLOADS[workload].build()
    batch = {name: x[:1, :64].contiguous() for name, x in batch.items()}
    passes = P.training(P.AdamW(LEARNING_RATE), precision="bf16", max_norm=MAX_NORM)
    dynamic = {name: ["batch", "seq"] for name in batch}  # as a TrainStep's are
    program = sg.export(model, batch, fn=own_loss, dynamic=dynamic, check=False).apply(*passes)
    exe = sg.Executor(program)

    def run(rate: float) -> None:
        exe.scope["@lr"] = rate
        exe.run(batch)

    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE)
    step = sg.TrainStep(
        model, optimizer, own_loss, precision="bf16", max_norm=MAX_NORM, check=False
    )

    def call(rate: float) -> None:
        optimizer.param_groups[0]["lr"] = rate
        step(batch)

    for _ in range(3):
        run(LEARNING_RATE)
        call(LEARNING_RATE)
    with locked(lock):  # in turns, since the host's speed drifts
        turns = [(_milliseconds(run), _milliseconds(call)) for _ in range(5)]
    bare, whole = map(statistics.median, zip(*turns, strict=True))
    print(f"An executor takes {bare:.2f} ms, and a TrainStep {whole - bare:.2f} ms more.")


def _milliseconds(step: Callable[[float], None]) -> float:
    times = []
    for count in range(1, 16):
        torch.cuda.synchronize()
        start = time.perf_counter()
        step(LEARNING_RATE / count)
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


if __name__ == "__main__":
    typer.run(main)
