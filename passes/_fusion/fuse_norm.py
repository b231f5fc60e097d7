from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch.fx import Node

from stepgraph.ir import (
    HALF_DTYPES,
    Draft,
    Pass,
    Phase,
    absorbing,
    ancestors,
    arguments,
    is_float,
    is_item,
    item_index,
    operand,
    tensor_type,
)
from stepgraph.ops import add_norm, cast, modulated_norm
from stepgraph.passes._calls import explaining_calls

from .dense_layers import Dense
from .elementwise import MUL, Vector, as_mask, combined, dropout_of, unwidened_alone
from .group_norms import fuse_group_norm
from .norm_patterns import Norm, find_norm

aten = torch.ops.aten


@explaining_calls
@dataclass(frozen=True)
class FuseNorm(Pass):
    """Replace each layer or RMS norm, written as one op or spelled out, by `add_norm`.

    That op also takes over the residual add before the norm, the dropout and the bias on the branch
    that is added, and the cast after it. Where the branch has a gate or a norm of its own, or the
    norm has a scale and a shift for each sample, the op is `modulated_norm`. A group norm of images
    takes in the offsets before it and the activation after it.

    Example:
        >>> block = sg.export(nn.LayerNorm(8), {"x": batch["x"]}, fn=lambda m, x: m(x + x.tanh()))
        >>> block.apply(P.FuseNorm()).op_counts()
        Counter({'tanh': 1, 'add_norm': 1})
    """

    phase: ClassVar[Phase] = Phase.FORWARD

    def rewrite(self, draft: Draft) -> None:
        adds: list[bool] = []

        def fuse(draft: Draft, node: Node) -> bool | str | None:
            if not isinstance(norm := find_norm(node), Norm):
                return norm
            adds.append(_fuse(draft, norm))
            return True

        if norms := draft.apply_rule(None, fuse, layer="norm").rewritten:
            draft.note(f"{norms} norms, {sum(adds)} of them with their residual add")
        if sums := draft.apply_rule(aten.add.Tensor, _fuse_norm_before_add).rewritten:
            draft.note(f"{sums} norms with the residual add after them")
        groups = draft.apply_rule(aten.group_norm.default, fuse_group_norm, layer="norm")
        if groups.rewritten:
            draft.note(f"{groups.rewritten} group norms")


def _fuse(draft: Draft, norm: Norm) -> bool:
    """Returns whether it took in a residual add."""
    result, total = norm.affine.result, norm.x
    readers = {tensor_type(node).dtype: node for node in _half_casts(result)[:1]}
    if len(result.users) > len(readers):
        readers[tensor_type(result).dtype] = result
    with draft.before(result):
        vectors = norm.affine.folded(draft, norm.weight, norm.shift)
        terms = None if total in ancestors(filter(None, vectors)) else _residual_add(total)
        gated = terms and _gated_branch(total)
        if gated or any(vector and len(tensor_type(vector).shape) > 1 for vector in vectors):
            branch = gated or (terms and _Branch(*terms))
            reader = result if len(readers) > 1 else next(iter(readers.values()))
            _modulate(draft, total, branch, vectors, reader, norm.eps, norm.rms)
            return bool(branch)
        operands = _branch_operands(draft, *terms) if terms else (total, None, None, None, None)
        new_total, *normalized = draft.emit_many(
            add_norm, *operands, *vectors, eps=norm.eps, rms=norm.rms, dtypes=list(readers)
        )
    for old, new in zip(readers.values(), normalized, strict=True):
        draft.replace(old, new)
    if terms:
        draft.replace(total, new_total)
    return bool(terms)


def _half_casts(node: Node) -> list[Node]:
    return [u for u in node.users if u.target is cast and tensor_type(u).dtype in HALF_DTYPES]


@dataclass(frozen=True)
class _Branch:
    """`residual + gates * x`. If there is a `norm`, an RMS `add_norm`, x goes through it first."""

    residual: Node
    x: Node
    gates: tuple[Vector, ...] = ()
    norm: Node | None = None


def _gated_branch(total: Node) -> _Branch | None:
    """The terms of a residual add, if one of them has a gate or a norm that nothing else reads."""
    for residual, x in itertools.permutations(_residual_add(total) or (), 2):
        gates: list[Vector] = []
        while len(x.users) == 1 and x.target is MUL:
            pairs = ((factor, Vector.beside(factor, x, -1)) for factor in x.all_input_nodes)
            factor, gate = next((pair for pair in pairs if pair[1]), (x, None))
            if not gate:
                break
            x, gates = factor, [*gates, gate]
        norm = operand(x) if is_item(x) and len(x.users) == 1 and item_index(x) > 0 else None
        is_private = norm and all(item is x or not item.users for item in norm.users)
        given = arguments(norm) if norm and norm.target is add_norm and is_private else {}
        if given and given["rms"] and not (given["x"] or given["shift"]):
            return _Branch(residual, given["residual"], tuple(gates), norm)
        if gates and len(tensor_type(total).shape) > 1:
            return _Branch(residual, x, tuple(gates))
    return None


def _fuse_norm_before_add(draft: Draft, total: Node) -> bool:
    """As in OLMo 2, where the add is followed by no norm, but by a cast for the next layer."""
    branch, casts = _gated_branch(total), _half_casts(total)
    if branch and branch.norm and casts:
        _modulate(draft, total, branch, (None, None), casts[0], None, True)
    return bool(branch and branch.norm and casts)


def _modulate(
    draft: Draft,
    total: Node,
    branch: _Branch | None,
    vectors: tuple[Node | None, ...],
    reader: Node,
    eps: float | None,
    rms: bool,
) -> None:
    """Replace `reader` and, with a branch, `total` by the results of a `modulated_norm`."""
    shape, inner = tensor_type(total).shape, branch and branch.norm
    gate = arguments(inner)["weight"] if inner else None
    for vector in branch.gates if branch else ():
        gate = combined(draft, MUL, gate, vector.flat(draft, total))
    layer = branch and Dense.feeding(branch.x)
    of_samples = [shape[0], *[1] * (len(shape) - 2), shape[-1]]
    fused = draft.emit(
        modulated_norm,
        *((branch.residual, branch.x) if branch else (total, None)),
        layer.give_up_bias() if layer else None,
        *(
            draft.emit(aten.reshape.default, v, of_samples) if v and tensor_type(v).shape[1:] else v
            for v in (gate, *vectors)
        ),
        branch_eps=arguments(inner)["eps"] if inner else None,
        eps=eps,
        rms=rms,
        carried=tensor_type(total).dtype,
        dtype=tensor_type(reader).dtype,
    )
    new_total, y = draft.results(absorbing(fused, [inner] if inner else []))
    draft.replace(reader, y)
    if branch:
        draft.replace(total, new_total)


def _residual_add(total: Node) -> tuple[Node, Node] | None:
    """The residual and the branch, if `total` is their sum."""
    if total.target is not aten.add.Tensor or arguments(total)["alpha"] != 1:
        return None
    terms = [term for term in total.args if is_float(term) and isinstance(term, Node)]
    # In `h + h`, the branch would give up a bias that the residual needs.
    if len(set(terms)) != 2 or any(tensor_type(t).shape != tensor_type(total).shape for t in terms):
        return None

    def likely_branch(term: Node) -> tuple[bool, bool]:
        fusable = dropout_of(term) is not None or Dense.feeding(term) is not None
        return tensor_type(term).dtype != tensor_type(total).dtype, fusable

    residual, branch = sorted(terms, key=likely_branch)
    return residual, branch


def _branch_operands(draft: Draft, residual: Node, x: Node) -> tuple[Any, ...]:
    mask: list[Any] = [None, None]
    if dropout := dropout_of(x):
        mask, x = as_mask(draft, dropout), operand(dropout)
    if tensor_type(residual).dtype == torch.float32:  # the sum widens the branch anyway
        x = unwidened_alone(x)
    layer = Dense.feeding(x)
    return residual, x, layer.give_up_bias() if layer else None, *mask
