"""Turns the values that users give, as feeds or as state, into tensors."""

from __future__ import annotations

import warnings
from typing import Any

import numpy
import torch
from torch import Tensor

from .errors import StepgraphError
from .variables import LEARNING_RATE, LOSS_SCALE, UPDATE_COUNT

# Options and settings meet fp32 tensors, where numbers beyond these would become zero or inf.
SMALLEST, LARGEST = 1e-37, 1e38
# The least value of the state that passes start from their options, or count in.
LEAST = {LEARNING_RATE: 0, LOSS_SCALE: SMALLEST, UPDATE_COUNT: 0, "@good_updates": 0}


def as_tensor(value: Any, what: str) -> Tensor:
    """A tensor, an array or numbers as a dense tensor, which may share their memory."""
    try:
        tensor = value.detach() if isinstance(value, Tensor) else _from_array(value)
    except (TypeError, ValueError, RuntimeError):
        cause = f"{what} is a {type(value).__name__} that does not hold an array of numbers."
        raise StepgraphError(cause, "pass a tensor, an array or a number") from None
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
        cause = f"{what} is a sparse, nested or meta tensor."
        raise StepgraphError(cause, "pass a dense tensor that holds its values")
    return tensor


def keeps_its_values(tensor: Tensor, dtype: torch.dtype) -> bool:
    """Whether converting to `dtype` changes nothing, beyond the rounding of floating point."""
    if tensor.is_complex():
        return dtype.is_complex
    if torch.can_cast(torch.float32, dtype) or tensor.dtype in (dtype, torch.bool):
        return True
    if dtype == torch.int64 and tensor.dtype in (torch.uint8, torch.int8, torch.int16, torch.int32):
        return True  # without a look at the values, which would wait for the device
    return torch.equal(tensor.to(dtype).double(), tensor.double())


def in_range(name: str, number: Any) -> Any:
    """Of a number or a float64 tensor that is meant for one of the names in LEAST."""
    return (number >= LEAST[name]) & (number < LARGEST)


def check_range(name: str, number: float) -> None:
    if isinstance(number, bool) or not in_range(name, number):
        wanted = f"{'positive' if LEAST[name] else 'at least 0'}, and finite in fp32"
        cause = f"A value of {number} would ruin the training: {name} must be {wanted}."
        raise StepgraphError(cause, "check the option or schedule that it came from")


def check_holds(name: str, dtype: torch.dtype, value: Tensor) -> None:
    if not keeps_its_values(value, dtype):
        cause = f"{name!r} is {dtype}, which cannot hold the given values."
        raise StepgraphError(cause, "round or convert them yourself")
    if name in LEAST and value.is_cpu:  # a look at any other would wait for its device
        check_range(name, value.item())


def _from_array(value: Any) -> Tensor:
    array = numpy.asarray(value)
    array = numpy.asarray(array, array.dtype.newbyteorder("="), order="C")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # we only read
        return torch.as_tensor(array if min(array.strides, default=0) >= 0 else array.copy())
