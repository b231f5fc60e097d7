from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch.fx import Node

from stepgraph.ir import (
    HALF_DTYPES,
    Draft,
    Pass,
    Phase,
    arguments,
    evaluate,
    info,
    op_name,
    operand,
    set_argument,
    tensor_type,
    uncast,
)
from stepgraph.passes._calls import explaining_calls

aten = torch.ops.aten
_CONVOLUTIONS = (aten.conv2d.default, aten.conv2d.padding, aten.conv_transpose2d.input)
_OF_ANY_RANK = (aten.conv1d.default, aten.conv2d.default, aten.conv3d.default)
_ALIGNMENT = 8  # elements, of the rows that tensor cores read
_ORDER = (0, 2, 3, 1)
_FOLDED_CHANNELS = 16
_EXACT_FACTORS = frozenset((1, 2, 4, 8))  # with others, eager PyTorch rounds the pixels' indices


@explaining_calls
@dataclass(frozen=True)
class ChannelsLast(Pass):
    """Lay out the inputs and weights of convolutions with channels last, as tensor cores read.

    A first layer of stride 2 over up to 4 channels would leave them mostly idle. It becomes one of
    stride 1 over 16 channels, which hold 2 x 2 pixels each. One whose windows do not overlap, as
    in a vision transformer, becomes a linear layer on the patches.

    Example:
        >>> convolution = sg.export(nn.Conv2d(8, 8, 3), {"input": torch.randn(2, 8, 6, 6)})
        >>> faster = convolution.apply(P.ChannelsLast())
    """

    phase: ClassVar[Phase] = Phase.FORWARD

    def rewrite(self, draft: Draft) -> None:
        count = draft.apply_rule(_OF_ANY_RANK, _as_linear).rewritten
        draft.apply_rule(aten.conv1d.default, _as_image)
        if count := count + draft.apply_rule(_CONVOLUTIONS, _lay_out).rewritten:
            draft.apply_rule(aten.upsample_nearest2d.vec, _repeat_pixels)
            draft.apply_rule(None, _undo_for_one_volume)
            draft.note(f"{count} convolutions")


def _as_linear(draft: Draft, node: Node) -> Node | None:
    """cuDNN pads each pixel's few channels, and then takes several times as long."""
    given = arguments(node)
    x, weight, emit = given["input"], given["weight"], draft.emit
    if len(tensor_type(x).shape) != len(tensor_type(weight).shape) or given["groups"] != 1:
        return None
    if not all(isinstance(n, int) for n in (*tensor_type(x).shape[1:], *tensor_type(weight).shape)):
        return None
    (channels, *window), counts = _fixed_sizes(weight, 1), _fixed_sizes(node, 2)
    rank, width = len(window), channels * math.prod(window)
    are_patches = _for_each(given["stride"], rank) == window and set(given["dilation"]) == {1}
    if not are_patches or any(given["padding"]) or width == channels or not channels % _ALIGNMENT:
        return None
    batch, grid = tensor_type(x).shape[0], list(zip(counts, window, strict=True))
    for dim, (count, size) in enumerate(grid, 2):
        if count * size != tensor_type(x).shape[dim]:
            x = emit(aten.slice.Tensor, x, dim, 0, count * size)
    x = emit(aten.reshape.default, x, [batch, channels, *(n for pair in grid for n in pair)])
    outer, inner = range(2, 2 + 2 * rank, 2), range(3, 2 + 2 * rank, 2)
    x = emit(aten.permute.default, x, [0, *outer, 1, *inner])
    rows = [
        emit(aten.reshape.default, x, [batch, *counts, width]),
        emit(aten.reshape.default, weight, [tensor_type(weight).shape[0], width]),
    ]
    if padding := -width % _ALIGNMENT:
        rows = [emit(aten.constant_pad_nd.default, each, [0, padding]) for each in rows]
    y = emit(aten.linear.default, *rows, given["bias"])
    return emit(aten.permute.default, y, [0, rank + 1, *range(1, rank + 1)])


