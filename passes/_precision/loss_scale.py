from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch.fx import Node

from stepgraph.ir import (
    LOSS_SCALE,
    SEED,
    Draft,
    Pass,
    Phase,
    Role,
    StepgraphError,
    Table,
    annotate,
    gradient_name,
    in_update,
    operand,
    tensor_type,
)
from stepgraph.ops import cast, custom_gradient, grad, next_loss_scale, scale
from stepgraph.passes._autodiff.custom_backwards import scale_with
from stepgraph.passes._calls import explaining_calls
from stepgraph.passes._options import check_count, check_flags, check_number

aten = torch.ops.aten
GOOD_UPDATES = "@good_updates"


@explaining_calls
@dataclass(frozen=True, kw_only=True)
class LossScale(Pass):
    """Start the backward from `@loss_scale` rather than 1, and divide the gradients by it in fp32.

    That keeps small fp16 gradients from vanishing.

    Args:
        init: The first scale.
        dynamic: Halve the scale after each skipped update, down to 1.
        growth_interval: A dynamic scale doubles after so many applied updates in a row.

    Example:
        >>> step = forward.apply(P.Amp("fp16"), P.Backward(), P.LossScale(init=1024), P.Sgd(0.1))
        >>> sg.Executor(step).scope["@loss_scale"].item()
        1024.0
    """

    init: float = 65536.0
    dynamic: bool = True
    growth_interval: int = 2000

    defining: ClassVar[bool] = True
    phase: ClassVar[Phase] = Phase.BACKWARD
    requires: ClassVar[tuple[str, ...]] = ("gradients",)
    provides: ClassVar[str] = "a loss scale"

    def __post_init__(self) -> None:
        check_number(self, "init", positive=True)
        check_flags(self, "dynamic")
        check_count(self, "growth_interval")

    def rewrite(self, draft: Draft) -> None:
        gradients = draft.table(Table.GRADIENTS)  # empty with only feeds to differentiate
        if self.dynamic and not gradients:
            cause = "A dynamic scale follows the updates, but no parameter is trained."
            raise StepgraphError(cause, "pass dynamic=False")
        loss_scale = draft.add_state(LOSS_SCALE, torch.tensor(self.init, dtype=torch.float32))
        if seed := draft.table(Table.SIGNALS).get(SEED):  # fed gradients come unscaled
            self._check_reachable(draft)
            if any(map(in_update, gradients.values())):
                cause = "An earlier pass works on the gradients, and would meet them scaled."
                raise StepgraphError(cause, "move LossScale to just after Backward")
            with draft.before(seed):
                scaled = draft.cast(loss_scale, tensor_type(seed).dtype)
                draft.replace(
                    seed, draft.emit(aten.expand.default, scaled, tensor_type(seed).shape)
                )
            for backward in draft.calls(grad):
                if operand(backward).target is custom_gradient:
                    scale_with(operand(backward), loss_scale)
            with draft.emitting(Role.GRADIENT):
                inverse = annotate(draft.emit(aten.reciprocal.default, loss_scale), name="@unscale")

                @functools.cache
                def unscaled(gradient: Node, name: str) -> Node:
                    return annotate(draft.emit(scale, gradient, inverse), name=gradient_name(name))

                for name, raw in draft.table(Table.RAW).items():
                    draft.outputs[gradient_name(name)] = unscaled(raw, name)
                for name, gradient in gradients.items():
                    gradients[name] = unscaled(gradient, name)
            draft.prune()
        if self.dynamic:
            good = draft.add_state(GOOD_UPDATES, torch.tensor(0))
            new = draft.emit_many(
                next_loss_scale, loss_scale, good, draft.skipped, self.growth_interval
            )
            for name, value in zip((LOSS_SCALE, GOOD_UPDATES), new, strict=True):
                draft.assign(name, annotate(value, name=name), table=Table.ALWAYS)

    def _check_reachable(self, draft: Draft) -> None:
        """The scale is the gradient of the loss, so it must fit the dtype of the loss."""
        loss = draft.outputs[str(draft.body.loss)]
        computed = operand(loss) if loss.target is cast else loss
        in_fp16 = torch.float16 in (tensor_type(loss).dtype, tensor_type(computed).dtype)
        if in_fp16 and not self.dynamic and self.init > torch.finfo(torch.float16).max:
            raise StepgraphError(
                f"The loss is computed in fp16, which cannot hold init={self.init}, so every "
                "update would be skipped.",
                "pass an init of at most 32768, or dynamic=True",
            )
