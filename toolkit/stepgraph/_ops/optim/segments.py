"""The device-side table through which one kernel launch reaches many tensors."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from stepgraph._ir.context import Context
from stepgraph._ops.kernels import DTYPE_CODES, address, extension, stream

from .bucket import Span

# Beside buffers in fp32, the kernels read gradients in half precision and scalars in float64.
FLOATS = (*DTYPE_CODES, torch.float64)


def why_no_kernel(context: Context, *buffers: str) -> str:
    others = {context.buffers[buffer].dtype for buffer in buffers} - {torch.float32}
    return f"no kernel for {others.pop()}" if others else ""


class SegmentTable:
    """Wraps `Table` of csrc/optim/segments.cuh, and owns its memory."""

    def __init__(self, segments: Sequence[Any], device: torch.device) -> None:
        self._device = device
        self.native = extension().Table(segments)
        image = torch.frombuffer(bytearray(self.native.image()), dtype=torch.uint8)
        self._memory = image.to(device)
        self.native.place(self._memory.data_ptr())

    def point_at(self, gradients: Sequence[Span]) -> None:
        """Gradients lie elsewhere in every run; the addresses travel as launch arguments."""
        self.native.set_gradients([span.address for span in gradients], stream(self._device))

    def squared_norm(self, factor: Tensor | None) -> Tensor:
        """Partial sums, in float64, of the squares of the counted gradients times `factor`."""
        partials = torch.empty(extension().NORM_PARTIALS, dtype=torch.float64, device=self._device)
        self.native.squared_norm(address(factor), address(partials), stream(self._device))
        return partials

    def gather(self, flat: Tensor, factor: Tensor | None, *, add: bool) -> None:
        """Write, or add, each gradient times `factor` at its offset in `flat`."""
        torch.autograd.graph.increment_version(flat)
        self.native.gather(address(flat), address(factor), add, stream(self._device))


def table_for(
    context: Context,
    key: Hashable,
    gradients: Sequence[Span],
    fields: Callable[[], Iterable[dict[str, Any]]],
) -> SegmentTable:
    """The table `key`, pointing at `gradients`. `fields` describes its segments the first time."""
    key = (key, tuple(span.base.dtype for span in gradients))
    if key not in context.scratch:
        segments = [
            extension().Segment(
                count=span.count, gradient_type=DTYPE_CODES[span.base.dtype], **more
            )
            for span, more in zip(gradients, fields(), strict=True)
        ]
        context.scratch[key] = SegmentTable(segments, context.device)
    table: SegmentTable = context.scratch[key]
    table.point_at(gradients)
    return table
