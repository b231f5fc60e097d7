"""What the verifier takes on trust from passes, and so cannot take from a file."""

from __future__ import annotations

import dataclasses
from collections import Counter
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate

from stepgraph._compat import overloads
from stepgraph._ir.body import SKIP, Body, Table
from stepgraph._ir.nodes import describe, info, is_bind, is_item
from stepgraph._ir.op import arguments
from stepgraph._ir.parallel.mesh import DATA, EXPERT, TENSOR, WORLD, Mesh, data_axis
from stepgraph._ir.parallel.placement import OnRank, Partial, Placement, Shard
from stepgraph._ir.sizes import RESERVED_NAMES, Size
from stepgraph._ir.state.encodings import ENCODINGS
from stepgraph._ir.state.quantization import SCALE_DTYPES, Quantization
from stepgraph._ir.state.variables import FlatBuffer, Kind, Variable, copy_name, round_up
from stepgraph._ir.types import TensorType
from stepgraph._ops.custom_gradient import custom_gradient

from .codecs import Invalid, shown
from .known_ops import op_named

# Their schemas do not say so, but with this flag they write into their running statistics.
_HIDDEN_WRITES = {"batch_norm": "training", "instance_norm": "use_input_stats"}


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise Invalid(otherwise)


def check_body(body: Body) -> None:
    """Everything that needs no types of nodes."""
    names = Counter([*body.feeds, *body.variables, *body.buffers])
    require(max(names.values(), default=1) == 1, "a name is declared twice")
    for axis in body.axes:
        own = axis not in (DATA, WORLD) and not axis.endswith("_replica")
        require(own, f"a program cannot fix the axis {axis!r}")
    _check_feeds(body)
    for variable in body.variables.values():
        require(_is_sound(body, variable), f"the variable {variable.name!r} is inconsistent")
    for name, value in body.values.items():
        fits = name in body.variables and tuple(value.shape) == body.variables[name].whole_shape
        require(fits, f"the stored value of {name!r} does not fit its declaration")
    for name in body.initializers:
        kind = name in body.variables and body.variables[name].kind
        may_lack = kind in (Kind.PARAMETER, Kind.BUFFER) and name not in body.values
        require(may_lack, f"{name!r} cannot be without a value")
    members = Counter(name for buffer in body.buffers.values() for name in buffer.members)
    require(max(members.values(), default=1) == 1, "a variable lies in flat buffers twice")
    for buffer in body.buffers.values():
        require(_holds(body, buffer), f"the flat buffer {buffer.name!r} does not fit its members")
    _check_graph(body)


def _check_feeds(body: Body) -> None:
    require(RESERVED_NAMES.isdisjoint(body.dims), "a dimension is named after a function")
    dynamic = [d for type in body.feeds.values() for d in type.shape if isinstance(d, Size)]
    for size in (*dynamic, *body.conditions):
        _check_size(body, size)
    for name, value in body.example.items():
        fits = name in body.feeds and value.dim() == len(body.feeds[name].shape)
        require(fits, f"the example of {name!r} does not fit the feeds")


def _check_size(body: Body, size: Any) -> None:
    if isinstance(size, Size):
        require(size.names <= body.dims.keys(), f"the size {shown(size)} has an unknown dimension")
        size.evaluate(body.dims)


def _is_sound(body: Body, variable: Variable) -> bool:
    shape, placements = variable.type.shape, variable.placements
    if not all(isinstance(dim, int) for dim in shape):
        return False
    if variable.order is not None and sorted(variable.order) != list(range(len(shape))):
        return False
    if len(placements.only(Shard, OnRank)) > 1:
        return False
    if not all(_is_placed(body, variable, *entry) for entry in placements.items()):
        return False
    if variable.quantization:
        return _has_codes(body, variable, variable.quantization)
    if variable.source is not None:
        source = body.variables.get(variable.source)
        if source and source.quantization:
            return variable.name == source.graph_name
        cut = shape, placements.only(Shard)
        return source is not None and (source.type.shape, source.placements.only(Shard)) == cut
    needs_value = variable.kind in (Kind.PARAMETER, Kind.BUFFER, Kind.CONSTANT)
    is_given = variable.name in body.values or variable.name in body.initializers
    return variable.kind is not Kind.COPY and (is_given or not needs_value)


def _has_codes(body: Body, weight: Variable, layout: Quantization) -> bool:
    shape = weight.type.shape_at({})
    if not layout.exists or shape[1:][-1:] != (layout.width,):
        return False
    bare = Variable(weight.name, TensorType(SCALE_DTYPES[layout.scales], shape), Kind.PARAMETER)
    codes = Variable(weight.graph_name, layout.type_for(bare.type), Kind.COPY, source=weight.name)
    is_plain = weight == dataclasses.replace(bare, keys=weight.keys, quantization=layout)
    is_given = codes.name in body.values or weight.name in body.initializers
    is_apart = weight.name not in body.placeholders() and weight.name not in body.homes()
    return is_plain and is_given and is_apart and body.variables.get(codes.name) == codes


