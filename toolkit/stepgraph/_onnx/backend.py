"""The "onnxruntime" back end. It reads and writes torch's memory, so state stays on the device."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from stepgraph._ir.body import Body
from stepgraph._ir.context import Context
from stepgraph._ir.errors import StepgraphError, listing
from stepgraph._ir.nodes import describe, tensor_type
from stepgraph._ir.parallel.mesh import WORLD
from stepgraph._ir.types import TensorType
from stepgraph._lowering.schedule import Schedule
from stepgraph._runtime.backends import Backend, Peers
from stepgraph._runtime.storage import Storage

from .exporter.graph import Graph, Term
from .exporter.lowering import check_expressible, lower
from .types import ONNX_CODES, require

_CUDA, _CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
_NO_CUDA = (
    "replace onnxruntime by onnxruntime-gpu for torch's CUDA version (pip uninstall onnxruntime; "
    "pip install 'stepgraph[onnxruntime-gpu]'), or pass device='cpu'"
)
_BAD_INDICES = "@bad_indices"
# ONNX Runtime's own generators can be neither saved nor seeded again, so torch makes the draws.
_DRAWS = {"Uniform": torch.rand, "Normal": torch.randn}
_ALIGNMENT = 64  # bytes; the CUDA provider's vector loads take it for granted


class OnnxRuntimeBackend(Backend):
    name = "onnxruntime"

    def __init__(self, body: Body, storage: Storage) -> None:
        require("onnx")
        providers = require("onnxruntime").get_available_providers()
        check_expressible(body)
        if (ranks := storage.context.mesh.size(WORLD)) > 1:
            cause = f"The onnxruntime back end runs on one rank, and there are {ranks}."
            raise StepgraphError(cause, "use backend='auto'")
        if storage.context.device.type == "cuda" and _CUDA not in providers:
            raise StepgraphError("The installed ONNX Runtime has no CUDA provider.", _NO_CUDA)
        self._body, self._storage = body, storage
        self._sessions: dict[Schedule, list[_Session]] = {}

    def run(
        self,
        schedule: Schedule,
        feeds: Mapping[str, Tensor],
        dims: Mapping[str, int],
        peers: Peers = (),
    ) -> dict[str, Tensor]:
        known, state = self._sessions.setdefault(schedule, []), self._storage.tensors
        session = next((session for session in known if session.fits(dims)), None)
        context = self._storage.context
        # ONNX Runtime makes its GPU the current one, and would leave it so.
        with torch.cuda.device(context.device if context.device.type == "cuda" else -1):
            if session is None:
                session = _Session(self._body, schedule, dims, context)
                known.append(session)
            fetches, new_state = session.run({**state, **feeds}, dims)
        self._storage.guard.begin_writing()
        for name, value in new_state.items():
            state[name].copy_(value)
        return fetches


class _Session:
    """One schedule in ONNX Runtime. It has no weights of its own: all state is input."""

    def __init__(
        self, body: Body, schedule: Schedule, dims: Mapping[str, int], context: Context
    ) -> None:
        g, self._device = Graph(flags_bad_indices=True, is_given_draws=True), context.device

        def read(name: str) -> Term:
            return g.input(name, body.feeds.get(name) or body.variables[name].type)

        if dims:  # a flush has no feeds
            for name in body.feeds:
                read(name)
        lowered = lower(g, body, schedule, dims, read)
        self._assumptions, self._lookups = lowered.assumptions, lowered.lookups
        self._fetches = {name: tensor_type(node) for name, node in schedule.fetches.items()}
        self._state = {name: body.variables[name].type for name in lowered.after_run}
        if self._lookups:
            self._fetches[_BAD_INDICES] = TensorType(torch.float32, (len(self._lookups),))
            lowered.fetches[_BAD_INDICES] = g("Concat", *g.bad_indices, axis=0)
        for name, term in lowered.fetches.items():
            g.output(f"{name}@fetch", term, self._fetches[name])
        for name, term in lowered.after_run.items():
            g.output(f"{name}@next", term, self._state[name])
        g.prune()
        self._draws = {name: (_DRAWS[how], g.inputs[name]) for name, how in g.draws.items()}
        self._inputs = [name for name in g.inputs if name not in g.draws]
        self._session = _start(g, context) if self._fetches or self._state else None

    def fits(self, dims: Mapping[str, int]) -> bool:
        return all(assumption.evaluate(dims) for assumption in self._assumptions)

    def run(
        self, tensors: Mapping[str, Tensor], dims: Mapping[str, int]
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The fetches and the new state, in new tensors: a run that fails changes nothing."""

        def allocate(types: Mapping[str, TensorType]) -> dict[str, Tensor]:
            device = self._device
            return {
                n: torch.empty(t.shape_at(dims), dtype=t.dtype, device=device)
                for n, t in types.items()
            }

        fetches, state = allocate(self._fetches), allocate(self._state)
        if self._session is None:
            return fetches, state
        inputs = {name: _dense(tensors[name]) for name in self._inputs}
        for name, (draw, type) in self._draws.items():
            inputs[name] = draw(type.shape_at(dims), dtype=type.dtype, device=self._device)
        # ONNX Runtime has streams of its own, and binding already copies what its CPU nodes read.
        self._wait_for_device()
        binding, spare = self._session.io_binding(), torch.empty(1, device=self._device)
        for bind, suffix, group in (
            (binding.bind_input, "", inputs),
            (binding.bind_output, "@fetch", fetches),
            (binding.bind_output, "@next", state),
        ):
            for name, x in group.items():
                address = x.data_ptr() or spare.data_ptr()  # an empty tensor has none
                where = (self._device.type, self._device.index or 0)
                bind(name + suffix, *where, ONNX_CODES[x.dtype], list(x.shape), address)
        try:
            self._session.run_with_iobinding(binding)
        except Exception as error:  # its exceptions share no other base
            raise StepgraphError(
                f"ONNX Runtime failed: {error}", "check the values in the feeds"
            ) from None
        finally:
            self._wait_for_device()
        if self._lookups:
            for node, count in zip(self._lookups, fetches.pop(_BAD_INDICES).tolist(), strict=True):
                if count:
                    cause = f"An index is out of range in {describe(node)}."
                    raise StepgraphError(cause, "check the values in the feeds")
        return fetches, state

    def _wait_for_device(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)


