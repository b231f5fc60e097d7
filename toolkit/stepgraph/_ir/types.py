"""The types of values in a program."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch

from .sizes import Dim, Dims, evaluate

HALF_DTYPES = (torch.float16, torch.bfloat16)
DTYPE_NAMES = {
    torch.float64: "f64", torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16",
    torch.int64: "i64", torch.int32: "i32", torch.int16: "i16", torch.int8: "i8",
    torch.uint8: "u8", torch.bool: "bool", torch.complex64: "c64", torch.complex128: "c128",
}  # fmt: skip


def dtype_name(dtype: torch.dtype) -> str:
    return DTYPE_NAMES.get(dtype, str(dtype).removeprefix("torch."))


def is_float8(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize == 1


def at_least_fp32(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which sums and updates of `dtype` values are computed."""
    return torch.promote_types(dtype, torch.float32)


def widened(argument: Any) -> Any:
    """float64 for a dtype of floats, and complex128 for a complex one. All else stays."""
    if isinstance(argument, torch.dtype) and (argument.is_floating_point or argument.is_complex):
        return torch.complex128 if argument.is_complex else torch.float64
    return argument


@dataclass(frozen=True)
class TensorType:
    """A dtype and a shape, printed as `f32[batch,4]`. Dynamic sizes are expressions, not ints."""

    dtype: torch.dtype
    shape: tuple[Dim, ...]

    def __repr__(self) -> str:
        return f"{dtype_name(self.dtype)}[{','.join(map(str, self.shape))}]"

    def numel(self) -> int:
        """The element count of a type whose sizes are all fixed."""
        return math.prod(self.shape_at({}))

    def shape_at(self, dims: Dims) -> tuple[int, ...]:
        """The shape, with these values for the dynamic sizes."""
        return tuple(evaluate(dim, dims) for dim in self.shape)

    def with_dtype(self, dtype: torch.dtype) -> TensorType:
        return TensorType(dtype, self.shape)

    @staticmethod
    def of(tensor: torch.Tensor) -> TensorType:
        return TensorType(tensor.dtype, tuple(tensor.shape))


ValueType = TensorType | tuple["TensorType | None", ...] | None
