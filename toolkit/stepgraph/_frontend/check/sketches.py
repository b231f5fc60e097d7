"""A few numbers for a tensor of any size, whose distances are about those of the tensors."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from stepgraph._compat.recording import without_modes

_WHOLE = 2**14  # elements; a tensor up to this size is its own sketch
_WIDTH = 1021  # a prime, so that a column of the sketch does not follow one of the tensor
_ROWS_AT_ONCE = 4096
_HUGE = 1e30  # such a number stands for infinity, as in a mask


@dataclass(frozen=True)
class Sketch:
    """A large tensor is cut into rows, which are summed with fixed random weights."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    numbers: Tensor  # if it is large: the sum of the finite elements, and of flags for the others

    @staticmethod
    @without_modes()  # SameChoices would keep a copy of each tensor that is compared here
    def of(tensor: Tensor) -> Sketch:
        dtype, shape = tensor.dtype, tuple(tensor.shape)
        x = tensor.detach().to_dense()
        x = (torch.view_as_real(x.resolve_conj()) if dtype.is_complex else x).reshape(-1)
        if math.prod(shape) <= _WHOLE:
            return Sketch(dtype, shape, x.to(_wide(dtype), copy=True))
        weights = (
            _weights(-(-len(x) // _WIDTH)).to(x.device, non_blocking=True).split(_ROWS_AT_ONCE)
        )
        total = x.new_zeros(2, _WIDTH, dtype=_wide(dtype))
        for part, weight in zip(x.split(_ROWS_AT_ONCE * _WIDTH), weights, strict=True):
            rows = F.pad(part.to(total.dtype), (0, -len(part) % _WIDTH)).view(-1, _WIDTH)
            for line, terms in zip(total, _finite_and_flags(rows), strict=True):
                line += (terms * weight).sum(0)
        return Sketch(dtype, shape, total)

    def __add__(self, other: Sketch) -> Sketch:
        return Sketch(self.dtype, self.shape, self.numbers + other.numbers)

    def zeros(self) -> Sketch:
        return Sketch(self.dtype, self.shape, torch.zeros_like(self.numbers))

    def fits(self, other: Sketch) -> bool:
        """Sizes of 1 do not count: an output keeps its rank where a dynamic size is 1."""
        ours, theirs = ([size for size in x.shape if size != 1] for x in (self, other))
        return self.dtype == other.dtype and ours == theirs

    def is_finite(self) -> bool:
        return not self._parts()[1].any()

    def norm(self) -> float:
        return float(self._parts()[0].double().norm())

    def distance(self, other: Sketch) -> float:
        """It is infinite unless both have the same type, and inf or NaN in the same places."""
        if not self.fits(other):
            return math.inf
        if torch.equal(self.numbers, other.numbers):
            return 0.0
        (ours, our_flags), (theirs, their_flags) = self._parts(), other._parts()
        same_flags = torch.allclose(our_flags.float(), their_flags.float(), atol=1e-4)
        return float((ours.double() - theirs).norm()) if same_flags else math.inf

    def _parts(self) -> tuple[Tensor, Tensor]:
        if self.numbers.dim() == 1:
            return _finite_and_flags(self.numbers)
        return self.numbers[0], self.numbers[1]


def on_host(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Small tensors on the CPU, for one wait on their device rather than one each."""
    found, groups = list(tensors), defaultdict(list)
    for position, x in enumerate(tensors):
        if not x.is_cpu:
            groups[x.device, x.dtype].append(position)
    for positions in groups.values():
        joined = torch.cat([tensors[position].reshape(-1) for position in positions]).cpu()
        parts = joined.split([tensors[position].numel() for position in positions])
        for position, part in zip(positions, parts, strict=True):
            found[position] = part.view(tensors[position].shape)
    return found


def _wide(dtype: torch.dtype) -> torch.dtype:
    is_narrow = (dtype.is_floating_point and dtype.itemsize <= 4) or dtype == torch.complex64
    return torch.float32 if is_narrow else torch.float64


def _finite_and_flags(x: Tensor) -> tuple[Tensor, Tensor]:
    finite = x.abs() < _HUGE
    return x.where(finite, 0), ~finite


@functools.lru_cache(maxsize=16)
def _weights(rows: int) -> Tensor:
    generator = torch.Generator().manual_seed(rows)
    return torch.randn(rows, 1, generator=generator, dtype=torch.float32, device="cpu")
