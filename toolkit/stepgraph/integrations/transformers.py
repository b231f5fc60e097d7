"""`attach(trainer)`: a Trainer of transformers or TRL trains through a TrainStep.

The trainer keeps its loop. Its `compute_loss` is traced, and its `training_step` runs the program.
The loop's own `optimizer.step()` then finds no gradients, and does nothing.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from accelerate.data_loader import DataLoaderShard
from accelerate.utils import send_to_device
from torch import Tensor, nn
from transformers import PreTrainedModel, Trainer, TrainerCallback

from stepgraph._compat.patches import Patches
from stepgraph._ir.errors import StepgraphError, a_kind
from stepgraph._ir.state.variables import GRAD_NORM

from ._steps import TrainersStep, check_options, refuse

__all__ = ["attach"]

_IN_PLACE_OF_IT = "turn it off: stepgraph compiles and fuses the step itself"
_WHOLE_MODEL = "turn it off: each rank holds the whole model, as under DistributedDataParallel"
_REFUSED = {
    "torch_compile": _IN_PLACE_OF_IT,
    "use_liger_kernel": _IN_PLACE_OF_IT,
    "deepspeed": _WHOLE_MODEL,
    "fsdp": _WHOLE_MODEL,
    "parallelism_config": _WHOLE_MODEL,
    "activation_offloading": "use gradient checkpointing instead",
    "auto_find_batch_size": "choose per_device_train_batch_size yourself",
    "debug": "turn it off: its hooks would read every module's values into Python",
}
_BATCH_METHODS = (
    "get_batch_samples",
    "_get_num_items_in_batch",
    "_prepare_inputs",
    "_prepare_input",
)
_ITEMS, _WINDOW = "items_in_window", "runs_in_window"
_PRECISIONS = {"no": "fp32", "bf16": "bf16", "fp16": "fp16"}


def attach(trainer: Trainer, **options: Any) -> Trainer:
    """Make a trainer of transformers or TRL train through a TrainStep, and return the trainer.

    The `TrainingArguments` keep their meaning, and one that cannot is refused by name. The step is
    then `trainer.stepgraph`.

    Args:
        trainer: A `Trainer`, `Seq2SeqTrainer`, `SFTTrainer` or `DPOTrainer`, or your subclass of
            one.
        **options: Those of `sg.TrainStep` that the arguments do not set, such as `passes`,
            `recompute` and `memory`.

    Example:
        >>> from transformers import Trainer, TrainingArguments
        >>> from stepgraph.integrations.transformers import attach
        >>> trainer = attach(Trainer(model, TrainingArguments("out")), memory=20)
    """
    if not isinstance(trainer, Trainer):
        cause = f"attach takes a transformers.Trainer, not {a_kind(trainer)}."
        raise StepgraphError(cause, "for a loop of your own, use sg.TrainStep")
    if hasattr(trainer, "stepgraph"):
        raise StepgraphError("This trainer is already attached.", "call attach once")
    check_options(options)
    attachment, given = _Attachment(trainer, options), trainer.optimizer
    try:  # `train` makes its own optimizer, of the parameters that are trained by then
        trainer.create_optimizer()
        attachment.make_step()
    finally:
        trainer.optimizer = given
    attachment.install()
    return trainer


class _Step(TrainersStep):
    def _finish_update(self) -> None:
        """The loop's own `optimizer.step()` runs the hooks."""