def _is_placed(body: Body, variable: Variable, axis: str, placement: Placement) -> bool:
    shape, ranks = variable.type.shape_at({}), body.axes.get(axis)
    if isinstance(placement, Shard):
        if not ranks or placement.length is None or placement.dim >= len(shape):
            return False
        if placement.sections and not (
            sum(placement.sections) == placement.block == placement.length / ranks
        ):
            return False
        return shape[placement.dim] * ranks == round_up(placement.length, placement.block * ranks)
    if isinstance(placement, OnRank):
        fits = axis == EXPERT and placement.rank < len(placement.names) == ranks
        return fits and _are_alike(body, variable, placement)
    return isinstance(placement, Partial) and axis == data_axis(variable.split_axis)


def _are_alike(body: Body, variable: Variable, placed: OnRank) -> bool:
    """One variable for each rank of the axis, all of which agree on that, and are alike."""
    peers = filter(None, map(body.variables.get, placed.names))
    found = [(v.placements.get(EXPERT), v.type, v.kind, v.order) for v in peers]
    alike = variable.type, variable.kind, variable.order
    expected = [(OnRank(placed.names, rank), *alike) for rank in range(len(placed.names))]
    is_stored_apart = not variable.in_graph and variable.name in body.homes()
    return found == expected and placed.names[placed.rank] == variable.name and not is_stored_apart


def is_shard_axis(body: Body, axis: object) -> bool:
    """Flat buffers are padded so that any axis within the data ranks cuts them evenly."""
    return axis is None or (axis in Mesh(body.axes).axes and axis not in (TENSOR, WORLD))


def _can_decode(body: Body, buffer: FlatBuffer) -> bool:
    """The graph cannot read an encoded member, and a correction needs the copy that it corrects."""
    read = {name for name, node in body.placeholders().items() if node.users}
    if buffer.dtype != torch.float32 or not read.isdisjoint(buffer.members):
        return False
    if not (half := ENCODINGS[str(buffer.encoding)].half):
        return True
    copy = body.buffers.get(copy_name(buffer.name, half))
    if not copy or (copy.dtype, copy.whole, copy.encoding) != (half, buffer.whole, None):
        return False
    is_alike = copy.members == tuple(copy_name(name, half) for name in buffer.members)
    sources = tuple(getattr(body.variables.get(name), "source", None) for name in copy.members)
    return is_alike and sources == buffer.members and copy.shard_axis in (None, buffer.shard_axis)


def _holds(body: Body, buffer: FlatBuffer) -> bool:
    dtypes = {body.variables[n].type.dtype if n in body.variables else None for n in buffer.members}
    is_placed = len(buffer.placements) == bool(buffer.shard_axis)
    if not (dtypes == {buffer.dtype} and is_placed and is_shard_axis(body, buffer.shard_axis)):
        return False
    if buffer.encoding and not _can_decode(body, buffer):
        return False
    return not buffer.whole or len({body.variables[n].type for n in buffer.members}) == 1


def _check_graph(body: Body) -> None:
    tables, seen = [table.value for table in Table], set[Any]()
    for node in body.graph.nodes:
        map_aggregate((node.args, node.kwargs), lambda argument: _check_size(body, argument))
        if node.op == "placeholder":
            require(info(node).name not in seen, f"{describe(node)} is read by two inputs")
            seen.add(info(node).name)
        elif is_bind(node):
            entry = node.args[1:]
            sound = _has_form(node, Node, str, str) and entry[0] in tables and entry not in seen
            require(sound, "a bind does not name a value, a table and a new entry")
            seen.add(entry)
        elif is_item(node):
            require(_has_form(node, Node, int), "a getitem does not name a node and an index")
        elif isinstance(node.target, overloads.OpOverload):
            _check_aten_call(node, node.target)
        elif node.target is custom_gradient:
            _check_steps(arguments(node)["steps"])
    require(body.table(Table.OUTPUTS) or body.assigned(), "the graph has no results")
    require(body.loss is None or (Table.OUTPUTS.value, body.loss) in seen, "the loss is no output")
    guarded = not body.binds(Table.UPDATES) or SKIP in body.binds(Table.SIGNALS)
    require(guarded, "the update does not say when it is skipped")


def _check_steps(steps: Any) -> None:
    """A custom backward names its ops in literals. They are held to the same list as nodes."""
    for name, _, _ in steps:
        if name not in ("cast", "getitem"):
            packet = op_named(f"aten.{name}").overloadpacket.__name__
            require(packet not in _HIDDEN_WRITES, f"a custom backward may not call {packet}")


def _has_form(node: Node, *types: type) -> bool:
    return not node.kwargs and tuple(map(type, node.args)) == types


def _check_aten_call(node: Node, op: overloads.OpOverload) -> None:
    parameters = overloads.parameters(op)
    positional = sum(not parameter.kwarg_only for parameter in parameters)
    if len(node.args) > positional or node.kwargs.keys() - {p.name for p in parameters}:
        raise Invalid(
            f"{describe(node)} has arguments that torch {torch.__version__} does not know",
            "upgrade torch, if a newer one wrote the file",
        )
    given = arguments(node)
    require(given.get("device") is None, f"{describe(node)} names a device")
    flag = _HIDDEN_WRITES.get(op.overloadpacket.__name__)
    writes = flag and given[flag] and (given["running_mean"] or given["running_var"])
    require(not writes, f"{describe(node)} would write into its running statistics")
