"""The built-in passes. `training` returns the list that most users want."""

from ._all_reduce import AllReduce
from ._amp import Amp
from ._backward import Backward
from ._channels_last import ChannelsLast
from ._clip import ClipByGlobalNorm
from ._expert_parallel import ExpertParallel
from ._feed_gradients import FeedGradients
from ._fuse_attention import FuseAttention
from ._fuse_batch_norm import FuseBatchNorm
from ._fuse_cross_entropy import FuseCrossEntropy
from ._fuse_linears import FuseLinears
from ._fuse_moe import FuseMoe
from ._fuse_norm import FuseNorm
from ._fuse_optimizer import FuseOptimizer
from ._gradient_merge import GradientMerge
from ._loss import Loss
from ._loss_scale import LossScale
from ._optimizers import Adam, AdamW, Lamb, Sgd
from ._recompute import Recompute
from ._simplify import Simplify
from ._tensor_parallel import TensorParallel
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
    "FuseAttention",
    "FuseBatchNorm",
    "FuseCrossEntropy",
    "FuseLinears",
    "FuseMoe",
    "FuseNorm",
    "FuseOptimizer",
    "GradientMerge",
    "Lamb",
    "Loss",
    "LossScale",
    "Recompute",
    "Sgd",
    "Simplify",
    "TensorParallel",
    "training",
]