class _Attachment(TrainerCallback):
    def __init__(self, trainer: Any, options: dict[str, Any]) -> None:
        self._trainer, self._options, self._trl = trainer, options, None
        if any(cls.__module__.startswith("trl.") for cls in type(trainer).__mro__):
            from ._trl import Trl

            self._trl = Trl(trainer)
        # On the GPU, counting a batch's tokens would make each step wait for the one before it.
        self._on_host = not any(_own_method(trainer, name) for name in _BATCH_METHODS)

    def make_step(self) -> None:
        trainer, trl = self._trainer, self._trl
        _check(trainer)
        optimizer = trainer.optimizer
        while hasattr(optimizer, "optimizer"):  # accelerate's wrappers
            optimizer = optimizer.optimizer
        args, accelerator = trainer.args, trainer.accelerator

        def loss(trainer: Any, model: nn.Module, /, **inputs: Any) -> Tensor:
            items, window = inputs.pop(_ITEMS), inputs.pop(_WINDOW)
            with Patches() as patches:
                for module in (model, getattr(trainer, "ref_model", None)):
                    # accelerate has put autocast around it, where the program has its own casts.
                    if module is not None and "_original_forward" in vars(module):
                        patches.set(module, "forward", module._original_forward)
                trl.prepare_trace(patches) if trl else None
                # What a call assigns is not guarded, so a short window needs no new trace.
                trainer.current_gradient_accumulation_steps = window
                found: Tensor = trainer.compute_loss(model, inputs, num_items_in_batch=items)
            return found if _is_divided(trainer, items) else found / window

        precision = _PRECISIONS[accelerator.mixed_precision if accelerator.native_amp else "no"]
        trainer.stepgraph = _Step(
            trainer.model,
            optimizer,
            functools.partial(loss, trainer),
            window=args.gradient_accumulation_steps,
            scaler=accelerator.scaler,
            max_norm=args.max_grad_norm if args.max_grad_norm > 0 else None,
            **{"precision": precision, **self._options},
        )

    def install(self) -> None:
        trainer, accelerator = self._trainer, self._trainer.accelerator
        trainer.add_callback(self)
        trainer.training_step = self._training_step
        prepare = accelerator.prepare_model
        # Evaluation keeps its autocast, but the model gets no DistributedDataParallel.
        accelerator.prepare_model = lambda model, device_placement=None, evaluation_mode=True: (
            prepare(model, device_placement, evaluation_mode=True)
        )
        accelerator.clip_grad_norm_ = lambda *_: trainer.stepgraph.executor.scope[GRAD_NORM]
        # A blocking copy of the next batch would wait for the step before it.
        accelerator.dataloader_config.non_blocking |= trainer.args.dataloader_pin_memory
        if self._on_host:
            count = trainer._get_num_items_in_batch
            trainer._get_num_items_in_batch = lambda batches, device: count(
                [_with_labels_on(device, batch) for batch in batches], device
            )
        if self._trl:
            self._trl.install()

    def on_train_begin(self, *args: Any, train_dataloader: Any = None, **kwargs: Any) -> None:
        self.make_step()
        if self._on_host and isinstance(train_dataloader, DataLoaderShard):
            train_dataloader.device = None
        if not _own_method(self._trainer, "floating_point_ops"):
            self._trainer.floating_point_ops = _flop_counter(self._trainer)
        if self._trainer.neftune_noise_alpha is not None:
            handle = self._trainer.neftune_hook_handle
            handle.hooks_dict_ref()[handle.id] = _neftune
        wrapper = self._trainer.optimizer
        while hasattr(wrapper, "optimizer"):
            wrapper.scaler, wrapper = None, wrapper.optimizer

    def _training_step(
        self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None
    ) -> Tensor:
        trainer, step = self._trainer, self._trainer.stepgraph
        if not _is_training(model):
            model.train()
        counts = {_ITEMS: num_items_in_batch, _WINDOW: trainer.current_gradient_accumulation_steps}
        inputs = inputs if self._on_host and inputs else trainer._prepare_inputs(inputs)
        loss = step({**inputs, **counts})["loss"]
        if trainer.accelerator.sync_gradients:
            step.flush()
            trainer.optimizer._is_overflow = step.update_scaler()
        every = trainer.args.torch_empty_cache_steps
        if every and trainer.state.global_step % every == 0:
            torch.cuda.empty_cache()
        if not trainer.args.logging_nan_inf_filter:
            return loss
        mean = trainer._tr_loss / (1 + trainer.state.global_step - trainer._globalstep_last_logged)
        return torch.where(loss.isfinite(), loss, mean).as_subclass(_Filtered)


