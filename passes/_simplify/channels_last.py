from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch.fx import Node

from stepgraph.ir import (
    Draft,
    Pass,
    Phase,
    arguments,
    evaluate,
    info,
    set_argument,
    tensor_type,
    uncast,
)
from stepgraph.passes._calls import explaining_calls

aten = torch.ops.aten
_CONVOLUTIONS = (aten.conv2d.default, aten.conv2d.padding, aten.conv_transpose2d.input)
_ORDER = (0, 2, 3, 1)
_FOLDED_CHANNELS = 16


@explaining_calls
@dataclass(frozen=True)
class ChannelsLast(Pass):
    """Lay out the inputs and weights of 2-D convolutions with channels last, as tensor cores read.

    A first layer of stride 2 over up to 4 channels would leave them mostly idle. It becomes one of
    stride 1 over 16 channels, which hold 2 x 2 pixels each.

    Example:
        >>> convolution = sg.export(nn.Conv2d(8, 8, 3), {"input": torch.randn(2, 8, 6, 6)})
        >>> faster = convolution.apply(P.ChannelsLast())
    """

    phase: ClassVar[Phase] = Phase.FORWARD

    def rewrite(self, draft: Draft) -> None:
        if count := draft.apply_rule(_CONVOLUTIONS, _lay_out).rewritten:
            draft.note(f"{count} convolutions")


def _lay_out(draft: Draft, node: Node) -> bool:
    if len(tensor_type(node).shape) != 4:
        return False
    if _is_narrow_stem(node):
        _fold_pixels(draft, node)
    for name in ("input", "weight"):
        source = arguments(node)[name]
        if name == "input" or not _store_channels_last(draft, uncast(source)):
            last = draft.emit(aten.contiguous.default, source, memory_format=torch.channels_last)
            set_argument(node, name, last)
    return True


def _store_channels_last(draft: Draft, weight: Node) -> bool:
    """If the weight is state, keep it and its copies in that order, so that no step converts it."""
    variable = draft.body.variables.get(info(weight).name) if weight.op == "placeholder" else None
    if variable:
        master = variable.source or variable.name
        for name in (master, *draft.copies(master)):
            draft.update_variable(name, order=_ORDER)
    return variable is not None


def _pair(values: list[Any]) -> list[Any]:
    return list(values) * (2 // len(values))


def _is_narrow_stem(node: Node) -> bool:
    if node.target is not aten.conv2d.default:
        return False
    given = arguments(node)
    halves = _pair(given["stride"]) == [2, 2] and _pair(given["dilation"]) == [1, 1]
    sizes = (*tensor_type(given["input"]).shape[1:], *tensor_type(given["weight"]).shape)
    if not all(isinstance(size, int) for size in (*sizes, *given["padding"])):
        return False
    return (
        halves
        and given["groups"] == 1
        and 4 * _fixed_sizes(given["input"], 1)[0] <= _FOLDED_CHANNELS
    )


def _fixed_sizes(node: Node, first: int) -> list[int]:
    return [evaluate(size, {}) for size in tensor_type(node).shape[first:]]


def _fold_pixels(draft: Draft, node: Node) -> None:
    given = arguments(node)
    channels, *size = _fixed_sizes(given["input"], 1)
    window, result = _fixed_sizes(given["weight"], 2), _fixed_sizes(node, 2)
    image_padding: list[Any] = []
    for n, k, out, before in zip(size, window, result, _pair(given["padding"]), strict=True):
        covered = 2 * (out - 1) + k + k % 2
        image_padding = [before, covered - n - before, *image_padding]
    paddings = {"input": image_padding, "weight": [0, window[1] % 2, 0, window[0] % 2]}
    for name, padding in paddings.items():
        padded = draft.emit(aten.constant_pad_nd.default, given[name], padding)
        folded = draft.emit(aten.pixel_unshuffle.default, padded, 2)
        more_channels = [0, 0, 0, 0, 0, _FOLDED_CHANNELS - 4 * channels]
        set_argument(node, name, draft.emit(aten.constant_pad_nd.default, folded, more_channels))
    set_argument(node, "stride", [1, 1])
    set_argument(node, "padding", [0, 0])
