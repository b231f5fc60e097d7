"""Forms in which a flat buffer holds fp32 values in fewer bits.

csrc/optim/encodings.cuh has the same forms for the kernels. In all of them zeroed memory stands for
zeros, and encoding what was decoded changes no value, whatever the draws.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from stepgraph._ir.types import dtype_name

GROUP = 32  # elements that share an exponent. It divides ALIGNMENT, so no shard ends within one.
_BLOCK = 2**22  # elements that are converted at a time, which bounds the temporaries
_SIGN, _INFINITY = -(2**31), 0x7F800000

Planes = tuple[Tensor, ...]


def _bits(x: Tensor) -> Tensor:
    return x.view(torch.int32)


def _float(bits: Tensor) -> Tensor:
    return bits.view(torch.float32)


def _below(limit: int, draws: Tensor | None) -> Tensor | int:
    """Integers from 0 to below `limit`. Without draws the middle one, which rounds to nearest."""
    return limit // 2 if draws is None else (draws * limit >> 32).int()


class Encoding(ABC):
    """It stores whole groups of values as *planes*: arrays that can be cut between any groups."""

    half: torch.dtype | None = None  # if set, the first plane is the values' copy in this dtype

    @property
    @abstractmethod
    def layout(self) -> tuple[tuple[torch.dtype, int], ...]:
        """Each plane's dtype, and how many elements it has for a group."""

    @abstractmethod
    def encode(self, values: Tensor, draws: Tensor | None) -> Planes:
        """With `draws` below 2**32, a value is rounded up or down so as to be right on average."""

    @abstractmethod
    def decode(self, planes: Planes) -> Tensor: ...

    def rounded(self, values: Tensor, draws: Tensor | None) -> Tensor:
        """The values, of any shape, as they would be read back."""
        planes = self.encode(_padded(values.flatten()), draws if draws is None else _padded(draws))
        return self.decode(planes)[: values.numel()].view(values.shape)

    def nbytes(self, count: int, *, beside_copy: bool = False) -> int:
        planes = self.layout[bool(beside_copy and self.half) :]
        return _groups(count) * sum(dtype.itemsize * size for dtype, size in planes)


class Bf16(Encoding):
    layout: ClassVar = ((torch.bfloat16, GROUP),)

    def encode(self, values: Tensor, draws: Tensor | None) -> Planes:
        if draws is not None:
            moved = _float((_bits(values) + _below(2**16, draws)) & -(2**16))
            values = torch.where(values.isnan(), values, moved)
        return (values.bfloat16(),)

    def decode(self, planes: Planes) -> Tensor:
        return planes[0].float()


@dataclass(frozen=True)
class SharedExponent(Encoding):
    """Floats of 8 bits, 4 of them mantissa, whose range is placed by each group's largest value.

    That range moves by powers of two. Any other scale would round every value anew at each update.
    Without a sign it is twice as many octaves, and only 0 is stored as 0.
    """

    signed: bool

    layout: ClassVar = ((torch.uint8, GROUP), (torch.uint8, 1))

    def encode(self, values: Tensor, draws: Tensor | None) -> Planes:
        x = values.abs().nan_to_num(torch.inf, torch.inf).view(-1, GROUP)
        top = (_bits(2 * x.amax(1, keepdim=True)) + (2**19 - 1)) >> 23
        exponents = (top - (7 if self.signed else 15)).clamp(min=0)
        # Below `low`, codes are evenly spaced. The sum gives those the same form as the others.
        low = exponents << 23
        steps = (_bits(x + torch.maximum(x, _float(low))) - low).flatten()
        codes = (steps + _below(2**19, draws)) >> 19
        codes = codes + 128 * (values < 0) if self.signed else codes + (codes == 0) * (values != 0)
        return codes.to(torch.uint8), exponents.flatten().to(torch.uint8)

    def decode(self, planes: Planes) -> Tensor:
        codes, low = planes[0].int().view(-1, GROUP), planes[1].int()[:, None] << 23
        z = _float(low + ((codes & 127 if self.signed else codes) << 19))
        x = torch.minimum(z / 2, z - _float(low))
        return (torch.where(codes > 127, -x, x) if self.signed else x).flatten()


