"""Turns the values that users give, as feeds or as state, into tensors."""

from __future__ import annotations

import functools
import math
import re
import warnings
from typing import Any

import numpy
import torch
from torch import Tensor

from stepgraph._ir.errors import StepgraphError

from .variables import LEARNING_RATE, LOSS_SCALE, UPDATE_COUNT, Kind, Variable

# Options and settings meet fp32 tensors, where numbers beyond these would become zero or inf.
SMALLEST, LARGEST = 1e-37, 1e38
# The least value, and the bound, of the state that passes start from their options or count in.
_RANGES = {
    re.compile(pattern): limits
    for pattern, limits in {
        f"{LEARNING_RATE}|{UPDATE_COUNT}|@good_updates": (0, LARGEST),
        LOSS_SCALE: (SMALLEST, LARGEST),
        # The settings of a scheduled optimizer, and of its groups.
        r"@(\w+\.)*(lr_scale|weight_decay|momentum)": (0, LARGEST),
        r"@(\w+\.)*eps": (SMALLEST, LARGEST),
        r"@(\w+\.)*betas\.\d": (0, 1),
    }.items()
}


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


@functools.cache
def range_of(name: str) -> tuple[float, float] | None:
    return next((limits for pattern, limits in _RANGES.items() if pattern.fullmatch(name)), None)


def in_range(name: str, number: Any) -> Any:
    """Of a number or a float64 tensor that is meant for state that has a range."""
    least, bound = range_of(name) or (-math.inf, math.inf)
    return (number >= least) & (number < bound)


def check_range(name: str, number: float) -> None:
    if isinstance(number, bool) or not in_range(name, number):
        lower = "at least 0" if in_range(name, 0) else "positive"
        wanted = f"{lower}, and {'finite in fp32' if in_range(name, 1) else 'below 1'}"
        cause = f"A value of {number} would ruin the training: {name} must be {wanted}."
        raise StepgraphError(cause, "check the option or schedule that it came from")


def check_holds(name: str, dtype: torch.dtype, value: Tensor) -> None:
    if not keeps_its_values(value, dtype):
        cause = f"{name!r} is {dtype}, which cannot hold the given values."
        raise StepgraphError(cause, "round or convert them yourself")
    if range_of(name) and value.is_cpu and value.numel() == 1:  # a GPU's would need a wait
        check_range(name, value.item())


def may_overflow(variable: Variable, given: torch.dtype) -> bool:
    """Only weights count: a buffer may be a mask, which is as right with inf."""
    return variable.kind is Kind.PARAMETER and variable.type.dtype == torch.float16 != given


def check_no_overflow(name: str, value: Tensor) -> None:
    if value.half().isinf().any():
        cause = f"{name!r} is float16, and is given a value beyond 65,504, which would become inf."
        raise StepgraphError(cause, "export the model in bfloat16 or float32")


def _from_array(value: Any) -> Tensor:
    if type(value) is float:  # a schedule gives one before every step
        return torch.scalar_tensor(value, dtype=torch.float64, device="cpu")
    array = numpy.asarray(value)
    array = numpy.asarray(array, array.dtype.newbyteorder("="), order="C")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # we only read
        return torch.as_tensor(array if min(array.strides, default=0) >= 0 else array.copy())
