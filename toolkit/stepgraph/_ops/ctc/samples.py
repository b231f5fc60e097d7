"""Sample inputs of the CTC loss."""

from __future__ import annotations

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from stepgraph._ops.kernels import TRITON_KERNEL
from stepgraph._ops.samples import Sample, randn, samples

from . import ctc_losses


def _stock(
    log_probs: Tensor, targets: Tensor, frames: Tensor, lengths: Tensor, blank: int
) -> Tensor:
    return F.ctc_loss(log_probs, targets, frames, lengths, blank, "none", zero_infinity=True)


@samples(ctc_losses, reference=_stock, served_by=TRITON_KERNEL)
def _texts(dtype: torch.dtype, large: bool) -> Iterator[Sample]:
    time, labels = (300, 90) if large else (9, 4)
    # A full row, an empty text, a short row, and a text that is too long for its frames.
    frames, lengths = torch.tensor([time, 3, 7, 2]), torch.tensor([labels, 0, 3, 3])
    for blank in (0, 3):
        targets = torch.randint(3, (4, labels)) + (blank == 0)
        yield Sample(randn(dtype, time, 4, 4).log_softmax(2), targets, frames, lengths, blank, True)
