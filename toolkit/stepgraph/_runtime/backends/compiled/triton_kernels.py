"""Compiles our own Triton kernels beside Inductor, and not one by one as the first run meets them.

Threads will do, since Triton's compiler releases the GIL.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from stepgraph._compat import triton
from stepgraph._compat.overloads import is_torch_op, qualified_name
from stepgraph._ir.evaluation import resolve
from stepgraph._ir.sizes import evaluate
from stepgraph._lowering.graph import LoweredGraph
from stepgraph._lowering.values import signature, strided_type
from stepgraph._ops.kernels import TRITON_OPS

_THREADS = 4


@contextmanager
def compiling(graph: LoweredGraph) -> Iterator[None]:
    """They are ready when the block ends. One that fails raises its error when it is launched."""
    device = graph.context.device
    threads = ThreadPoolExecutor(_THREADS, "stepgraph-triton", torch.cuda.set_device, (device,))
    try:
        for compilation in compilations(graph) if device.type == "cuda" else ():
            threads.submit(compilation)
        yield
        threads.shutdown()
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def compilations(graph: LoweredGraph) -> list[Callable[[], object]]:
    """Found by calling each distinct op on tensors without data."""

    def blank(node: Node) -> Tensor:
        found, dims = strided_type(node), graph.context.dims
        strides = [evaluate(stride, dims) for stride in found.strides]
        return torch.empty_strided(found.shape_at(dims), strides, dtype=found.dtype, device="meta")

    calls: dict[Any, Callable[[], object]] = {}
    for node in graph.nodes:
        body = is_torch_op(node.target) and TRITON_OPS.get(qualified_name(node.target))
        if body and (key := signature(node)) not in calls:
            args, kwargs = resolve(node, blank, graph.context)
            calls[key] = functools.partial(body, *args, **kwargs)
    return [each for call in calls.values() for each in triton.compilations(call)]
