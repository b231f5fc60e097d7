from __future__ import annotations

import os

import torch.distributed as dist

from stepgraph.ir import Pass, Phase
from stepgraph.passes._calls import explaining_calls

from ._attention.fuse_attention import FuseAttention
from ._autodiff.backward import Backward
from ._experts.fuse_moe import FuseMoe
from ._fusion.fuse_adapters import FuseAdapters
from ._fusion.fuse_batch_norm import FuseBatchNorm
from ._fusion.fuse_cross_entropy import FuseCrossEntropy
from ._fusion.fuse_linears import FuseLinears
from ._fusion.fuse_norm import FuseNorm
from ._fusion.fuse_patterns import FusePatterns, any_op_has_a_pattern
from ._gradients.all_reduce import AllReduce
from ._gradients.clip import ClipByGlobalNorm
from ._gradients.gradient_merge import GradientMerge
from ._memory.fit_memory import FitMemory
from ._memory.recompute import Recompute
from ._optimizers.fuse_optimizer import FuseOptimizer
from ._options import Patterns, refuse
from ._padding.skip_padding import SkipPadding
from ._parallel.shard_parameters import ShardParameters
from ._precision.amp import Amp
from ._precision.float8 import Float8
from ._precision.loss_scale import LossScale
from ._simplify.channels_last import ChannelsLast
from ._simplify.simplify import Simplify


@explaining_calls
def training(
    optimizer: Pass,
    *,
    precision: str,
    merge_steps: int = 1,
    max_norm: float | None = None,
    weight: str | None = "auto",
    freeze: Patterns = (),
    recompute: Patterns = (),
    shard_parameters: bool = False,
    memory: float | None = None,
) -> list[Pass]:
    """The passes that turn a forward program into a fast training step, as a list to apply or edit.

    Args:
        optimizer: An optimizer pass, such as `AdamW(1e-3)`.
        precision: "fp32"; "bf16"; "fp16", which brings a dynamic loss scale; or "fp8", which is
            bf16 with Float8.
        merge_steps: Accumulate the gradients of so many runs for each update.
        max_norm: Clip the gradients to this global norm.
        weight: As for Backward. With "auto", merged runs and ranks equal one large batch, and None
            takes the mean of their means.
        freeze: Patterns of parameters to leave untrained.
        recompute: Patterns of modules whose activations the backward computes again.
        shard_parameters: Also shard the weights and the gradients over the data ranks.
        memory: A budget in GiB for each rank, which FitMemory meets.

    Example:
        >>> step = forward.apply(*P.training(P.Lamb(1e-3), precision="bf16", max_norm=1.0))
    """
    if precision not in ("fp32", "bf16", "fp16", "fp8"):
        refuse("training", "precision", precision, "'fp32', 'bf16', 'fp16' or 'fp8'")
    if not isinstance(optimizer, Pass) or optimizer.phase not in (Phase.OPTIMIZER, Phase.ANY):
        refuse("training", "optimizer", optimizer, "an optimizer pass, such as Lamb(1e-3)")
    if not isinstance(shard_parameters, bool):
        refuse("training", "shard_parameters", shard_parameters, "True or False")
    passes: list[Pass | None] = [
        Amp("bf16" if precision == "fp8" else precision) if precision != "fp32" else None,
        Float8() if precision == "fp8" else None,
        Simplify(),
        FusePatterns() if any_op_has_a_pattern() else None,
        FuseMoe(),
        FuseAdapters(),
        FuseCrossEntropy(),
        FuseNorm(),
        FuseLinears(),
        FuseAttention(),
        FuseBatchNorm(),
        ChannelsLast(),
        SkipPadding(),
        Backward(weight=weight, freeze=freeze, merged=weight == "auto" and merge_steps != 1),
        Recompute(modules=recompute),
        LossScale() if precision == "fp16" else None,
        GradientMerge(merge_steps) if merge_steps != 1 else None,
        AllReduce(),
        ClipByGlobalNorm(max_norm) if max_norm is not None else None,
        optimizer,
        FuseOptimizer(),
        ShardParameters() if shard_parameters else None,
        FitMemory(memory, ranks=_launched_ranks()) if memory is not None else None,
    ]
    return [chosen for chosen in passes if chosen]


def _launched_ranks() -> int:
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))
