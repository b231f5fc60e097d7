"""The document in a program file. docs/reference/program-file.md describes it.

Files are kept for good. A new field needs a default that means what its absence meant, and a line
here; any other change needs a new version, and a reader for this one.
"""

from __future__ import annotations

import operator
import re
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Graph
from torch.fx.node import map_aggregate

from stepgraph._ir.body import Applied, Body, Budget, Phase
from stepgraph._ir.nodes import Info, Role
from stepgraph._ir.op import Op
from stepgraph._ir.parallel.placement import FlatShard, OnRank, Partial, Placements, Shard
from stepgraph._ir.records import Record, Ref, TorchOp, from_records, to_records
from stepgraph._ir.remarks import Remark
from stepgraph._ir.state.encodings import ENCODINGS
from stepgraph._ir.state.initializers import Missing
from stepgraph._ir.state.quantization import Quantization
from stepgraph._ir.state.variables import FlatBuffer, Kind, Variable
from stepgraph._ir.types import TensorType

from .codecs import (
    FLAG,
    IDENTIFIER,
    TEXT,
    Codec,
    Invalid,
    choice,
    integer,
    mapping,
    one_of,
    optional,
    record,
    sequence,
    within,
)
from .known_ops import op_named
from .literals import DIM, DTYPE, FLOAT, LITERAL, SIZE

MAX_NODES = 200_000  # in one graph; no list in a file is longer
MAX_RANK = 64
_INPUT = "input"


@dataclass(frozen=True)
class StoredNode:
    """Types are not stored: a reader infers them, which checks the graph."""

    op: str
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    info: Info = field(default_factory=Info)


@dataclass(frozen=True)
class Document:
    """In these bodies, `values` and `example` hold the keys of tensors instead of the tensors."""

    program: Body
    baseline: Body | None = None  # None if it is the program itself


def _many(item: Codec) -> Codec:
    return sequence(item, MAX_NODES)


def _text_without(pattern: str) -> Codec:
    return Codec(lambda text: re.sub(pattern, "", TEXT.write(text)), TEXT.read)


def _by_name(item: Codec) -> Codec:
    """A dict of things that know their own names, stored as a list."""

    def read(stored: Any) -> dict[str, Any]:
        items = _many(item).read(stored)
        if len(named := {found.name: found for found in items}) != len(items):
            raise Invalid("a name is declared twice")
        return named

    return Codec(lambda named: _many(item).write(list(named.values())), read)


_SOURCE = _text_without(r"^.*[/\\]")  # the folder says nothing on another machine
_NOTE = _text_without(r"(?<=\()(\w:)?[/\\].*?(?=[^/\\]+:\d+\))")  # likewise, in `(model.py:7)`
_INFO = record(
    Info,
    role=choice("role", {role.value: role for role in Role}),
    name=TEXT,
    module=TEXT,
    source=_SOURCE,
    site=TEXT,
    full_precision=FLAG,
    checkpoint=optional(integer()),
    absorbed=_many(TEXT),
)
_NODES = _many(
    record(
        StoredNode, op=TEXT, args=_many(LITERAL), kwargs=mapping(IDENTIFIER, LITERAL), info=_INFO
    )
)


def _stored(node: Record) -> StoredNode:
    if node.op == "placeholder":
        return StoredNode(_INPUT, info=node.meta["info"])
    if isinstance(node.target, Op):
        name = f"stepgraph.{node.target.name}"
    else:
        assert isinstance(node.target, TorchOp) or node.target is operator.getitem
        name = getattr(node.target, "name", "getitem")
    return StoredNode(name, tuple(node.args), dict(node.kwargs), node.meta["info"])


def _read_graph(stored: Any) -> Graph:
    records: list[Record] = []

    def check(argument: Any) -> None:
        if isinstance(argument, Ref) and argument.index >= len(records):
            raise Invalid(f"the node reads node {argument.index}, which does not come before it")

    def restored(node: StoredNode) -> Record:
        if node.op == _INPUT and not (node.args or node.kwargs):
            return Record("placeholder", node.info.name or _INPUT, (), {}, {"info": node.info})
        map_aggregate((node.args, node.kwargs), check)
        target = op_named(node.op)
        return Record("call_function", target, node.args, node.kwargs, {"info": node.info})

    for index, node in enumerate(_NODES.read(stored)):
        records.append(within(index, restored, node))
    return from_records(records)


_TYPE = record(TensorType, dtype=DTYPE, shape=sequence(DIM, MAX_RANK))
_BY_AXIS = mapping(
    IDENTIFIER,
    one_of(
        shard=(
            Shard,
            record(
                Shard, dim=integer(), block=integer(1), length=integer(), sections=_many(integer(1))
            ),
        ),
        flat_shard=(FlatShard, record(FlatShard)),
        on_rank=(OnRank, record(OnRank, names=_many(TEXT), rank=integer())),
        partial=(Partial, record(Partial)),
    ),
)
_PLACEMENTS = Codec(lambda x: _BY_AXIS.write(dict(x)), lambda x: Placements(_BY_AXIS.read(x)))
_VARIABLE = record(
    Variable,
    name=TEXT,
    type=_TYPE,
    kind=choice("kind of variable", {kind.value: kind for kind in Kind}),
    trainable=FLAG,
    keys=_many(TEXT),
    model_dtype=optional(DTYPE),
    source=optional(TEXT),
    fill=FLOAT,
    placements=_PLACEMENTS,
    order=optional(sequence(integer(), MAX_RANK)),
    quantization=optional(record(Quantization, bits=integer(), width=integer(), scales=TEXT)),
)
_APPLIED = record(
    Applied,
    name=TEXT,
    text=_text_without(r" at 0x[0-9a-fA-F]+"),  # a user's pass may have a function as an option
    defining=FLAG,
    phase=choice("phase", {phase.name.lower(): phase for phase in Phase}),
    provides=TEXT,
    note=_NOTE,
    remarks=_many(record(Remark, layer=TEXT, module=TEXT, source=_SOURCE, op=TEXT, reason=TEXT)),
)


def _read_applied(stored: Any) -> Applied:
    """Early files also give a `rank`, a number that ordered the passes of a phase."""
    if isinstance(stored, dict):
        stored = {name: value for name, value in stored.items() if name != "rank"}
    return _APPLIED.read(stored)


_BODY = record(
    Body,
    feeds=mapping(TEXT, _TYPE),
    dims=mapping(IDENTIFIER, integer()),
    conditions=_many(SIZE),
    axes=mapping(IDENTIFIER, integer(1, 2**20)),
    variables=_by_name(_VARIABLE),
    buffers=_by_name(
        record(
            FlatBuffer,
            name=TEXT,
            dtype=DTYPE,
            members=_many(TEXT),
            placements=_PLACEMENTS,
            whole=FLAG,
            encoding=optional(choice("encoding", {name: name for name in ENCODINGS})),
        )
    ),
    values=mapping(TEXT, TEXT),
    initializers=_by_name(record(Missing, name=TEXT, in_state_dict=FLAG)),
    example=mapping(TEXT, TEXT),
    loss=optional(TEXT),
    every=integer(1),
    reduced=FLAG,
    budget=optional(record(Budget, nbytes=integer(), binding=FLAG)),
    checked=TEXT,
    extra_state=mapping(TEXT, TEXT),
    modules=mapping(TEXT, TEXT),
    history=_many(Codec(_APPLIED.write, _read_applied)),
    graph=Codec(lambda graph: _NODES.write(list(map(_stored, to_records(graph)))), _read_graph),
)
DOCUMENT = record(Document, program=_BODY, baseline=optional(_BODY))
