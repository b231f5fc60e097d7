"""How far apart the sides' tensors may be.

No one tolerance separates bugs from bf16 rounding: harmless rewrites reach 5 times the baseline's
error, and a dropped bias only 1.7 times. So logic is tested in float64, and rounding by itself.
"""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch.fx import Node

from stepgraph._ir.body import ASSIGNMENTS, Body, Table
from stepgraph._ir.nodes import Role, info, is_computation, is_float, items, tensor_type
from stepgraph._ir.op import Op, op_name
from stepgraph._ir.ordering import descendants
from stepgraph._ir.types import HALF_DTYPES

from .measures import UNMASKED, Sample, Stage

_FP32_EPS, _TF32_EPS = 2.0**-24, 2.0**-11
_LOGIC_TOLERANCE = 1e-6
_ROUNDING_FACTOR = 10
_BRANCH_ALLOWANCE = 0.03
# Words in ATen ops' names. One rounding can flip a kink's gradient, and a jump's value too.
_KINKS = {
    "relu", "relu6", "prelu", "rrelu", "threshold", "hardtanh", "hardswish", "hardsigmoid", "selu",
    "clamp", "clip", "abs", "l1", "max", "min", "amax", "amin", "maximum", "minimum", "median",
}  # fmt: skip
_JUMPS = {
    "topk", "sort", "argsort", "argmax", "argmin", "round", "floor", "ceil", "trunc", "sign",
    "gt", "ge", "lt", "le", "eq", "ne", "bucketize", "searchsorted",
}  # fmt: skip


@dataclass(frozen=True)
class Finding:
    """One tensor in one run. `error` and `allowed` are L2 norms, relative to the reference's."""

    test: str
    stage: Stage
    name: str
    run: int  # from 1; 0 is the start
    error: float
    allowed: float
    rank: int = 0
    flipped: bool = False  # beyond `allowed`, but put down to a branch that went the other way

    @property
    def ok(self) -> bool:
        return self.error <= self.allowed or self.flipped

    @property
    def severity(self) -> float:
        return self.error / self.allowed if self.allowed else math.inf if self.error else 0.0


class Test:
    name: ClassVar[str]

    def judge(self, samples: Sequence[Sample]) -> list[Finding]:
        raise NotImplementedError

    def has_failed(self, samples: Sequence[Sample]) -> bool:
        """Whether one run's samples fail, whatever later runs show."""
        return not all(finding.ok for finding in self.judge(samples))

    def allowed_inside(self, own_error: float, size: float) -> float:
        """For an intermediate value, in the search for the first that diverges."""
        raise NotImplementedError

    def _floor(self, size: float, typical: float) -> float:
        """What is added to a gradient's size, since one that should be zero is all noise.

        `typical` is the size of as many elements of all the gradients, on average.
        """
        return 1e-3 * typical

    def _sizes(self, samples: Sequence[Sample]) -> list[float]:
        typical = _typical_sizes([s for s in samples if s.stage is Stage.GRADIENT])
        return [s.size + (self._floor(s.size, typical[s]) if s in typical else 0) for s in samples]

    def _finding(self, sample: Sample, allowed: float, size: float) -> Finding:
        unit = size or 1
        place = sample.stage, sample.name, sample.run
        return Finding(self.name, *place, sample.error / unit, allowed / unit)


@dataclass(frozen=True)
class Logic(Test):
    """Both ran in float64. State is judged by how much the run changed it, not by its size."""

    statistics: Collection[str]  # the state that the forward writes

    name: ClassVar[str] = "logic"

    def judge(self, samples: Sequence[Sample]) -> list[Finding]:
        findings, typical = [], _typical_statistics(samples, self.statistics)
        for sample, size in zip(samples, self._sizes(samples), strict=True):
            if sample.stage.is_state:
                size = sample.change + 1e-6 * max(size, typical.get(sample, 0)) + 1e-12
            else:
                size += 1e-7  # for a difference of equal things
            findings.append(self._finding(sample, _LOGIC_TOLERANCE * size, size))
        return findings

    def allowed_inside(self, own_error: float, size: float) -> float:
        return 0.1 * _LOGIC_TOLERANCE * size + 1e-13


@dataclass(frozen=True)
class Closeness(Test):
    """Each tensor lies within `rtol` of the baseline's, and so does each parameter's update."""

    rtol: float
    parameters: Collection[str]
    statistics: Collection[str]

    name: ClassVar[str] = "closeness"

    def judge(self, samples: Sequence[Sample]) -> list[Finding]:
        findings, typical = [], _typical_statistics(samples, self.statistics)
        for sample, size in zip(samples, self._sizes(samples), strict=True):
            size = max(size, 1e-2 * typical.get(sample, 0))
            allowed = self.rtol * size
            if sample.stage.is_state and sample.change and sample.name in self.parameters:
                allowed = min(
                    allowed, self.rtol * sample.change + _ROUNDING_FACTOR * _FP32_EPS * size
                )
            findings.append(self._finding(sample, allowed, size))
        return findings

    def allowed_inside(self, own_error: float, size: float) -> float:
        return self.rtol * size

    def _floor(self, size: float, typical: float) -> float:
        return 0.1 * typical


