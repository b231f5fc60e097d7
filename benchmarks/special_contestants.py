"""Contestants that do not time a step of one shape: the update alone, and random lengths."""

from __future__ import annotations

import random
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn

import stepgraph as sg
from stepgraph import passes as P

from . import peers
from .contestants import seconds_since, training
from .timing import Step, captured, copy_bandwidth, milliseconds
from .workers import Contest, Need, clock
from .workloads import LEARNING_RATE, MAX_NORM, Batch, Workload, masked_tokens

_FLOOR_BYTES = 30  # read the half gradient twice, read and write master, m and v, write the copy
_LENGTHS, _LENGTH_BATCHES = range(16, 129), 500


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
    yield Need(2 * workload.gigabytes[1])
    model, _ = workload.build()
    parameters, steps, executors = list(model.parameters()), dict[str, Step](), []
    for name, program in _update_programs(model).items():
        executors.append(executor := sg.Executor(program))
        gradients = _random_gradients(program)
        executor.run(gradients), executor.run(gradients)
        # The graph itself: `run` would also copy the fed gradients in, which a backward does not.
        (replayable,) = executor._backend.graphs._captured.values()  # type: ignore[attr-defined]
        (recorded,) = replayable.recorded.values()
        steps[name] = recorded.graph.replay
    stock = peers.fused_adamw(parameters)
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    stock(given := [p.grad for p in parameters if p.grad is not None])
    steps["torch_adamw"] = captured(lambda: stock(given))
    yield Need(2 * workload.gigabytes[1], alone=True)
    floor = _FLOOR_BYTES * sum(p.numel() for p in parameters) / copy_bandwidth()
    return {"update": {"floor_ms": floor} | {f"{n}_ms": milliseconds(s) for n, s in steps.items()}}


def check_update(workload: Workload) -> Contest:
    yield Need(5 * workload.gigabytes[1])
    programs = _update_programs(workload.build()[0])
    reports = [sg.compare(p, [_random_gradients(p)]) for p in programs.values()]
    return {"update": {"ok": all(reports), "report": "\n".join(map(str, reports))}}


def _random_lengths() -> list[Batch]:
    chooser = random.Random(0)
    with torch.device("cuda"):
        return [masked_tokens(chooser.choice(_LENGTHS)) for _ in range(_LENGTH_BATCHES)]


def _for_any_length(workload: Workload) -> sg.Program:
    dynamic = {"input_ids": ["batch", "seq"]}
    return training(workload, sg.export(*workload.build(), fn=workload.loss, dynamic=dynamic))


def _varying(
    name: str, workload: Workload, make: Callable[[], Callable[[Batch], object]]
) -> Contest:
    """Mean milliseconds over batches of random lengths, the second time through them."""
    yield Need(2 * workload.gigabytes[1])
    run, batches, reserved = make(), _random_lengths(), []
    for index, batch in enumerate(batches, 1):
        run(batch)
        if index % 100 == 0:
            reserved.append(torch.cuda.memory_reserved() / 2**20)
    yield Need(2 * workload.gigabytes[1], alone=True)
    start = clock()
    for batch in batches:
        run(batch)
    mean = seconds_since(start) * 1000 / len(batches)
    reserved.append(torch.cuda.memory_reserved() / 2**20)
    return {f"lengths_{name}": {"ms": mean, "reserved_mb": reserved}}


def lengths_stepgraph(workload: Workload) -> Contest:
    return _varying("stepgraph", workload, lambda: sg.Executor(_for_any_length(workload)).run)


def check_lengths(workload: Workload) -> Contest:
    """The first timed batches, the shortest and the longest; twice, for their CUDA graphs."""
    yield Need(5 * workload.gigabytes[1])
    program, batches = _for_any_length(workload), _random_lengths()
    by_length = sorted(batches, key=lambda batch: batch["input_ids"].shape[1])
    report = sg.compare(program, [*batches[:8], by_length[0], by_length[-1]] * 2)
    return {"lengths_stepgraph": {"ok": report.ok, "report": str(report)}}


def lengths_compiled(workload: Workload) -> Contest:
    def make() -> Callable[[Batch], object]:
        model, batch = workload.build()
        loss = peers.compiled(workload, model, batch, dynamic=True)
        return peers.Trainer(workload, model, loss).step("adamw")  # stock PyTorch's fastest update

    return _varying("compiled", workload, make)


def lengths_eager(workload: Workload) -> Contest:
    with_adamw = replace(workload, optimizer="adamw")
    return _varying("eager", workload, lambda: peers.eager(with_adamw, workload.build()[0]))
