"""Records one run as a CUDA graph, and leaves torch in working order if that fails."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.cuda import CUDAGraph
from torch.fx import Graph

from stepgraph._compat.cuda import release_pool, unowned
from stepgraph._compat.overloads import is_torch_op
from stepgraph._ir.op import op_name
from stepgraph._ir.parallel.streams import register_own_stream
from stepgraph._runtime.failures import shortage_behind

Run = Callable[[Mapping[str, Tensor]], list[Tensor]]

_SOLVERS = "_linalg_eigh _linalg_svd _linalg_eigvals linalg_eig linalg_lstsq linalg_pinv"
_WAITING = {f"aten::{name}" for name in _SOLVERS.split()}
_abandoned: list[CUDAGraph] = []  # torch's allocator of pinned memory still points at them


class NotCapturable(Exception):
    """A function that has run before cannot run inside a capture. None of it was executed."""


@dataclass(frozen=True)
class Captured:
    graph: CUDAGraph
    feeds: dict[str, Tensor]
    results: list[Tensor]  # valid only until the next replay of a graph in the same pool


def uncapturable_reason(trace: Graph) -> str:
    for op in (node.target for node in trace.nodes if is_torch_op(node.target)):
        if op.name().partition(".")[0] in _WAITING:
            return f"{op_name(op).lstrip('_')} waits for the GPU"
        if torch.Tag.cudagraph_unsafe in op.tags:
            return f"{op_name(op)} is tagged cudagraph_unsafe"
    return ""


def capture(
    function: Run, feeds: Mapping[str, Tensor], pool: Any, stream: torch.cuda.Stream
) -> Captured:
    """After a failure, `pool` can take no further graph."""
    static = {name: torch.empty_like(feed) for name, feed in feeds.items()}
    stream.wait_stream(torch.cuda.current_stream())
    try:
        with torch.cuda.stream(stream):
            # In torch 2.14 the end of any graph frees the cuBLAS workspace of its stream. Ending
            # one now makes this graph take its own, and not one from another executor's pool.
            _capture_nothing()
            return _record(function, static, pool)
    except Exception as error:
        if shortage_behind(error):
            raise
        raise NotCapturable(str(error).partition("\n")[0]) from error
    finally:  # beginning a capture resets the generators' device state on that stream, for real
        torch.cuda.current_stream().wait_stream(stream)


def _record(function: Run, feeds: dict[str, Tensor], pool: Any) -> Captured:
    graph = _begun(pool)
    try:
        results = [result.resolve_conj().resolve_neg() for result in function(feeds)]
    except BaseException:
        with suppress(RuntimeError):  # it would only say that an earlier call has failed
            _end(graph, pool)
        raise
    _end(graph, pool)
    # Their memory goes back to the pool, for other graphs, and stays there while this one lives.
    return Captured(graph, feeds, list(map(unowned, results)))


def _begun(pool: Any = None) -> CUDAGraph:
    graph = CUDAGraph()
    register_own_stream(graph)
    # Other threads, such as a data loader's, may go on using CUDA meanwhile.
    graph.capture_begin(pool, capture_error_mode="thread_local")
    return graph


def _end(graph: CUDAGraph, pool: Any) -> None:
    try:
        graph.capture_end()
    except RuntimeError:
        # torch 2.11 leaves the allocator and the generators as they are during a capture.
        with suppress(RuntimeError):
            release_pool(pool)
            _abandoned.append(graph)
        _capture_nothing()
        with suppress(RuntimeError):  # cuSOLVER reports a failure once more, in its next call
            torch.linalg.eigh(torch.ones(3, 3, device="cuda"))
        raise


def _capture_nothing() -> None:
    spare, graph = torch.empty((), device="cuda"), _begun()
    spare.zero_()  # an empty graph draws a warning
    graph.capture_end()
    graph.reset()
