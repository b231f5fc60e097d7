"""What a worker measures of a training step. `workers.py` says what a contest yields."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator
from functools import partial

import torch
from torch import nn

import stepgraph as sg
from stepgraph import passes as P

from . import peers
from .agreement import Sample
from .timing import Step, captured, kernel_times, milliseconds, peak_megabytes
from .workers import Contest, Figures, Need, clock
from .workloads import LEARNING_RATE, MAX_NORM, WEIGHT_DECAY, Batch, Workload

_COMPILING = 2  # GB that a compiler may take
_BETA1, _RUNS_TO_REPLAY = 0.9, 3


def training(workload: Workload, forward: sg.Program) -> sg.Program:
    kind = {"lamb": P.Lamb, "adamw": P.AdamW}[workload.optimizer]
    optimizer = kind(LEARNING_RATE, weight_decay=WEIGHT_DECAY)
    return forward.apply(*P.training(optimizer, precision=workload.precision, max_norm=MAX_NORM))


def seconds_since(start: float) -> float:
    torch.cuda.synchronize()
    return clock() - start


class _Stopwatch(contextlib.AbstractContextManager["_Stopwatch"]):
    """Adds up the parts of a set-up, between which a contestant waits for memory."""

    seconds = 0.0

    def __enter__(self) -> _Stopwatch:
        self._start = clock()
        return self

    def __exit__(self, *error: object) -> None:
        self.seconds += seconds_since(self._start)


def _gigabytes_of_state(workload: Workload) -> tuple[float, float]:
    """The model's weights, and an executor's: a master, two moments and a half copy if trained."""
    with torch.device("meta"):
        parameters = list(workload.model(workload.layers).parameters())
    held = sum(14 * p.numel() if p.requires_grad else p.nbytes for p in parameters)
    return sum(p.nbytes for p in parameters) / 2**30, held / 2**30


def _started(
    workload: Workload, setup: _Stopwatch
) -> Generator[Need, None, tuple[sg.Executor, Batch, list[str]]]:
    """An executor with a rate of zero, its batch, and the names of the trained parameters."""
    (least, most), (weights, state) = workload.gigabytes, _gigabytes_of_state(workload)
    yield Need(weights + least)
    model, batch = workload.build()
    trained = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    with setup:
        forward = sg.export(model, batch, fn=workload.loss)
    del model
    yield Need(0)
    with setup:
        program = training(workload, forward)
    # A decoder's activations would crowd the others out for as long as it compiles.
    yield Need(state + _COMPILING if workload.decoder else most)
    with setup:
        executor = sg.Executor(program)
        executor.scope["@lr"] = 0.0
        if workload.decoder:
            _compile_only(executor, batch)
    yield Need(most)
    return executor, batch, trained


def _compile_only(executor: sg.Executor, batch: Batch) -> None:
    """A first run compiles. If it then finds no memory for its forward, it changes no state."""
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + _COMPILING * 2**30
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    with contextlib.suppress(torch.OutOfMemoryError):
        executor.run(batch)
    torch.cuda.set_per_process_memory_fraction(1.0)


def _timed(step: Step, profile: bool) -> Figures:
    return {"ms": milliseconds(step)} | ({"kernels": kernel_times(step)} if profile else {})


def stepgraph(workload: Workload, profile: bool = False) -> Contest:
    executor, batch, trained = yield from _started(workload, setup := _Stopwatch())
    scope, run = executor.scope, partial(executor.run, batch)
    # At a rate of zero every run has the same gradients, and the first moments add them up. So they
    # show what the CUDA graph computes, with no fetch that would make it another program.
    with setup:
        if not scope["@step"]:  # a small model's first run has fitted beside its compilation
            run()
        torch.cuda.empty_cache()
        figures: Figures = {"peak_mb": peak_megabytes(run)}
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
    return {"stepgraph": figures | {"setup_s": setup.seconds}}


def cached(workload: Workload) -> Contest:
    """A second start, from the disk cache."""
    executor, batch, _ = yield from _started(workload, setup := _Stopwatch())
    with setup:
        executor.run(batch), executor.run(batch)
    return {"stepgraph": {"cached_setup_s": setup.seconds}}


def check(workload: Workload) -> Contest:
    """A decoder's sample from eager PyTorch; else `sg.compare`, on rows few enough for float64."""
    yield Need(workload.gigabytes[1] * (1 if workload.decoder else 2))
    model, batch = workload.build()
    if workload.decoder:
        model.gradient_checkpointing_enable({"use_reentrant": False})  # type: ignore[operator]
        trainer = peers.Trainer(workload, model, partial(workload.loss, model))
        return {"eager": {"sample": trainer.sample(batch)}}
    program = training(workload, sg.export(model, batch, fn=workload.loss))
    del model
    rows = max(2, min(8, 1024 // next(iter(batch.values())).shape[-1]))
    report = sg.compare(program, [{name: x[:rows] for name, x in batch.items()}])
    return {"stepgraph": {"ok": report.ok, "report": str(report)}}


def _rival(
    workload: Workload,
    prepare: Callable[[Workload, nn.Module, Batch], peers.Loss],
    graphed: bool,
    profile: bool,
) -> Contest:
    def built(size: Workload) -> tuple[peers.Trainer, Batch]:
        model, batch = size.build()
        return peers.Trainer(size, model, prepare(size, model, batch)), peers.channels_last(batch)

    most, setup, figures = workload.gigabytes[1], _Stopwatch(), Figures()
    if workload.decoder and most > 2 * workload.gigabytes[0]:
        # The code that one block leaves in this process serves the others.
        yield Need(workload.gigabytes[0])
        trainer, batch = built(workload.with_layers(1))
        with setup:
            trainer.backward(batch)
        del trainer
        yield Need(0)
    yield Need(most)
    trainer, batch = built(workload)
    step = partial(trainer.step(workload.optimizer), batch)
    with setup, torch.cuda.stream(side := torch.cuda.Stream()):
        side.wait_stream(torch.cuda.default_stream())
        if workload.decoder:
            figures["sample"] = trainer.sample(batch)
        step(), step()
    torch.cuda.empty_cache()
    replays: list[Step] = []
    with setup:
        figures["peak_mb"] = peak_megabytes(
            lambda: replays.append(captured(step)) if graphed else step()
        )
    yield Need(most, alone=True)
    return figures | _timed(replays[0] if graphed else step, profile) | {"setup_s": setup.seconds}


def peer(workload: Workload, profile: bool = False) -> Contest:
    return {"peer": (yield from _rival(workload, peers.compiled, True, profile))}


def liger(workload: Workload, profile: bool = False) -> Contest:
    """Its loss reads a count on the host, so no CUDA graph can hold it."""
    return {"liger": (yield from _rival(workload, peers.liger, False, profile))}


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
