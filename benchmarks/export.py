"""The time and the GPU memory that export takes, with its check, beside one eager step's.

python -m benchmarks.export llama-1b-lora [--layers N] [--rows N] [--dynamic]

The eager step is the model's own forward and backward, as it lies, on the example. The memory is
all that is allocated at the peak, weights included. Export is timed on its first call.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable

import torch

import stepgraph as sg
from benchmarks.timing import peak_megabytes
from benchmarks.workloads import WORKLOADS


def report(name: str, work: Callable[[], object]) -> None:
    start = time.perf_counter()
    peak = peak_megabytes(work)
    torch.cuda.synchronize()
    print(f"{name:24}{time.perf_counter() - start:8.2f} s{peak:10,.0f} MiB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--layers", type=int, default=1000, help="build at most so many")
    parser.add_argument("--rows", type=int, help="take only so many of the batch")
    parser.add_argument("--dynamic", action="store_true", help="leave a text's length dynamic")
    options = parser.parse_args()
    workload = WORKLOADS[options.workload].with_layers(options.layers)
    model, whole = workload.build()
    batch = {name: x[: options.rows] for name, x in whole.items()}
    dynamic = {"input_ids": ["batch", "seq"]} if options.dynamic else None

    def step() -> None:
        workload.loss(model, **batch).backward()
        model.zero_grad()

    def export(check: bool) -> None:
        programs.append(sg.export(model, batch, fn=workload.loss, dynamic=dynamic, check=check))

    programs: list[sg.Program] = []
    step()
    report("eager step", step)
    report("export", lambda: export(True))
    print(str(programs.pop()).splitlines()[-1])
    report("again, without its check", lambda: export(False))


if __name__ == "__main__":
    main()
