"""Layers and functions that cannot be traced as they are written, each in ops that can be."""

from __future__ import annotations

import functools
import itertools
import math
import random
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stepgraph._compat.interception import TorchPatches
from stepgraph._compat.transformers import dynamic_rotary, spec_augment
from stepgraph._ir.types import at_least_fp32
from stepgraph._ops.parallel.statistics import sum_over_ranks

from .ops import conditionals, sequences
from .python.source import is_incidental, is_users, refusal
from .recording import result_of

if TYPE_CHECKING:
    from .recorder import Recorder


def replace(patches: TorchPatches, model: nn.Module, recorder: Recorder | None) -> None:
    """Without a recorder the model really runs: on one rank, and drawing as its program does."""
    patches.conditionals(functools.partial(conditionals.cond, recorder))
    patches.wrap(nn.SyncBatchNorm, "forward", functools.partial(_sync_batch_norm, recorder))
    spec_augment.draw_with_torch(patches, model)
    dynamic_rotary.choose_with_torch(patches, model)
    for draw, names in _DRAWS.items():
        for owner, name in itertools.product((random, numpy.random), names):
            if hasattr(owner, name):
                patches.wrap(owner, name, functools.partial(_one_number, draw))
    if recorder:
        patches.transformer_encoder(transformer_encoder)
        for kind in (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d):
            patches.wrap(kind, "forward", _batch_norm)
        for recurrent in (nn.LSTM, nn.GRU, nn.RNN):
            patches.wrap(recurrent, "forward", sequences.recurrent)


def _uniform(low: float = 0, high: float = 1) -> Tensor:
    drawn = torch.rand((), device="cpu")
    return drawn if (low, high) == (0, 1) else low + (high - low) * drawn


def _normal(mean: float = 0, deviation: float = 1) -> Tensor:
    return mean + deviation * torch.randn((), device="cpu")


def _beta(*shape: float) -> Tensor:
    a, b = (torch.full((), float(x), device="cpu") for x in shape)
    drawn: Tensor = torch.distributions.Beta(a, b, validate_args=False).sample()
    return drawn


_DRAWS: dict[Callable[..., Tensor], tuple[str, ...]] = {
    _uniform: ("random", "rand", "uniform"),
    _normal: ("randn", "normal", "gauss", "normalvariate"),
    _beta: ("beta", "betavariate"),
}


def _one_number(draw: Callable[..., Tensor], original: Any, *args: Any, **kwargs: Any) -> Any:
    """One real number of Python's or NumPy's becomes a draw of torch's, anew in every run."""
    asker, counts = sys._getframe(2), (0,) if original.__name__.startswith("rand") else (0, 2)
    is_one = not kwargs and len(args) in counts and all(map(numpy.isscalar, args))
    is_models = is_users(asker.f_code.co_filename) and not is_incidental(asker)
    return draw(*args) if is_one and is_models else original(*args, **kwargs)


def _follow(norm: Any, mean: Tensor, variance: Tensor) -> None:
    with torch.no_grad():
        batches = norm.num_batches_tracked.add_(1)
        weight = 1 / batches.double() if norm.momentum is None else norm.momentum
        for running, new in ((norm.running_mean, mean), (norm.running_var, variance)):
            running.add_(weight * (new - running))


def _batch_norm(forward: Callable[..., Tensor], norm: Any, input: Tensor) -> Tensor:
    """Without a momentum, torch reads the number of batches into Python."""
    if not (norm.training and norm.track_running_stats and norm.momentum is None):
        return forward(norm, input)
    mean, variance = torch.zeros_like(norm.running_mean), torch.zeros_like(norm.running_var)
    y = F.batch_norm(input, mean, variance, norm.weight, norm.bias, True, 1.0, norm.eps)
    _follow(norm, mean, variance)
    return y


def _sync_batch_norm(recorder: Recorder | None, forward: Any, norm: Any, input: Tensor) -> Tensor:
    if not (recorder and norm.training):
        alone: Tensor = nn.BatchNorm1d.forward(norm, input)
        return alone
    if norm.process_group is not None and norm.process_group is not torch.distributed.group.WORLD:
        raise refusal(
            "has a SyncBatchNorm with a process group, but a program is the same for any ranks",
            "leave process_group out: the statistics are then those of all data ranks",
        )
    x, dims = input.to(at_least_fp32(input.dtype)), [0, *range(2, input.dim())]
    variance, mean = (y.double() for y in torch.var_mean(x, dims, correction=0, keepdim=True))
    # In float64, a variance can be had from sums of squares, and so from one exchange.
    own = torch.stack([torch.ones_like(mean), mean, variance + mean.square()])
    own = own * math.prod(x.shape[dim] for dim in dims)
    with recorder.working():
        node = recorder.read(own)
        node = recorder.recording.add(sum_over_ranks, (node,), {}, result_of(node), True)
        summed = recorder.fresh(result_of(node), node, own.requires_grad)
    count, total, squares = summed
    mean, variance = total / count, squares / count - (total / count).square()
    if norm.track_running_stats:
        _follow(norm, mean.flatten(), (variance * count / (count - 1)).flatten())
    y = (x - mean.to(x.dtype)) * (variance + norm.eps).rsqrt().to(x.dtype)
    y = y if norm.weight is None else y * norm.weight.view(mean.shape)
    return (y if norm.bias is None else y + norm.bias.view(mean.shape)).to(input.dtype)


def transformer_encoder(
    forward: Callable[..., Tensor],
    encoder: nn.TransformerEncoder,
    src: Tensor,
    mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """Where it needs no gradients, it drops the padding, and returns zeros in those positions.

    It does so only if all rows are padded on the right, or if it is told not to look.
    """
    padding = src_key_padding_mask
    if padding is None or mask is not None or not _drops_padding(encoder, src):
        return forward(encoder, src, mask, padding, *args, **kwargs)
    padded = padding if padding.dtype == torch.bool else padding != 0
    dropped = torch.arange(src.shape[1]) >= (~padded).sum(1, keepdim=True)
    if getattr(encoder, "mask_check", True):
        dropped = padded & (dropped == padded).all()
        padding = padding.masked_fill(dropped, True if padding is padded else -torch.inf)
    else:
        padding = dropped
    norm, encoder.norm = encoder.norm, None
    try:
        output = forward(encoder, src, None, padding, *args, **kwargs)
    finally:
        encoder.norm = norm
    output = output.masked_fill(dropped.unsqueeze(2), 0)
    return output if norm is None else norm(output)


def _drops_padding(encoder: nn.TransformerEncoder, src: Tensor) -> bool:
    first = encoder.layers[0]
    tracked = torch.is_grad_enabled() and any(x.requires_grad for x in (src, *first.parameters()))
    is_on = torch.backends.mha.get_fastpath_enabled() and vars(encoder).get("use_nested_tensor")
    return bool(is_on) and src.dim() == 3 and not (first.training or tracked)
