"""Sample inputs of the fused group norm."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from stepgraph._ops.kernels import TRITON_KERNEL
from stepgraph._ops.linear import ACTIVATIONS
from stepgraph._ops.samples import Sample, randn, samples

from . import fused_group_norm


def _stock(
    x: Tensor,
    offset: Tensor | None,
    weight: Tensor | None,
    shift: Tensor | None,
    groups: int,
    eps: float,
    activation: str | None,
) -> Tensor:
    grouped = (x if offset is None else x + offset[..., None, None]).reshape(len(x), groups, -1)
    variance, mean = torch.var_mean(grouped, 2, correction=0, keepdim=True)
    y = ((grouped - mean) / (variance + eps).sqrt()).reshape(x.shape)
    y = y if weight is None else y * weight[..., None, None]
    y = y if shift is None else y + shift[..., None, None]
    return ACTIVATIONS[activation](y) if activation else y


@samples(fused_group_norm, reference=_stock, served_by=TRITON_KERNEL)
def _offsets_and_activations(dtype: torch.dtype, large: bool) -> Iterator[Sample]:
    batch, height = (37, 67) if large else (2, 5)
    # The vectors are the offset, weight and shift: of each channel, of each image, or absent.
    for width, channels, groups, vectors, activation in [
        (13, 160, 32, "icc", "silu"),
        (1, 384, 32, "ccc", None),
        (61, 21, 3, "cii", "gelu"),  # several blocks share these pixels
        (13, 8, 8, "---", None),
    ]:
        x = (randn(dtype, batch, height, width, channels) + 5).permute(0, 3, 1, 2)
        shapes = {"c": [channels], "i": [batch, channels]}
        given = [torch.randn(shapes[kind]) if kind in shapes else None for kind in vectors]
        options = {"groups": groups, "eps": 1e-3, "activation": activation, "dtype": dtype}
        yield Sample(x if activation else x.contiguous(), *given, **options)
