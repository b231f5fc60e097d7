from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import torch
from torch.fx import Node

from stepgraph.ir import (
    Body,
    Draft,
    Pass,
    Phase,
    Size,
    StepgraphError,
    TensorType,
    annotate,
    at_least_fp32,
    evaluate,
    is_float,
    suggest,
    tensor_type,
)
from stepgraph.passes._calls import explaining_calls
from stepgraph.passes._options import check_choice, refuse

aten = torch.ops.aten


@explaining_calls
@dataclass(frozen=True)
class Loss(Pass):
    """Add a target feed and the output `loss` to a program that has none, such as an ONNX file.

    The loss is a mean, computed in at least fp32.

    Args:
        kind: "cross_entropy" takes logits and integer targets, of which -100 is ignored. "mse"
            takes targets shaped like the output.
        output: The output to judge.
        target: The name of the new feed, or of one that the program has.
        class_dim: The dimension of the logits along which the classes lie.

    Example:
        >>> logits = sg.export(model, {"input": batch["x"]})
        >>> list(logits.apply(P.Loss("cross_entropy", "output")).feeds)
        ['input', 'label']
    """

    kind: str
    output: str
    _: KW_ONLY
    target: str = "label"
    class_dim: int = -1

    defining: ClassVar[bool] = True
    phase: ClassVar[Phase] = Phase.FORWARD
    provides: ClassVar[str] = "a loss"
    precedes: ClassVar[tuple[str, ...]] = ("casts",)

    def __post_init__(self) -> None:
        check_choice(self, "kind", ("cross_entropy", "mse"))
        if not isinstance(self.output, str):
            refuse(self, "output", self.output, "the name of an output")
        if not isinstance(self.target, str) or not self.target or "@" in self.target:
            refuse(self, "target", self.target, "a name for the feed, without '@'")
        if type(self.class_dim) is not int:
            refuse(self, "class_dim", self.class_dim, "the index of a dimension")

    def rewrite(self, draft: Draft) -> None:
        prediction = self._prediction(draft)
        loss = (self._mse if self.kind == "mse" else self._cross_entropy)(draft, prediction)
        draft.outputs["loss"] = annotate(loss, name="loss")
        draft.note(f"it reads the feed {self.target}: {draft.body.feeds[self.target]}")

    def _prediction(self, draft: Draft) -> Node:
        if "loss" in draft.outputs:
            raise StepgraphError("The program already has a loss.", "leave Loss out")
        if self.output not in draft.outputs:
            cause = f"The program has no output {self.output!r}."
            raise StepgraphError(cause, suggest(self.output, draft.outputs))
        if not is_float(node := draft.outputs[self.output]):
            cause = f"The output {self.output!r} is {tensor_type(node)}, which has no gradient."
            raise StepgraphError(cause, "name a floating-point output, such as the logits")
        return node

    def _mse(self, draft: Draft, prediction: Node) -> Node:
        type = tensor_type(prediction)
        target = self._target(draft, type, classes=None)
        pair = (draft.cast(node, at_least_fp32(type.dtype)) for node in (prediction, target))
        return draft.emit(aten.mse_loss.default, *pair)

    def _cross_entropy(self, draft: Draft, logits: Node) -> Node:
        type = tensor_type(logits)
        shape = list(type.shape)
        in_range = -len(shape) <= self.class_dim < len(shape)
        classes = shape.pop(self.class_dim) if in_range else None
        if not isinstance(classes, int) or classes < 2:
            raise StepgraphError(
                f"The output {self.output!r} is {type}, and its dimension {self.class_dim} is not "
                "a fixed number of classes, of at least 2.",
                "set class_dim= to the dimension that holds the classes, or use 'mse'",
            )
        target = self._target(draft, TensorType(torch.int64, tuple(shape)), classes)
        if len(shape) != 1 or self.class_dim in (0, -2):
            last = draft.emit(aten.movedim.int, logits, self.class_dim, -1)
            logits = draft.emit(aten.reshape.default, last, [-1, classes])
            target = draft.emit(aten.reshape.default, target, [-1])
        logits = draft.cast(logits, at_least_fp32(type.dtype))
        return draft.emit(aten.cross_entropy_loss.default, logits, target)

    def _target(self, draft: Draft, type: TensorType, classes: int | None) -> Node:
        body = draft.body
        if body.feeds.get(self.target) == type:
            return draft.read(self.target)
        if taken := body.input_type(self.target):
            cause = f"The target must be {type}, but the program has {self.target!r} as {taken}."
            raise StepgraphError(cause, "choose another name with target=")
        body.example[self.target] = _example_target(body, type, classes)
        return draft.add_feed(self.target, type)


def _example_target(body: Body, type: TensorType, classes: int | None) -> torch.Tensor:
    """Made-up targets that go with the example, so that a comparison needs no data."""
    dims = dict(body.dims)
    for name, example in body.example.items():  # an example of one row is traced with two
        sizes = zip(body.feeds[name].shape, example.shape, strict=True)
        dims |= {dim.text: size for dim, size in sizes if isinstance(dim, Size)}
    shape = [evaluate(dim, dims) for dim in type.shape]
    # Not random numbers, which differ between machines: a program's file must not.
    scattered = (torch.arange(torch.Size(shape).numel()) * 7919 + 1).reshape(shape)
    return scattered % classes if classes else ((scattered % 257 - 128) / 128).to(type.dtype)
