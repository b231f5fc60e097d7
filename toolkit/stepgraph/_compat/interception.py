"""Patches that show a tracer what never reaches the dispatcher. Other threads are left alone."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from types import FrameType, SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from torch import Tensor, nn
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.sym_node import SymNode

from .patches import Patches
from .recording import example_of

Region = Callable[..., AbstractContextManager[Any]]
# What `checkpoint` steps through around its function, in torch 2.14 and in 2.11.
_CHECKPOINT_STEPS = (
    "_checkpoint_without_reentrant_generator_impl",
    "_checkpoint_without_reentrant_generator",
)
_AM_I_COMPILED = {name: getattr(torch.compiler, name) for name in ("is_compiling", "is_exporting")}


class _AnyGenerator(type(torch.Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, torch._C.Generator)


class _Generator(torch.Generator, metaclass=_AnyGenerator):
    pass


class _SizeText(str):
    size: torch.SymInt

    @classmethod
    def of(cls, size: torch.SymInt, name: str) -> str:
        text = cls(name)
        text.size = size
        return text

    def __eq__(self, other: object) -> bool:
        return other == str(int(self.size))

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(str(int(self.size)))


class TorchPatches(Patches):
    """A `wrapper` is called with the original function, and then with its arguments."""

    def module_calls(self, wrapper: Callable[..., Any]) -> None:
        """Around each call of a module, its hooks included."""
        self.wrap(nn.Module, "_call_impl", wrapper)

    def module_assignments(self, wrapper: Callable[..., Any]) -> None:
        self.wrap(nn.Module, "__setattr__", wrapper)

    def transformer_encoder(self, wrapper: Callable[..., Any]) -> None:
        self.wrap(nn.TransformerEncoder, "forward", wrapper)

    def conditionals(self, cond: Callable[..., Any]) -> None:
        """Models bind `torch.cond` by name. Told that it is compiled, it only calls its op."""

        def is_compiled(original: Any) -> bool:
            return _asker().f_code is torch.cond.__code__ or original()

        self.wrap(torch.compiler, "is_dynamo_compiling", is_compiled)
        self.wrap(sys.modules["torch._higher_order_ops.cond"], "cond_op", lambda _, *x: cond(*x))

    def attention(self, wrapper: Callable[..., Any]) -> dict[int, Any]:
        """Returns the patch by the original's id, for code that has imported the function."""
        original = F.scaled_dot_product_attention
        self.wrap(F, "scaled_dot_product_attention", wrapper)
        return {id(original): F.scaled_dot_product_attention}

    def autocast(self, region: Region, is_enabled: Callable[[FrameType], bool]) -> None:
        """`region(casts)` takes the place of each autocast region."""
        entered: list[AbstractContextManager[Any]] = []

        def enter(original: Any, autocast: Any) -> Any:
            context = region(autocast._enabled and autocast.fast_dtype != torch.float32)
            context.__enter__()
            entered.append(context)
            return autocast

        def leave(original: Any, autocast: Any, *error: Any) -> None:
            entered.pop().__exit__(None, None, None)

        self.wrap(torch.autocast, "__enter__", enter)
        self.wrap(torch.autocast, "__exit__", leave)
        self.wrap(torch, "is_autocast_enabled", lambda *_: is_enabled(_asker()))

    def checkpoints(self, region: Region) -> None:
        """Those with `use_reentrant=False`. The others are an autograd Function."""

        def steps(*args: Any, **kwargs: Any) -> Iterator[None]:
            with region():
                yield

        module = torch.utils.checkpoint
        found = [name for name in _CHECKPOINT_STEPS if name in vars(module)]
        self.wrap(module, (found or _CHECKPOINT_STEPS)[0], steps)

    def saved_tensor_hooks(self, on_enter: Callable[[Any], object]) -> None:
        def enter(original: Any, hooks: Any) -> None:
            on_enter(hooks)
            original(hooks)

        self.wrap(torch.autograd.graph.saved_tensors_hooks, "__enter__", enter)

    def seeding(self, wrapper: Callable[..., Any]) -> None:
        owners, names = (torch, torch.random, torch.cuda), ("manual_seed", "seed", "set_rng_state")
        for owner, name in itertools.product(owners, names):
            self.wrap(owner, name, wrapper)

    def unseeded_generators(self, wrapper: Callable[..., Any]) -> None:
        """Around `torch.Generator().seed()`. Only a subclass's methods can be replaced."""
        self.set(torch, "Generator", _Generator)
        self.wrap(_Generator, "seed", wrapper)

    def checks(self, truth: Callable[[Any], Any]) -> None:
        """`torch._check` and its kin get the `truth` of their condition."""
        self.wrap(torch, "_check_with", lambda check, kind, x, *rest: check(kind, truth(x), *rest))

    def einsum_plans(self) -> None:
        """opt_einsum orders the products by their sizes, and reading a size would fix it."""

        def plan(original: Any, equation: str, *operands: Tensor, **options: Any) -> Any:
            shapes = (list(map(example_of, x.shape)) for x in operands)
            return original(equation, *shapes, shapes=True, **options)

        def planner(original: Any) -> Any:
            return SimpleNamespace(contract_path=functools.partial(plan, original().contract_path))

        self.wrap(torch.backends.opt_einsum, "get_opt_einsum", planner)

    def device_of_fakes(self, answer: Callable[[FrameType], torch.device]) -> None:
        """A fake answers `.device` in Python, where no function mode sees it."""

        def device(original: Any, tensor: Tensor) -> Any:
            told = answer(_asker())
            return original(tensor) if told.type == "cpu" else told

        patched = self.wrapped(vars(FakeTensor)["device"].fget, device)
        self.set(FakeTensor, "device", property(patched))

    def lists_of_fakes(self, answer: Callable[..., Any]) -> None:
        """A fake's `tolist` is Python too."""
        self.wrap(FakeTensor, "tolist", answer)

    def size_questions(
        self,
        on_truth: Callable[[FrameType, Any, Callable[[], bool]], bool],
        on_number: Callable[[Any], object],
    ) -> None:
        """Tells, in sympy, of each size that Python compares, or that is needed as a number.

        `on_truth` gives the answer, and may ask torch for it.
        """

        def truth(original: Any, flag: Any) -> bool:
            asker = _asker()
            if asker.f_code is torch.SymInt.__bool__.__code__:  # as in `if len(rows):`
                asker = asker.f_back or asker
            return on_truth(asker, flag.node.expr, lambda: original(flag))

        def number(original: Any, node: Any, *args: Any) -> Any:
            on_number(node.expr)
            return original(node, *args)

        self.wrap(torch.SymBool, "__bool__", truth)
        self.wrap(SymNode, "guard_int", number)
        self.wrap(SymNode, "guard_float", number)

    def texts_of_sizes(self, is_models: Callable[[FrameType], bool]) -> None:
        """`str(size)` stays the symbol's name, but comparing it or looking it up fixes the size."""

        def text(original: Any, size: Any) -> str:
            return _SizeText.of(size, original(size)) if is_models(_asker()) else original(size)

        self.wrap(torch.SymInt, "__repr__", text)

    def as_if_compiled(self, answer: Callable[[FrameType], bool]) -> None:
        """Like torch.compile, this also leaves out the checks that distributions make of data."""
        for name, patch in zip(_AM_I_COMPILED, self.am_i_compiled(answer).values(), strict=True):
            self.set(torch.compiler, name, patch)
            self.set(torch.compiler, f"_{name}_flag", True)
        self.set(torch.distributions.Distribution, "_validate_args", False)

    def am_i_compiled(self, answer: Callable[[FrameType], bool]) -> dict[int, Any]:
        """Stand-ins for `is_compiling` and `is_exporting`, by the originals' ids."""
        originals = _AM_I_COMPILED.values()
        return {id(f): self.wrapped(f, lambda _: answer(_asker())) for f in originals}

    def am_i_fake(self, answer: Callable[[FrameType], bool]) -> dict[int, Any]:
        """Patches `is_fake`, and returns its stand-in by the original's id."""
        original = fake_tensor.is_fake
        self.wrap(fake_tensor, "is_fake", lambda is_fake, x: is_fake(x) and answer(_asker()))
        return {id(original): fake_tensor.is_fake}


def _asker() -> FrameType:
    """From inside a wrapper, the frame that has called the patched function."""
    return sys._getframe(3)
