"""Fake tensors, and the symbolic integers that their sizes can be."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher as enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.fx.experimental.symbolic_shapes import statically_known_true as statically_known_true


def new_fake_mode() -> fake_tensor.FakeTensorMode:
    shapes = ShapeEnv(duck_shape=False)
    return fake_tensor.FakeTensorMode(shape_env=shapes, allow_non_fake_inputs=True)


def new_symbol(mode: Any, name: str, example: int) -> torch.SymInt:
    symbol = mode.shape_env.create_symbol(example, ConstantSource(name), DimDynamic.DYNAMIC)
    return mode.shape_env.create_symintnode(symbol, hint=example)


def stop_caching(mode: Any) -> None:
    """For a caller that remembers results itself. With symbols, a third of an op's time goes into
    its entry in the mode's own cache."""
    mode.cache_enabled = False


def expression_of(symbolic: Any) -> Any:
    """In sympy."""
    return symbolic.node.expr


def guards_of(mode: Any) -> list[Any]:
    """In sympy, the answers that ops have been given to their questions about sizes."""
    return [guard.expr for guard in mode.shape_env.guards]


def without_guards(mode: Any) -> AbstractContextManager[None]:
    return mode.shape_env.suppress_guards()


@contextmanager
def fake_dispatch(mode: Any) -> Iterator[None]:
    """Torch's rules for symbolic sizes are written in Python, and need its Python dispatcher."""
    with mode, enable_python_dispatcher():
        yield


@contextmanager
def quiet_failures() -> Iterator[None]:
    """Fake tensors log a traceback of their own before they raise."""
    logger: logging.Logger = fake_tensor.log
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled


def blank_fake(mode: Any, shape: Any, dtype: torch.dtype) -> FakeTensor:
    """A fake tensor on the CPU, made without any mode seeing an op."""
    with torch._C._DisableTorchDispatch():
        blank = torch.empty(shape, dtype=dtype, device="meta")
    return FakeTensor(mode, blank, torch.device("cpu"))
