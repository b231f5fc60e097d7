from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch.fx import Node

from stepgraph.ir import (
    Draft,
    Pass,
    Phase,
    arguments,
    is_bind,
    items,
    reachable,
    tensor_type,
    uncast,
    value_type,
)
from stepgraph.ops import fused_batch_norm, pool_fits_kernel
from stepgraph.passes._calls import explaining_calls
from stepgraph.passes._simplify.channels_last import is_dense_1d

from .dense_layers import permutation

aten = torch.ops.aten
_STATE = ("weight", "bias", "running_mean", "running_var")


@explaining_calls
@dataclass(frozen=True)
class FuseBatchNorm(Pass):
    """Fuse each training batch norm with the residual add, ReLU and max-pool after it, or with the
    SiLU after it. It may be of images, of rows, or of sequences that have their channels last.

    The kernels work on channels-last images, so put ChannelsLast in the pipeline too.

    Example:
        >>> block = nn.Sequential(nn.BatchNorm2d(8), nn.ReLU())
        >>> images = sg.export(block, {"input": torch.randn(2, 8, 4, 4)})
        >>> images.apply(P.FuseBatchNorm(), P.ChannelsLast()).op_counts()["fused_batch_norm"]
        1
    """

    phase: ClassVar[Phase] = Phase.FORWARD

    def rewrite(self, draft: Draft) -> None:
        fuse = partial(_fuse, claimed=set())
        if fused := draft.apply_rule("batch_norm", fuse, layer="norm").rewritten:
            draft.note(f"{fused} fused")


def _fuse(draft: Draft, norm: Node, claimed: set[Node]) -> bool | str:
    given, results = arguments(norm), items(norm)
    shape = tensor_type(given["input"]).shape
    if not given.get("training"):
        return "it is in eval mode"
    if len(shape) > 4:
        return f"its input has {len(shape)} dimensions, and a batch of images has 4"
    if len(shape) == 3 and not _has_channels_last(given["input"]):
        return "its sequences would have to be copied, to have their channels last"
    if not isinstance(shape[1], int) or shape[1] % 8:
        return f"its {shape[1]} channels are not a multiple of 8"
    if missing := [name for name in _STATE if not given.get(name)]:
        return f"it has no {missing[0]}"
    if 0 not in results or not results.keys() <= {0, 3, 4}:
        return "its batch's statistics are read, or only they"
    last, residual, relu, pool = results[0], None, False, None
    add = _only_reader(last, aten.add.Tensor)
    if add and add not in claimed and arguments(add)["alpha"] == 1:
        other: Any = add.args[add.args[0] is last]
        # A module that is called again reads the statistics that this call leaves.
        later = reachable([results[i] for i in (3, 4) if i in results], lambda node: node.users)
        apart = isinstance(other, Node) and other is not last and other not in later
        if apart and value_type(other) == value_type(last):
            claimed.add(add)
            last, residual = add, other
    if activation := _only_reader(last, aten.relu.default):
        last, relu = activation, True
    silu = _only_reader(last, aten.silu.default) if last is results[0] else None
    last = silu or last
    is_image = len(shape) == 4
    window = is_image and not (residual or silu) and _only_reader(last, aten.max_pool2d.default)
    if window and (pool := _square_window(window)):
        last = window
    with draft.before(last if last is not results[0] else norm):
        x = given["input"]
        if not is_image:
            image = [*shape[:2], 1, *(shape[2:] or [1])]
            x, residual = (t and draft.emit(aten.reshape.default, t, image) for t in (x, residual))
        y, again, *statistics = draft.emit_many(
            fused_batch_norm,
            *(x, [given[name] for name in _STATE], residual),
            momentum=given["momentum"],
            eps=given["eps"],
            relu=relu,
            **({"pool": pool} if pool else {"silu": True} if silu else {}),
        )
        if not is_image:
            y, again = (draft.emit(aten.reshape.default, t, list(shape)) for t in (y, again))
    readers = [user for user in last.users if not is_bind(user) and user not in claimed]
    # Otherwise the kernels would write the gradients' sum only to read it again.
    if len(readers) > 1 and (residual or pool):
        readers[-1].replace_input_with(last, again)
    draft.replace(last, y)
    for index, new in zip((3, 4), statistics, strict=True):
        if index in results:
            draft.replace(results[index], new)
    return True


def _has_channels_last(sequences: Node) -> bool:
    """They come from a transposition, or from a convolution that ChannelsLast lays out."""
    source = uncast(sequences)
    return permutation(source) == [0, 2, 1] or is_dense_1d(source)


def _only_reader(node: Node, op: object) -> Node | None:
    first, *others = node.users or [None]
    return first if first and not others and first.target is op else None


def _square_window(pool: Node) -> list[int] | None:
    """Its size, stride and padding, if the kernels can take it."""
    given = arguments(pool)
    pairs = (given["kernel_size"], given["stride"] or given["kernel_size"], given["padding"])
    if given["ceil_mode"] or set(given["dilation"]) != {1} or any(len(set(p)) != 1 for p in pairs):
        return None
    window = [pair[0] for pair in pairs]
    fixed = all(isinstance(size, int) for size in window)
    return window if fixed and pool_fits_kernel(*window) else None
