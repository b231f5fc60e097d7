"""Handles what never reaches the dispatcher: modules, regions, Functions, some Tensor methods."""

from __future__ import annotations

import itertools
import os
import random
import secrets
import sys
import traceback
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import FrameType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction

from stepgraph._compat import flex_attention
from stepgraph._compat.custom_gradients import Function, intercept_functions
from stepgraph._compat.hooks import has_backward_hooks
from stepgraph._compat.interception import TorchPatches
from stepgraph._compat.recording import (
    DATA,
    GRAD_FN,
    IS_LEAF,
    in_a_transform,
    is_fake,
    is_transformed,
    whole_ops,
)
from stepgraph._ir.op import call_whole

from .constants import contents, depends_on_data
from .fakes import CPU, is_number, same_shape
from .ops import derivatives, functions, indexing, numbers, scalars, sequences
from .ops.functions import HOOK_FIX
from .ops.idle_experts import is_count
from .python import clocks
from .python.effects import ENTROPY, Surroundings
from .python.places import DRAW_FIX
from .python.questions import DEVICE_QUESTIONS, is_autocast_enabled
from .python.source import (
    LeavesTorch,
    current_line,
    file_of,
    is_incidental,
    is_own,
    is_users,
    is_users_class,
    refusal,
)
from .recorder import Recorder

_SAVING_FIX = "take them out, and save memory with torch.utils.checkpoint or Recompute"
_LOOP_FIX = "write a Python loop of a fixed length, and keep what is finished with torch.where"
_DRAWS_ENTROPY = (
    "draws from the operating system's randomness, as an unseeded generator does, and a program "
    "would repeat that one draw for ever"
)
_MOST_VISITS = 256  # to one question about the clock; a loop may be waiting for another answer
_ENVIRON_METHODS = ("os", "collections.abc")  # the modules of `getenv`, and of `get`
SEED_FIX = "seed outside the model, or keep fixed random numbers in a buffer"
SETS_SEED = "sets the state of torch's random generator, which a program only draws from"


@contextmanager
def intercepting(
    recorder: Recorder, model: nn.Module, around: Surroundings, *, follow: bool = True
) -> Iterator[None]:
    """`follow` lets `around` read the code that runs, which takes Python's trace function."""
    with _Patches(recorder) as patches:
        patches.modules(model)
        patches.regions()
        patches.refusals()
        patches.environment(around)
        patches.einsum_plans()
        patches.checks(lambda condition: bool(condition) if is_number(condition) else condition)
        flex_attention.spell_out(patches)
        flex_attention.leave_out_blocks(patches)
        patches.as_if_compiled(recorder.answers.is_compiling)
        if recorder.answers.device != CPU:
            patches.device_of_fakes(recorder.answers.device_for)
        patches.size_questions(patches.on_truth, recorder.selections.on_number)
        patches.texts_of_sizes(lambda asker: is_users(file_of(asker)))
        patches.lists_of_fakes(recorder.selections.to_list)
        for namespace in around.namespaces():
            patches.builtins(namespace)
        if follow:
            patches.enter_context(around.following_code(patches.before_new_code))
        duals = derivatives.Duals(recorder)
        patches.wrap(torch.autograd.forward_ad, "exit_dual_level", duals.end_level)
        with whole_ops(), _Methods(recorder, duals), recorder:
            yield


def first_tensor(value: Any) -> Tensor | None:
    """The one that stands for a module's arguments, or for its result."""
    items = value.values() if isinstance(value, Mapping) else value
    items = items if isinstance(value, Mapping | tuple | list) else [value]
    return next((item for item in items if isinstance(item, Tensor)), None)


def _length(sized: Any) -> Any:
    """Python's `len` must return an int, which would fix the batch size."""
    return sized.shape[0] if isinstance(sized, Tensor) and sized.dim() else len(sized)


def _refuse(recorder: Recorder, what: str, fix: str) -> NoReturn:
    with recorder.working():
        raise refusal(what, fix)


