"""TRL's SFTTrainer and DPOTrainer, whose `compute_loss` also reads its metrics into Python.

It is traced with the reading turned off. The program gives the model's results for each token,
and before the next log line the same method runs again on those, without the model, for the
metrics. So loss and metrics are both TRL's own code, and no step waits for the GPU.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from trl import DPOTrainer, SFTTrainer
from trl.trainer import dpo_trainer

from stepgraph._compat.patches import Patches
from stepgraph._training.deferred import defer

from ._steps import refuse

_IGNORED = -100
_MOST_WAITING = 64  # micro-batches


class Trl:
    def __init__(self, trainer: Any) -> None:
        self._trainer, self._waiting = trainer, list[tuple[Any, ...]]()
        self._is_dpo = isinstance(trainer, DPOTrainer)
        self._class: Any = DPOTrainer if self._is_dpo else SFTTrainer
        theirs = next(cls for cls in type(trainer).__mro__ if cls.__module__.startswith("trl."))
        if theirs is not self._class:
            refuse(f"TRL's {theirs.__name__}", "use it as it is; SFTTrainer and DPOTrainer attach")
        if self._is_dpo and type(trainer)._compute_loss is not DPOTrainer._compute_loss:
            refuse(f"{type(trainer).__name__}'s own _compute_loss", "override compute_loss instead")

    def install(self) -> None:
        for name in ("log", "evaluation_loop"):
            setattr(self._trainer, name, self._after_metrics(getattr(self._trainer, name)))

    def prepare_trace(self, patches: Patches) -> None:
        patches.wrap(self._class, "compute_loss", self._traced_loss)

    def _traced_loss(
        self, original: Any, trainer: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        recorded: list[dict[str, Any]] = []
        given = dict(inputs)

        def forward(own: Any, *args: Any, fused_lm_head: bool = False, **kwargs: Any) -> Any:
            if not fused_lm_head:
                return own(*args, **kwargs)
            # Only the policy's tokens have metrics; DPO's reference comes second.
            found = self._per_token(own, *args, has_metrics=not recorded, **kwargs)
            recorded.append(found)
            return SimpleNamespace(**found)

        with Patches() as patches:
            for module in self._models():
                base = (
                    module.get_base_model()
                    if hasattr(module, "peft_config") and hasattr(module, "get_base_model")
                    else module
                )
                patches.wrap(base, "forward", forward)
            for name in ("gather", "gather_for_metrics"):
                patches.set(trainer.accelerator, name, lambda _: torch.ones(1))
            patches.set(dpo_trainer, "disable_gradient_checkpointing", _nothing)
            # The tracer undoes these, and does not guard what a call assigns.
            trainer._metrics = {"train": collections.defaultdict(list)}
            trainer._total_train_tokens = 0.5
            loss = original(trainer, model, inputs, *args, **kwargs)
        defer(self._keep, given, kwargs.get("num_items_in_batch"), recorded)
        return loss

    def _per_token(
        self,
        forward: Any,
        *args: Any,
        has_metrics: bool,
        labels: Any = None,
        shift_labels: Any = None,
        **kwargs: Any,
    ) -> dict[str, Any]:
        """What TRL's own fused head gives, in the plain form that FuseCrossEntropy knows."""
        outputs = forward(*args, **kwargs)
        is_shifted = shift_labels is not None
        targets = shift_labels if is_shifted else F.pad(labels[:, 1:], (0, 1), value=_IGNORED)
        logits, mask = outputs.logits.float(), targets != _IGNORED
        losses = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
        found = {"log_probs": -losses.view_as(targets), "label_mask": mask}
        if has_metrics:
            logits = logits.detach()
            shifted = logits - logits.amax(-1, keepdim=True)
            weights = shifted.exp()
            total = weights.sum(-1)
            found["entropy"] = (total.log() - (weights * shifted).sum(-1) / total) * mask
            found["is_top1"] = (logits.argmax(-1) == targets) & mask  # so padding is skipped
            if self._is_dpo:
                found["mean_logits"] = logits.mean(-1) * mask
            if self._is_dpo and self._trainer.use_weighting:
                found["log_sum_sq_probs"] = (weights.square().sum(-1) / total.square()).log() * mask
        found = found if is_shifted else {name: x[:, :-1] for name, x in found.items()}
        balance = getattr(outputs, "aux_loss", None)
        return found | {
            "aux_loss": balance if isinstance(balance, Tensor) else losses.new_zeros(())
        }

    def _models(self) -> list[Any]:
        found = self._trainer.model, getattr(self._trainer, "ref_model", None)
        return [module for module in found if module is not None]

    def _keep(self, *call: Any) -> None:
        # By these, `gather_for_metrics` drops the rows that fill up an epoch's last batch.
        now = self._trainer.accelerator.gradient_state
        place = SimpleNamespace(end_of_dataloader=now.end_of_dataloader, remainder=now.remainder)
        self._waiting.append((place, *call))
        if len(self._waiting) >= _MOST_WAITING:
            self._compute_metrics()

    def _after_metrics(self, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            self._compute_metrics()
            return method(*args, **kwargs)

        return wrapper

    def _compute_metrics(self) -> None:
        trainer, waiting, self._waiting = self._trainer, self._waiting, []
        results = (SimpleNamespace(**found) for *_, recorded in waiting for found in recorded)
        with Patches() as patches, torch.no_grad():
            for module in self._models():
                patches.set(
                    module,
                    "forward",
                    lambda fused_lm_head=False, **_: fused_lm_head and next(results),
                )
            patches.set(trainer.model, "training", True)
            for name in ("disable_gradient_checkpointing", "use_adapter"):
                patches.set(dpo_trainer, name, _nothing)
            for name in ("compute_loss_func", "label_smoother"):
                if getattr(trainer, name) is not None:
                    patches.set(trainer, name, lambda *_, **__: 0.0)
            for place, inputs, items, _ in waiting:
                patches.set(trainer.accelerator, "gradient_state", place)
                self._class.compute_loss(trainer, trainer.model, inputs, num_items_in_batch=items)


def _nothing(*args: Any, **kwargs: Any) -> Any:
    return nullcontext()
