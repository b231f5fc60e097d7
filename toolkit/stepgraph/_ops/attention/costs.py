"""What the attention kernels take in time and memory, for the memory plan and its estimate."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from stepgraph._lowering.memory import scratch

from . import cuda, hopper
from .launch import Settings


@register_flop_formula(torch.ops.stepgraph.attention_forward, get_raw=True)
def _flops(sources: Sequence[Tensor], *rest: Any, out_val: Sequence[Tensor]) -> int:
    """A mask is taken to hide half of the scores, as causality does."""
    is_masked = rest[3] is not None or Settings(*rest[6:]).is_causal
    return 4 * out_val[0].numel() * sources[-1].shape[2] // (2 if is_masked else 1)


@scratch(torch.ops.stepgraph.attention_backward.default)
def _backward(
    sources: Sequence[Tensor], out: Tensor, statistics: Tensor, biased: bool, **rest: Any
) -> int:
    """Each block's own gradients of the keys that heads share, and that of every score."""
    shared = list(rest.values())[2:]  # after the cotangent and `summed`
    given = cuda._operands(sources, out, statistics, *shared)
    splits, scores = cuda._splits(given), out.shape[:3].numel() * given.key.shape[2]
    parts = splits * (given.key.nbytes + given.value.nbytes) if splits > 1 else 0
    relay = 4 * hopper.relay_words(given)
    return 2 * statistics.nbytes + relay + parts + biased * scores * out.element_size()
