"""Checks a timed program at its full size, where `sg.compare`'s float64 copies would not fit.

Each contestant leaves its first loss and a sample of each clipped gradient, and so does eager
PyTorch, in fp32 and in the workload's precision. That needs a model without dropout.

The truth is fp32's. A deep model with random weights magnifies rounding errors, in some gradients
far more than in others, so each has its own bound, from the error that eager PyTorch makes in it.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

LOSS_TOLERANCE = 2e-3
_FLOOR, _CEILING, _HOPELESS = 0.01, 0.1, 0.3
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


@dataclass(frozen=True)
class Reference:
    exact: Sample
    rounded: Sample


def judge(found: Sample, reference: Reference) -> dict[str, object]:
    """`ok`, and a `report` of the gradient that comes closest to its bound."""
    exact = reference.exact
    if unshared := found.gradients.keys() ^ exact.gradients.keys():
        return {"ok": False, "report": f"only one side has a gradient for {min(unshared)}"}
    findings = []
    for name, truth in exact.gradients.items():
        of_eager = _errors(reference.rounded.gradients[name], truth).max()
        errors, bounds = _errors(found.gradients[name], truth), _bounds(of_eager)
        part = np.argmax(errors / bounds)
        findings.append((errors[part] / bounds[part], name, errors[part], of_eager, bounds[part]))
    share, name, error, of_eager, bound = max(findings)
    of_loss = abs(found.loss / exact.loss - 1)
    return {
        "ok": bool(of_loss <= LOSS_TOLERANCE and share <= 1),
        "report": f"against eager PyTorch in fp32: loss {of_loss:.1e}, {name} {error:.1%} "
        f"(eager's own {of_eager:.1%}, allowed {bound:.1%})",
    }


def _bounds(of_eager: float) -> np.ndarray:
    """Twice eager's error, up to the ceiling. The elements may pass that only where eager's own
    use two thirds of it. The norm never may, since rounding errors hardly change it."""
    usual = min(2 * of_eager + _FLOOR, _CEILING)
    return np.array([max(usual, min(1.5 * of_eager, _HOPELESS)), usual])


def _errors(found: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Of the elements and of the norm, relative to the expected ones."""
    errors = [
        np.linalg.norm(found[part] - expected[part]) / max(np.linalg.norm(expected[part]), 1e-30)
        for part in (slice(-1), slice(-1, None))
    ]
    return np.nan_to_num(errors, nan=np.inf)
