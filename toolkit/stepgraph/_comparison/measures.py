"""How far apart the sides' tensors are. Sums stay on the device, and a run's are read at once."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum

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
    """Takes the candidate's, the baseline's and perhaps the exact value of each tensor."""

    def __init__(self, run: int) -> None:
        self._run = run
        self._pending: list[tuple[Stage, str, int]] = []
        self._rows: list[Tensor] = []
        self._changes: dict[str, Tensor] = {}

    def add_change(self, name: str, after: Tensor, before: Tensor) -> None:
        if after.shape == before.shape:
            parts = zip(_chunks(after, 1), _chunks(before, 1), strict=True)
            squares = [_squares((a - b).nan_to_num(0, 0, 0)) for a, b in parts]
            self._changes[name] = torch.stack(squares).sum()

    def add(
        self, stage: Stage, name: str, tensors: Sequence[Tensor], scales: Sequence[float] = ()
    ) -> None:
        """Each tensor is first divided by its scale."""
        self._measure(stage, name, tensors, scales or [1] * len(tensors), unmasked=False)
        if stage is Stage.OUTPUT and tensors[-1].is_floating_point() and tensors[-1].numel() > 1:
            # Masked logits of -1e9 would drown any error in the others.
            self._measure(stage, name + UNMASKED, tensors, [1] * len(tensors), unmasked=True)

    def read(self) -> list[Sample]:
        rows = torch.stack(self._rows).tolist() if self._rows else []
        samples: list[Sample] = []
        for (stage, name, count), row in zip(self._pending, rows, strict=True):
            norms = [math.inf if math.isnan(x) else math.sqrt(x) for x in row]
            error, own_error, apart, size, change = norms[:4] + norms[-1:]
            if math.isinf(own_error):  # the baseline overflows, and the candidate may do as it does
                error, own_error = min(error, apart), 0.0
            if not (name.endswith(UNMASKED) and size == samples[-1].size):
                nonfinite = int(row[4]), int(row[5])
                numbers = error, own_error, size, change
                samples.append(Sample(stage, name, self._run, count, *numbers, nonfinite))
        return samples

    def _measure(
        self,
        stage: Stage,
        name: str,
        tensors: Sequence[Tensor],
        scales: Sequence[float],
        *,
        unmasked: bool,
    ) -> None:
        reference = tensors[-1]
        row = torch.zeros(7, dtype=torch.float64, device=reference.device)
        whole_numbers = not (reference.is_floating_point() or reference.is_complex())
        if any(tensor.shape != reference.shape for tensor in tensors):
            row[0] = math.inf
        else:
            for parts in zip(*map(_chunks, tensors, scales), strict=True):
                if unmasked:
                    masked = torch.stack([part <= _MASKED for part in parts]).all(0)
                    parts = tuple(part.masked_fill(masked, 0) for part in parts)
                row[:6] += _sums(parts, whole_numbers, exact_infinities=stage is Stage.OUTPUT)
        if stage.is_state and name in self._changes:
            row[6] = self._changes[name]
        self._pending.append((stage, name, reference.numel()))
        self._rows.append(row)


def _chunks(tensor: Tensor, scale: float) -> Iterator[Tensor]:
    real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    for chunk in real.reshape(-1).split(_CHUNK):
        yield chunk.double() if scale == 1 else chunk.double() / scale


def _sums(parts: Sequence[Tensor], whole_numbers: bool, *, exact_infinities: bool) -> Tensor:
    """Squares of three distances and of the size, then two counts of non-finite elements."""
    bad = [~part.isfinite() for part in parts]

    def apart(i: int, j: int) -> Tensor:
        a, b = parts[i], parts[j]
        if whole_numbers:  # an index is right or wrong, not near
            return (a != b).sum(dtype=torch.float64)
        # An overflow is inf or NaN by the order of a sum, but an output's -inf means something.
        alike = (a == b) | (a.isnan() & b.isnan()) if exact_infinities else bad[i] & bad[j]
        return _squares((a - b).masked_fill_(alike, 0))

    error = apart(0, -1)
    others = (apart(1, -1), apart(0, 1)) if len(parts) > 2 else (torch.zeros_like(error), error)
    size = _squares(
        torch.ones_like(parts[-1]) if whole_numbers else parts[-1].masked_fill(bad[-1], 0)
    )
    counts = (flags.sum(dtype=torch.float64) for flags in bad[:2])
    return torch.stack([error, *others, size, *counts])


def _squares(x: Tensor) -> Tensor:
    return torch.dot(x, x)
