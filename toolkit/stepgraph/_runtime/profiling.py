"""`sg.profile`: where a step's time goes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.fx import Node
from torch.profiler import ProfilerActivity

from stepgraph._compat.profiler import profiled_op
from stepgraph._ir.body import in_update
from stepgraph._ir.builtin import grad
from stepgraph._ir.errors import StepgraphError
from stepgraph._ir.nodes import grad_parts, info, is_computation
from stepgraph._ir.op import op_name
from stepgraph._rewrite.program import Program

from .backends import ReferenceBackend
from .executor import Executor
from .feeds import checked_feeds
from .interpreter import Interpreter
from .randomness import seeded

_MARK = "stepgraph|"
_WINDOWS = 3  # of merged runs that are measured
_SHOWN = 15


@dataclass(frozen=True)
class Profile:
    """Milliseconds for each run, largest first. On a GPU they are the time that kernels took.

    Attributes:
        by_kernel: The step as the chosen back end runs it. It is empty on a CPU.
        by_op: Each op, and `grad[op]` for its backward. This comes from running the program op by
            op, since a generated kernel can span several ops and modules.
        by_module: From the same run: each module, with its backward and the modules inside it.

    Example:
        >>> slowest = next(iter(sg.profile(forward).by_module))
    """

    by_kernel: Mapping[str, float]
    by_op: Mapping[str, float]
    by_module: Mapping[str, float]

    def __str__(self) -> str:
        total = sum(self.by_op.values())
        lines = _table("kernel", self.by_kernel, sum(self.by_kernel.values()))
        lines += _table("op", self.by_op, total) + _table("module", self.by_module, total)
        return "\n".join(lines)


def profile(
    program: Program,
    feed: Mapping[str, Any] | None = None,
    *,
    device: torch.device | str | None = None,
    backend: str = "auto",
) -> Profile:
    """Measure runs of a program, by kernel, by op and by module. It uses state of its own.

    Args:
        program: Any program.
        feed: The batch to run; by default the example.
        device: As for Executor.
        backend: As for Executor.

    Example:
        >>> "linear" in sg.profile(forward).by_op
        True
    """
    executor = Executor(program, device=device, backend=backend)
    body, on_gpu = program._body, executor.device.type == "cuda"
    if feed is None and body.example.keys() != body.feeds.keys():
        raise StepgraphError("The program has no example of its feeds.", "pass a feed to profile")
    given, _ = checked_feeds(body, body.example if feed is None else feed)
    feed = {name: tensor.to(executor.device) for name, tensor in given.items()}
    runs = _WINDOWS * body.every

    @seeded(executor.device, 0)  # so that the caller's later draws are the same as without it
    def measure() -> Iterable[Any]:
        for _ in range(2 * body.every):  # compile, then capture
            executor.run(feed)
        activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if on_gpu else [])]
        with torch.profiler.profile(activities=activities, acc_events=True) as profiler:
            for _ in range(runs):
                executor.run(feed)
            if on_gpu:
                torch.cuda.synchronize(executor.device)
        return profiler.events()

    kernels, ops, modules = Counter[str](), Counter[str](), Counter[str]()
    for event in measure() if on_gpu else ():
        if event.device_type == DeviceType.CUDA:
            kernels[event.name] += event.device_time_total
    executor._backend = ReferenceBackend(executor._storage, _MarkingInterpreter)
    for event in measure():
        if event.name.startswith(_MARK) and event.device_type == DeviceType.CPU:
            _, op, module = event.name.split("|", 2)
            time = event.device_time_total if on_gpu else event.cpu_time_total
            ops[op] += time
            parts = module.split(".")
            modules.update({".".join(parts[: end + 1]): time for end in range(len(parts))})
    tables = (
        {name: us / 1000 / runs for name, us in t.most_common()} for t in (kernels, ops, modules)
    )
    return Profile(*tables)


class _MarkingInterpreter(Interpreter):
    def evaluate(self, node: Node, *rest: Any, **options: Any) -> Any:
        if not is_computation(node):
            return super().evaluate(node, *rest, **options)
        backward = node.target is grad
        op = f"grad[{op_name(grad_parts(node)[0].target)}]" if backward else op_name(node.target)
        module = info(node).module or ("(update)" if in_update(node) else "(outside modules)")
        with profiled_op(f"{_MARK}{op}|{module}"):
            return super().evaluate(node, *rest, **options)


def _table(title: str, times: Mapping[str, float], total: float) -> list[str]:
    rows = [f"{ms:9.3f} {ms / (total or 1):5.0%}  {name[:90]}" for name, ms in times.items()]
    return [f"{total:9.3f} ms by {title}", *rows[:_SHOWN]] if rows else []
