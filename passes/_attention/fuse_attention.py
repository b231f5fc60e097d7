from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch.fx import Node

from stepgraph.ir import (
    Draft,
    Pass,
    Phase,
    absorbing,
    arguments,
    is_float,
    operand,
    reachable,
    set_argument,
    tensor_type,
)
from stepgraph.ops import fused_attention, packed_attention, unsupported_heads
from stepgraph.passes._calls import explaining_calls

from .heads import FourDimensions, repeated_last, unrepeated
from .projections import Projection
from .scores import Changes, Mask, ScoreReader
from .spelled_out import Attention, SpelledOut, recognize

aten = torch.ops.aten
_HEADS = ("query", "key", "value")
_SDPA = aten.scaled_dot_product_attention.default


@explaining_calls
@dataclass(frozen=True)
class FuseAttention(Pass):
    """Give half-precision attention to our own kernels, with the structure of its mask.

    It takes `scaled_dot_product_attention`, and a product, a softmax and a product. Where query,
    key and value come from one layer, straight or through norms and a rotary embedding, they stay
    in its one matrix, and so do their gradients. So it goes after Amp and FuseLinears.

    Example:
        >>> layer = nn.TransformerEncoderLayer(32, 2, batch_first=True)
        >>> half = sg.export(layer, {"src": torch.randn(2, 6, 32)}).apply(P.Amp("bf16"))
        >>> "attention" in half.apply(P.FuseLinears(), P.FuseAttention()).explain()
        True
    """

    phase: ClassVar[Phase] = Phase.FORWARD

    def rewrite(self, draft: Draft) -> None:
        reader = ScoreReader(draft)
        fuse = functools.partial(_fuse, reader=reader)
        fused = draft.apply_rule([_SDPA, "softmax"], fuse, layer="attention")
        if fused.declined:
            draft.prune()
        draft.apply_rule(fused_attention, _repeat_last)
        packed = draft.apply_rule(fused_attention, functools.partial(_share_and_pack, angles={}))
        if fused.rewritten:
            draft.apply_rule(aten.reshape.default, _one_reshape)
            count = len(draft.calls(packed_attention)) if packed.rewritten else 0
            draft.note(f"{fused.rewritten} attentions, {count} of them packed")
        for kind, count in reader.kinds.items():
            draft.note(f"{count} with {kind}")
        for reason in sorted(set(fused.declined.values())):
            draft.note(f"attention is left to torch where {reason}")


def _fuse(draft: Draft, node: Node, reader: ScoreReader) -> Node | bool | str | None:
    attention = of_sdpa(node) if node.target is _SDPA else recognize(draft, node, reader)
    if not isinstance(attention, Attention):
        return attention
    last = attention.path[-1] if isinstance(attention, SpelledOut) else node
    is_folded = last is node and _fold(draft, node, attention)
    types = [tensor_type(x) for x in attention.heads]
    options: dict[str, Any] = {"mask": None, "is_causal": False} | attention.options
    if reason := unsupported_heads(types, options["dropout_p"], options["scale"]):
        return reason
    with draft.before(last):
        options |= reader.operands(attention.changes, (*types[0].shape[:3], types[1].shape[2]))
        required = [options.pop(name) for name in ("mask", "dropout_p", "is_causal", "scale")]
        fused = draft.emit(fused_attention, *attention.heads, *required, **options)
        if isinstance(attention, SpelledOut):
            fused = attention.as_the_model_has_it(draft, absorbing(fused, attention.path))
        elif is_folded:
            fused = draft.emit(aten.reshape.default, fused, list(tensor_type(node).shape))
    draft.replace(last, fused)
    return True


def _fold(draft: Draft, sdpa: Node, attention: Attention) -> bool:
    """Give 4 dimensions to a call with 3 or over 4, which torch has no fused kernel for."""
    (*lead, _, _), changes = tensor_type(sdpa).shape, attention.changes
    if len(lead) in (0, 2) or any([*tensor_type(x).shape[:-2]] != lead for x in attention.heads):
        return False
    form = FourDimensions(draft, [sdpa], attention.heads[:2])
    attention.heads = [form.heads(x, sdpa) for x in attention.heads]
    changes.added = [form.beside(x, sdpa) for x in changes.added]
    changes.mask = changes.mask and changes.mask._replace(node=form.beside(changes.mask.node, sdpa))
    return True


def _repeat_last(draft: Draft, node: Node) -> bool:
    given = {name: arguments(node)[name] for name in _HEADS[1:]}
    for name, heads in given.items():
        set_argument(node, name, repeated_last(draft, heads))
    return any(arguments(node)[name] is not heads for name, heads in given.items())


def _one_reshape(draft: Draft, node: Node) -> bool | None:
    """A model that folds its heads into the batch, for `bmm`, leaves a reshape there and back."""
    if operand(node).target is not node.target:
        return None
    node.update_arg(0, operand(operand(node)))
    return True


def of_sdpa(node: Node) -> Attention | str:
    given, changes = arguments(node), Changes()
    if is_float(mask := given["attn_mask"]):
        if given["is_causal"]:  # the op would give the later keys the mask's fill
            return "it has both an additive mask and is_causal"
        changes = Changes(added=[mask], bias_dtype=tensor_type(mask).dtype)
    elif mask:
        changes = Changes(Mask(mask, frozenset({True})))
    options = {name: given[name] for name in ("dropout_p", "is_causal", "scale")}
    return Attention([given[name] for name in _HEADS], changes, options)


def _share_and_pack(draft: Draft, node: Node, angles: dict[Any, Node]) -> Node | bool:
    given = [arguments(node)[name] for name in _HEADS]
    heads = _shared_heads(given)
    repeats = reachable(given, lambda n: () if n in heads else n.all_input_nodes) - {*heads}
    if projection := Projection.of(node, heads, repeats):
        counts = [tensor_type(part).shape[1] for part in heads[:2]]
        packed = projection.packed(draft, angles)
        set_argument(node, "scale", projection.scale(arguments(node)["scale"]))
        fused = draft.emit(packed_attention, *packed, *counts, *node.args[3:], **node.kwargs)
        return absorbing(fused, [node, *repeats])
    for name, part in zip(_HEADS, heads, strict=True):
        set_argument(node, name, draft.cast(part, tensor_type(node).dtype))
    absorbing(node, [node, *repeats])
    return bool(repeats)


def _shared_heads(heads: list[Node]) -> list[Node]:
    """Query, key and value, without the copies that a model makes for grouped heads."""
    key, value = map(unrepeated, heads[1:])
    alike = tensor_type(key).shape[:3] == tensor_type(value).shape[:3]
    return [heads[0], key, value] if alike and isinstance(tensor_type(key).shape[1], int) else heads
