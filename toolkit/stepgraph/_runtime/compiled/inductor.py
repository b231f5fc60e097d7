"""All that stepgraph asks of Inductor."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any
from unittest import mock

import torch
import torch._inductor
from torch._guards import TracingContext, tracing
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.exc import OperatorIssue
from torch.fx import GraphModule

from stepgraph._ir.symbolic import FakeWorld


def options(*, fp16: bool) -> dict[str, Any]:
    return {
        # Fused kernels compute in fp32 and would hide the overflow that the loss scale reacts to.
        "emulate_precision_casts": fp16,
        # It benchmarks each matmul while compiling, and picks by timing noise.
        "shape_padding": False,
    }


def start_workers(device: torch.device) -> None:
    """Let the processes that compile kernels start while we trace."""
    if device.type == "cuda":
        AsyncCompile.warm_pool()


def compile_segment(
    module: GraphModule, fakes: Sequence[Any], world: FakeWorld, settings: Mapping[str, Any]
) -> Any:
    # When torch 2.11 first meets an op that it calls rather than compiles, it prints the op's
    # inputs for a log message, with their inputs and so on. Behind residual connections that text
    # doubles with every layer, and a 12-layer model takes many minutes.
    brief = mock.patch.object(OperatorIssue, "operator_str", staticmethod(lambda op, *_: str(op)))
    with brief, tracing(TracingContext(world.mode)):
        return torch._inductor.standalone_compile(
            module,
            list(fakes),
            dynamic_shapes="from_tracing_context",
            options={"config_patches": dict(settings)},
        )


def serialize(compiled: Any) -> bytes | None:
    """None if Inductor cannot store this code, as when its own caches are switched off."""
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "segment")
        try:
            compiled.save(path=path, format="binary")
        except (RuntimeError, AssertionError):
            return None
        with open(path, "rb") as file:
            return file.read()


def deserialize(data: bytes) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "segment")
        with open(path, "wb") as file:
            file.write(data)
        return torch._inductor.CompiledArtifact.load(path=path, format="binary")
