"""Sample inputs of a custom backward."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from stepgraph._ops.samples import Sample, randn, samples

from . import STRAIGHT_THROUGH, custom_gradient


@samples(custom_gradient, reference=lambda inputs: inputs[0].sin())
def _a_sine(dtype: torch.dtype) -> Iterator[Sample]:
    x = randn(dtype, 3, 5)
    y, saved = x.sin(), x.clone()
    steps = [["cos.default", ["%0"], []], ["mul.Tensor", ["%1", "%2"], []]]
    yield Sample("Sine", [y], [x], [saved], steps, ["%3"]).frozen(y, saved)


@samples(
    custom_gradient, reference=lambda values, inputs: values[0] + inputs[0] - inputs[0].detach()
)
def _straight_through(dtype: torch.dtype) -> Iterator[Sample]:
    x = randn(dtype, 3, 5)
    y = x.round()
    yield Sample("Round", [y], [x], [], *STRAIGHT_THROUGH).frozen(y)
