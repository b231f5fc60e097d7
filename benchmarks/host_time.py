"""The host time of a TrainStep's call, beside that of a bare executor's run.

python -m benchmarks.host_time
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from functools import partial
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

    def run(exe: sg.Executor, rate: float) -> None:
        exe.scope["@lr"] = rate
        exe.run(batch)

    bare = _milliseconds(partial(run, sg.Executor(program)), lock)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE)
    step = sg.TrainStep(
        model, optimizer, own_loss, precision="bf16", max_norm=MAX_NORM, check=False
    )

    def call(rate: float) -> None:
        optimizer.param_groups[0]["lr"] = rate
        step(batch)

    whole = _milliseconds(call, lock)
    print(f"An executor takes {bare:.2f} ms, and a TrainStep {whole - bare:.2f} ms more.")


def _milliseconds(step: Callable[[float], None], lock: Path | None) -> float:
    times = []
    for _ in range(3):
        step(LEARNING_RATE)
    with locked(lock):
        for count in range(1, 80):
            torch.cuda.synchronize()
            start = time.perf_counter()
            step(LEARNING_RATE / count)
            times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


if __name__ == "__main__":
    typer.run(main)
