"""Our own ops: a definition in plain torch for each, and the bindings of their CUDA kernels.

Importing this package registers them all, which a loaded program relies on.
"""

from stepgraph._compat import (
    torch_release as torch_release,  # first: it refuses an unsupported torch
)

from . import (
    attention,
    batch_norm,
    cross_entropy,
    custom_gradient,
    dropout,
    linear,
    mlp,
    moe,
    norm,
    precision,
    recompute,
    rotary,
)
from .moe import expert_parallel, fused_moe
from .optim import flat, fused_optimizer, gradients, optimizers
from .parallel import tensor_parallel, vocabulary

__all__ = [
    "attention",
    "batch_norm",
    "cross_entropy",
    "custom_gradient",
    "dropout",
    "expert_parallel",
    "flat",
    "fused_moe",
    "fused_optimizer",
    "gradients",
    "linear",
    "mlp",
    "moe",
    "norm",
    "optimizers",
    "precision",
    "recompute",
    "rotary",
    "tensor_parallel",
    "vocabulary",
]
