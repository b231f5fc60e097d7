"""What a memory budget costs in time, and what `sg.compare` takes of a large model.

python -m benchmarks.memory fit llama-1b qwen3-0.6b     # beside checkpointing and Inductor's budget
python -m benchmarks.memory compare llama-8b-lora
"""

from __future__ import annotations

import gc
import logging
import tempfile
from collections.abc import Iterable, Mapping
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Annotated, Any

import torch
import torch._functorch.config
import typer
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import stepgraph as sg
from stepgraph import passes as P

from . import peers
from .contestants import rival, seconds_since, training
from .timing import milliseconds, peak_megabytes, wait_for_quiet
from .workers import Contest, Figures, Job, Need, Pool, clock, locked
from .workloads import WORKLOADS, Batch, Workload

app = typer.Typer(help=__doc__, add_completion=False, rich_markup_mode=None)
Layers = Annotated[int | None, typer.Option(min=1, help="Build at most this many.")]
Memory = Annotated[float, typer.Option(min=1, help="The GiB of the GPU that it may use.")]
Together = Annotated[int, typer.Option(min=1, help="Processes at once.")]
Lock = Annotated[Path | None, typer.Option(help="A file to lock while timing.")]
_PEERS = {"checkpoint": None, "inductor-0.5": 0.5}


def _program(workload: Workload) -> tuple[sg.Program, Batch]:
    model, batch = workload.build()
    forward = sg.export(model, batch, fn=workload.loss, check=False)
    return training(workload, forward), batch


def _timed(program: sg.Program, batch: Batch, gigabytes: float) -> Contest:
    """Its peak leaves out what the process held before."""
    yield Need(gigabytes)
    gc.collect()
    held = torch.cuda.memory_allocated() / 2**20
    run = partial(sg.Executor(program).run, batch)
    run()
    torch.cuda.empty_cache()
    figures = {"peak_mb": peak_megabytes(run) - held}
    figures |= {"loss": run()["loss"].item()}  # after two updates, so it shows the gradients too
    yield Need(gigabytes, alone=True)
    return figures | {"alone": wait_for_quiet(), "ms": milliseconds(run)}


def _halved(workload: Workload) -> Contest:
    yield Need(most := workload.gigabytes[1])
    program, batch = _program(workload)
    whole = sg.estimate_memory(program)
    half = program.apply(P.FitMemory((whole.peak_bytes - whole.parts["activations"] / 2) / 2**30))
    return {
        "all activations": (yield from _timed(program, batch, most)),
        "half of them": (yield from _timed(half, batch, most)),
    }


def _within(workload: Workload, megabytes: Mapping[str, float]) -> Contest:
    yield Need(workload.gigabytes[1])
    (program, batch), found = _program(workload), Figures()
    for name, peak in megabytes.items():
        fitted = program.apply(P.FitMemory(peak / 1024))
        found[f"ours at the peak of {name}"] = yield from _timed(fitted, batch, peak / 1024 + 2)
    return found


def _peer(workload: Workload, name: str) -> Contest:
    """With Inductor's activation memory budget, or else a checkpoint in each compiled block."""
    budget = _PEERS[name]

    def prepare(size: Workload, model: Any, batch: Batch) -> peers.Loss:
        decoder = model.get_base_model() if hasattr(model, "peft_config") else model
        for index, block in enumerate(decoder.model.layers if budget is None else ()):
            decoder.model.layers[index] = checkpoint_wrapper(block, preserve_rng_state=False)
        return peers.compiled(size, model, batch)

    torch._dynamo.config.fail_on_recompile_limit_hit = True  # or later blocks would run eagerly
    torch._functorch.config.activation_memory_budget = budget or 1.0
    return {name: (yield from rival(workload, prepare, graphed=True, profile=False))}


def _run(pool: Pool, jobs: Iterable[Job]) -> dict[str, Figures]:
    found: dict[str, Figures] = {}
    for job, rows in pool.run(jobs):
        for name, figures in (rows or {}).items():
            numbers = (f"{key} {x:.5g}" for key, x in figures.items() if isinstance(x, Real))
            print(f"{job.name.partition('+')[0]}, {name}: {', '.join(numbers)}", flush=True)
        found |= rows or {}
    return found


def _workloads(names: list[str], layers: int | None) -> dict[str, Workload]:
    if unknown := set(names) - set(WORKLOADS):
        raise typer.BadParameter(f"{sorted(unknown)} is not among {list(WORKLOADS)}")
    return {name: WORKLOADS[name].with_layers(layers or WORKLOADS[name].layers) for name in names}


@app.command()
def fit(
    workloads: list[str],
    rivals: Annotated[
        bool, typer.Option(help="Also the peers, and their peaks as budgets.")
    ] = True,
    layers: Layers = None,
    together: Together = 4,
    memory: Memory = 78,
    lock: Lock = None,
) -> None:
    """A decoder's step with all and with half of its activations, and at each peer's peak."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        pool = Pool(Path(scratch), together, memory, partial(locked, lock), ["benchmarks.preload"])
        for name, workload in _workloads(workloads, layers).items():
            most, own = workload.gigabytes[1], f"{name}+halved"
            jobs = [Job(own, partial(_halved, workload), most)]
            jobs += [
                Job(f"{name}+{k}", partial(_peer, workload, k), most) for k in _PEERS if rivals
            ]
            found = _run(pool, jobs)
            if peaks := {peer: found[peer]["peak_mb"] for peer in _PEERS if peer in found}:
                _run(pool, [Job(f"{name}+within", partial(_within, workload, peaks), most, own)])


@app.command()
def compare(workloads: list[str], layers: Layers = None, memory: Memory = 78) -> None:
    """`sg.compare` of the timed program on its own batch."""
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%X")
    logging.getLogger("stepgraph").setLevel(logging.INFO)
    torch.cuda.set_per_process_memory_fraction(
        min(1, memory * 2**30 / torch.cuda.mem_get_info()[1])
    )
    for name, workload in _workloads(workloads, layers).items():
        program, _ = _program(workload)
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        start = clock()
        report = sg.compare(program)
        gib = torch.cuda.max_memory_allocated() / 2**30
        print(f"{name}: {seconds_since(start):.0f} s, {gib:.1f} GiB\n{report}", flush=True)


if __name__ == "__main__":
    app()
