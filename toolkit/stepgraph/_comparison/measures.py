"""How far apart the sides' tensors are. Sums stay on the device, and a run's are read at once."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

import torch
from torch import Tensor

_CHUNK = 2**23  # elements; bounds the float64 temporaries of a tensor as large as GPT-2's logits
_MASKED = -1e4  # the least that models use to mask a score
UNMASKED = " (unmasked)"


class Stage(str, Enum):
    START = "start"  # the state before any run
    OUTPUT = "output"
    GRADIENT = "gradient"
    STATE = "state"  # the state after a run
    SKIP = "skip"  # the state after an update that a NaN was planted in
    FLUSH = "flush"  # the state after flushing a partial merge

    @property
    def is_state(self) -> bool:
        return self not in (Stage.OUTPUT, Stage.GRADIENT)


_Key = tuple[Stage | None, str]  # without a stage, it is the change of that state
_Measure = Callable[[Sequence[Tensor]], Tensor]  # from each side's rows to _COLUMNS sums for each
_COLUMNS = 6


@dataclass(frozen=True)
class Sample:
    """One tensor in one run, as L2 norms. The reference is the last side's tensor."""

    stage: Stage
    name: str
    run: int
    count: int
    error: float  # of the candidate
    own_error: float  # of the baseline, where a float64 run is the reference
    size: float  # of the reference's finite elements
    change: float  # how far the run moved this state
    nonfinite: tuple[int, int]  # elements of the candidate's and of the baseline's


class Meter:
    """Takes the candidate's, the baseline's and perhaps the exact value of each tensor.

    Tensors of one size, such as those of repeated blocks, are measured together. So they are read
    later, and must not be written until `settle` or `read`.
    """

    def __init__(self, run: int) -> None:
        self._run = run
        self._counts: dict[_Key, int] = {}
        self._totals: dict[_Key, list[float]] = defaultdict(lambda: [0.0] * _COLUMNS)
        self._waiting: dict[tuple[_Measure, int, Hashable], list[Any]] = defaultdict(list)
        self._elements = 0
        self._owners: list[_Key] = []
        self._rows: list[Tensor] = []

    def add_change(self, name: str, after: Tensor, before: Tensor) -> None:
        if after.shape == before.shape:
            self._queue((None, name), (after, before), _changes)

    def add(
        self,
        stage: Stage,
        name: str,
        tensors: Sequence[Tensor],
        scales: Sequence[float] = (),
        *,
        rounded: bool = False,
    ) -> None:
        """Each tensor is first divided by its scale. If the first was `rounded` to fp32, its error
        is only what goes beyond the nearest fp32 number's."""
        reference, is_output = tensors[-1], stage is Stage.OUTPUT
        whole_numbers = not (reference.is_floating_point() or reference.is_complex())
        # Masked logits of -1e9 would drown any error in the others.
        maskable = is_output and reference.is_floating_point() and reference.numel() > 1
        for suffix in ("", UNMASKED) if maskable else ("",):
            key = stage, name + suffix
            self._counts[key] = reference.numel()
            if any(tensor.shape != reference.shape for tensor in tensors):
                self._totals[key][0] = math.inf
            else:
                sums = _Sums(tuple(scales), whole_numbers, is_output, bool(suffix), rounded)
                self._queue(key, tensors, sums)

    def settle(self) -> None:
        for (measure, *_), entries in self._waiting.items():
            owners, parts = zip(*entries, strict=True)
            self._rows.append(measure([_stacked(side) for side in zip(*parts, strict=True)]))
            self._owners += owners
        self._waiting.clear()
        self._elements = 0

    def read(self) -> list[Sample]:
        self.settle()
        totals, rows = self._totals, torch.cat(self._rows).tolist() if self._rows else []
        for key, row in zip(self._owners, rows, strict=True):
            totals[key] = [total + x for total, x in zip(totals[key], row, strict=True)]
        samples: list[Sample] = []
        for (stage, name), count in self._counts.items():
            assert stage
            row, changes = totals[stage, name], totals[None, name][0] if stage.is_state else 0.0
            norms = [math.inf if math.isnan(x) else math.sqrt(x) for x in (*row[:4], changes)]
            error, own_error, apart, size, change = norms
            if math.isinf(own_error):  # the baseline overflows, and the candidate may do as it does
                error, own_error = min(error, apart), 0.0
            if not (name.endswith(UNMASKED) and size == samples[-1].size):
                nonfinite = int(row[4]), int(row[5])
                numbers = error, own_error, size, change
                samples.append(Sample(stage, name, self._run, count, *numbers, nonfinite))
        return samples

    def _queue(self, key: _Key, tensors: Sequence[Tensor], measure: _Measure) -> None:
        dtypes = tuple(tensor.dtype for tensor in tensors)
        for parts in zip(*map(_chunks, tensors), strict=True):
            self._waiting[measure, parts[0].numel(), dtypes].append((key, parts))
            self._elements += parts[0].numel()
            if self._elements >= _CHUNK:
                self.settle()


def _chunks(tensor: Tensor) -> Sequence[Tensor]:
    real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    flat = real.reshape(-1)
    return flat.split(_CHUNK) if flat.numel() > _CHUNK else (flat,)


def _stacked(chunks: Sequence[Tensor]) -> Tensor:
    return (torch.stack(tuple(chunks)) if len(chunks) > 1 else chunks[0][None]).double()


def _changes(sides: Sequence[Tensor]) -> Tensor:
    return _squares((sides[0] - sides[1]).nan_to_num_(0, 0, 0))[:, None].expand(-1, _COLUMNS)


@dataclass(frozen=True)
class _Sums:
    """Squares of three distances and of the size, then two counts of non-finite elements."""

    scales: tuple[float, ...]
    whole_numbers: bool
    exact_infinities: bool
    unmasked: bool
    rounded: bool

    def __call__(self, sides: Sequence[Tensor]) -> Tensor:
        if self.scales:
            sides = [x if s == 1 else x / s for x, s in zip(sides, self.scales, strict=True)]
        if self.unmasked:
            masked = functools.reduce(torch.logical_and, (x <= _MASKED for x in sides))
            sides = [x.masked_fill(masked, 0) for x in sides]
        bad = [~x.isfinite() for x in sides]

        def apart(i: int, j: int) -> Tensor:
            a, b = sides[i], sides[j]
            if self.whole_numbers:  # an index is right or wrong, not near
                return (a != b).sum(1, dtype=torch.float64)
            # An overflow is inf or NaN by the order of a sum, but an output's -inf means something.
            exact = self.exact_infinities
            alike = (a == b) | (a.isnan() & b.isnan()) if exact else bad[i] & bad[j]
            distances = (a - b).abs_() - (b.float() - b).abs_() if self.rounded else a - b
            return _squares(distances.masked_fill_(alike, 0))

        error, last = apart(0, -1), sides[-1]
        others = (apart(1, -1), apart(0, 1)) if len(sides) > 2 else (torch.zeros_like(error), error)
        size = _squares(
            torch.ones_like(last) if self.whole_numbers else last.masked_fill(bad[-1], 0)
        )
        counts = (flags.sum(1, dtype=torch.float64) for flags in bad[:2])
        return torch.stack([error, *others, size, *counts], 1)


def _squares(rows: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(rows, dim=1)
    return norms.square()
