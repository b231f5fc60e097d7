"""What it takes to see whole ops, such as `linear`, as a model calls them on fake tensors."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
import torch._meta_registrations
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch._dynamo.source import ConstantSource
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._subclasses import fake_tensor
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._python_dispatch import _disable_current_modes

from .patches import Patches

NEEDS_DATA = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)
# A function mode is given the `__get__` or `__set__` of these.
DATA, IS_LEAF, GRAD_FN = (vars(torch._C.TensorBase)[n] for n in ("data", "is_leaf", "grad_fn"))
outside_transforms = temporarily_clear_interpreter_stack
in_a_transform = torch._C._are_functorch_transforms_active
without_function_modes = torch._C.DisableTorchFunction


def strict_fake_mode(on_fixed: Callable[[Any], object]) -> fake_tensor.FakeTensorMode:
    """Its ops raise NEEDS_DATA. `on_fixed` hears of each symbol that must be one number."""
    numbers = itertools.count(100_000)

    class Shapes(ShapeEnv):
        def _set_replacement(self, a: Any, tgt: Any, msg: str) -> None:
            if tgt.is_number:
                on_fixed(a)
            super()._set_replacement(a, tgt, msg)

        def _generate_unique_id(self, source_name: str) -> int:
            """In order. Of two equal symbols torch keeps one by name, and two calls must agree."""
            return next(numbers)

    shapes = Shapes(
        duck_shape=False, allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False
    )
    return fake_tensor.FakeTensorMode(shape_env=shapes)


def new_count(mode: Any, name: str, example: int) -> torch.SymInt:
    """A symbol that is not assumed to be above 1, so that `count == 0` is really asked."""
    shapes = mode.shape_env
    symbol = shapes.create_symbol(
        example,
        ConstantSource(name),
        DimDynamic.DYNAMIC,
        positive=None,
        do_not_specialize_zero_one=True,
    )
    return shapes.create_symintnode(symbol, hint=example)


def unified(mode: Any, expression: Any) -> Any:
    """With one symbol for all that are known to be equal."""
    return mode.shape_env.replace(expression)


def example_of(size: Any) -> Any:
    return size if type(size) is int else size.node.hint


def new_meta(dtype: torch.dtype, shape: Sequence[Any], strides: Sequence[Any]) -> Tensor:
    with without_modes():
        return torch.empty_strided(shape, strides, dtype=dtype, device="meta")


def new_fake(mode: Any, meta: Tensor) -> Tensor:
    """It has the layout and the memory of `meta`."""
    fake = fake_tensor.FakeTensor(mode, meta, torch.device("cpu"))
    torch._C._set_throw_on_mutable_data_ptr(fake)  # an extension would write to address 0
    return fake


def is_fake(value: object) -> bool:
    return isinstance(value, fake_tensor.FakeTensor)


def is_transformed(value: object) -> bool:
    """Whether `torch.func.grad` or its kin has wrapped it. Their autograd stays on in a trace."""
    return isinstance(value, Tensor) and torch._C._functorch.is_functorch_wrapped_tensor(value)


def pass_for_parameter(fake: Tensor) -> None:
    fake._is_param = True


def memory_of(tensor: Tensor) -> int:
    """Equal for tensors that share memory, fakes included."""
    return tensor.untyped_storage()._cdata


@contextmanager
def without_modes() -> Iterator[None]:
    with torch._C._DisableTorchDispatch(), without_function_modes():
        yield


def whole_ops() -> AbstractContextManager[None]:
    """Turn autograd off: it would break `linear` or `layer_norm` up before a mode sees them."""
    keys = DispatchKeySet(DispatchKey.AutogradFunctionality)
    for key in ("AutogradOther", "AutogradNestedTensor", "ADInplaceOrView"):
        keys = keys.add(getattr(DispatchKey, key))
    return torch._C._ExcludeDispatchKeyGuard(keys)


def way_back() -> Callable[[], AbstractContextManager[None]]:
    """A context in which ops are dispatched as they are now, whatever is entered meanwhile."""
    keys = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()

    @contextmanager
    def as_before() -> Iterator[None]:
        with (
            _disable_current_modes(),
            torch._C._ForceDispatchKeyGuard(*keys),
            without_function_modes(),
        ):
            yield

    return as_before


@contextmanager
def fewer_questions() -> Iterator[None]:
    """Each answer about a size becomes a condition, so spare those that no result depends on."""
    with Patches() as patches:
        for backend in (torch.backends.mkldnn, torch.backends.nnpack):  # they ask about the batch
            patches.callback(backend.set_flags, *backend.set_flags(False))
        patches.set(torch._meta_registrations, "div_rtn", operator.floordiv)  # pooling's remainder
        yield
