"""Where torch keeps the methods of an autograd Function or a custom op, and how it calls them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._library.custom_ops import OPDEFS

from .overloads import OpOverload, qualified_name
from .patches import Patches

_BASE: Any = torch.autograd.Function


@dataclass(frozen=True)
class Function:
    """The methods of an autograd Function, as they were before any was patched."""

    name: str
    forward: Callable[..., Any]
    setup_context: Callable[..., Any] | None
    backward: Callable[..., Any]
    cls: Any = None

    @staticmethod
    def of(cls: Any) -> Function:
        setup = None if cls.setup_context is _BASE.setup_context else cls.setup_context
        backward = cls.backward if cls.vjp is _BASE.vjp else cls.vjp
        return Function(cls.__name__, cls.forward, setup, backward, cls)


def is_custom_op(op: OpOverload) -> bool:
    return qualified_name(op) in OPDEFS


def as_function(op: OpOverload, name: str) -> Function | None:
    """A `torch.library.custom_op`, unless some device has a kernel of its own for it."""
    definition = OPDEFS[qualified_name(op)]

    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        if definition._setup_context_fn:
            definition._setup_context_fn(ctx=ctx, inputs=inputs, output=output)

    if set(definition._backend_fns) != {None}:
        return None
    backward = definition._backward_fn or _BASE.backward
    return Function(name, definition._init_fn, setup_context, backward)


def intercept_functions(
    patches: Patches,
    apply: Callable[..., Any],
    view_of: Callable[[Tensor], Tensor],
    may_be_bound: Callable[[type], bool],
) -> None:
    """In this thread, `Foo.apply(*args)` becomes `apply(Function.of(Foo), *args)`.

    `f = Foo.apply`, bound earlier, escapes that; autograd then calls `forward`. So that is patched
    too, in the classes for which `may_be_bound` holds.
    """
    original = vars(_BASE)["apply"]
    known = {cls: Function.of(cls) for cls in _subclasses(_BASE) if may_be_bound(cls)}

    def patched_apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        if not patches.in_own_thread():
            return original.__get__(None, cls)(*args, **kwargs)
        return apply(known.get(cls) or Function.of(cls), *args, **kwargs)

    def patched_forward(function: Function, ctx: Any, *args: Any, **kwargs: Any) -> Any:
        is_autograds = hasattr(ctx, "next_functions")  # else it is called by name
        if not is_autograds or not (patches.in_own_thread() or function.setup_context):
            return function.forward(ctx, *args, **kwargs)
        if function.setup_context and not patches.in_own_thread():
            result = function.forward(*args, **kwargs)
            function.setup_context(ctx, args, result)
            return result
        # Autograd has turned gradients off; it left edges only if they were on.
        needed = any(isinstance(x, Tensor) and x.requires_grad for x in args)
        with torch.set_grad_enabled(bool(ctx.next_functions) or not needed):
            result = apply(function, *args, **kwargs)

        def own(output: Any) -> Any:  # autograd would cut an input that is returned as it is
            is_input = isinstance(output, Tensor) and any(output is x for x in args)
            return view_of(output) if is_input else output

        return tuple(map(own, result)) if isinstance(result, tuple) else own(result)

    patches.set(_BASE, "apply", classmethod(patched_apply))
    for cls, function in known.items():
        patches.set(cls, "forward", staticmethod(functools.partial(patched_forward, function)))
        patches.set(cls, "setup_context", staticmethod(_BASE.setup_context))


def _subclasses(cls: Any) -> set[Any]:
    return {found for child in cls.__subclasses__() for found in (child, *_subclasses(child))}
