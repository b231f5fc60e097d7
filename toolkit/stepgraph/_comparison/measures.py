"""How far apart two runs are, and how far they may be.

No one tolerance separates bugs from bf16 rounding: harmless rewrites reach 5 times the baseline's
error, and a dropped bias only 1.7 times. So logic is tested in float64, and rounding by itself.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from stepgraph._ir.body import ASSIGNMENTS, Body
from stepgraph._ir.nodes import Role, info, is_computation, is_float, tensor_type
from stepgraph._ir.op import op_name
from stepgraph._ir.ordering import descendants

from .sides import Observation

LOGIC, ROUNDING, CLOSENESS = "logic", "rounding", "closeness"
OUTPUT, GRADIENT, STATE = "output", "gradient", "state"

_LOGIC_TOLERANCE = 1e-6
_ROUNDING_FACTOR = 10
_NOISE_FLOOR = 1e-3  # of a typical gradient element, for gradients that should be zero
_BRANCH_ALLOWANCE = 0.03  # one flipped ReLU or maximum changes a gradient by much more than eps
_BRANCHING_OPS = ("relu", "max", "min", "topk", "sort", "hardtanh", "hardswish", "clamp", "abs")
_FP32_EPS, _TF32_EPS = 2.0**-24, 2.0**-11


@dataclass(frozen=True)
class Finding:
    """One tensor in one run. `error` and `allowed` are L2 norms, relative to the reference's."""

    test: str
    stage: str
    name: str
    run: int
    error: float
    allowed: float
    rank: int = 0

    @property
    def ok(self) -> bool:
        return self.error <= self.allowed

    @property
    def severity(self) -> float:
        return self.error / self.allowed if self.allowed else math.inf if self.error else 0.0


@dataclass(frozen=True)
class Precision:
    """What rounding can be expected of a baseline."""

    eps: float
    branches: bool
    from_forward: frozenset[str]  # state that is computed from the forward's values

    @staticmethod
    def of(body: Body, device: torch.device) -> Precision:
        nodes = list(body.graph.nodes)
        dtypes = {tensor_type(node).dtype for node in nodes if is_float(node)}
        eps = max((torch.finfo(dtype).eps / 2 for dtype in dtypes), default=_FP32_EPS)
        forward = [n for n in nodes if is_computation(n) and info(n).role is Role.FORWARD]
        names = {op_name(node.target) for node in forward}
        cudnn = any(name.startswith(("conv", "lstm", "gru", "rnn")) for name in names)
        if device.type == "cuda" and (cudnn or torch.backends.cuda.matmul.fp32_precision == "tf32"):
            eps = max(eps, _TF32_EPS)
        tainted = descendants(forward)
        written = (item for table in ASSIGNMENTS for item in body.table(table).items())
        return Precision(
            eps,
            any(part in name for name in names for part in _BRANCHING_OPS),
            frozenset(name for name, node in written if node in tainted),
        )


def logic_findings(
    run: int, candidate: Observation, baseline: Observation, before: Mapping[str, Tensor]
) -> Iterator[Finding]:
    """Both ran in float64. A change of state is judged against its own size, not the state's."""
    floor = _typical(baseline.gradients) * _NOISE_FLOOR
    for stage, name, (found, expected) in _aligned(candidate, baseline):
        size = _norm(expected)
        if stage == STATE and name in before:
            size = _norm(expected.double() - before[name].double()) + 1e-6 * size
        size += floor * math.sqrt(expected.numel()) if stage == GRADIENT else 1e-9
        yield _finding(
            LOGIC, stage, name, run, _distance(found, expected), _LOGIC_TOLERANCE * size, size
        )


def rounding_findings(
    run: int,
    candidate: Observation,
    baseline: Observation,
    exact: Observation,
    precision: Precision,
) -> Iterator[Finding]:
    """The candidate may be 10 times as far from the float64 result as the baseline is."""
    floor = _typical(exact.gradients) * _NOISE_FLOOR
    for stage, name, (found, own, expected) in _aligned(candidate, baseline, exact):
        size, eps = _norm(expected), precision.eps
        if stage == STATE and name not in precision.from_forward:
            eps = _FP32_EPS
        size += floor * math.sqrt(expected.numel()) if stage == GRADIENT else 0
        # Where the baseline itself overflows, the candidate should do as the baseline does.
        if math.isinf(_distance(own, expected)):
            expected = own
        allowed = _ROUNDING_FACTOR * (_distance(own, expected) + eps * size)
        error = _distance(found, expected)
        if precision.branches and stage == GRADIENT:
            allowed += _BRANCH_ALLOWANCE * size
        if not expected.is_floating_point() and stage == OUTPUT and math.isfinite(error):
            # An argmax can flip on a rounding, so count the elements that differ.
            error, size = float((found != expected).sum()), float(expected.numel())
            allowed = _ROUNDING_FACTOR * (float((own != expected).sum()) + eps * size)
        yield _finding(ROUNDING, stage, name, run, error, allowed, size)


def closeness_findings(
    run: int, candidate: Observation, baseline: Observation, rtol: float
) -> Iterator[Finding]:
    floor = _typical(baseline.gradients) * 0.1
    for stage, name, (found, expected) in _aligned(candidate, baseline):
        size = _norm(expected) + (floor * math.sqrt(expected.numel()) if stage == GRADIENT else 0)
        yield _finding(CLOSENESS, stage, name, run, _distance(found, expected), rtol * size, size)


def _aligned(*sides: Observation) -> Iterator[tuple[str, str, list[Tensor]]]:
    """The tensors that all sides have. A scaled gradient that overflowed says nothing."""
    tables = {OUTPUT: [s.outputs for s in sides], GRADIENT: [s.gradients for s in sides]}
    if any((side.loss_scale or 0) > 1 and side.overflowed for side in sides):
        del tables[GRADIENT]
    tables[STATE] = [side.state for side in sides]
    for stage, found in tables.items():
        for name in found[-1]:
            if all(name in table for table in found):
                yield stage, name, [table[name] for table in found]


def _finding(
    test: str, stage: str, name: str, run: int, error: float, allowed: float, size: float
) -> Finding:
    return Finding(test, stage, name, run, error / (size or 1), allowed / (size or 1))


def _norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor.double().nan_to_num(0, 0, 0)))


def _distance(found: Tensor, expected: Tensor) -> float:
    """Infinite unless the shapes agree and the same elements are finite."""
    if found.shape != expected.shape or not torch.equal(found.isfinite(), expected.isfinite()):
        return math.inf
    return _norm(found.double() - expected.double())


def _typical(gradients: Mapping[str, Tensor]) -> float:
    """The root mean square of all their elements."""
    count = sum(gradient.numel() for gradient in gradients.values())
    return math.sqrt(sum(_norm(gradient) ** 2 for gradient in gradients.values()) / (count or 1))
