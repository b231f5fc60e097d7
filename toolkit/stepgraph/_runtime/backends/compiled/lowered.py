"""A schedule as compiled segments and the calls between them."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from stepgraph._ir.body import Body
from stepgraph._ir.collectives import exchange
from stepgraph._ir.context import Context
from stepgraph._ir.evaluation import call
from stepgraph._ir.nodes import value_type
from stepgraph._ir.op import is_foreign
from stepgraph._ir.printer import program_text
from stepgraph._ir.sizes import Size, evaluate
from stepgraph._ir.streams import switch_stream
from stepgraph._ir.symbolic import FakeWorld
from stepgraph._ir.types import TensorType
from stepgraph._runtime.schedule import Schedule

from . import disk_cache, inductor
from .capture import capture_obstacle
from .savings import read_joins_in_place
from .segments import Instruction, cut
from .tracing import trace

_log = logging.getLogger("stepgraph")


@dataclass
class Lowered:
    instructions: list[Instruction]
    segments: list[Any]
    fetches: list[int]
    slots: int
    assumptions: list[Size]  # it is valid for the sizes that meet all of these
    kernels: dict[str, str]  # what the traced ops chose
    capture_obstacle: str  # why it cannot be a CUDA graph, if that is known beforehand

    def fits(self, dims: Mapping[str, int]) -> bool:
        return all(assumption.evaluate(dims) for assumption in self.assumptions)

    def run(self, schedule: Schedule, inputs: Sequence[Tensor], context: Context) -> list[Tensor]:
        slots: list[Any] = [*inputs, *[None] * (self.slots - len(inputs))]
        for instruction in self.instructions:
            arguments = [
                slots[x] if isinstance(x, int) else x.evaluate(context.dims)
                for x in instruction.inputs
            ]
            results = self._call(instruction, arguments, schedule, context)
            for slot, result in zip(instruction.outputs, results, strict=True):
                if slot is not None:
                    slots[slot] = result
            arguments, results, result = [], None, None  # or they would outlive their slots
            for slot in instruction.frees:
                slots[slot] = None
        # Inductor may compute a result in the memory of the state that is assigned the same value.
        borrowed = {tensor.untyped_storage()._cdata for tensor in inputs}
        fetched = (slots[slot] for slot in self.fetches)
        return [x.clone() if x.untyped_storage()._cdata in borrowed else x for x in fetched]

    def _call(
        self, instruction: Instruction, arguments: list[Any], schedule: Schedule, context: Context
    ) -> Any:
        if instruction.kind == "exchange":
            return [exchange(*arguments, *instruction.what)]
        if instruction.kind == "switch":
            switch_stream(*instruction.what)
            return []
        if instruction.kind == "direct":
            node = schedule.nodes[instruction.what]
            values = dict(zip(node.all_input_nodes, arguments, strict=True))
            results = call(node, values.__getitem__, context)
            return results if isinstance(value_type(node), tuple) else [results]
        for position, strides in instruction.strides.items():
            wanted = tuple(evaluate(stride, context.dims) for stride in strides)
            arguments[position] = _with_strides(arguments[position], wanted)
        return self.segments[instruction.what](*arguments)


def _with_strides(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    actual = zip(tensor.shape, tensor.stride(), strides, strict=True)
    if all(size <= 1 or have == want for size, have, want in actual):
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def input_names(body: Body, schedule: Schedule) -> list[str]:
    """The schedule's, and the flat buffers that hold them."""
    names = dict.fromkeys(schedule.input_names)
    holders = (name for name, flat in body.buffers.items() if names.keys() & flat.members)
    return list(names | dict.fromkeys(holders))


def _places(
    body: Body, state: Mapping[str, Tensor], inputs: Mapping[str, Node]
) -> dict[Node, tuple[Node, int]]:
    """For each input that is a plain stretch of a flat buffer: that buffer, and the offset."""
    return {
        inputs[member]: (inputs[name], int(state[member].storage_offset()))
        for name, flat in body.buffers.items()
        for member in flat.members
        if member in inputs and state[member].is_contiguous()
    }


def lower(
    body: Body,
    schedule: Schedule,
    state: Mapping[str, Tensor],
    symbols: Sequence[str],
    context: Context,
) -> Lowered:
    """Code for the context's sizes, and for other values of the `symbols` too where it can be."""
    fixed = {name: size for name, size in context.dims.items() if name not in symbols}
    types = (value_type(node) for node in schedule.nodes)
    fp16 = any(isinstance(t, TensorType) and t.dtype == torch.float16 for t in types)
    settings = inductor.options(fp16=fp16)
    targets = [str(node.target) for node in schedule.nodes]
    program = (program_text(body, comments=False), schedule.blocks, list(schedule.fetches), targets)
    layout = context.mesh, body.buffers
    key = disk_cache.key_of(context.device, program, fixed, symbols, layout, settings)
    # Symbolic code may hold only for some sizes; then other sizes need a further entry.
    while (stored := disk_cache.load(key)) and not stored.fits(context.dims):
        key = disk_cache.key_of(context.device, key)
    if stored:
        try:
            return dataclasses.replace(
                stored, segments=list(map(inductor.deserialize, stored.segments))
            )
        except Exception as error:
            _log.warning("Cached code did not load (%s), and is being rebuilt.", error)

    inductor.start_workers(context.device)
    world = FakeWorld(context.dims, symbols)
    fakes = {
        name: world.tensor(body.feeds[name], context.device)
        if name in body.feeds
        else world.like(state[name])
        for name in input_names(body, schedule)
    }
    traced_context = dataclasses.replace(context, kernels={})
    traced = trace(schedule, fakes, symbols, world, traced_context)
    inputs = zip(fakes, traced.graph.find_nodes(op="placeholder")[len(symbols) :], strict=True)
    read_joins_in_place(traced.graph, _places(body, state, dict(inputs)))
    parts = cut(traced, symbols, world)
    segments = [inductor.compile_segment(*segment, world, settings) for segment in parts.segments]
    assumptions = [Size(f"{name} == {size}") for name, size in fixed.items()] + world.assumptions()
    lowered = Lowered(
        parts.instructions,
        segments,
        parts.fetches,
        parts.slots,
        assumptions,
        traced_context.kernels,
        capture_obstacle(traced.graph),
    )
    # No key shows an edit to the backward of another library's op.
    storable = disk_cache.folder() and not any(is_foreign(node.target) for node in schedule.nodes)
    serialized = list(map(inductor.serialize, segments)) if storable else [None]
    if all(serialized):
        disk_cache.store(key, dataclasses.replace(lowered, segments=serialized))
    return lowered
