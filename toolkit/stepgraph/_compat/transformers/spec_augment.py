"""SpecAugment's masks for the speech models of transformers, which draw them with NumPy."""

from __future__ import annotations

import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stepgraph._compat.patches import Patches

_NAME = "_compute_mask_indices"  # each model's file has a copy


def draw_with_torch(patches: Patches, model: nn.Module) -> None:
    files = {kind.__module__ for module in model.modules() for kind in type(module).__mro__}
    for file in files:
        if file.startswith("transformers.") and _NAME in vars(sys.modules[file]):
            patches.wrap(sys.modules[file], _NAME, lambda _, *args, **kw: spans(*args, **kw))


def spans(
    shape: tuple[Any, Any],
    mask_prob: float,
    mask_length: int,
    attention_mask: Tensor | None = None,
    min_masks: int = 0,
) -> Tensor:
    """Flags for spans that start at distinct places. The distribution is that of transformers."""
    rows, length = shape
    if not 1 <= mask_length <= length:
        raise ValueError(f"a span of {mask_length} does not fit a sequence of {length}")
    whole = torch.full((rows, 1), length, device="cpu")
    lengths = whole if attention_mask is None else attention_mask.sum(1, keepdim=True).cpu()
    rounding, places = torch.rand((), device="cpu"), torch.arange(length, device="cpu")

    def count(lengths: Tensor) -> Tensor:
        wanted = (mask_prob * lengths / mask_length + rounding).long().clamp(min=min_masks)
        return wanted.minimum(whole // mask_length).minimum(lengths - mask_length + 1).clamp(min=0)

    keys = torch.rand(rows, length, device="cpu") + (places > lengths - mask_length)
    starts = keys.argsort(1).argsort(1) < count(lengths)
    # A row without a span of its own has its last place masked, which is mostly padding.
    starts |= (places == length - 1) & (count(lengths) == 0) & (count(whole) > 0)
    begun = starts.cumsum(1)
    return begun > F.pad(begun, (mask_length, 0))[:, :length]
