"""The CTC loss (Graves et al., 2006), with lengths that stay on the device.

torch's own op reads them on the host, so a step would wait for it and could not be captured.
A text of n labels has 2n + 1 *states*: its labels, with a blank before, between and after them.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stepgraph._ir.op import op
from stepgraph._ir.types import at_least_fp32


def _check(log_probs: Tensor, targets: Tensor, frames: Tensor, lengths: Tensor, blank: int) -> None:
    if (log_probs.dim(), targets.dim(), frames.dim(), lengths.dim()) != (3, 2, 1, 1):
        raise ValueError("its operands do not fit together")
    if not 0 <= blank < log_probs.shape[2]:
        raise ValueError("its blank is not one of the classes")


@op(precision="full", check=_check)
def ctc_losses(
    log_probs: Tensor,
    targets: Tensor,
    frames: Tensor,
    lengths: Tensor,
    blank: int,
    zero_infinity: bool,
) -> Tensor:
    """Each row's loss, from `[time, batch, classes]` and padded targets `[batch, labels]`.

    As in torch, the gradient is that of the logits whose log softmax `log_probs` is.
    """
    return by_paths(_paths, log_probs, targets, frames, lengths, blank, zero_infinity)


def _reversed(x: Tensor, dim: int, lengths: Tensor) -> Tensor:
    """The first `lengths` entries of each row in reverse. The others mean nothing."""
    shape = [-1 if each == dim else 1 for each in range(x.dim())]
    steps = torch.arange(x.shape[dim], device=x.device).view(shape)
    index = lengths.view(-1, *[1] * (x.dim() - 1)) - 1 - steps
    return x.gather(dim, index.clamp(0, x.shape[dim] - 1).expand(x.shape))


def by_paths(paths: Callable[..., Tensor], log_probs: Tensor, targets: Tensor, *rest: Any) -> Any:
    """`paths` does the recursion over time."""
    frames, lengths, blank, zero_infinity = rest
    x = log_probs.detach().transpose(0, 1).to(at_least_fp32(log_probs.dtype))
    states, counts = torch.arange(2 * targets.shape[1] + 1, device=x.device), 2 * lengths + 1
    is_state = states < counts[:, None]
    labels = F.pad(targets, (0, 1))[:, states // 2].clamp(0, x.shape[2] - 1)
    labels = labels.where(is_state & (states % 2 == 1), blank)
    times = torch.arange(x.shape[1], device=x.device)
    is_frame = (times < frames[:, None])[..., None]
    counted, index = is_frame & is_state[:, None], labels[:, None].expand(-1, x.shape[1], -1)
    emitted = x.gather(2, index).double()  # sums over hundreds of frames cancel in the gradient

    def backwards(y: Tensor) -> Tensor:
        return _reversed(_reversed(y, 1, frames), 2, counts)

    # The paths from a state to the end are those to it in the reversed problem.
    both = torch.stack([labels, _reversed(labels, 1, counts)])
    skips = (states >= 2) & (both != both[..., (states - 2).clamp(min=0)])
    alpha, beta = paths(torch.stack([emitted, backwards(emitted)]), skips)
    beta = backwards(beta).where(counted, -math.inf)
    exact = -beta[:, 0].where(states < 2, -math.inf).logsumexp(1)
    exact = exact.where((frames > 0) | (lengths > 0), 0)
    is_dropped = (exact == math.inf) & zero_infinity
    losses = exact.where(~is_dropped, 0).to(x.dtype)
    if log_probs.requires_grad:
        visits = (alpha + beta - emitted + exact[:, None, None]).exp()
        visits = visits.where(counted & (emitted > -math.inf), 0).to(x.dtype)
        rows, times = torch.arange(x.shape[0], device=x.device)[:, None, None], times[:, None]
        gradient = x.exp().index_put((rows, times, index), -visits, accumulate=True)
        gradient = gradient.where(is_frame & ~is_dropped[:, None, None], 0)
        losses = _WithGradient.apply(log_probs, losses, gradient)
    return losses.to(log_probs.dtype)


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, log_probs: Tensor, losses: Tensor, gradient: Tensor) -> Tensor:
        ctx.save_for_backward(gradient)
        return losses.clone()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None, None]:
        return (ctx.saved_tensors[0] * cotangent[:, None, None]).transpose(0, 1), None, None


@torch.library.custom_op("stepgraph::ctc_paths", mutates_args=())
def _paths(emitted: Tensor, skips: Tensor) -> Tensor:
    """The log probability of all paths that are in each state at each time, `[..., time, states]`.

    A path starts in state 0 or 1. It stays, moves on, or `skips` a blank between unequal labels.
    """
    paths = emitted.clone(memory_format=torch.contiguous_format)
    paths[..., 0, 2:] = -math.inf
    for time in range(1, paths.shape[-2]):
        before = F.pad(paths[..., time - 1, :], (2, 0), value=-math.inf)
        skipped = before[..., :-2].where(skips, -math.inf)
        paths[..., time, :] += before[..., 2:].logaddexp(before[..., 1:-1]).logaddexp(skipped)
    return paths


_paths.register_fake(lambda emitted, skips: emitted.new_empty(emitted.shape))
