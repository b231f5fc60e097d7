"""`StepgraphStrategy`: a Lightning Trainer trains through a TrainStep."""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, ClassVar

import lightning.pytorch as pl
import torch
from lightning.fabric.utilities.distributed import _init_dist_connection
from lightning.fabric.utilities.seed import reset_seed
from lightning.pytorch.strategies import DDPStrategy, ParallelStrategy
from lightning.pytorch.strategies.launchers import _SubprocessScriptLauncher
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor
from torchmetrics import Metric, MetricCollection

from stepgraph._compat.patches import Patches
from stepgraph._ir.body import Phase
from stepgraph._ir.errors import StepgraphError, a_kind
from stepgraph._rewrite.draft import Draft
from stepgraph._rewrite.passes import Pass
from stepgraph._training.deferred import defer

from ._steps import TrainersStep, check_options, refuse

__all__ = ["StepgraphStrategy"]

_PRECISIONS = {
    **dict.fromkeys(("32-true", "64-true", "bf16-true", "16-true"), "fp32"),  # the model's dtypes
    "bf16-mixed": "bf16",
    "16-mixed": "fp16",
}
_GRADIENT_HOOKS = ("on_after_backward", "on_before_optimizer_step")


class StepgraphStrategy(ParallelStrategy):
    """Runs Lightning's `training_step`, its backward and the update as one program.

    The Trainer's devices, precision, accumulation and clipping keep their meaning, and what cannot
    be honoured is refused by name. The TrainStep is `step`, once `fit` has begun.

    Args:
        **options: Those of `sg.TrainStep` that the Trainer does not set, such as `passes`,
            `recompute` and `memory`.

    Example:
        >>> import lightning
        >>> from stepgraph.integrations.lightning import StepgraphStrategy
        >>> trainer = lightning.Trainer(strategy=StepgraphStrategy(), precision="bf16-mixed")
    """

    strategy_name = "stepgraph"

    def __init__(self, **options: Any) -> None:
        super().__init__()
        check_options(options)
        self.step: TrainersStep | None = None
        self.num_nodes = 1
        self._options = options
        self._made_for: Any = None
        self._output: Any = None
        self._synced: Any = None  # the plugin that has converted the batch norms

    # Several devices are launched and joined as by DDPStrategy. It is not the base class, since
    # Lightning would then give one device a DistributedSampler too, which shuffles otherwise.
    root_device: Any = DDPStrategy.root_device
    num_processes: Any = DDPStrategy.num_processes
    set_world_ranks: Any = DDPStrategy.set_world_ranks
    model_to_device = DDPStrategy.model_to_device
    determine_ddp_device_ids = DDPStrategy.determine_ddp_device_ids
    barrier, broadcast, reduce = DDPStrategy.barrier, DDPStrategy.broadcast, DDPStrategy.reduce

    @property
    def is_distributed(self) -> bool:
        return self.world_size > 1

    def _configure_launcher(self) -> None:
        if self.cluster_environment and self.is_distributed:
            self._launcher = _SubprocessScriptLauncher(
                self.cluster_environment, self.num_processes, self.num_nodes
            )

    def setup_environment(self) -> None:
        super().setup_environment()
        if self.is_distributed:
            reset_seed()
            self.set_world_ranks()
            assert self.cluster_environment
            backend = "nccl" if self.root_device.type == "cuda" else "gloo"
            _init_dist_connection(self.cluster_environment, backend)

    def setup(self, trainer: pl.Trainer) -> None:
        is_fitting = trainer.state.fn == TrainerFn.FITTING
        self._synced = self._layer_sync if is_fitting and self.is_distributed else None
        if self._synced:
            self.model = self._synced.apply(trainer.lightning_module)
        super().setup(trainer)
        if is_fitting:
            _check(trainer)
            self._current_step()
            self._made_for = None  # a checkpoint's loss scale is yet to be restored

    def teardown(self) -> None:
        if self._synced and self.model:
            self.model = self._synced.revert(self.model)
        super().teardown()

    def on_validation_start(self) -> None:
        """As under DDP, all ranks validate with rank 0's buffers, which are the ones saved."""
        if self.is_distributed and self.model:
            for buffer in self.model.buffers():
                torch.distributed.broadcast(shared := buffer.contiguous(), 0)
                buffer.copy_(shared)

    def training_step(self, *args: Any) -> Any:
        self._current_step()(dict(zip(("batch", "batch_idx"), args, strict=False)), ["loss"])
        output, self._output = self._output, None
        return output

    def backward(self, closure_loss: Tensor, optimizer: Any, *args: Any, **kwargs: Any) -> Tensor:
        """`training_step` has done it."""
        assert self.lightning_module
        return self.precision_plugin.pre_backward(closure_loss, self.lightning_module)

    def optimizer_step(self, optimizer: Any, closure: Callable[[], Any], *_: Any, **__: Any) -> Any:
        loss = closure()
        assert self.step
        self.step.flush()
        self.step.update_scaler()
        return loss

    def _current_step(self) -> TrainersStep:
        """Callbacks may change the accumulation, and replace the optimizer."""
        assert self.lightning_module
        trainer, plugin = self.lightning_module.trainer, self.precision_plugin
        window, limit = trainer.accumulate_grad_batches, trainer.gradient_clip_val or None
        wanted = self.optimizers[0], window, limit
        if self.step and wanted == self._made_for:
            return self.step
        options = {"precision": _PRECISIONS[plugin.precision], "passes": (), **self._options}
        if limit and trainer.gradient_clip_algorithm == "value":
            options["passes"], limit = [*options["passes"], ClipByValue(limit)], None
        # Half-precision models get their default dtype; mixed precision is the program's to do.
        context = plugin.train_step_context if plugin.precision.endswith("true") else nullcontext
        collectors = _collectors(self.lightning_module)

        def loss(module: pl.LightningModule, /, **args: Any) -> Tensor:
            vars(module).update(collectors)  # the tracer undoes this, and does not guard them
            with Patches() as patches, context():
                _defer_logging(module, patches)
                output = module.training_step(*args.values())
            found = output.get("loss") if isinstance(output, Mapping) else output
            if not isinstance(found, Tensor):
                cause = f"training_step gives {a_kind(found)} as its loss, and cannot skip a batch."
                raise StepgraphError(cause, "return a tensor, or a dict that has one as 'loss'")
            defer(functools.partial(setattr, self, "_output"), output)
            return found / window

        scaler = getattr(plugin, "scaler", None)
        self.step = TrainersStep(
            self.lightning_module,
            wanted[0],
            loss,
            window=window,
            scaler=scaler,
            max_norm=limit,
            **options,
        )
        self._made_for = wanted
        return self.step


