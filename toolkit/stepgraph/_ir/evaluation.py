"""What it means to run one node."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate

from stepgraph._compat.dispatch import takes
from stepgraph._compat.faults.kernels import MENDS

from .context import Context
from .dispatch import STAND_IN_FOR
from .op import Op, is_foreign
from .sizes import Size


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
    if target in MENDS and (mend := MENDS[target].get(STAND_IN_FOR.get() or args[0].device.type)):
        return mend(target, *args, **kwargs)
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
