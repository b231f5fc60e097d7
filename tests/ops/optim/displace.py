"""Passes that leave gradients where a backward can leave them, but a feed never does."""

from dataclasses import dataclass

import torch

import stepgraph as sg
from stepgraph._ir.builtin import cast

aten = torch.ops.aten


@dataclass(frozen=True)
class Misalign(sg.Pass):
    """Each gradient becomes a view in `dtype`, `offset` elements into a buffer of NaN."""

    offset: int
    dtype: torch.dtype = torch.float32

    defining = True
    phase = sg.Phase.GRADIENT

    def rewrite(self, draft):
        for name, gradient in draft.gradients.items():
            shape, count = draft.type_of(gradient).shape, draft.type_of(gradient).numel()
            flat = draft.emit(aten.reshape.default, draft.emit(cast, gradient, self.dtype), [count])
            padded = draft.emit(aten.constant_pad_nd.default, flat, [self.offset, 1], torch.nan)
            inside = draft.emit(aten.narrow.default, padded, 0, self.offset, count)
            view = draft.emit(aten.view.default, inside, list(shape))
            draft.gradients[name] = draft.emit(cast, view, torch.float32)


@dataclass(frozen=True)
class ColumnMajor(sg.Pass):
    """Each gradient, a matrix, keeps its values but lies column by column."""

    defining = True
    phase = sg.Phase.GRADIENT

    def rewrite(self, draft):
        for name, gradient in draft.gradients.items():
            turned = draft.emit(aten.t.default, gradient)
            dense = draft.emit(aten.clone.default, turned, memory_format=torch.contiguous_format)
            draft.gradients[name] = draft.emit(aten.t.default, dense)
