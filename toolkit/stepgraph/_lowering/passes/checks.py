"""Checks of the data that the device makes, and the host reads after the run."""

from __future__ import annotations

import itertools

import torch
from torch.fx import Node

from stepgraph._ir.body import SEED, Body, Table
from stepgraph._ir.builtin import grad
from stepgraph._ir.context import Context
from stepgraph._ir.nodes import (
    Info,
    Role,
    describe,
    info,
    is_bind,
    is_float,
    tensor_type,
    value_type,
)
from stepgraph._ir.op import Indices, Op, arguments, op_name, set_argument
from stepgraph._ir.ordering import inputs_first, reachable
from stepgraph._ir.types import TensorType
from stepgraph._rewrite.draft import Draft

from ..registry import MeshPass, mesh_pass

aten = torch.ops.aten
PASSED = "@passed"  # an output: whether each entry of Table.CHECKS holds

_LABELS = Indices("target", "self", 1, ignored="ignore_index")
_ATEN_INDICES = {
    **dict.fromkeys(("cross_entropy", "nll_loss", "nll_loss_nd", "nll_loss2d"), _LABELS),
    **dict.fromkeys(("embedding", "embedding_bag"), Indices("indices", "weight", 0)),
    **dict.fromkeys(
        ("gather", "index_select", "index_add", "scatter", "scatter_add"),
        Indices("index", "self", "dim"),
    ),
    "one_hot": Indices("self", "num_classes"),
}


@mesh_pass
class GuardIndices(MeshPass):
    """Check the labels and ids that come from the feeds, and keep bad ones from their ops.

    A kernel cannot raise. It would end the process's use of the GPU with an assertion, or, as code
    from torch 2.11's Inductor does, read a negative index from the end. The op's result is NaN.
    """

    def rewrite(self, body: Body, context: Context) -> str:
        if not context.guards_indices:
            return ""
        feeds = (node for name, node in body.placeholders().items() if name in body.feeds)
        fed = reachable(filter(_is_whole, feeds), lambda node: filter(_is_whole, node.users))
        readers = [node for node in body.graph.nodes if not fed.isdisjoint(node.all_input_nodes)]
        found = {n: at for n in readers if (at := _indices(n)) and arguments(n)[at.argument] in fed}
        draft = Draft(body, take_graph=True)
        for node, indices in found.items():
            _guard(draft, node, indices)
        _sort(body)
        return f"{len(found)} ops" if found else ""


@mesh_pass
class CollectChecks(MeshPass):
    """Make the checks one output. A failed one makes the gradients NaN, so all ranks skip."""

    after = ("GuardIndices",)

    def rewrite(self, body: Body, context: Context) -> str:
        if not (flags := list(body.table(Table.CHECKS).values())):
            return ""
        draft = Draft(body, take_graph=True)
        with draft.emitting(Role.FORWARD):
            draft.outputs[PASSED] = passed = draft.emit(aten.stack.default, flags)
        if seed := draft.table(Table.SIGNALS).get(SEED):
            with draft.before(seed):
                _nan_unless(draft, draft.emit(aten.all.default, passed), seed)
        _sort(body)
        return f"{len(flags)} checks"


def _is_whole(node: Node) -> bool:
    """Whether it holds integers or booleans. What a model derives from floats is in range."""
    return isinstance(value_type(node), TensorType) and not is_float(node)


def _indices(node: Node) -> Indices | None:
    target = node.target
    return target.indices if isinstance(target, Op) else _ATEN_INDICES.get(op_name(target))


def _guard(draft: Draft, node: Node, indices: Indices) -> None:
    given, emit = arguments(node), draft.emit
    values, size = given[indices.argument], given[indices.into]
    if isinstance(size, Node):
        dim = given[indices.dim] if isinstance(indices.dim, str) else indices.dim
        shape = tensor_type(size).shape or (1,)
        size = shape[dim % len(shape)]
    with draft.before(node):
        wide = draft.cast(values, torch.int64)
        bounds = emit(aten.ge.Scalar, wide, 0), emit(aten.lt.Scalar, wide, size)
        fits = emit(aten.logical_and.default, *bounds)
        if indices.ignored:
            is_ignored = emit(aten.eq.Scalar, wide, given[indices.ignored])
            fits = emit(aten.logical_or.default, fits, is_ignored)
        if not indices.gives_nan:
            set_argument(node, indices.argument, emit(aten.where.ScalarOther, fits, values, 0))
        if info(node).role is not Role.FORWARD:  # it is computed again, and was checked then
            return
        holds, what = emit(aten.all.default, fits), "a label" if indices.ignored else "an index"
        draft.check(holds, f"{describe(node)} failed: {what} is negative, or not below {size}.")
        if is_float(node) and not indices.gives_nan:
            _nan_unless(draft, holds, node)


def _nan_unless(draft: Draft, flag: Node, value: Node) -> None:
    spoiled = draft.emit(aten.where.ScalarOther, flag, value, torch.nan)
    for user in list(value.users):
        if user is not spoiled and not (user.target is grad and user.args[0] is value):
            user.replace_input_with(value, spoiled)


def _sort(body: Body) -> None:
    """What the verifier would do, without its cost: describe new binds, and put inputs first."""
    for node in filter(is_bind, body.graph.nodes):
        node.meta.update(info=Info(), type=None)
    order = inputs_first(body.graph.nodes)
    for earlier, later in itertools.pairwise(order):
        if earlier.next is not later:
            earlier.append(later)
