"""Keeps eager PyTorch's values for `interpolate`, where torch's decompositions give others.

Eager kernels ignore a fractional scale factor for some sizes, in ways that differ between modes,
layouts, devices and the two directions, and round a nearest index in their own way. No formula
follows them all, so such a call is hidden from the compiler, and runs the eager kernels.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from stepgraph._compat.overloads import is_torch_op

_DECOMPOSED = re.compile(r"_?upsample_(nearest|nearest_exact|linear|bilinear|trilinear|bicubic)\dd")
_EXACT_RATIOS = [2.0**power for power in range(-5, 6)]


def is_interpolation(target: Any) -> bool:
    is_aten = is_torch_op(target) and target.namespace == "aten"
    return is_aten and bool(_DECOMPOSED.fullmatch(target.overloadpacket.__name__))


def interpolate_as_in_eager(target: Any, given: Mapping[str, Any]) -> Tensor:
    """`given` has all of the op's arguments by name, in order."""
    name, (x, *_) = target.overloadpacket.__name__, given.values()
    before, corners = x.shape[2:], given.get("align_corners")
    scales = given.get("scale_factors") or [given[n] for n in given if n.startswith("scales")]
    scales = scales or [None] * len(before)
    after = given["output_size"] or [
        size * int(scale) if scale == int(scale) else torch.sym_int(size * scale)
        for size, scale in zip(before, scales, strict=True)
    ]
    if all(map(_is_exact, before, after, scales, [corners is None] * len(before))):
        return target(*given.values())
    factors = [scale or 0.0 for scale in scales]
    return _resize(x, name, after, corners, factors, _is_channels_last(x))


def _is_exact(before: Any, after: Any, scale: float | None, nearest: bool) -> bool:
    if scale is None and not nearest:
        return True
    ratios = [r for r in _EXACT_RATIOS if scale in (None, r)] if nearest else [scale]
    fractions = (float(ratio).as_integer_ratio() for ratio in ratios if ratio)
    return any(statically_known_true(before * up == after * down) for up, down in fractions)


def _is_channels_last(x: Tensor) -> bool:
    return x.dim() > 3 and statically_known_true(x.stride(1) < x.stride(-1))


def _format(x: Tensor, channels_last: bool) -> torch.memory_format:
    if not channels_last:
        return torch.contiguous_format
    return torch.channels_last if x.dim() == 4 else torch.channels_last_3d


def _options(corners: bool | None, scales: Sequence[float]) -> list[Any]:
    return [*([] if corners is None else [corners]), *(scale or None for scale in scales)]


@torch.library.custom_op("stepgraph::eager_interpolate", mutates_args=())
def _resize(
    x: Tensor,
    name: str,
    size: Sequence[int],
    corners: bool | None,
    scales: Sequence[float],
    channels_last: bool,
) -> Tensor:
    """`name` is the ATen op, of either direction. A scale of 0 stands for none."""
    sizes = [x.shape[2:], [*x.shape[:2], *size]] if name.endswith("backward") else [size]
    result = getattr(torch.ops.aten, name).default(x, *sizes, *_options(corners, scales))
    return result.contiguous(memory_format=_format(x, channels_last))


@_resize.register_fake
def _resized(x: Tensor, name: str, size: Sequence[int], *rest: Any) -> Tensor:
    layout = _format(x, rest[-1])
    return torch.empty((*x.shape[:2], *size), dtype=x.dtype, device=x.device, memory_format=layout)


def _remember(ctx: Any, inputs: Any, output: Tensor) -> None:
    x, name, _, *options = inputs
    ctx.backward_call = f"{name}_backward", x.shape[2:], *options


def _gradient(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
    return _resize(cotangent, *ctx.backward_call), *[None] * 5


_resize.register_autograd(_gradient, setup_context=_remember)
