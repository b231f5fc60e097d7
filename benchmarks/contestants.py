"""What a worker measures of a training step. `workers.py` says what a contest yields."""

from __future__ import annotations

import contextlib
import os
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator
from functools import partial

import torch
from torch import nn

import stepgraph as sg
from stepgraph import passes as P

from . import fewer_bits, peers
from .agreement import Reference, Sample
from .exact import exact_sample
from .timing import Step, captured, kernel_times, milliseconds, peak_megabytes, wait_for_quiet
from .workers import Contest, Figures, Need, clock
from .workloads import LEARNING_RATE, MAX_NORM, WEIGHT_DECAY, Batch, Workload

_BETA1, _RUNS_TO_REPLAY = 0.9, 3


def training(workload: Workload, forward: sg.Program) -> sg.Program:
    kind = {"lamb": P.Lamb, "adamw": P.AdamW}[workload.optimizer]
    optimizer = kind(LEARNING_RATE, weight_decay=WEIGHT_DECAY)
    precision, memory = workload.precision, workload.nf4_within
    passes = P.training(optimizer, precision=precision, max_norm=MAX_NORM, memory=memory)
    return forward.apply(*([P.QuantizeFrozen()] if memory else []), *passes)


def seconds_since(start: float) -> float:
    torch.cuda.synchronize()
    return clock() - start


class _Stopwatch:
    """Adds up the parts of a set-up, between which a contestant waits for memory."""

    def __init__(self) -> None:
        self.parts = defaultdict[str, float](float)

    @contextlib.contextmanager
    def __call__(self, part: str) -> Iterator[None]:
        start = clock()
        yield
        self.parts[part] += seconds_since(start)

    def figures(self) -> Figures:
        return {"setup_s": sum(self.parts.values()), "setup_parts_s": dict(self.parts)}


def _started(
    workload: Workload, setup: _Stopwatch
) -> Generator[Need, None, tuple[sg.Executor, Batch, list[str]]]:
    """An executor with a rate of zero, its batch, and the names of the trained parameters."""
    yield Need(workload.exporting * workload.gigabytes[1])
    model, batch = workload.build()
    trained = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    with setup("export"):
        forward = sg.export(model, batch, fn=workload.loss)
    del model
    yield Need(0)
    with setup("passes"):
        program = training(workload, forward)
    yield Need(workload.gigabytes[1])
    with setup("executor"):
        executor = sg.Executor(program)
        executor.scope["@lr"] = 0.0
    return executor, batch, trained


def _timed(step: Step, profile: bool) -> Figures:
    figures = {"alone": wait_for_quiet(), "ms": milliseconds(step)}
    return figures | ({"kernels": kernel_times(step)} if profile else {})


def stepgraph(workload: Workload, profile: bool = False) -> Contest:
    executor, batch, trained = yield from _started(workload, setup := _Stopwatch())
    scope, run = executor.scope, partial(executor.run, batch)
    # At a rate of zero every run has the same gradients, and the first moments add them up. So they
    # show what the CUDA graph computes, with no fetch that would make it another program.
    with setup("first run"):
        run()
    with setup("capture"):
        torch.cuda.empty_cache()
        figures: Figures = {"peak_mb": peak_megabytes(run)}
    figures["estimate_mb"] = sg.estimate_memory(executor.program, batch).peak_bytes / 2**20
    loss, share = run()["loss"], 1 - _BETA1**_RUNS_TO_REPLAY
    if workload.decoder:
        figures["sample"] = Sample.of(loss, ((n, scope[f"{n}@m"] / share) for n in trained))
    scope["@lr"] = LEARNING_RATE
    for _ in range(30 if workload.precision == "fp16" else 0):  # until the loss scale has settled
        run()
    yield Need(workload.gigabytes[1], alone=True)
    before = int(scope["@step"])
    figures |= _timed(run, profile)
    figures["updates_while_timed"] = int(scope["@step"]) - before
    return {"stepgraph": figures | setup.figures()}


def no_hopper(workload: Workload, profile: bool = False) -> Contest:
    """stepgraph with the kernels that other GPUs run."""
    os.environ["STEPGRAPH_HOPPER"] = "0"
    return {"no_hopper": (yield from stepgraph(workload, profile))["stepgraph"]}


