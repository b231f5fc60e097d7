"""All that stepgraph asks of Inductor, which takes seconds to import and so is imported late."""

from __future__ import annotations

import functools
import inspect
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
from torch._guards import TracingContext, tracing
from torch.fx import Graph, GraphModule

from .overloads import is_torch_op

aten = torch.ops.aten
# Inductor has code for these, which only calls cuBLAS, cuDNN or their like.
_LIBRARY_CALLS = """mm addmm bmm baddbmm convolution _convolution convolution_backward _int_mm
    _scaled_mm _grouped_mm _scaled_grouped_mm""".split()  # noqa: SIM905


def options(*, fp16: bool, in_order: bool = False) -> dict[str, Any]:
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
        # Together these would move what the backward computes again back up to the forward.
        "reorder_for_locality": not in_order,
        "reorder_for_peak_memory": not in_order,
    }


def tuning(wanted: bool) -> dict[str, Any]:
    """Options by which elementwise kernels try several block sizes as they compile, or take one."""
    from torch._inductor import config

    wanted = wanted and config.triton.autotune_pointwise  # the user may have turned it off
    return {"triton.autotune_pointwise": wanted, "triton.autotune_at_compile_time": wanted}


@functools.cache
def is_generated(op: Any) -> bool:
    """Whether Inductor writes the op's code, and so can fuse it, rather than call a kernel."""
    from torch._inductor.decomposition import decompositions
    from torch._inductor.lowering import fallbacks, lowerings

    if not (is_torch_op(op) and op.namespace in ("aten", "prims")):
        return False
    if op.overloadpacket.__name__ in _LIBRARY_CALLS:
        return False
    return op in decompositions or (op in lowerings and op not in fallbacks)


@functools.cache
def warm_up(gpu: torch.device) -> None:
    """Begin what the first compilation would wait seconds for: the processes that compile kernels,
    the hashes of Triton's and torch's files, and the build of Triton's driver."""
    from torch._inductor.async_compile import AsyncCompile
    from torch._inductor.codecache import torch_key
    from torch._inductor.runtime.triton_compat import triton_key
    from torch.utils._triton import triton_backend

    AsyncCompile.warm_pool()
    AsyncCompile.use_process_pool()  # they start only when this is first asked
    threads = ThreadPoolExecutor(2, "stepgraph-triton", torch.cuda.set_device, (gpu,))
    for job in triton_key, triton_backend, torch_key:
        threads.submit(job)  # if one fails, so does Inductor's own call
    threads.shutdown(wait=False)


def settings_digest(mode: Any, settings: Mapping[str, Any]) -> str | None:
    """A hash of all that torch itself takes to decide generated code, but for the graph: its
    source, the system, and the settings. None if one cannot be hashed, such as a user's pass."""
    from torch._functorch import config as autograd_config
    from torch._inductor import config
    from torch._inductor.codecache import FxGraphCache

    nothing = Graph()
    nothing.output(())
    with tracing(TracingContext(mode)), config.patch(dict(settings)):
        key, _ = FxGraphCache.prepare_key(GraphModule({}, nothing), [], {}, [], False)
    return key and f"{key[0]}{autograd_config.save_config_portable()}"


class Compiled:
    """A graph's code. It empties the list of arguments, so each is freed after its last use."""

    def __init__(self, artifact: Any) -> None:
        self._artifact, self._boxed = artifact, _boxed(artifact._compiled_fn)

    def __call__(self, arguments: list[Any]) -> Sequence[Any]:
        with torch._C._AutoDispatchBelowAutograd():  # or each custom op would enter Python twice
            return self._boxed(arguments)

    def serialize(self) -> bytes | None:
        """None if Inductor cannot store this code, as when its own caches are switched off."""
        with tempfile.TemporaryDirectory() as folder:
            path = os.path.join(folder, "segment")
            try:
                self._artifact.save(path=path, format="binary")
            except (RuntimeError, AssertionError):
                return None
            with open(path, "rb") as file:
                return file.read()

    @staticmethod
    def deserialize(data: bytes) -> Compiled:
        from torch._inductor import CompiledArtifact

        with tempfile.TemporaryDirectory() as folder:
            path = os.path.join(folder, "segment")
            with open(path, "wb") as file:
                file.write(data)
            return Compiled(CompiledArtifact.load(path=path, format="binary"))


def _boxed(function: Any) -> Callable[[list[Any]], Any]:
    """Torch wraps its code in a function of `*args`, which keeps them alive until it returns."""
    wrapper = inspect.unwrap(function, stop=lambda f: "compiled_fn" in f.__code__.co_freevars)
    return inspect.getclosurevars(wrapper).nonlocals["compiled_fn"]


def compile_graph(
    module: GraphModule, fakes: Sequence[Any], mode: Any, settings: Mapping[str, Any], tag: str
) -> Compiled:
    """`tag` says what else the code depends on, so that Inductor's own cache keeps it apart.

    Inductor stores a graph's code for all sizes under one key, and loading an artifact takes
    whichever it finds first. Nor does that key show the types that a custom op's fake gives.
    """
    from torch._inductor import standalone_compile

    from .faults.inductor import correcting_options, keeping_write_order, scoping_stored_sums

    hints = {str(fake): fake.node.hint for fake in fakes if isinstance(fake, torch.SymInt)}
    config: Any = torch.compiler.config
    tagged = config.patch(cache_key_tag=f"{config.cache_key_tag}{hints}{tag}")
    with (
        _brief_logs(),
        tagged,
        keeping_write_order(),
        scoping_stored_sums(),
        tracing(TracingContext(mode)),
    ):
        artifact = standalone_compile(
            module,
            list(fakes),
            dynamic_shapes="from_tracing_context",
            options={"config_patches": {**settings, **correcting_options()}},
        )
    return Compiled(artifact)


def _brief_logs() -> AbstractContextManager[Any]:
    """When torch 2.11 first meets an op that it calls rather than compiles, it prints the op's
    inputs for a log message, with their inputs and so on. Behind residual connections that text
    doubles with every layer, and a 12-layer model takes many minutes."""
    from torch._inductor.exc import OperatorIssue

    return mock.patch.object(OperatorIssue, "operator_str", staticmethod(lambda op, *_: str(op)))
