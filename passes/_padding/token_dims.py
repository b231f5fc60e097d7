"""Which ops treat each token by itself, and along which dimensions their inputs hold the tokens."""

from __future__ import annotations

from typing import NamedTuple

from torch.fx import Node

from stepgraph.ir import Op, Shard, arguments, is_float, op_name, operand
from stepgraph.passes._parallel.layout_rules import needs_of
from stepgraph.passes._parallel.layouts import Blocked, Partitioner, shape_of

# Tokens are numbered in the order of these dimensions. Those of size 1 are left out.
TokenDims = tuple[int, ...]

RESHAPES = ("reshape", "view", "_unsafe_view", "flatten", "unflatten", "squeeze", "unsqueeze")
_LOSSES = (
    *("cross_entropy", "nll_loss", "nll_loss_nd", "sharded_cross_entropy"),
    *("linear_cross_entropy", "linear_token_losses"),
)
# They communicate, so they have no sharding rule. They work along their `dim`, if they have one.
_CROSSINGS = ("enter_region", "leave_region", "take_part", "join_parts", "sharded_dropout")
_POSITIONAL = ("slice", "narrow", "split", "split_with_sizes", "chunk")
_PRODUCTS = ("matmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "scaled_dot_product_attention")


class Reading(NamedTuple):
    """How an op reads an input token by token."""

    dims: TokenDims
    # The input is the same along some of them, as positions are in all rows. `dims` then are
    # those of the result, to which it broadcasts.
    broadcast: bool = False


def varying(node: Node, dims: TokenDims | range | None = None) -> TokenDims:
    """Those of these dimensions, or of all, whose size is not 1."""
    shape = shape_of(node)
    return tuple(dim for dim in (range(len(shape)) if dims is None else dims) if shape[dim] != 1)


def labels_of(node: Node) -> tuple[Node, int] | None:
    """The class indices of a cross-entropy, and the one that it ignores."""
    if node.op == "placeholder" or op_name(node.target) not in _LOSSES:
        return None
    given = arguments(node)
    return None if is_float(given["target"]) else (given["target"], given["ignore_index"])


def readings(node: Node, dims: TokenDims, partitioner: Partitioner) -> dict[Node, Reading] | None:
    """None if the op mixes the tokens of its result. It needs the whole of any input not listed."""
    name, given = op_name(node.target), arguments(node)
    if labels := labels_of(node):  # the classes are the second dimension of its first operand
        rows = tuple(dim + (dim > 0) for dim in dims)
        return {operand(node): Reading(rows), labels[0]: Reading(dims)}
    if name == "embedding" and len(shape_of(node)) - 1 not in dims:
        return None if given["scale_grad_by_freq"] else {given["indices"]: Reading(dims)}
    if name in RESHAPES and "dtype" not in given:
        found = _before_reshape(node, dims, partitioner)
        return {operand(node): Reading(found)} if found else None
    if name in (*_CROSSINGS, *_POSITIONAL):
        rank = len(shape_of(node))
        if ("dim" in given and given["dim"] % rank in dims) or (
            given.get("bias") and rank - 1 in dims
        ):
            return None
        return {operand(node): Reading(dims)}
    try:
        cuts = [needs_of(node, Shard(dim, 1), partitioner) for dim in dims]
    except Blocked:
        return None
    result = {}
    for source in node.all_input_nodes:
        own = {
            dim: cut.dim for dim, needs in zip(dims, cuts, strict=True) if (cut := needs[source])
        }
        if any(shape_of(source)[at] != shape_of(node)[dim] for dim, at in own.items()):
            return None
        if len(own) == len(dims):
            result[source] = Reading(tuple(own.values()))
        elif own and _broadcasts(node, source, dims, own):
            result[source] = Reading(dims, broadcast=True)
        elif own:
            return None
    return result or None


def _broadcasts(node: Node, source: Node, dims: TokenDims, own: dict[int, int]) -> bool:
    """Whether the op would also take `source` with values of its own for every token."""
    missing = len(shape_of(node)) - len(shape_of(source))
    shape = (*[1] * missing, *shape_of(source))
    if missing < 0 or op_name(node.target) in _PRODUCTS:
        return False
    if isinstance(node.target, Op) and dims[-1] not in own:  # a vector for each sample
        return False
    return all(own[dim] + missing == dim if dim in own else shape[dim] == 1 for dim in dims)


def _before_reshape(node: Node, dims: TokenDims, partitioner: Partitioner) -> TokenDims | None:
    """Each run of neighbouring token dimensions must span the same elements as a run before."""
    after, before = shape_of(node), shape_of(operand(node))
    runs: list[list[int]] = []
    for dim in dims:
        if runs and varying(node, range(runs[-1][-1] + 1, dim + 1)) == (dim,):
            runs[-1].append(dim)
        else:
            runs.append([dim])
    spans = [partitioner.product(before[dim:]) for dim in range(len(before) + 1)]
    found: TokenDims = ()
    for run in runs:
        outer, inner = (
            partitioner.product(after[run[0] :]),
            partitioner.product(after[run[-1] + 1 :]),
        )
        if outer not in spans or inner not in spans:
            return None
        found += varying(operand(node), range(spans.index(outer), spans.index(inner)))
    return found
