"""Records one run as a CUDA graph, and leaves torch in working order if that fails."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import torch
from torch.cuda import CUDAGraph
from torch.fx import Graph

from stepgraph._compat.cuda import release_pool
from stepgraph._compat.overloads import is_torch_op
from stepgraph._ir.op import op_name
from stepgraph._ir.parallel.streams import register_own_stream
from stepgraph._runtime.failures import shortage_behind

T = TypeVar("T")

_SOLVERS = "_linalg_eigh _linalg_svd _linalg_eigvals linalg_eig linalg_lstsq linalg_pinv"
_WAITING = {f"aten::{name}" for name in _SOLVERS.split()}
_abandoned: list[CUDAGraph] = []  # torch's allocator of pinned memory still points at them


class NotCapturable(Exception):
    """A function that has run before cannot run inside a capture. None of it was executed."""


def uncapturable_reason(trace: Graph) -> str:
    for op in (node.target for node in trace.nodes if is_torch_op(node.target)):
        if op.name().partition(".")[0] in _WAITING:
            return f"{op_name(op).lstrip('_')} waits for the GPU"
        if torch.Tag.cudagraph_unsafe in op.tags:
            return f"{op_name(op)} is tagged cudagraph_unsafe"
    return ""


def capture(function: Callable[[], T], pool: Any, stream: torch.cuda.Stream) -> tuple[CUDAGraph, T]:
    """After a failure, `pool` can take no further graph."""
    stream.wait_stream(torch.cuda.current_stream())
    try:
        with torch.cuda.stream(stream):
            # In torch 2.14 the end of any graph frees the cuBLAS workspace of its stream. Ending
            # one now makes this graph take its own, and not one from another executor's pool.
            _capture_nothing()
            return _record(function, pool)
    except Exception as error:
        if shortage_behind(error):
            raise
        raise NotCapturable(str(error).partition("\n")[0]) from error
    finally:  # beginning a capture resets the generators' device state on that stream, for real
        torch.cuda.current_stream().wait_stream(stream)


def _record(function: Callable[[], T], pool: Any) -> tuple[CUDAGraph, T]:
    graph = _begun(pool)
    try:
        results = function()
    except BaseException:
        with suppress(RuntimeError):  # it would only say that an earlier call has failed
            _end(graph, pool)
        raise
    _end(graph, pool)
    return graph, results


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