class _Patches(TorchPatches):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder, self._recording = recorder, recorder.recording

    def builtins(self, namespace: dict[str, Any]) -> None:
        """In the code that has these globals, sizes and items are to pass for numbers."""
        self.shadow(namespace, "len", _length)
        self.shadow(namespace, "isinstance", self._is_instance)
        self.shadow(namespace, "round", numbers.rounded)
        self.shadow(namespace, "divmod", numbers.quotient_and_remainder)

    def _is_instance(self, value: Any, kinds: Any) -> bool:
        """A dynamic size is the int that it stands for, and a fake may pass for a real tensor."""
        asker = sys._getframe(1)
        if is_fake(value) and "FakeTensor" in asker.f_code.co_names:
            named = kinds if isinstance(kinds, tuple) else getattr(kinds, "__args__", (kinds,))
            if type(value) in named and not self._recorder.answers.is_fake(asker):
                kinds = tuple(kind for kind in named if kind is not type(value))
        plain = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}.get(type(value), value)
        return isinstance(value, kinds) or (plain is not value and isinstance(plain, kinds))

    def before_new_code(self, frame: FrameType) -> None:
        if is_users(file_of(frame)):
            self.builtins(frame.f_globals)
        is_unseeded = frame.f_code in ENTROPY and frame.f_locals.get("a") is None  # as in seed(a)
        if is_unseeded and _draws_for_model(frame):
            self._recorder.refused = self._recorder.refused or refusal(_DRAWS_ENTROPY, DRAW_FIX)

    def on_truth(self, asker: FrameType, question: Any, ask: Callable[[], bool]) -> bool:
        is_models = is_users(asker.f_code.co_filename)
        return self._recorder.selections.on_question(question, ask) if is_models else ask()

    def on_reading(self, asker: FrameType, value: Any) -> bool:
        """What has come of a clock's reading is about to become an ordinary value."""
        recorder, question = self._recorder, (current_line(), asker.f_lasti)
        if type(value) is not bool or recorder.next_check(str(question))[1] > _MOST_VISITS:
            _refuse(recorder, clocks.READS_CLOCK, clocks.CLOCK_FIX)
        return recorder.answers.timed.setdefault(question, value)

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

        self.module_calls(call)
        self.module_assignments(assign)

    def _check(self, module: nn.Module, path: str) -> None:
        if has_backward_hooks(module) and torch.is_grad_enabled():
            _refuse(self._recorder, f"has a backward hook on {path}", HOOK_FIX)

    def regions(self) -> None:
        recorder, regions = self._recorder, itertools.count()

        def autocast(casts: bool) -> Any:
            if casts:
                _refuse(
                    recorder,
                    "turns autocast on, whose casts depend on the device",
                    "take the autocast out, and apply Amp; its only= and skip= choose modules",
                )
            return self._recording.within(full_precision=True)

        def checkpoint() -> Any:
            outer = self._recording.where.checkpoint
            return self._recording.within(checkpoint=next(regions) if outer is None else outer)

        def apply(function: Function, *args: Any, **kwargs: Any) -> Any:
            if function.cls is not CheckpointFunction:
                return functions.apply(recorder, function, *args, **kwargs)
            run, _, *inputs = args
            # As in eager PyTorch, nothing inside gets a gradient unless an input needs one.
            tracked = any(isinstance(x, Tensor) and x.requires_grad for x in inputs)
            with checkpoint(), torch.set_grad_enabled(tracked and torch.is_grad_enabled()):
                return run(*inputs)

        def view_of(tensor: Tensor) -> Tensor:
            with recorder.working():
                return recorder.alias(tensor)

        self.autocast(autocast, is_autocast_enabled)
        self.checkpoints(checkpoint)
        intercept_functions(self, apply, view_of, is_users_class)

    def refusals(self) -> None:
        def on_hooks(hooks: Any) -> None:
            if type(hooks) is not torch.autograd.graph.save_on_cpu:  # which changes no value
                _refuse(
                    self._recorder, "sets hooks on the tensors that autograd saves", _SAVING_FIX
                )

        def entropy(original: Any, count: int) -> Any:
            if _draws_for_model(sys._getframe(2)):
                _refuse(self._recorder, _DRAWS_ENTROPY, DRAW_FIX)
            return original(count)

        def hashed(original: Any, x: Tensor) -> Any:
            if is_number(x) and is_users(file_of(sys._getframe(2))):
                with self._recorder.working():
                    numbers.refuse_as_key()
            return original(x)

        self.wrap(Tensor, "__hash__", hashed)
        self.saved_tensor_hooks(on_hooks)
        self.seeding(lambda *args, **kwargs: _refuse(self._recorder, SETS_SEED, SEED_FIX))
        self.wrap(os, "urandom", entropy)
        clocks.watch(self, clocks.Watcher(self.on_reading, self._recorder.answers))
        self.unseeded_generators(lambda *_: _refuse(self._recorder, _DRAWS_ENTROPY, DRAW_FIX))

    def environment(self, around: Surroundings) -> None:
        def read(original: Any, environ: Any, name: Any) -> Any:
            frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(2)))
            asker = next(f for f in frames if f.f_globals.get("__name__") not in _ENVIRON_METHODS)
            if is_own(asker.f_code.co_filename) and type(name) is str and not is_incidental(asker):
                around.note_variable(name)
            return original(environ, name)

        self.wrap(type(os.environ), "__getitem__", read)


