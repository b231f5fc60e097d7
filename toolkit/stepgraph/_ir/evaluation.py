"""What it means to run one node."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate

from stepgraph._compat.batch_norm import layout_matters, normalize_in_standard_layout
from stepgraph._compat.dispatch import takes
from stepgraph._compat.pooling import AVERAGE_POOLS, pool_padded_apart

from .context import Context
from .dispatch import STAND_IN_FOR
from .op import Op, is_foreign, op_name
from .sizes import Size

_LSTM = torch.ops.aten.lstm.input
_POOL_3D = torch.ops.aten.avg_pool3d.default


def resolve(node: Node, value_of: Callable[[Node], Any], context: Context) -> tuple[Any, Any]:
    """The node's arguments and keywords, with values for its input nodes and its Sizes."""

    def lookup(argument: Any) -> Any:
        if isinstance(argument, Node):
            return value_of(argument)
        return argument.evaluate(context.dims) if isinstance(argument, Size) else argument

    return map_aggregate(node.args, lookup), map_aggregate(node.kwargs, lookup)


def call(node: Node, value_of: Callable[[Node], Any], context: Context) -> Any:
    """Run the node's op. Programs name no device, so ops that take one get the context's."""
    return call_op(node.target, *resolve(node, value_of, context), context)


def call_op(target: Any, args: Any, kwargs: Any, context: Context) -> Any:
    """Like `call`, for arguments that are already values."""
    if isinstance(target, Op):
        return target.run(context, *args, **kwargs)
    if target is _LSTM:  # on fakes, torch 2.11 gives the last states a dimension too many
        states, *last = target(*args, **kwargs)
        return states, *(new.reshape(old.shape) for new, old in zip(last, args[1], strict=True))
    if not STAND_IN_FOR.get():  # these copies for the CPU's kernels are no part of a GPU's memory
        if _is_batch_norm(target) and layout_matters(args[0]):
            return normalize_in_standard_layout(target, *args, **kwargs)
        if target is _POOL_3D and args[0].is_cpu and args[0].itemsize == 2:  # it has no such kernel
            return target(args[0].float(), *args[1:], **kwargs).to(args[0].dtype)
    if context.device.type == "cuda" and target in AVERAGE_POOLS:
        return pool_padded_apart(target, *args, **kwargs)
    if takes(target, "device"):
        kwargs = {**kwargs, "device": context.device}
    results = target(*args, **kwargs)
    if torch.is_grad_enabled() and is_foreign(target):
        map_aggregate(results, _keep_cotangent_contiguous)
    return results


def _keep_cotangent_contiguous(result: Any) -> None:
    """Passes change layouts, but the backward of another library's op may count on this one."""
    if isinstance(result, Tensor) and result.grad_fn and result.is_contiguous():
        result.register_hook(lambda given: given if given is None else given.contiguous())


@functools.cache
def _is_batch_norm(target: Any) -> bool:
    return op_name(target) in ("batch_norm", "instance_norm", "native_batch_norm_backward")


@contextmanager
def plain_torch(device: torch.device) -> Iterator[None]:
    """Shut out the caller's autocast, gradient and inference modes: the program has its own."""
    casts = torch.is_autocast_enabled(device.type)  # every run comes here, and autocast is slow
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(device.type, enabled=False) if casts else nullcontext(),
        torch.autograd.set_multithreading_enabled(False),
    ):
        yield
