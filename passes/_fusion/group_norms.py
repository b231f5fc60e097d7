"""The rule of FuseNorm for group norms of sequences, images and volumes."""

from __future__ import annotations

import torch
from torch.fx import Node

from stepgraph.ir import (
    HALF_DTYPES,
    Draft,
    absorbing,
    annotate,
    arguments,
    is_precision_cast,
    set_argument,
    tensor_type,
)
from stepgraph.ops import fused_group_norm

from .elementwise import ADD, Affine, Vector, activation_name, combined, only_reader, unwidened

aten = torch.ops.aten
_BATCHED_RANKS: dict[object, int] = {aten.conv2d.default: 4, aten.conv3d.default: 5}


def fuse_group_norm(draft: Draft, norm: Node) -> bool | str:
    given = arguments(norm)
    shape = tensor_type(norm).shape
    if len(shape) not in (3, 4, 5) or not isinstance(shape[1], int):
        return "its input is not a batch of sequences, images or volumes with fixed channels"
    x, offset = unwidened(given["input"]), None
    if len(given["input"].users) == 1:
        x, offset = _without_offsets(draft, x)
    affine = Affine.after(norm, axis=1)
    last, (reader, _) = affine.result, only_reader(affine.result)
    if activation := reader and activation_name(reader):
        last = reader
    absorbed, (user, *others) = [norm, last], last.users
    if not others and is_precision_cast(user) and tensor_type(user).dtype in HALF_DTYPES:
        last = user
    with draft.before(last):
        image = (
            x
            if len(shape) == 4
            else draft.emit(aten.reshape.default, x, [*shape[:2], -1, shape[-1]])
        )
        fused = draft.emit(
            fused_group_norm,
            *(image, offset, *affine.folded(draft, given["weight"], given["bias"])),
            groups=given["num_groups"],
            eps=given["eps"],
            activation=activation,
            dtype=tensor_type(last).dtype,
        )
        absorbing(fused, absorbed)
        draft.replace(
            last, fused if image is x else draft.emit(aten.reshape.default, fused, list(shape))
        )
    return True


def _without_offsets(draft: Draft, x: Node) -> tuple[Node, Node | None]:
    """What x is before vectors are added to it, a convolution's bias among them; and their sum."""
    offset = None
    while len(x.users) == 1 and x.target is ADD:
        pairs = ((term, Vector.beside(term, x, axis=1)) for term in x.all_input_nodes)
        term, vector = next((pair for pair in pairs if pair[1]), (x, None))
        if not vector:
            break
        x, offset = term, combined(draft, ADD, offset, vector.flat(draft, x))
    # Without a batch, a convolution's channels are the norm's samples.
    is_batched = len(tensor_type(x).shape) == _BATCHED_RANKS.get(x.target)
    if len(x.users) == 1 and is_batched and (bias := arguments(x)["bias"]):
        set_argument(annotate(x, site=""), "bias", None)
        offset = combined(draft, ADD, offset, bias)
    return x, offset
