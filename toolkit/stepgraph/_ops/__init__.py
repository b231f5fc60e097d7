"""Our own ops: a definition in plain torch for each, and the bindings of their CUDA kernels.

Importing this package registers them all, which a loaded program relies on.
"""

from . import flat, fused_optimizer, gradients, optimizers, precision

__all__ = ["flat", "fused_optimizer", "gradients", "optimizers", "precision"]
