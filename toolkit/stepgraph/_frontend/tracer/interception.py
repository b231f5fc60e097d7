"""Sees what never reaches the dispatcher: modules, regions, custom Functions, some Tensor methods.

Every patch is undone when the trace ends, and leaves other threads alone.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import os
import random
import secrets
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import FrameType, SimpleNamespace
from typing import Any, NoReturn

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.overrides import TorchFunctionMode

from stepgraph._compat.hooks import has_backward_hooks
from stepgraph._compat.patches import Patches
from stepgraph._ir.nodes import Info
from stepgraph._ir.op import call_whole

from . import functions, torch_layers
from .constants import contents
from .effects import ENTROPY, Surroundings
from .fakes import CPU, is_fake, same_shape, whole_ops
from .places import DRAW_FIX
from .questions import DEVICE_QUESTIONS
from .recorder import Recorder
from .source import current_line, is_users, is_users_class, refusal

_OWN_GRADIENTS = "a program has one backward: move that into a pass, or an autograd Function"
_HOOK_FIX = "change the gradient in an autograd Function, which is kept, or in a pass"
_DRAWS_ENTROPY = (
    "draws from the operating system's randomness, as an unseeded generator does, and a program "
    "would repeat that one draw for ever"
)
SEED_FIX = "seed outside the model, or keep fixed random numbers in a buffer"
SETS_SEED = "sets the state of torch's random generator, which a program only draws from"


@contextmanager
def intercepting(
    recorder: Recorder, model: nn.Module, around: Surroundings, *, follow: bool = True
) -> Iterator[None]:
    """`follow` lets `around` read the code that runs, which takes Python's trace function."""
    with _Patches(recorder) as patches:
        patches.modules(model)
        patches.autocast()
        patches.checkpoints_and_functions()
        patches.saved_tensor_hooks()
        patches.seeds()
        patches.einsum_plans()
        patches.device()
        patches.wrap(nn.TransformerEncoder, "forward", torch_layers.transformer_encoder)
        for namespace in around.namespaces():
            patches.builtins(namespace)
        recorder.answers.patch(patches)
        for flag in ("_is_compiling_flag", "_is_exporting_flag"):
            patches.set(torch.compiler, flag, True)
        # Like torch.compile, leave out the checks that distributions make of their data.
        patches.set(torch.distributions.Distribution, "_validate_args", False)
        if follow:
            patches.enter_context(around.following_code(patches.before_new_code))
        with whole_ops(), _Methods(recorder), recorder:
            yield


def first_tensor(value: Any) -> Tensor | None:
    """The one that stands for a module's arguments, or for its result."""
    items = value.values() if isinstance(value, Mapping) else value
    items = items if isinstance(value, Mapping | tuple | list) else [value]
    return next((item for item in items if isinstance(item, Tensor)), None)


def _length(sized: Any) -> Any:
    """Python's `len` must return an int, which would fix the batch size."""
    return sized.shape[0] if isinstance(sized, Tensor) and sized.dim() else len(sized)


def _is_instance(value: Any, kinds: Any) -> bool:
    """A dynamic size is the int that it stands for."""
    plain = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}.get(type(value), value)
    return isinstance(value, kinds) or (plain is not value and isinstance(plain, kinds))


def _refuse(recorder: Recorder, what: str, fix: str) -> NoReturn:
    with recorder.working():
        raise refusal(what, fix)