def _dense(x: Tensor) -> Tensor:
    usable = x.is_contiguous() and not (x.is_cuda and x.data_ptr() % _ALIGNMENT)
    return x if usable else x.clone(memory_format=torch.contiguous_format)


def _start(g: Graph, context: Context) -> Any:
    runtime, device = require("onnxruntime"), context.device
    options = runtime.SessionOptions()
    options.log_severity_level = 4  # errors are raised anyway
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    wanted, providers = _CPU, list[Any]([_CPU])
    if device.type == "cuda":
        runtime.preload_dlls()
        tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
        settings = {"device_id": device.index, "use_tf32": int(tf32)}
        wanted, providers = _CUDA, [(_CUDA, settings), _CPU]
    try:
        model = g.model().SerializeToString()
        session = runtime.InferenceSession(
            model, options, providers=providers, enable_fallback=False
        )
    except Exception as error:
        raise StepgraphError(
            f"ONNX Runtime cannot run this program on the {device.type.upper()}: {error}",
            "it lacks many float64 and bfloat16 kernels: use fp32 or fp16, or another back end",
        ) from None
    if wanted not in session.get_providers():  # it falls back to the CPU without raising
        raise StepgraphError("ONNX Runtime's CUDA provider did not load.", _NO_CUDA)
    elsewhere = operators_not_on(session, wanted, g.nodes_on_sizes())
    rest = f", but {listing(elsewhere)} on the CPU" if elsewhere else ""
    context.kernels["ONNX Runtime"] = wanted + rest
    if elsewhere:
        message = (
            f"ONNX Runtime runs some nodes on the CPU, not on the GPU: {listing(elsewhere, 20)}."
        )
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return session


def operators_not_on(session: Any, provider: str, exempt: Collection[str] = ()) -> list[str]:
    """The operators that another provider runs, apart from the nodes with the `exempt` names."""
    parts = [p for p in session.get_provider_graph_assignment_info() if p.ep_name != provider]
    nodes = [node for part in parts for node in part.get_nodes()]
    return sorted({node.op_type for node in nodes if node.name not in exempt})