class Rounding(Test):
    """The candidate may be 10 times as far from the float64 result as the baseline is."""

    name = "rounding"

    def __init__(self, baseline: Body, device: torch.device) -> None:
        nodes = list(baseline.graph.nodes)
        dtypes = {tensor_type(node).dtype for node in nodes if is_float(node)}
        self._eps = max((torch.finfo(dtype).eps / 2 for dtype in dtypes), default=_FP32_EPS)
        forward = [n for n in nodes if is_computation(n) and info(n).role is Role.FORWARD]
        cudnn = any(op_name(n.target).startswith(("conv", "lstm", "gru", "rnn")) for n in forward)
        if device.type == "cuda" and (cudnn or torch.backends.cuda.matmul.fp32_precision == "tf32"):
            self._eps = max(self._eps, _TF32_EPS)
        parameters = baseline.parameters()
        weights = (node for name, node in baseline.placeholders().items() if name in parameters)
        halves = (n for n in forward if is_float(n) and tensor_type(n).dtype in HALF_DTYPES)
        rounded = descendants([*weights, *halves]).intersection(forward)
        jumps = [node for node in rounded if _jumps(node)]
        self._statistics = set(baseline.table(Table.WRITES))
        self._branches = bool(jumps) or any(map(_has_kinks, rounded))
        self._from_forward = _results_of(baseline, descendants(rounded))
        self._from_jumps = _results_of(baseline, descendants(jumps))

    def judge(self, samples: Sequence[Sample]) -> list[Finding]:
        # In a single run, a small tensor of the baseline's is often almost exact by luck.
        histories, typical = defaultdict(list), _typical_statistics(samples, self._statistics)
        for sample, size in zip(samples, self._sizes(samples), strict=True):
            size = 1e-2 * typical[sample] if size < 1e-9 * typical.get(sample, 0) else size
            kind = Stage.STATE if sample.stage.is_state else sample.stage
            histories[kind, sample.name].append((sample, size))
        findings: list[Finding] = []
        for (stage, name), history in histories.items():
            name = name.removesuffix(UNMASKED)
            eps = _FP32_EPS if stage.is_state and name not in self._from_forward else self._eps
            own_error = max(sample.own_error for sample, _ in history)
            flips = self._branches if stage is Stage.GRADIENT else name in self._from_jumps
            share = _ROUNDING_FACTOR * eps + (_BRANCH_ALLOWANCE if flips else 0)
            found = [
                self._finding(sample, _ROUNDING_FACTOR * own_error + share * size, size)
                for sample, size in history
            ]
            findings += _forgiving_flips(found) if flips else found
        return findings

    def has_failed(self, samples: Sequence[Sample]) -> bool:
        return any(math.isinf(sample.error) for sample in samples)

    def allowed_inside(self, own_error: float, size: float) -> float:
        return _ROUNDING_FACTOR * (own_error + self._eps * size)

    def _floor(self, size: float, typical: float) -> float:
        # A bias before a batch norm has no gradient in float64. What the two sides hold instead is
        # the rounding of the terms that cancelled.
        return typical if size < 1e-5 * typical else 1e-3 * typical


def _typical_sizes(samples: Sequence[Sample]) -> dict[Sample, float]:
    """For each, the size of as many elements of all those of its run, on average."""
    squares: dict[int, float] = defaultdict(float)
    counts: dict[int, int] = defaultdict(int)
    for sample in samples:
        squares[sample.run] += sample.size**2
        counts[sample.run] += sample.count
    return {s: math.sqrt(squares[s.run] * s.count / counts[s.run]) for s in samples if s.count}


def _typical_statistics(samples: Sequence[Sample], names: Collection[str]) -> dict[Sample, float]:
    """A running mean is all noise behind another batch norm and a convolution without a bias."""
    return _typical_sizes([s for s in samples if s.stage.is_state and s.name in names])


def _forgiving_flips(history: list[Finding]) -> list[Finding]:
    """In a small model one flipped branch weighs a lot. It comes and goes, and a bug stays."""
    misses = [finding for finding in history if not finding.ok]
    if 2 * len(misses) >= len(history) or any(math.isinf(miss.error) for miss in misses):
        return history
    return [dataclasses.replace(finding, flipped=not finding.ok) for finding in history]


def _words(node: Node) -> set[str]:
    return set(op_name(node.target).split("_"))


def _has_kinks(node: Node) -> bool:
    if isinstance(node.target, Op):
        return node.target.discontinuous == "gradient"
    return bool(_words(node) & _KINKS)


def _jumps(node: Node) -> bool:
    """Whether it picks, rounds or compares floats. The indices of a maximum are such a pick."""
    if isinstance(node.target, Op):
        return node.target.discontinuous == "value"
    indices = op_name(node.target) in ("max", "min") and 1 in items(node)
    return indices or (bool(_words(node) & _JUMPS) and any(map(is_float, node.all_input_nodes)))


def _results_of(body: Body, nodes: Collection[Node]) -> frozenset[str]:
    """The outputs and the state whose values are among `nodes`."""
    entries = (
        item for table in (Table.OUTPUTS, *ASSIGNMENTS) for item in body.table(table).items()
    )
    return frozenset(name for name, node in entries if node in nodes)