def is_dense_1d(node: Node) -> bool:
    """Whether it is a 1-D convolution for tensor cores, whose result gets its channels last."""
    if node.target is not aten.conv1d.default:
        return False
    given, found = arguments(node), tensor_type(node)
    channels = tensor_type(given["weight"]).shape[:2]
    aligned = all(isinstance(n, int) and n % _ALIGNMENT == 0 for n in channels)
    return len(found.shape) == 3 and found.dtype in HALF_DTYPES and given["groups"] == 1 and aligned


def _as_image(draft: Draft, node: Node) -> Node | None:
    """torch has no channels-last form of 1-D data, so cuDNN would convert it around each call."""
    if not is_dense_1d(node):
        return None
    given = arguments(node)
    x, weight = (draft.emit(aten.unsqueeze.default, given[name], 2) for name in ("input", "weight"))
    options = [1, *given["stride"]], [0, *given["padding"]], [1, *given["dilation"]]
    y = draft.emit(aten.conv2d.default, x, weight, given["bias"], *options)
    return draft.emit(aten.squeeze.dim, y, 2)


def _repeat_pixels(draft: Draft, node: Node) -> Node | None:
    """Its gradient is then a plain sum, and not a scatter with atomics."""
    x, factors, emit = arguments(node)["input"], arguments(node)["scale_factors"], draft.emit
    if not factors or not _EXACT_FACTORS.issuperset(factors):
        return None
    (batch, channels, height, width), (down, across) = tensor_type(x).shape, map(int, factors)
    x = emit(aten.permute.default, x, list(_ORDER))
    x = emit(aten.reshape.default, x, [batch, height, 1, width, 1, channels])
    x = emit(aten.expand.default, x, [batch, height, down, width, across, channels])
    x = emit(aten.reshape.default, x, [batch, *tensor_type(node).shape[2:], channels])
    return emit(aten.permute.default, x, [0, 3, 1, 2])


def _undo_for_one_volume(draft: Draft, node: Node) -> bool:
    """A 3-D pool takes a batch of images for one volume, and then fails on channels last."""
    if "pool3d" not in op_name(node.target) or len(tensor_type(operand(node)).shape) != 4:
        return False
    node.update_arg(0, draft.emit(aten.contiguous.default, operand(node)))
    return True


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
    if node.target is aten.conv2d.default:
        _trim_window(draft, node)
    return True


def _trim_window(draft: Draft, node: Node) -> None:
    """Leave out a window's rim if it only ever covers padding, as on a small feature map."""
    given = arguments(node)
    weight = given["weight"]
    options = [_for_each(given[name]) for name in ("stride", "dilation", "padding")]
    shapes = [tensor_type(each).shape[2:] for each in (given["input"], weight, node)]
    axes: list[tuple[Any, ...]] = list(zip(*options, *shapes, strict=True))
    for dim, axis in enumerate(axes, 2):
        if not all(isinstance(n, int) for n in axis):
            continue
        stride, dilation, padding, size, window, count = axis
        # Of the first and of the last tap, how far each stays from the image.
        before = padding - (count - 1) * stride
        after = (window - 1) * dilation - padding - size + 1
        rim = min(-(-min(before, after) // dilation), padding // dilation, (window - 1) // 2)
        if rim > 0:
            weight = draft.emit(aten.slice.Tensor, weight, dim, rim, window - rim)
            options[2][dim - 2] -= rim * dilation
    if weight is not given["weight"]:
        weight = draft.emit(aten.contiguous.default, weight, memory_format=torch.channels_last)
        set_argument(node, "weight", weight)
        set_argument(node, "padding", options[2])


def _store_channels_last(draft: Draft, weight: Node) -> bool:
    """If the weight is state, keep it and its copies in that order, so that no step converts it."""
    variable = draft.body.variables.get(info(weight).name) if weight.op == "placeholder" else None
    if variable:
        master = variable.source or variable.name
        for name in (master, *draft.copies(master)):
            draft.update_variable(name, order=_ORDER)
    return variable is not None


def _for_each(values: list[Any], rank: int = 2) -> list[Any]:
    return list(values) * (rank // len(values))


def _is_narrow_stem(node: Node) -> bool:
    if node.target is not aten.conv2d.default:
        return False
    given = arguments(node)
    halves = _for_each(given["stride"]) == [2, 2] and _for_each(given["dilation"]) == [1, 1]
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
    for n, k, out, before in zip(size, window, result, _for_each(given["padding"]), strict=True):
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
