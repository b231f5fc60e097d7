"""Checks a timed program at its full size, where `sg.compare`'s float64 copies would not fit.

Each contestant leaves its first loss and a sample of each clipped gradient, and so does eager
PyTorch. That needs a model without dropout.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

# Two correct steps in bf16 lie about a third of these apart.
LOSS_TOLERANCE, GRADIENT_TOLERANCE = 2e-3, 0.1
_SAMPLED = 4096


@dataclass(frozen=True)
class Sample:
    loss: float
    gradients: dict[str, np.ndarray]

    @staticmethod
    def of(loss: Tensor, gradients: Iterable[tuple[str, Tensor]]) -> Sample:
        def some(gradient: Tensor) -> np.ndarray:
            """Elements from all over it, and its norm, which shows an error in the others."""
            chooser = torch.Generator().manual_seed(0)
            places = torch.randint(gradient.numel(), (_SAMPLED,), generator=chooser)
            elements = gradient.flatten()[places.to(gradient.device)].float()
            norm = torch.linalg.vector_norm(gradient, dtype=torch.float32)
            return torch.cat([elements, norm[None]]).cpu().numpy()

        return Sample(loss.item(), {name: some(gradient) for name, gradient in gradients})


def judge(found: Sample, eager: Sample) -> dict[str, object]:
    """`ok`, and a `report` of the largest errors."""
    if unshared := found.gradients.keys() ^ eager.gradients.keys():
        return {"ok": False, "report": f"only one side has a gradient for {min(unshared)}"}
    errors = {name: _error(found.gradients[name], g) for name, g in eager.gradients.items()}
    worst, of_loss = max(errors, key=errors.__getitem__), abs(found.loss / eager.loss - 1)
    return {
        "ok": bool(of_loss <= LOSS_TOLERANCE and errors[worst] <= GRADIENT_TOLERANCE),
        "report": f"against eager PyTorch: loss {of_loss:.1e}, {worst} {errors[worst]:.1e}",
    }


def _error(found: np.ndarray, expected: np.ndarray) -> float:
    """Of the elements or of the norm, whichever is larger, relative to the expected one."""
    parts = slice(-1), slice(-1, None)
    errors = [
        np.linalg.norm(found[part] - expected[part]) / max(np.linalg.norm(expected[part]), 1e-30)
        for part in parts
    ]
    return float(np.nan_to_num(errors, nan=np.inf).max())