class _Filtered(Tensor):
    """A loss that the device has filtered, so the loop need not wait to test it."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.isnan, torch.isinf):
            return False
        return torch.nn.Parameter.__torch_function__(func, types, args, kwargs or {})  # a plain one


def _is_training(module: nn.Module) -> bool:
    """Whether `train()` would change nothing. That call takes milliseconds in a deep model."""
    is_plain = type(module).train in (nn.Module.train, PreTrainedModel.train)
    children = (child for child in module._modules.values() if child is not None)
    return module.training and is_plain and all(map(_is_training, children))


def _flop_counter(trainer: Any) -> Callable[[Any], int]:
    """The trainer's own counts the parameters again in every step."""
    name = getattr(trainer.model, "main_input_name", "input_ids")
    each: int = type(trainer).floating_point_ops(trainer, {name: torch.empty(1)})
    return lambda inputs: each * inputs[name].numel() if each and name in inputs else 0


def _with_labels_on(device: torch.device, batch: Any) -> dict[str, Any]:
    """The trainer would move their count to the device, with a copy that waits."""
    labels = {name: batch[name] for name in ("labels", "shift_labels") if name in batch}
    return {**batch, **send_to_device(labels, device, non_blocking=True)}


def _neftune(embedding: Any, _: Any, output: Tensor) -> Tensor:
    """The trainer's own hook reads the length into Python, which costs a program for each."""
    if not embedding.training:
        return output
    size = torch.full((), output.size(1) * output.size(2), device=output.device)
    bound: Tensor = embedding.neftune_noise_alpha * size.rsqrt()
    return output + torch.zeros_like(output).uniform_(-1, 1) * bound


def _is_divided(trainer: Any, items: Any) -> bool:
    """Whether `compute_loss` gives a share of the window's loss, rather than a mean of its own."""
    if (declared := getattr(trainer, "loss_is_scaled_for_ga", None)) is not None:
        return bool(declared)
    counts = trainer.model_accepts_loss_kwargs and items is not None
    return counts or trainer.compute_loss_func is not None


def _own_method(trainer: Any, name: str) -> type | None:
    """The user's class that overrides the method, if one does."""
    owner = next(cls for cls in type(trainer).__mro__ if name in vars(cls))
    return None if owner.__module__.startswith(("transformers.", "trl.")) else owner


def _check(trainer: Any) -> None:
    args, accelerator = trainer.args, trainer.accelerator
    for name, fix in _REFUSED.items():
        if getattr(args, name, None):
            refuse(name, fix)
    if (kind := accelerator.distributed_type.value) not in ("NO", "MULTI_CPU", "MULTI_GPU"):
        refuse(f"accelerate's {kind}", _WHOLE_MODEL)
    if accelerator.mixed_precision not in _PRECISIONS:
        refuse(f"mixed_precision={accelerator.mixed_precision}", "use bf16, fp16 or neither")
    if args.n_gpu > 1:
        refuse(f"{args.n_gpu} GPUs in one process (DataParallel)", "start the script with torchrun")
    attention = getattr(getattr(trainer.model, "config", None), "_attn_implementation", None) or ""
    if "flash" in attention or "flex" in attention:
        refuse(f"attn_implementation={attention!r}", "use 'sdpa', which stepgraph fuses itself")
    if owner := _own_method(trainer, "training_step"):
        fix = "move what it computes into compute_loss, and the rest into a callback"
        refuse(f"{owner.__name__}'s own training_step", fix)
    for callback in trainer.callback_handler.callbacks:
        if type(callback).on_pre_optimizer_step is not TrainerCallback.on_pre_optimizer_step:
            setting = f"{type(callback).__name__}.on_pre_optimizer_step"
            refuse(setting, "use on_step_begin; no Python runs between backward and update")
