"""cuDNN's attention forward, with the statistics that `scaled_dot_product_attention` hides."""

from __future__ import annotations

import torch
from torch import Tensor


def attend_with_log_sums(
    query: Tensor, key: Tensor, value: Tensor, is_causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    """The result, laid out as the query, and the logarithm of each softmax's denominator."""
    out, log_sums, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(
        query, key, value, None, True, is_causal=is_causal, scale=scale
    )
    return out, log_sums.view(query.shape[:3])
