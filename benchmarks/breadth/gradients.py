"""Judges each of a program's gradients against eager PyTorch's in fp32.

No fixed tolerance serves in bf16, where rounding moves one gradient by 0.3% and another by 30%. So
eager also runs under autocast, several times, and a program may be off by a small multiple of what
that is. Where this would let an error of a quarter through, the same passes must also agree in
fp32, where the margin is measured in the same way.
"""

from __future__ import annotations

import math
import statistics
from dataclasses import dataclass

import torch
from torch import Tensor

from .architectures import Batch, Case

BLUNT = 0.25
_MULTIPLE = 3
_ROUNDING = {"bf16": 2**-9, "fp32": 2**-20}  # by which the weights move between the draws
_SLACK = {"bf16": 0.02, "fp32": 0.002}
LOSS = "the loss"

Gradients = dict[str, Tensor]


@dataclass(frozen=True)
class Verdict:
    worst: str  # the tensor that uses most of its tolerance
    error: float  # its own, and its tolerance, as parts of its norm
    tolerance: float
    median_tolerance: float
    blunt: int  # how many tensors have a tolerance above BLUNT

    @property
    def ok(self) -> bool:
        return self.error <= self.tolerance


def eager(case: Case, batch: Batch, precision: str = "fp32", jitter: float = 0) -> Gradients:
    """The loss and all gradients. The model stays as it was."""
    model, device = case.model, next(iter(batch.values())).device
    tensors = [*model.parameters(), *model.buffers()]
    kept = [tensor.detach().clone() for tensor in tensors]
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    with torch.no_grad():
        for parameter in trained.values() if jitter else ():
            parameter.addcmul_(parameter, torch.randn_like(parameter), value=jitter)
    try:
        with torch.autocast(device.type, torch.bfloat16, enabled=precision == "bf16"):
            loss = case.loss(model, **batch)
        found = torch.autograd.grad(loss, list(trained.values()), materialize_grads=True)
    finally:
        with torch.no_grad():
            torch._foreach_copy_(tensors, kept)
    return {LOSS: loss.detach().float(), **dict(zip(trained, found, strict=True))}


def _norms(tensors: Gradients) -> dict[str, float]:
    norms = torch.stack([x.norm() for x in tensors.values()]).nan_to_num(math.inf)
    return dict(zip(tensors, norms.tolist(), strict=True))


def distances(found: Gradients, expected: Gradients) -> dict[str, float]:
    return _norms({name: found[name].to(x.device) - x for name, x in expected.items()})


def rounding_errors(
    case: Case, batch: Batch, exact: Gradients, precision: str, count: int = 4
) -> dict[str, float]:
    """How far rounding alone takes each of eager's gradients."""

    def draw(precision: str, jitter: float) -> list[dict[str, float]]:
        return [distances(eager(case, batch, precision, jitter), exact) for _ in range(count)]

    try:
        errors = draw(precision, _ROUNDING[precision])
    except RuntimeError:  # some models fail under autocast
        errors = draw("fp32", 2 * _ROUNDING[precision])
    return {name: max(each[name] for each in errors) for name in exact}


def judge(
    found: Gradients, exact: Gradients, roundings: dict[str, dict[str, float]], precision: str
) -> Verdict:
    rounding, coarse = roundings[precision], roundings["bf16"]
    norms = _norms(exact)
    sizes = {name: math.sqrt(x.numel()) for name, x in exact.items()}
    typical = statistics.median([norms[n] / sizes[n] for n in exact if norms[n]] or [1.0])
    errors, tolerances = distances(found, exact), {}
    for name in exact:
        # Some are zero but for rounding, as that of a bias before a batch norm is.
        vanishes = norms[name] < 1e-3 * typical * sizes[name] and coarse[name] > norms[name] / 2
        scale = typical * sizes[name] if vanishes else norms[name] or typical
        errors[name] /= scale
        tolerances[name] = _MULTIPLE * rounding[name] / scale + _SLACK[precision]
    worst = max(exact, key=lambda name: errors[name] / tolerances[name])
    median = statistics.median(tolerances[name] for name in exact if norms[name] or name == LOSS)
    blunt = sum(not tolerance <= BLUNT for tolerance in tolerances.values())
    return Verdict(worst, errors[worst], tolerances[worst], median, blunt)
