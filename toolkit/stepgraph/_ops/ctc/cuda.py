"""`ctc_losses` with one kernel for the recursion over time, in place of a few for each frame."""

from __future__ import annotations

from torch import Tensor

from stepgraph._ops.kernels import TRITON_KERNEL, dense, triton_op

from . import by_paths, ctc_losses


@ctc_losses.implementation(TRITON_KERNEL)
def _by_kernel(
    log_probs: Tensor,
    targets: Tensor,
    frames: Tensor,
    lengths: Tensor,
    blank: int,
    zero_infinity: bool,
) -> Tensor:
    return by_paths(_paths, log_probs, targets, frames, lengths, blank, zero_infinity)


@triton_op("stepgraph::ctc_paths_at_once")
def _paths(emitted: Tensor, skips: Tensor) -> Tensor:
    from .triton_paths import launch

    paths = emitted.new_empty(emitted.shape)
    launch(dense(emitted), dense(skips), paths)
    return paths


_paths.register_fake(lambda emitted, skips: emitted.new_empty(emitted.shape))
