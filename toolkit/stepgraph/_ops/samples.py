"""The table of sample inputs, from which every op is tested. A folder's `samples.py` fills it."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

import stepgraph._ops
from stepgraph._ir.dispatch import KERNEL_DTYPES, apply
from stepgraph._ir.errors import StepgraphError, a_kind
from stepgraph._ir.op import Op
from stepgraph._ir.types import TensorType

_F = TypeVar("_F", bound=Callable[..., Any])


class Sample:
    """One call of an op. The gradients of all its floats are tested.

    Args:
        *args: The op's arguments.
        **kwargs: Those by name.

    Example:
        >>> x, weight = torch.randn(3, 8), torch.randn(4, 8)
        >>> sample = sg.testing.Sample(x, weight).frozen(weight)
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._arguments = args, kwargs
        self._frozen: list[Tensor | None] = []

    def frozen(self, *tensors: Tensor | None) -> Sample:
        """This call, with no gradient asked of those of its tensors."""
        self._frozen += tensors
        return self

    def __repr__(self) -> str:
        args, kwargs = self._mapped(TensorType.of)
        return f"({', '.join([*map(str, args), *(f'{k}={v}' for k, v in kwargs.items())])})"

    def _mapped(self, function: Callable[[Tensor], Any]) -> Any:
        return map_aggregate(self._arguments, lambda x: function(x) if isinstance(x, Tensor) else x)

    def _is_trained(self, tensor: Tensor) -> bool:
        return tensor.is_floating_point() and not any(tensor is other for other in self._frozen)


@dataclass(frozen=True)
class SampleSet:
    function: Callable[..., Iterable[Sample]]
    reference: Callable[..., Any] | None
    dtypes: Sequence[torch.dtype]
    served_by: str | None

    def made(self, dtype: torch.dtype, device: torch.device) -> list[Sample]:
        with device:
            found = list(apply(self.function, {"dtype": dtype, "large": device.type != "cpu"}))
        for sample in found:
            if not isinstance(sample, Sample):
                cause = f"{self.function.__name__} yields {a_kind(sample)}."
                raise StepgraphError(cause, "yield sg.testing.Sample(*arguments)")
        return found


SAMPLES: dict[Op, list[SampleSet]] = {}


def samples(
    op: Op,
    *,
    reference: Callable[..., Any] | None = None,
    dtypes: Sequence[torch.dtype] = KERNEL_DTYPES,
    served_by: str | None = None,
) -> Callable[[_F], _F]:
    """Decorator: register a function that yields the `Sample` calls on which an op is tested.

    It is called with the tested device as torch's default. It may take `dtype`, and `large`, which
    is true on a GPU: there the samples should give each block several turns.

    Args:
        op: What `sg.op` returned.
        reference: Computes the op independently in float64, from those of the op's arguments that
            it names. By default the definition does.
        dtypes: The function is called for each of these.
        served_by: The implementation that the samples are for. On its device it must be able to
            serve them all, and it alone is tested with them.

    Example:
        >>> @sg.op("example")
        ... def halved(x):
        ...     return x / 2
        >>> @sg.testing.samples(halved, dtypes=[torch.bfloat16])
        ... def rows(dtype, large):
        ...     yield sg.testing.Sample(torch.randn(4096 if large else 3, 40, dtype=dtype))
    """
    if not isinstance(op, Op):
        raise StepgraphError(f"samples takes an op, not {a_kind(op)}.", "define it with sg.op")

    if not set(dtypes) <= set(KERNEL_DTYPES):
        cause = f"Samples cannot be tested in {list(dtypes)}."
        raise StepgraphError(cause, "choose among torch.float32, torch.float16 and torch.bfloat16")

    op.check_parameters(reference)

    def register(function: _F) -> _F:
        SAMPLES.setdefault(op, []).append(SampleSet(function, reference, dtypes, served_by))
        return function

    return register


def sample_sets(op: Op) -> list[SampleSet]:
    for module in pkgutil.walk_packages(stepgraph._ops.__path__, "stepgraph._ops."):
        if module.name.rpartition(".")[2].startswith("samples"):
            importlib.import_module(module.name)
    return SAMPLES.get(op, [])


def randn(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.randn(shape).to(dtype)


def column_major(matrix: Tensor) -> Tensor:
    return matrix.t().contiguous().t()
