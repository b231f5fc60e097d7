"""Layers of torch's that compute something else for real than they do while traced."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


def transformer_encoder(
    forward: Callable[..., Tensor],
    encoder: nn.TransformerEncoder,
    src: Tensor,
    mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """Where it needs no gradients, it drops the padding, and returns zeros in those positions.

    It does so only if all rows are padded on the right, or if it is told not to look.
    """
    padding = src_key_padding_mask
    if padding is None or mask is not None or not _drops_padding(encoder, src):
        return forward(encoder, src, mask, padding, *args, **kwargs)
    padded = padding if padding.dtype == torch.bool else padding != 0
    dropped = torch.arange(src.shape[1]) >= (~padded).sum(1, keepdim=True)
    if getattr(encoder, "mask_check", True):
        dropped = padded & (dropped == padded).all()
        padding = padding.masked_fill(dropped, True if padding is padded else -torch.inf)
    else:
        padding = dropped
    norm, encoder.norm = encoder.norm, None
    try:
        output = forward(encoder, src, None, padding, *args, **kwargs)
    finally:
        encoder.norm = norm
    output = output.masked_fill(dropped.unsqueeze(2), 0)
    return output if norm is None else norm(output)


def _drops_padding(encoder: nn.TransformerEncoder, src: Tensor) -> bool:
    first = encoder.layers[0]
    tracked = torch.is_grad_enabled() and any(x.requires_grad for x in (src, *first.parameters()))
    is_on = torch.backends.mha.get_fastpath_enabled() and vars(encoder).get("use_nested_tensor")
    return bool(is_on) and src.dim() == 3 and not (first.training or tracked)
