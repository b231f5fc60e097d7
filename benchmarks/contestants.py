"""What one worker process measures.

Each is a generator. Up to its `yield` it sets up, beside other workers; after it, it has the GPU to
itself and returns its figures.
"""

from __future__ import annotations

import gc
import random
import time
from collections.abc import Callable, Generator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import stepgraph as sg
from stepgraph import passes as P

from . import peers
from .timing import Step, captured, copy_bandwidth, kernel_times, milliseconds, peak_megabytes
from .workloads import LEARNING_RATE, MAX_NORM, WEIGHT_DECAY, Batch, Workload, masked_tokens

Figures = dict[str, Any]
Contest = Generator[None, None, Figures]

_FLOOR_BYTES = 30  # read the half gradient twice, read and write master, m and v, write the copy
_LENGTHS, _LENGTH_BATCHES = range(16, 129), 500


def _training(workload: Workload, model: nn.Module, batch: Batch, **options: Any) -> sg.Program:
    forward = sg.export(model, batch, fn=workload.loss, **options)
    optimizer = P.Lamb(LEARNING_RATE, weight_decay=WEIGHT_DECAY)
    return forward.apply(*P.training(optimizer, precision=workload.precision, max_norm=MAX_NORM))


def _seconds_since(start: float) -> float:
    torch.cuda.synchronize()
    return time.perf_counter() - start


def _release() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def _warmed_up(workload: Workload) -> tuple[sg.Executor, Batch, float]:
    """The executor after its first run, and the seconds that took."""
    model, batch = workload.build()
    start = time.perf_counter()
    program = _training(workload, model, batch)
    del model
    _release()
    executor = sg.Executor(program)
    executor.run(batch)
    return executor, batch, _seconds_since(start)


def _capturing(capture: Step, warm_up_seconds: float) -> Figures:
    """The rest of a set-up. A graph holds much memory, so it is made only when it is timed."""
    start = time.perf_counter()
    memory = peak_megabytes(capture)
    return {"setup_s": warm_up_seconds + _seconds_since(start), "peak_mb": memory}


def stepgraph(workload: Workload) -> Contest:
    executor, batch, seconds = _warmed_up(workload)
    _release()
    yield
    figures = _capturing(lambda: executor.run(batch), seconds)
    for _ in range(30):  # until a loss scale has settled, so that no timed update is skipped
        executor.run(batch)
    before = int(executor.scope["@step"])
    figures["ms"] = milliseconds(lambda: executor.run(batch))
    figures["updates_while_timed"] = int(executor.scope["@step"]) - before
    figures["kernels"] = kernel_times(lambda: executor.run(batch))
    return {"stepgraph": figures}