class _Patches(Patches):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder, self._recording = recorder, recorder.recording

    def builtins(self, namespace: dict[str, Any]) -> None:
        """In the code that has these globals, sizes are to pass for ints."""
        self.shadow(namespace, "len", _length)
        self.shadow(namespace, "isinstance", _is_instance)

    def before_new_code(self, frame: FrameType) -> None:
        if is_users(frame.f_code.co_filename):
            self.builtins(frame.f_globals)
        elif frame.f_code in ENTROPY and frame.f_locals.get("a") is None:  # `a` is a seed
            files = (each.f_code.co_filename for each, _ in traceback.walk_stack(frame))
            if is_users(next(f for f in files if f not in (random.__file__, secrets.__file__))):
                self._recorder.refused = self._recorder.refused or refusal(_DRAWS_ENTROPY, DRAW_FIX)

    def modules(self, model: nn.Module) -> None:
        paths = {id(module): path for path, module in model.named_modules()}

        def call(original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            path = paths.get(id(module), self._recording.where.module)
            self._check(module, path or type(module).__name__)
            if id(module) in paths:
                self._recorder.note_boundary(path, "given", first_tensor((*args, *kwargs.values())))
            with self._recording.within(module=path):
                result = original(module, *args, **kwargs)
            if id(module) in paths:
                self._recorder.note_boundary(path, "returned", first_tensor(result))
            if isinstance(result, Tensor) and path:
                self._recorder.name(result, _short_name(path))
            return result

        def assign(original: Any, module: nn.Module, name: str, value: Any) -> None:
            path = f"{paths.get(id(module), '?')}.{name}".removeprefix(".")
            self._recorder.assigned_at[path] = current_line()
            original(module, name, value)

        self.wrap_module_calls(call)
        self.wrap(nn.Module, "__setattr__", assign)

    def _check(self, module: nn.Module, path: str) -> None:
        if has_backward_hooks(module) and torch.is_grad_enabled():
            _refuse(self._recorder, f"has a backward hook on {path}", _HOOK_FIX)
        if isinstance(module, nn.SyncBatchNorm) and module.training:
            _refuse(
                self._recorder,
                f"has a SyncBatchNorm, {path}, but a program's statistics are each rank's own",
                "use BatchNorm or GroupNorm there, or put it in eval mode",
            )

    def autocast(self) -> None:
        outer: list[Info] = []

        def enter(original: Any, region: Any) -> Any:
            if region._enabled and region.fast_dtype != torch.float32:
                _refuse(
                    self._recorder,
                    "turns autocast on, whose casts depend on the device",
                    "take the autocast out, and apply Amp; its only= and skip= choose modules",
                )
            outer.append(self._recording.where)
            self._recording.where = dataclasses.replace(outer[-1], full_precision=True)
            return region

        def leave(original: Any, region: Any, *error: Any) -> None:
            self._recording.where = outer.pop()

        def is_enabled(original: Any, *args: Any) -> bool:
            # Hugging Face's models enter their full-precision regions only if this says yes.
            return sys._getframe(2).f_code.co_name == "maybe_autocast" or original(*args)

        self.wrap(torch.autocast, "__enter__", enter)
        self.wrap(torch.autocast, "__exit__", leave)
        self.wrap(torch, "is_autocast_enabled", is_enabled)

    def checkpoints_and_functions(self) -> None:
        recorder, numbers, module = self._recorder, itertools.count(), torch.utils.checkpoint

        def region() -> Any:
            outer = self._recording.where.checkpoint
            return self._recording.within(checkpoint=next(numbers) if outer is None else outer)

        def around(*args: Any, **kwargs: Any) -> Iterator[None]:
            with region():
                yield

        def reentrant(function: Any, preserve_rng_state: bool, *args: Any) -> Any:
            # As in eager PyTorch, nothing inside gets a gradient unless an input needs one.
            tracked = any(isinstance(x, Tensor) and x.requires_grad for x in args)
            with region(), torch.set_grad_enabled(tracked and torch.is_grad_enabled()):
                return function(*args)

        for name in vars(module).copy():
            if name.startswith("_checkpoint_without_reentrant_generator"):
                self.wrap(module, name, around)

        base = torch.autograd.Function
        original = vars(base)["apply"]
        known = {
            cls: functions.Function.of(cls) for cls in _subclasses(base) if is_users_class(cls)
        }

        def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
            if not self.in_own_thread():
                return original.__get__(None, cls)(*args, **kwargs)
            if cls is module.CheckpointFunction:
                return reentrant(*args)
            function = known.get(cls) or functions.Function.of(cls)
            return functions.apply(recorder, function, *args, **kwargs)

        self.set(base, "apply", classmethod(apply))
        # `f = Foo.apply`, bound before the trace, escapes that; autograd then calls `forward`.
        for cls, function in known.items():
            self.set(cls, "forward", staticmethod(functools.partial(self._forward, function)))
            self.set(cls, "setup_context", staticmethod(base.setup_context))

    def _forward(self, function: functions.Function, ctx: Any, *args: Any, **kwargs: Any) -> Any:
        """What a patched `forward` does."""
        if not self.in_own_thread() or not hasattr(ctx, "next_functions"):
            if not function.setup_context:
                return function.forward(ctx, *args, **kwargs)
            if not hasattr(ctx, "next_functions"):  # called by name, so `ctx` is an argument
                return function.forward(ctx, *args, **kwargs)
            result = function.forward(*args, **kwargs)
            function.setup_context(ctx, args, result)
            return result
        # Autograd has turned gradients off; it left edges only if they were on.
        needed = any(isinstance(x, Tensor) and x.requires_grad for x in args)
        with torch.set_grad_enabled(bool(ctx.next_functions) or not needed):
            result = functions.apply(self._recorder, function, *args, **kwargs)

        def own(output: Any) -> Any:  # autograd would cut an input that is returned as it is
            return self._recorder.alias(output) if any(output is x for x in args) else output

        with self._recorder.working():
            return tuple(map(own, result)) if isinstance(result, tuple) else own(result)

    def saved_tensor_hooks(self) -> None:
        graph = torch.autograd.graph

        def enter(original: Any, hooks: Any) -> None:
            if type(hooks) is not graph.save_on_cpu:  # which changes no value
                _refuse(self._recorder, "sets hooks on the tensors that autograd saves", _HOOK_FIX)
            original(hooks)

        self.wrap(graph.saved_tensors_hooks, "__enter__", enter)

    def device(self) -> None:
        """A fake answers this question itself, in Python; `_Methods` has the others."""
        answers = self._recorder.answers

        def device(original: Any, tensor: Tensor) -> Any:
            told = answers.device_for(sys._getframe(2).f_code.co_filename)
            return original(tensor) if told == CPU else told

        if answers.device != CPU:
            self.set(
                FakeTensor,
                "device",
                property(self.wrapped(vars(FakeTensor)["device"].fget, device)),
            )

    def einsum_plans(self) -> None:
        """opt_einsum orders the products by their sizes, and reading a size would fix it."""

        def plan(original: Any, equation: str, *operands: Tensor, **options: Any) -> Any:
            shapes = ([n if type(n) is int else n.node.hint for n in x.shape] for x in operands)  # type: ignore[attr-defined]
            return original(equation, *shapes, shapes=True, **options)

        def planner(original: Any) -> Any:
            return SimpleNamespace(contract_path=functools.partial(plan, original().contract_path))

        self.wrap(torch.backends.opt_einsum, "get_opt_einsum", planner)

    def seeds(self) -> None:
        def reseed(*args: Any, **kwargs: Any) -> None:
            _refuse(self._recorder, SETS_SEED, SEED_FIX)

        def entropy(original: Any, count: int) -> Any:
            if is_users(sys._getframe(2).f_code.co_filename):
                _refuse(self._recorder, _DRAWS_ENTROPY, DRAW_FIX)
            return original(count)

        self.wrap(os, "urandom", entropy)
        for owner, name in itertools.product(
            (torch, torch.random, torch.cuda), ("manual_seed", "seed", "set_rng_state")
        ):
            self.wrap(owner, name, reseed)


def _subclasses(cls: Any) -> set[Any]:
    return {found for child in cls.__subclasses__() for found in (child, *_subclasses(child))}


def _short_name(path: str) -> str:
    """`query` for `layers.0.attention.query`, and `layers_0` for `layers.0`."""
    parts = path.split(".")
    words = [index for index, part in enumerate(parts) if not part.isdigit()]
    return "_".join(parts[words[-1] :] if words else ["module", *parts])


class _Methods(TorchFunctionMode):
    """The Tensor methods that read data or change gradients without calling an op."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder, kwargs, name = self._recorder, kwargs or {}, getattr(func, "__name__", "")
        if kwargs.get("device") is not None:  # or `torch.tensor` would take memory on a GPU
            if not isinstance(kwargs["device"], int):
                recorder.named_devices.add(torch.device(kwargs["device"]))
            kwargs = {**kwargs, "device": CPU}
        asked = getattr(func.__self__, "__name__", "") if name == "__get__" else name
        if asked in DEVICE_QUESTIONS and is_fake(args[0]):
            device = recorder.answers.device_for(sys._getframe(1).f_code.co_filename)
            return DEVICE_QUESTIONS[asked](device)
        if func is call_whole:
            with recorder.working():
                return recorder.record(args[0], args[1:], kwargs)
        if name in ("__get__", "__set__") and func.__self__ is _DATA:
            with recorder.working():
                return self._set_data(*args) if args[1:] else self._data(args[0])
        if name == "__get__" and func.__self__ in (_IS_LEAF, _GRAD_FN) and is_fake(args[0]):
            with recorder.working():
                is_leaf = recorder.is_leaf(args[0])
            return is_leaf if func.__self__ is _IS_LEAF else None if is_leaf else _GradFn(recorder)
        if name in ("tolist", "numpy", "__array__"):
            with recorder.working():
                real = contents(recorder, args[0])
            with recorder.fakes.for_real():
                return func(real, *args[1:], **kwargs)
        if name in ("data_ptr", "untyped_storage", "storage", "__dlpack__"):
            _refuse(
                recorder,
                f"reaches for a tensor's memory ({name}), as a kernel of its own would",
                "register that kernel with torch.library.custom_op, or use torch's ops",
            )
        if name in ("register_hook", "register_post_accumulate_grad_hook"):
            _refuse(recorder, "registers a hook on a gradient", _HOOK_FIX)
        if func in (torch.autograd.grad, torch.autograd.backward, Tensor.backward):
            _refuse(recorder, "computes gradients itself", _OWN_GRADIENTS)
        if func in (torch.tensor, torch.as_tensor) and _is_one_integer(args, kwargs):
            return torch.scalar_tensor(args[0], dtype=kwargs.get("dtype") or torch.int64)
        if func is Tensor.detach_:
            return torch.ops.aten.detach_(args[0])
        return func(*args, **kwargs)

    def _data(self, tensor: Tensor) -> Tensor:
        return self._recorder.alias(tensor, tracked=False, unchecked=True)

    def _set_data(self, tensor: Tensor, new: Tensor) -> None:
        if (
            not (is_fake(tensor) and same_shape(tensor.shape, new.shape))
            or tensor.dtype != new.dtype
        ):
            raise refusal(
                "gives a tensor another shape or dtype through .data",
                "compute a new tensor instead",
            )
        with torch.no_grad():
            self._recorder.write(self._data(tensor), new)
        source = self._recorder.value(new).base
        if source is not self._recorder.value(tensor).base:
            source.locked = "that it has made the .data of another"


class _GradFn:
    """It is not None, as in eager PyTorch, but there is no graph of autograd's behind it."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        _refuse(self._recorder, f"reaches into autograd's graph (grad_fn.{name})", _HOOK_FIX)


def _is_one_integer(args: Any, kwargs: dict[str, Any]) -> bool:
    """`torch.tensor(x.shape[0])` would fix that size."""
    return bool(args) and type(args[0]) in (int, torch.SymInt) and not kwargs.get("requires_grad")


_DATA, _IS_LEAF, _GRAD_FN = (vars(torch._C.TensorBase)[n] for n in ("data", "is_leaf", "grad_fn"))
