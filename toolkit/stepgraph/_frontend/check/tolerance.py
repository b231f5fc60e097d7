"""How far apart the results of a right program and its model may lie."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from stepgraph._compat.recording import without_modes
from stepgraph._ir.body import Body
from stepgraph._ir.nodes import is_float, is_view, tensor_type
from stepgraph._ir.op import op_name
from stepgraph._ir.ordering import descendants

from .sides import GRADIENT, Key
from .sketches import Sketch

# Relative errors: what two kernels for one op may differ by, and what needs no closer look.
_OF_ONE_OP = {torch.float64: 1e-14, torch.float32: 1e-6, torch.float16: 2**-10}
_NEGLIGIBLE = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 2**-10}
_OF_BF16, _OF_TF32 = 2**-7, 2**-11
_CUDNN = ("conv", "lstm", "gru", "rnn")  # these take TF32 by default
# Their gradients are multiples of exp(result), so its absolute error is their relative one.
_THROUGH_EXPONENT = ("ctc_losses",)
_MARGIN = 4  # over the largest effect that added errors have had
TRIALS = 4


class Rounding:
    """The rounding errors of a program's ops on a device."""

    def __init__(self, body: Body, device: torch.device) -> None:
        floats = [n for n in body.graph.nodes if n.op != "placeholder" and is_float(n)]
        dtypes = {tensor_type(node).dtype for node in floats}
        self.negligible = max((_NEGLIGIBLE.get(d, _OF_BF16) for d in dtypes), default=0.0)
        # Masks and positions are exact, and do not come from the parameters.
        weights = [node for name, node in body.placeholders().items() if name in body.parameters()]
        inexact = descendants(weights)
        self._errors = {n: _error(n, device) for n in floats if n in inexact and not is_view(n)}
        self._generator = torch.Generator(device).manual_seed(0)

    def perturb(self, node: Node, value: Any) -> Any:
        """The value with another rounding error. Most gradients pass through it as they are."""
        if node not in self._errors or value.dtype.itemsize == 1:
            return value
        exact: Tensor = value.detach()
        with without_modes():  # these draws and comparisons are not the model's
            error = torch.empty_like(exact).uniform_(-1, 1, generator=self._generator)
            is_ordinary = exact.abs() < torch.finfo(exact.dtype).max / 2
            error = (error * self._errors[node] * exact).where(is_ordinary, 0)
        if op_name(node.target) in _THROUGH_EXPONENT:
            return value + error * (1 + (value - exact).nan_to_num())
        return value + error


def _error(node: Node, device: torch.device) -> float:
    dtype = tensor_type(node).dtype
    if dtype == torch.float32 and device.type == "cuda":
        is_cudnn = op_name(node.target).startswith(_CUDNN)
        if is_cudnn or torch.backends.cuda.matmul.fp32_precision == "tf32":
            return _OF_TF32
    return _OF_ONE_OP.get(dtype, _OF_BF16)


class Differences:
    """The results that lie too far apart, until noise explains them."""

    def __init__(
        self, model: dict[Key, Sketch], program: dict[Key, Sketch], negligible: float
    ) -> None:
        self.model, self.program = model, program
        distances = {key: sketch.distance(program[key]) for key, sketch in model.items()}
        self._excess = {key: distance for key, distance in distances.items() if distance}
        # A gradient that is zero in theory holds only rounding errors, of the size of the others'.
        gradients = [x for key, x in model.items() if key[0] == GRADIENT and self._excess]
        count = sum(math.prod(x.shape) for x in gradients)
        typical = math.hypot(*(x.norm() for x in gradients)) / math.sqrt(count or 1)
        for key in self._excess:
            x = model[key]
            floor = 0.1 * typical * math.sqrt(math.prod(x.shape)) * (key[0] == GRADIENT)
            if x.dtype.is_floating_point or x.dtype.is_complex:
                self._excess[key] -= negligible * (x.norm() + floor)

    def keys(self, wanted: Callable[[Key], bool]) -> list[Key]:
        return [key for key, excess in self._excess.items() if excess > 0 and wanted(key)]

    def allow_for(self, noisy: dict[Key, Sketch]) -> None:
        """`noisy` are the program's results with added rounding errors."""
        for key in self.keys(noisy.__contains__):
            noise = self.program[key].distance(noisy[key])
            if self._excess[key] <= _MARGIN * noise < math.inf:
                self._excess[key] = 0
