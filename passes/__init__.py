"""The built-in passes. `training` returns the list that most users want."""

from ._attention.fuse_attention import FuseAttention
from ._autodiff.backward import Backward
from ._autodiff.feed_gradients import FeedGradients
from ._autodiff.loss import Loss
from ._experts.expert_parallel import ExpertParallel
from ._experts.fuse_moe import FuseMoe
from ._fusion.fuse_adapters import FuseAdapters
from ._fusion.fuse_batch_norm import FuseBatchNorm
from ._fusion.fuse_cross_entropy import FuseCrossEntropy
from ._fusion.fuse_linears import FuseLinears
from ._fusion.fuse_norm import FuseNorm
from ._fusion.fuse_patterns import FusePatterns
from ._gradients.all_reduce import AllReduce
from ._gradients.clip import ClipByGlobalNorm
from ._gradients.gradient_merge import GradientMerge
from ._memory.fit_memory import FitMemory
from ._memory.recompute import Recompute
from ._optimizers.fuse_optimizer import FuseOptimizer
from ._optimizers.muon import Muon
from ._optimizers.optimizers import Adam, AdamW, Lamb, Sgd
from ._padding.skip_padding import SkipPadding
from ._parallel.shard_parameters import ShardParameters
from ._parallel.tensor_parallel import TensorParallel
from ._precision.amp import Amp
from ._precision.float8 import Float8
from ._precision.loss_scale import LossScale
from ._precision.quantize_frozen import QuantizeFrozen
from ._simplify.channels_last import ChannelsLast
from ._simplify.simplify import Simplify
from ._training import training

__all__ = [
    "Adam",
    "AdamW",
    "AllReduce",
    "Amp",
    "Backward",
    "ChannelsLast",
    "ClipByGlobalNorm",
    "ExpertParallel",
    "FeedGradients",
    "FitMemory",
    "Float8",
    "FuseAdapters",
    "FuseAttention",
    "FuseBatchNorm",
    "FuseCrossEntropy",
    "FuseLinears",
    "FuseMoe",
    "FuseNorm",
    "FuseOptimizer",
    "FusePatterns",
    "GradientMerge",
    "Lamb",
    "Loss",
    "LossScale",
    "Muon",
    "QuantizeFrozen",
    "Recompute",
    "Sgd",
    "ShardParameters",
    "Simplify",
    "SkipPadding",
    "TensorParallel",
    "training",
]