@dataclass(frozen=True)
class Corrected(Encoding):
    """A half-precision copy, and an integer that places the value between the copy's neighbours.

    16 bits give all of fp32's precision. 8 bits give 255 steps, so that no value lies halfway.
    """

    half: torch.dtype = field()
    correction: torch.dtype

    @property
    def layout(self) -> tuple[tuple[torch.dtype, int], ...]:
        return (self.half, GROUP), (self.correction, GROUP)

    def encode(self, values: Tensor, draws: Tensor | None) -> Planes:
        # In `aligned`, the bits of fp16 lie three places below those of bf16.
        aligned, shift = (values * 2.0**-112, 3) if self.half == torch.float16 else (values, 0)
        if self.correction == torch.int8 and draws is not None:
            step, size = 257 >> shift, _bits(aligned) & ~_SIGN
            noise = (_below(step, draws) - step // 2) * ((size > step // 2) & (size < _INFINITY))
            aligned = _float(_bits(aligned) + noise.int())
            values = aligned * 2.0**112 if shift else aligned
        copy = values.to(self.half)
        offsets = (_bits(aligned.abs()) << shift) - ((copy.view(torch.int16).int() & 0x7FFF) << 16)
        offsets = offsets.clamp(-(2**15), 2**15 - 1) * copy.isfinite()
        if self.correction == torch.int8:
            offsets = (offsets * 255 + 2**15) >> 16
        return copy, offsets.to(self.correction)

    def decode(self, planes: Planes) -> Tensor:
        copy = planes[0].view(torch.int16).int()
        size = ((copy & 0x7FFF) << 16) + planes[1].int() * (257 if planes[1].itemsize == 1 else 1)
        x = _float((size + 7) >> 3) * 2.0**112 if self.half == torch.float16 else _float(size)
        return torch.where(planes[0].isfinite(), torch.where(copy < 0, -x, x), planes[0].float())


# Program files and checkpoints hold these names.
ENCODINGS: dict[str, Encoding] = {
    "bf16": Bf16(),
    "e3m4": SharedExponent(signed=True),
    "ue4m4": SharedExponent(signed=False),
    **{
        f"{dtype_name(half)}+{8 * correction.itemsize}": Corrected(half, correction)
        for half in (torch.bfloat16, torch.float16)
        for correction in (torch.int16, torch.int8)
    },
}


@dataclass(frozen=True)
class Packed:
    """A view of `count` encoded values, which stands in for a flat fp32 tensor."""

    encoding: str
    planes: Planes
    count: int

    @staticmethod
    def over(memory: Tensor, encoding: str, count: int, copy: Tensor | None = None) -> Packed:
        """The planes lie end to end in the bytes `memory`, except for a `copy` that is given."""
        form = ENCODINGS[encoding]
        given = (copy,) if form.half and copy is not None else ()
        layout = form.layout[len(given) :]
        parts = memory.split([_groups(count) * size * dtype.itemsize for dtype, size in layout])
        pairs = zip(parts, layout, strict=True)
        own = (part.view(dtype) if count else part.to(dtype) for part, (dtype, _) in pairs)
        return Packed(encoding, (*given, *own), count)

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, run: slice) -> Packed:
        """It must start where a group does, and end where one or the values do."""
        start, stop, _ = run.indices(self.count)
        sizes = (size for _, size in ENCODINGS[self.encoding].layout)
        planes = (
            plane[start // GROUP * size : _groups(stop) * size]
            for plane, size in zip(self.planes, sizes, strict=True)
        )
        return Packed(self.encoding, tuple(planes), stop - start)

    @property
    def nbytes(self) -> int:
        return sum(plane.nbytes for plane in self.planes)

    def to_bytes(self) -> Tensor:
        """A copy, as `over` takes it."""
        return torch.cat([plane.view(torch.uint8) for plane in self.planes])

    def copy_(self, source: Tensor | Packed, draws: Tensor | None = None) -> None:
        form, device = ENCODINGS[self.encoding], self.planes[0].device
        for run in _blocks(self.count):
            block = source[run]
            if isinstance(block, Packed) and block.encoding == self.encoding:
                planes = block.planes
            else:
                values = _padded(unpacked(block).to(device, torch.float32))
                planes = form.encode(values, draws if draws is None else _padded(draws[run]))
            for target, plane in zip(self[run].planes, planes, strict=True):
                target.copy_(plane)


def unpacked(values: Tensor | Packed) -> Tensor:
    """A tensor itself, or the fp32 values that are packed."""
    if isinstance(values, Tensor):
        return values
    result = values.planes[0].new_empty(len(values), dtype=torch.float32)
    for run in _blocks(len(values)):
        block = values[run]
        result[run] = ENCODINGS[values.encoding].decode(block.planes)[: len(block)]
    return result


def copy_into(target: Tensor | Packed, source: Tensor | Packed) -> None:
    if isinstance(target, Packed):
        target.copy_(source)
    else:
        target.copy_(unpacked(source))


def _groups(count: int) -> int:
    return -(-count // GROUP)


def _blocks(count: int) -> Iterator[slice]:
    return (slice(start, start + _BLOCK) for start in range(0, count, _BLOCK))


def _padded(flat: Tensor) -> Tensor:
    return F.pad(flat, (0, -len(flat) % GROUP))