def cached(workload: Workload) -> Contest:
    """A second start, from the disk cache."""
    executor, batch, _ = yield from _started(workload, setup := _Stopwatch())
    with setup("runs"):
        executor.run(batch), executor.run(batch)
    return {"stepgraph": {"cached_setup_s": setup.figures()["setup_s"]}}


def check(workload: Workload) -> Contest:
    """A decoder's samples from eager PyTorch; else `sg.compare`, on rows few enough for float64."""
    yield Need(workload.gigabytes[1] * (1 if workload.decoder else 2))
    model, batch = workload.build()
    if workload.decoder:
        model.gradient_checkpointing_enable({"use_reentrant": False})  # type: ignore[operator]
        eager = fewer_bits.for_reference(workload, model)
        rounded = peers.Trainer(workload, eager, partial(workload.loss, eager)).sample(batch)
        exact = exact_sample(workload, model, batch)
        return {"eager": {"sample": Reference(exact, rounded)}}
    program = training(workload, sg.export(model, batch, fn=workload.loss))
    del model
    rows = max(2, min(8, 1024 // next(iter(batch.values())).shape[-1]))
    report = sg.compare(program, [{name: x[:rows] for name, x in batch.items()}])
    return {"stepgraph": {"ok": report.ok, "report": str(report)}}


def rival(
    workload: Workload,
    prepare: Callable[[Workload, nn.Module, Batch], peers.Loss],
    graphed: bool,
    profile: bool,
) -> Contest:
    def built(size: Workload) -> tuple[peers.Trainer, Batch]:
        model, batch = size.build()
        model = fewer_bits.for_peer(size, model)
        return peers.Trainer(size, model, prepare(size, model, batch)), peers.channels_last(batch)

    most, setup, figures = workload.gigabytes[1], _Stopwatch(), Figures()
    if workload.decoder and most > 2 * workload.gigabytes[0]:
        # The code that one block leaves in this process serves the others.
        yield Need(workload.gigabytes[0])
        trainer, batch = built(workload.with_layers(1))
        with setup("one block"):
            trainer.backward(batch)
        del trainer
        yield Need(0)
    yield Need(most)
    trainer, batch = built(workload)
    step = partial(trainer.step(workload.optimizer), batch)
    with setup("first runs"), torch.cuda.stream(side := torch.cuda.Stream()):
        side.wait_stream(torch.cuda.default_stream())
        if workload.decoder:
            figures["sample"] = trainer.sample(batch)
        step(), step()
    torch.cuda.empty_cache()
    replays: list[Step] = []
    with setup("capture"):
        figures["peak_mb"] = peak_megabytes(
            lambda: replays.append(captured(step)) if graphed else step()
        )
    yield Need(most, alone=True)
    return figures | _timed(replays[0] if graphed else step, profile) | setup.figures()


def peer(workload: Workload, profile: bool = False) -> Contest:
    return {"peer": (yield from rival(workload, peers.compiled, True, profile))}


def liger(workload: Workload, profile: bool = False) -> Contest:
    """Its loss reads a count on the host, so no CUDA graph can hold it."""
    return {"liger": (yield from rival(workload, peers.liger, False, profile))}


def unfused(workload: Workload) -> Contest:
    """Eager PyTorch, and stepgraph's own baseline on the reference back end."""
    yield Need(4 * workload.gigabytes[1])
    model, batch = workload.build()
    baseline = training(workload, sg.export(model, batch, fn=workload.loss)).baseline()
    run = peers.eager(workload, model)
    run(batch)
    eager = {"peak_mb": peak_megabytes(lambda: run(batch))}
    held = torch.cuda.memory_allocated() / 2**20
    executor = sg.Executor(baseline, backend="reference")
    own = {"peak_mb": peak_megabytes(lambda: executor.run(batch)) - held}
    yield Need(4 * workload.gigabytes[1], alone=True)
    eager["ms"] = milliseconds(lambda: run(batch))
    own["ms"] = milliseconds(lambda: executor.run(batch))
    return {"eager": eager, "baseline": own}
