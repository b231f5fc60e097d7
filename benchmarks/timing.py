"""How time and memory are measured."""

from __future__ import annotations

import itertools
import statistics
import time
from collections.abc import Callable

import torch

Step = Callable[[], object]
_MOST_WAIT_SECONDS, _GAP_MILLISECONDS = 3, 0.5


def milliseconds(step: Step) -> float:
    """The median of warm calls, by CUDA events: of 40, or of as few as 9 if they take a second."""
    return _median(step, min(max(9, round(1000 / _median(step, 3))), 40))


def _median(step: Step, repeats: int) -> float:
    return statistics.median(_each(step, repeats))


def _each(step: Step, repeats: int) -> list[float]:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    events[0].record()
    for event in events[1:]:
        step()
        event.record()
    torch.cuda.synchronize()
    return [a.elapsed_time(b) for a, b in itertools.pairwise(events)]


def wait_for_quiet() -> bool:
    """Whether the GPU is ours alone within seconds. A stopped process's queued kernels still run,
    and their turns show as gaps between ours."""
    x, deadline = torch.zeros(2**26, device="cuda"), time.perf_counter() + _MOST_WAIT_SECONDS
    while time.perf_counter() < deadline:
        times = _each(x.neg_, 100)[10:]
        if max(times) < min(times) + _GAP_MILLISECONDS:
            return True
    return False


def peak_megabytes(work: Step) -> float:
    """All that is allocated at the peak of `work`: weights, optimizer state and activations."""
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    work()
    return torch.cuda.max_memory_allocated() / 2**20


def kernel_times(step: Step, repeats: int = 3) -> dict[str, tuple[float, int]]:
    """Each kernel's milliseconds and launches in one step, largest first."""
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True
    ) as profiler:
        for _ in range(repeats):
            step()
        torch.cuda.synchronize()
    events = sorted(profiler.key_averages(), key=lambda event: -event.device_time_total)
    return {
        event.key[:160]: (
            round(event.device_time_total / 1000 / repeats, 4),
            event.count // repeats,
        )
        for event in events
        if event.device_time_total
    }


def copy_bandwidth() -> float:
    """Bytes read plus written per millisecond, by a large copy."""
    source = torch.randn(2**28, device="cuda")
    target = torch.empty_like(source)
    return 2 * source.nbytes / milliseconds(lambda: target.copy_(source))


def captured(step: Step) -> Step:
    """`step` as a CUDA graph. It must have run before."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay
