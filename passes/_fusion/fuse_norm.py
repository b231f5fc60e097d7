from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch.fx import Node

from stepgraph.ir import (
    HALF_DTYPES,
    Draft,
    Pass,
    Phase,
    annotate,
    arguments,
    info,
    is_float,
    is_item,
    is_random,
    operand,
    tensor_type,
    uncast,
)
from stepgraph.ops import add_norm, cast, dropout_mask
from stepgraph.passes._calls import explaining_calls

from .dense_layers import Dense
from .norm_patterns import Norm, find_norm

aten = torch.ops.aten


@explaining_calls
@dataclass(frozen=True)
class FuseNorm(Pass):
    """Replace each layer or RMS norm, written as one op or spelled out, by `add_norm`.

    That op also takes over the residual add before the norm, the dropout and the bias on the branch
    that is added, and the cast after it.
    """

    phase: ClassVar[Phase] = Phase.FORWARD

    def rewrite(self, draft: Draft) -> None:
        adds: list[bool] = []

        def fuse(draft: Draft, node: Node) -> bool:
            if norm := find_norm(node):
                adds.append(_fuse(draft, norm))
            return bool(norm)

        if norms := draft.apply_rule(None, fuse).rewritten:
            draft.note(f"{norms} norms, {sum(adds)} of them with their residual add")


def _fuse(draft: Draft, norm: Norm) -> bool:
    """Returns whether it took in a residual add."""
    result, total = norm.result, norm.x
    casts = [u for u in result.users if u.target is cast and tensor_type(u).dtype in HALF_DTYPES]
    readers = {tensor_type(node).dtype: node for node in casts[:1]}
    if len(result.users) > len(readers):
        readers[tensor_type(result).dtype] = result
    learned = (uncast(n).op == "placeholder" for n in (norm.weight, norm.shift) if n)
    branch = _residual_add(total) if all(learned) else None
    with draft.before(result):
        operands = _branch_operands(draft, *branch) if branch else (total, None, None, None, None)
        new_total, *normalized = draft.emit_many(
            add_norm,
            *operands,
            norm.weight,
            norm.shift,
            eps=norm.eps,
            rms=norm.rms,
            dtypes=list(readers),
        )
    for old, new in zip(readers.values(), normalized, strict=True):
        draft.replace(old, new)
    if branch:
        draft.replace(total, new_total)
    return bool(branch)


def _residual_add(total: Node) -> tuple[Node, Node] | None:
    """The residual and the branch, if `total` is their sum."""
    if total.target is not aten.add.Tensor or arguments(total)["alpha"] != 1:
        return None
    terms = [term for term in total.args if is_float(term) and isinstance(term, Node)]
    # In `h + h`, the branch would give up a bias that the residual needs.
    if len(set(terms)) != 2 or any(tensor_type(t).shape != tensor_type(total).shape for t in terms):
        return None

    def likely_branch(term: Node) -> tuple[bool, bool]:
        fusable = _dropout_of(term) is not None or Dense.feeding(term) is not None
        return tensor_type(term).dtype != tensor_type(total).dtype, fusable

    residual, branch = sorted(terms, key=likely_branch)
    return residual, branch


def _dropout_of(node: Node) -> Node | None:
    """The dropout whose result is `node`, if nothing else reads its result or its mask."""
    source = operand(node) if is_item(node) else None
    if source is None or source.target is not aten.native_dropout.default or not is_random(source):
        return None
    width = tensor_type(node).shape[-1]
    private = len(node.users) == len(source.users) == 1
    return source if private and isinstance(width, int) and width % 8 == 0 else None


def _branch_operands(draft: Draft, residual: Node, x: Node) -> tuple[Any, ...]:
    mask: list[Any] = [None, None]
    if dropout := _dropout_of(x):
        found, x = tensor_type(x), operand(dropout)
        with draft.before(dropout):
            mask = draft.emit_many(
                dropout_mask, list(found.shape), arguments(dropout)["p"], found.dtype
            )
        annotate(operand(mask[0]), site=info(dropout).site)
    layer = Dense.feeding(x)
    return residual, x, layer.give_up_bias() if layer else None, *mask
