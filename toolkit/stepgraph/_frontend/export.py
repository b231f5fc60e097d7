"""`sg.export`: a PyTorch model as a program."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from stepgraph._ir.errors import StepgraphError
from stepgraph._ir.program import Program
from stepgraph._ir.verifier import verified

from .conversion import convert
from .dimensions import Dimensions


def export(
    model: nn.Module,
    inputs: Mapping[str, Any],
    *,
    fn: Callable[..., Any] | None = None,
    dynamic: Mapping[str, Sequence[str | None]] | None = None,
) -> Program:
    """Trace `fn(model, **inputs)`, by default `model(**inputs)`, into a program.

    `inputs` maps feed names to example tensors. The tensors of a returned mapping are the outputs;
    a lone tensor is `loss` if it is a scalar, else `output`. Dimension 0 of the feeds is dynamic
    wherever the model allows; `dynamic={"input_ids": ["batch", "seq"]}` names more.
    """
    example = {name: torch.as_tensor(x).detach().clone() for name, x in inputs.items()}
    dimensions = Dimensions(example, dynamic or {})
    step = _Step(model, fn, list(example))
    try:
        exported = torch.export.export(
            step, dimensions.traceable(), dynamic_shapes=(dimensions.request(),), strict=False
        ).run_decompositions({})
    except StepgraphError:
        raise
    except Exception as error:
        raise StepgraphError(f"The model cannot be exported: {error}", "make it static") from error
    body = convert(exported, model, list(_NAMES), dimensions)
    body.example = {name: tensor.cpu() for name, tensor in example.items()}
    return Program(verified(body))


class _Step(nn.Module):
    def __init__(self, model: nn.Module, fn: Callable[..., Any] | None, feeds: list[str]) -> None:
        super().__init__()
        self.model, self._fn, self._feeds = model, [fn], feeds

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        inputs, (fn,) = dict(zip(self._feeds, tensors, strict=True)), self._fn
        result = fn(self.model, **inputs) if fn else self.model(**inputs)
        if isinstance(result, Tensor):
            result = {"output" if result.dim() else "loss": result}
        outputs = {name: value for name, value in result.items() if isinstance(value, Tensor)}
        _NAMES[:] = outputs
        return tuple(outputs.values())


_NAMES: list[str] = []