def check(workload: Workload) -> Contest:
    """A second start, from the disk cache; then the comparison, on rows enough for float64."""
    executor, batch, seconds = _warmed_up(workload)
    seconds = _capturing(partial(executor.run, batch), seconds)["setup_s"]
    program = executor.program
    del executor
    _release()
    rows = max(2, min(8, 1024 // next(iter(batch.values())).shape[-1]))
    report = sg.compare(program, [{name: x[:rows] for name, x in batch.items()}])
    _release()
    yield
    return {"stepgraph": {"cached_setup_s": seconds, "ok": report.ok, "report": str(report)}}


def strongest_peer(workload: Workload) -> Contest:
    model, batch = workload.build()
    start = time.perf_counter()
    peer = peers.CompiledPeer(workload, model)

    def warmed_up(optimizer: Callable[..., peers.Update]) -> Step:
        step = peer.step(batch, optimizer(peer.parameters, peer.loss_scale))
        with torch.cuda.stream(side := torch.cuda.Stream()):
            side.wait_stream(torch.cuda.default_stream())
            step(), step()
        torch.cuda.synchronize()
        model.zero_grad()
        _release()
        return step

    with_lamb, replays = warmed_up(peers.foreach_lamb), []
    seconds = _seconds_since(start)
    yield
    figures = _capturing(lambda: replays.append(captured(with_lamb)), seconds)
    figures["ms"] = milliseconds(replays.pop())
    with_adamw = warmed_up(peers.fused_adamw)
    return {"peer": figures, "peer_adamw": {"ms": milliseconds(captured(with_adamw))}}


def unfused(workload: Workload) -> Contest:
    """Eager PyTorch, and stepgraph's own baseline on the reference back end."""
    model, batch = workload.build()
    baseline = _training(workload, model, batch).baseline()
    run = peers.eager(workload, model)
    run(batch)
    eager = {"peak_mb": peak_megabytes(lambda: run(batch))}
    held = torch.cuda.memory_allocated() / 2**20
    executor = sg.Executor(baseline, backend="reference")
    own = {"peak_mb": peak_megabytes(lambda: executor.run(batch)) - held}
    _release()
    yield
    eager["ms"] = milliseconds(lambda: run(batch), 30)
    own["ms"] = milliseconds(lambda: executor.run(batch), 30)
    return {"eager": eager, "baseline": own}


def _update_programs(model: nn.Module) -> dict[str, sg.Program]:
    """The update alone, for bf16 weights with the model's shapes."""
    weights = nn.ParameterList(p.detach().bfloat16() for p in model.parameters())
    fed = sg.export(weights, {"x": torch.ones(2)}, fn=lambda _, x: x.sum()).apply(
        P.FeedGradients(), P.AllReduce(), P.ClipByGlobalNorm(MAX_NORM)
    )
    optimizers = {"lamb": P.Lamb(LEARNING_RATE), "adamw": P.AdamW(LEARNING_RATE)}
    return {name: fed.apply(optimizer, P.FuseOptimizer()) for name, optimizer in optimizers.items()}


def _random_gradients(program: sg.Program) -> dict[str, Tensor]:
    return {n: torch.randn(t.shape, dtype=t.dtype, device="cuda") for n, t in program.feeds.items()}  # type: ignore[arg-type]


def update(workload: Workload) -> Contest:
    model, _ = workload.build()
    parameters, steps, executors = list(model.parameters()), dict[str, Step](), []
    for name, program in _update_programs(model).items():
        executors.append(executor := sg.Executor(program))
        gradients = _random_gradients(program)
        executor.run(gradients), executor.run(gradients)
        # The graph itself: `run` would also copy the fed gradients in, which a backward does not.
        (replayable,) = executor._backend.graphs._captured.values()  # type: ignore[attr-defined]
        steps[name] = replayable.graph.replay
    stock = peers.fused_adamw(parameters)
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    stock(given := [p.grad for p in parameters if p.grad is not None])
    steps["torch_adamw"] = captured(lambda: stock(given))
    yield
    floor = _FLOOR_BYTES * sum(p.numel() for p in parameters) / copy_bandwidth()
    return {"update": {"floor_ms": floor} | {f"{n}_ms": milliseconds(s) for n, s in steps.items()}}


def check_update(workload: Workload) -> Contest:
    programs = _update_programs(workload.build()[0])
    yield  # float64 copies of a large model need the GPU's memory to themselves
    reports = [sg.compare(p, [_random_gradients(p)]) for p in programs.values()]
    return {"update": {"ok": all(reports), "report": "\n".join(map(str, reports))}}


def _random_lengths() -> list[Batch]:
    chooser = random.Random(0)
    with torch.device("cuda"):
        return [masked_tokens(chooser.choice(_LENGTHS)) for _ in range(_LENGTH_BATCHES)]


def _for_any_length(workload: Workload) -> sg.Program:
    return _training(workload, *workload.build(), dynamic={"input_ids": ["batch", "seq"]})


def _varying(name: str, run: Callable[[Batch], object]) -> Contest:
    """Mean milliseconds over batches of random lengths, the second time through them."""
    batches, reserved = _random_lengths(), []
    for index, batch in enumerate(batches, 1):
        run(batch)
        if index % 100 == 0:
            reserved.append(torch.cuda.memory_reserved() / 2**20)
    yield
    start = time.perf_counter()
    for batch in batches:
        run(batch)
    mean = _seconds_since(start) * 1000 / len(batches)
    return {
        f"lengths_{name}": {
            "ms": mean,
            "reserved_mb": [*reserved, torch.cuda.memory_reserved() / 2**20],
        }
    }


def lengths_stepgraph(workload: Workload) -> Contest:
    return _varying("stepgraph", sg.Executor(_for_any_length(workload)).run)


def check_lengths(workload: Workload) -> Contest:
    """The first timed batches, the shortest and the longest; twice, for their CUDA graphs."""
    program, batches = _for_any_length(workload), _random_lengths()
    by_length = sorted(batches, key=lambda batch: batch["input_ids"].shape[1])
    report = sg.compare(program, [*batches[:8], by_length[0], by_length[-1]] * 2)
    _release()
    yield
    return {"lengths_stepgraph": {"ok": report.ok, "report": str(report)}}


def lengths_compiled(workload: Workload) -> Contest:
    peer = peers.CompiledPeer(workload, workload.build()[0], dynamic=True)
    stock = peers.fused_adamw(peer.parameters)  # the fastest update that stock PyTorch has
    return _varying("compiled", lambda batch: peer.step(batch, stock)())


def lengths_eager(workload: Workload) -> Contest:
    model = workload.build()[0]
    return _varying(
        "eager", peers.eager(workload, model, peers.fused_adamw(list(model.parameters())))
    )