@dataclass(frozen=True)
class ClipByValue(Pass):
    limit: float

    defining: ClassVar[bool] = True
    phase: ClassVar[Phase] = Phase.GRADIENT

    def rewrite(self, draft: Draft) -> None:
        for name, gradient in draft.gradients.items():
            draft.gradients[name] = draft.emit(torch.clamp, gradient, -self.limit, self.limit)


def _defer_logging(module: pl.LightningModule, patches: Patches) -> None:
    """Logging and metrics keep their state in Python, so they happen after each run."""
    metrics = [m for m in module.modules() if isinstance(m, Metric | MetricCollection)]
    methods: list[tuple[Any, str]] = [(module, "log"), (module, "log_dict")]
    methods += [(m, name) for m in metrics for name in ("forward", "update", "compute", "reset")]
    for owner, name in methods:
        patches.set(owner, name, functools.partial(defer, functools.partial(_call, owner, name)))


def _collectors(module: pl.LightningModule) -> dict[str, Any]:
    """A stand-in for each of the module's lists that `training_step` only appends to."""

    def append(name: str, value: Any) -> None:
        getattr(module, name).append(value)

    code = itertools.pairwise(dis.get_instructions(inspect.unwrap(type(module).training_step)))
    uses = [(a.argval, b.argval) for a, b in code if a.opname == "LOAD_ATTR"]
    return {
        name: SimpleNamespace(append=functools.partial(defer, append, name))
        for name, value in vars(module).items()
        if type(value) is list and {use for owner, use in uses if owner == name} == {"append"}
    }


def _call(owner: Any, method: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(owner, method)(*args, **kwargs)


def _check(trainer: pl.Trainer) -> None:
    module, in_a_pass = trainer.lightning_module, "remove it, and handle the gradients in a pass"
    if not module.automatic_optimization:
        refuse(
            "automatic_optimization=False", "call an sg.TrainStep for each optimizer in its step"
        )
    if not trainer.optimizers or type(trainer.optimizers[0]).__name__ == "_MockOptimizer":
        refuse("no optimizer", "return one from configure_optimizers")
    if trainer.precision not in _PRECISIONS:
        refuse(f"precision={trainer.precision!r}", f"use one of {', '.join(_PRECISIONS)}")
    if "dataloader_iter" in inspect.signature(module.training_step).parameters:
        refuse("training_step(dataloader_iter)", "take the batch as its argument")
    hooks = [(module, name) for name in ("backward", "configure_gradient_clipping")]
    hooks += [(owner, name) for owner in (module, *trainer.callbacks) for name in _GRADIENT_HOOKS]  # type: ignore[attr-defined]
    for owner, name in hooks:
        if is_overridden(name, owner):
            refuse(f"{type(owner).__name__}.{name}, which needs the gradients in Python", in_a_pass)
