"""What the verifier takes on trust from passes, and so cannot take from a file."""

from __future__ import annotations

from collections import Counter
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Node
from torch.fx.node import map_aggregate

from stepgraph._ir.body import SKIP, Body, Table
from stepgraph._ir.mesh import DATA, EXPERT, TENSOR, WORLD, Mesh
from stepgraph._ir.nodes import describe, info, is_bind, is_item
from stepgraph._ir.op import arguments
from stepgraph._ir.sizes import RESERVED_NAMES, Size
from stepgraph._ir.types import TensorType
from stepgraph._ir.variables import FlatBuffer, Kind, Seat, Variable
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
    members = Counter(name for buffer in body.buffers.values() for name in buffer.members)
    require(max(members.values(), default=1) == 1, "a variable lies in flat buffers twice")
    for buffer in body.buffers.values():
        require(_holds(body, buffer), f"the flat buffer {buffer.name!r} does not fit its members")
    for name in body.alarms:
        is_flag = name in body.variables and body.input_type(name) == TensorType(torch.bool, ())
        require(is_flag, f"the alarm {name!r} is not a flag")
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
    shape, split = variable.type.shape, variable.split
    if not all(isinstance(dim, int) for dim in shape):
        return False
    if variable.order is not None and sorted(variable.order) != list(range(len(shape))):
        return False
    if split:
        if split.axis not in body.axes or split.dim >= len(shape):
            return False
        length = variable.type._at({})[split.dim]
        if length % split.block or length * body.axes[split.axis] < split.length:
            return False
    if variable.seat and not _is_seated(body, variable, variable.seat):
        return False
    if variable.source is not None:
        source = body.variables.get(variable.source)
        return source is not None and (source.type.shape, source.split) == (shape, split)
    needs_value = variable.kind in (Kind.PARAMETER, Kind.BUFFER, Kind.CONSTANT)
    return variable.kind is not Kind.COPY and (variable.name in body.values or not needs_value)


def _is_seated(body: Body, variable: Variable, seat: Seat) -> bool:
    """One variable for each rank of the expert axis, all of which agree on that, and are alike."""
    if variable.split or not seat.rank < len(seat.names) == body.axes.get(EXPERT, 0):
        return False
    found = [(v.seat, v.type, v.kind, v.order) for n in seat.names if (v := body.variables.get(n))]
    alike = variable.type, variable.kind, variable.order
    expected = [(Seat(seat.names, rank), *alike) for rank in range(len(seat.names))]
    is_stored_apart = variable.is_guest and variable.name in body.homes()
    return found == expected and seat.names[seat.rank] == variable.name and not is_stored_apart


def is_shard_axis(body: Body, axis: object) -> bool:
    """Flat buffers are padded so that any axis within the data ranks cuts them evenly."""
    return axis is None or (axis in Mesh(body.axes).axes and axis not in (TENSOR, WORLD))


def _holds(body: Body, buffer: FlatBuffer) -> bool:
    dtypes = {body.variables[n].type.dtype if n in body.variables else None for n in buffer.members}
    return dtypes == {buffer.dtype} and is_shard_axis(body, buffer.axis)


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
        elif isinstance(node.target, OpOverload):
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


def _check_aten_call(node: Node, op: OpOverload) -> None:
    parameters = op._schema.arguments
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