def _draws_for_model(frame: FrameType) -> bool:
    """Rather than for torch, or for the name of a temporary file."""
    files = (each.f_code.co_filename for each, _ in traceback.walk_stack(frame))
    asker = next(
        file for file in files if file not in (random.__file__, secrets.__file__, uuid.__file__)
    )
    return is_users(asker) and not is_incidental(frame)


def _short_name(path: str) -> str:
    """`query` for `layers.0.attention.query`, and `layers_0` for `layers.0`."""
    parts = path.split(".")
    words = [index for index, part in enumerate(parts) if not part.isdigit()]
    return "_".join(parts[words[-1] :] if words else ["module", *parts])


class _Methods(TorchFunctionMode):
    """The Tensor methods that read data or change gradients without calling an op."""

    def __init__(self, recorder: Recorder, duals: derivatives.Duals) -> None:
        super().__init__()
        self._recorder, self._has_numbers = recorder, False
        self._duals = duals

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder, kwargs, name = self._recorder, kwargs or {}, getattr(func, "__name__", "")
        if kwargs.get("device") is not None:  # or `torch.tensor` would take memory on a GPU
            if not isinstance(kwargs["device"], int):
                recorder.named_devices.add(torch.device(kwargs["device"]))
            kwargs = {**kwargs, "device": CPU}
        asked = getattr(func.__self__, "__name__", "") if name == "__get__" else name
        if asked in DEVICE_QUESTIONS and is_fake(args[0]):
            device = recorder.answers.device_for(sys._getframe(1))
            return DEVICE_QUESTIONS[asked](device)
        if func is call_whole:
            with recorder.working():
                return recorder.record(args[0], args[1:], kwargs)
        if name in ("__get__", "__set__") and func.__self__ is DATA:
            with recorder.working():
                return self._set_data(*args) if args[1:] else self._data(args[0])
        if name == "__get__" and func.__self__ in (IS_LEAF, GRAD_FN) and is_fake(args[0]):
            with recorder.working():
                is_leaf = recorder.is_leaf(args[0])
            return is_leaf if func.__self__ is IS_LEAF else None if is_leaf else _GradFn(recorder)
        if name in ("split", "split_with_sizes") and _splits_by_data(args, kwargs):
            return recorder.selections.split(*args[:2])
        if name == "item" and is_fake(args[0]):
            with recorder.working():
                if is_count(recorder.read(args[0])):  # a loop asks if it is zero, or splits by it
                    return args[0]
        if name == "__format__" and is_fake(args[0]) and not depends_on_data(recorder, args[0]):
            return format(args[0].item(), *args[1:]) if not args[0].dim() else func(*args)
        if name in ("tolist", "numpy", "__array__"):
            with recorder.working():
                real = contents(recorder, args[0])
            with recorder.fakes.for_real():
                return func(real, *args[1:], **kwargs)
        if name in ("data_ptr", "untyped_storage", "storage", "__dlpack__"):
            with recorder.working():
                raise refusal(
                    f"reaches for a tensor's memory ({name}), as a kernel of its own would",
                    "register that kernel with torch.library.custom_op, or use torch's ops",
                    kind=LeavesTorch,
                )
        is_single = name == "item" or (name == "__format__" and not args[0].dim())
        is_numeric = is_single and is_fake(args[0]) and args[0].dtype != torch.bool
        is_numeric = is_numeric and depends_on_data(recorder, args[0])
        if is_numeric and name == "item":
            self._has_numbers = True
            return numbers.of_item(args[0])
        if is_numeric or (name in ("__format__", "__repr__") and is_number(args[0])):
            return numbers.text_in(sys._getframe(1))
        result = numbers.operate(recorder, name, args, kwargs) if self._has_numbers else None
        if result is not None:
            return result
        if (built := scalars.built(func, args, kwargs)) is not None:
            return built
        if self._has_numbers and name not in ("__get__", "__bool__", "detach"):
            args, kwargs = numbers.beside_tensors(args, kwargs)
        if name == "register_hook":
            with self:
                return functions.register_hook(recorder, *args, **kwargs)
        if name == "register_post_accumulate_grad_hook":
            _refuse(recorder, "registers a hook on a gradient", HOOK_FIX)
        if name == "_pad_packed_sequence":
            return sequences.unpack(recorder, *args)
        if getattr(func, "namespace", "") == "higher_order":
            _refuse(recorder, f"calls {name}, but a program has no loops", _LOOP_FIX)
        if func is torch.autograd.grad and not any(map(is_transformed, args[1])):
            return derivatives.grad(recorder, *args, **kwargs)
        if func in (torch.autograd.backward, Tensor.backward):
            return derivatives.backward(recorder, *args, **kwargs)
        if name == "_make_dual" and not in_a_transform():
            return self._duals.make(*args[:2])
        if name == "_unpack_dual" and not in_a_transform():
            return args[0], self._duals.tangent_of(args[0])
        is_indexed = func in (Tensor.__getitem__, Tensor.__setitem__) and is_fake(args[0])
        if is_indexed and (run := recorder.selections.of_run(*args[:2])):
            part = func(args[0], run, *args[2:])
            return None if part is None else recorder.selections.as_view_of(args[0], part)
        if func in (Tensor.__getitem__, Tensor.__setitem__) and not in_a_transform():
            return (indexing.put if args[2:] else indexing.get)(recorder, *args)
        if func in (torch.tensor, torch.as_tensor) and _is_one_integer(args, kwargs):
            return torch.scalar_tensor(args[0], dtype=kwargs.get("dtype") or torch.int64)
        if func is nn.functional.linear and in_a_transform() and args[2:] and args[0].dim() > 2:
            product = func(*args[:2])  # with a bias, torch's would fix the leading sizes
            return product if args[2] is None else product + args[2]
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
        _refuse(self._recorder, f"reaches into autograd's graph (grad_fn.{name})", HOOK_FIX)


def _is_one_integer(args: Any, kwargs: dict[str, Any]) -> bool:
    """`torch.tensor(x.shape[0])` would fix that size."""
    return bool(args) and type(args[0]) in (int, torch.SymInt) and not kwargs.get("requires_grad")


def _splits_by_data(args: Any, kwargs: dict[str, Any]) -> bool:
    sizes = args[1] if args[1:] and isinstance(args[1], list | tuple) else [None]
    return all(map(torch.is_tensor, sizes)) and kwargs.get("dim", (*args, 0)[2]) == 0
