"""One view of the arguments of both attention ops, for their definition and implementations."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from stepgraph._ir.types import HALF_DTYPES

WIDEST = 256
MOST_MASK_TERMS = 32  # kMostMaskTerms in csrc/attention/attention.h
DROPOUT_LEVELS = 2**16
MOST_DROPOUT = 63488 / DROPOUT_LEVELS
# A score that is this low has no weight beside any that has not itself overflowed in the making.
FORBIDDING = -1e30


@dataclass(frozen=True)
class Call:
    # Query, key and value, or one matrix `[batch, positions, columns]` that holds them all.
    sources: Sequence[Tensor]
    heads: int
    key_heads: int
    mask: Tensor | None
    dropout_p: float
    is_causal: bool
    scale: float | None
    ranges: Tensor | None
    labels: Tensor | None
    bias: Tensor | None
    fill: float | None
    fill_replaces: str
    softcap: float | None
    sinks: Tensor | None
    rows: Sequence[Tensor] | None = None
    included_bias: Tensor | None = None

    @staticmethod
    def of(context: Any = None, **arguments: Any) -> Call:
        if "packed" in arguments:
            return Call([arguments.pop("packed")], **arguments)
        query, key, value = (arguments.pop(name) for name in ("query", "key", "value"))
        return Call([query, key, value], query.shape[-3], key.shape[-3], **arguments)

    def parts(self) -> list[Tensor]:
        """Query, key and value."""
        if len(self.sources) == 3:
            return list(self.sources)
        (packed,), counts = self.sources, [self.heads, self.key_heads, self.key_heads]
        width = packed.shape[2] // sum(counts)
        parts = packed.split([count * width for count in counts], 2)
        return [x.unflatten(2, (-1, width)).transpose(1, 2) for x in parts]

    @property
    def is_masked(self) -> bool:
        """Whether more than causality forbids keys."""
        return self.mask is not None or self.ranges is not None

    @property
    def finite_fill(self) -> float | None:
        return self.fill if self.is_masked or self.is_causal else None

    @property
    def changes_scores(self) -> bool:
        changes = self.bias, self.finite_fill, self.softcap, self.sinks
        return any(change is not None for change in changes)

    def repeated_bias(self) -> Tensor | None:
        """The bias, so that it broadcasts to the scores."""
        bias, batches = self.bias, self.sources[0].shape[0]
        if bias is None or bias.dim() < 4 or bias.shape[0] in (batches, 1):
            return bias
        return bias.repeat(batches // bias.shape[0], 1, 1, 1)

    def check(self) -> None:
        """The kernels trust these, and a program may come from a file."""
        query, key, _ = self.parts()
        scores = *query.shape[:-1], key.shape[-2]
        ranges, labels = self.ranges, self.labels
        fits = [
            self.included_bias is None or self.included_bias.shape == self.sources[0].shape[-1:],
            self.mask is None or _broadcasts(self.mask.shape, scores),
            self.bias is None or _repeats(self.bias.shape, scores),
            self.sinks is None or self.sinks.shape == (self.heads,),
            self.fill_replaces in ("", "product", "bias", "both"),
            self.softcap is None or self.softcap > 0,
            (ranges is None) == (labels is None),
        ]
        if ranges is not None and labels is not None:
            fits += [
                self.mask is None and ranges.dtype == labels.dtype == torch.int64,
                labels.dim() == 5 and labels.shape[:2].numel() > 0,
                _broadcasts(labels.shape[2:4], scores[:2]) and labels.shape[-1] == scores[-1],
                ranges.shape == (*labels.shape[:2], 2, *labels.shape[2:4], scores[-2]),
            ]
        if self.rows is not None:
            fits += [
                [(x.dim(), x.dtype) for x in self.rows] == [(2, torch.int64)] * 2,
                scores[0] == 1 and ranges is not None and self.bias is None and self.fill is None,
            ]
        if not all(fits):
            raise ValueError("its operands do not fit together")


def _broadcasts(shape: Sequence[int], to: Sequence[int]) -> bool:
    ends = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(size == whole or size == 1 for size, whole in ends)


def _repeats(shape: Sequence[int], to: Sequence[int]) -> bool:
    if len(shape) == len(to) == 4 and shape[0] and to[0] % shape[0] == 0:
        return _broadcasts(shape[1:], to[1:])
    return _broadcasts(shape, to)


def unsupported_heads(heads: Sequence[Any], dropout_p: float, scale: float | None) -> str:
    """Why no kernel of ours takes these tensors, or tensors of these types; empty if one does."""
    query, key, value = shapes = [tuple(x.shape) for x in heads]
    if any(x.dtype != heads[0].dtype or x.dtype not in HALF_DTYPES for x in heads):
        return "it is not in half precision"
    if any(len(shape) != 4 for shape in shapes):
        return "its operands do not have 4 dimensions"
    if not all(isinstance(size, int) and size for shape in shapes for size in shape[1::2]):
        return "the number or width of its heads varies"
    if key[:3] != value[:3] or query[::3] != key[::3] or query[1] % key[1]:
        return "query, key and value differ in shape"
    if odd := [width for width in (query[3], value[3]) if width % 8 or width > WIDEST]:
        return f"the heads' width, {odd[0]}, is not a multiple of 8 up to {WIDEST}"
    if not 0 <= dropout_p <= MOST_DROPOUT:
        return f"its dropout is above {MOST_DROPOUT}"
    if not (scale is None or scale > 0):
        return "its scale is not positive"
    return ""
