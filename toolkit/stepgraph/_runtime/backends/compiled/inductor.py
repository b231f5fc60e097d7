"""All that stepgraph asks of Inductor."""

from __future__ import annotations

import os
import pickle
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any
from unittest import mock

import torch
import torch._inductor
from torch._guards import TracingContext, tracing
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.exc import OperatorIssue
from torch.fx import GraphModule, Node

from stepgraph._ir.nodes import is_view
from stepgraph._ir.symbolic import FakeWorld

from .corrections import correcting_options, keeping_write_order

_UNCOMPILED = b"views:"


def options(*, fp16: bool) -> dict[str, Any]:
    return {
        # Fused kernels compute in fp32 and would hide the overflow that the loss scale reacts to.
        "emulate_precision_casts": fp16,
        # It benchmarks each matmul while compiling, and picks by timing noise.
        "shape_padding": False,
        # Likewise each reduction's tiling, which orders its sum: a resume would not be bit-equal.
        "deterministic": True,
        # It would give `weight` itself for `weight * 1`, and the update then changes that result.
        "joint_graph_constant_folding": False,
        # Memory-efficient attention returns its seed on the host, though its fake says the GPU.
        # Reused, that buffer would reach a kernel. Torch's allocator reuses the memory anyway.
        "allow_buffer_reuse": False,
    }


def start_workers(device: torch.device) -> None:
    """Let the processes that compile kernels start while we trace."""
    if device.type == "cuda":
        AsyncCompile.warm_pool()


def compile_segment(
    module: GraphModule, fakes: Sequence[Any], world: FakeWorld, settings: Mapping[str, Any]
) -> Any:
    # Views alone are many: one segment for each bucket of gradients.
    if all(map(_needs_no_kernel, module.graph.nodes)):
        return module
    # When torch 2.11 first meets an op that it calls rather than compiles, it prints the op's
    # inputs for a log message, with their inputs and so on. Behind residual connections that text
    # doubles with every layer, and a 12-layer model takes many minutes.
    brief = mock.patch.object(OperatorIssue, "operator_str", staticmethod(lambda op, *_: str(op)))
    # Inductor stores a graph's code for all sizes under one key, and loading an artifact takes
    # whichever it finds first. So code for other sizes must have another key.
    hints = {str(fake): fake.node.hint for fake in fakes if isinstance(fake, torch.SymInt)}
    tag = f"{torch.compiler.config.cache_key_tag}{hints}{world.assumptions()}"
    tagged = torch.compiler.config.patch(cache_key_tag=tag)  # type: ignore[attr-defined]
    with brief, tagged, keeping_write_order(), tracing(TracingContext(world.mode)):
        return torch._inductor.standalone_compile(
            module,
            list(fakes),
            dynamic_shapes="from_tracing_context",
            options={"config_patches": {**settings, **correcting_options()}},
        )


def _needs_no_kernel(node: Node) -> bool:
    is_arithmetic = getattr(node.target, "__module__", "") == "_operator"  # on sizes
    return is_view(node) or is_arithmetic or node.op in ("placeholder", "output")


def serialize(compiled: Any) -> bytes | None:
    """None if Inductor cannot store this code, as when its own caches are switched off."""
    if isinstance(compiled, GraphModule):
        return _UNCOMPILED + pickle.dumps(compiled)
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "segment")
        try:
            compiled.save(path=path, format="binary")
        except (RuntimeError, AssertionError):
            return None
        with open(path, "rb") as file:
            return file.read()


def deserialize(data: bytes) -> Any:
    if data.startswith(_UNCOMPILED):
        return pickle.loads(data.removeprefix(_UNCOMPILED))
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "segment")
        with open(path, "wb") as file:
            file.write(data)
        return torch._inductor.CompiledArtifact.load(path=path, format="binary")
