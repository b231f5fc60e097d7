"""Says what has become of the state when a call fails, above all for lack of memory."""

from __future__ import annotations

import re
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch

from stepgraph._ir.errors import StepgraphError
from stepgraph._lowering.memory.budget import OverBudget

from . import signals
from .scope import Scope
from .state_guard import Progress
from .storage import Storage

# CUDA itself, cuBLAS, cuDNN and the CPU's allocator raise plain RuntimeErrors.
_SYMPTOMS = ("out of memory", "_ALLOC_FAILED", "_ALLOCATION_FAILED", "can't allocate memory")
_OF_DTYPES = re.compile(r"dtype|scalar type|Input type|not implemented for '")
_NEED_LESS = "feed smaller batches and merge their gradients, or apply FitMemory"
_MAKE_ROOM = "free what else is on the device, or shard the state"
_RECOVER = (
    "load() a checkpoint; or, to go on with the weights as they are, make a new executor of "
    "program.with_state(exe.state_dict())"
)


class OutOfMemory(StepgraphError, torch.OutOfMemoryError):
    """The state is usable. It is torch's error too, so code that retries on that one works."""


class WrongDtype(StepgraphError, RuntimeError):
    """Export runs no kernel, so it takes examples of dtypes that the model's ops then refuse."""


def check_not_nested(scope: Scope) -> None:
    """Threads wait for their turn, but a signal's handler runs in the thread that it stops."""
    if any(storage.guard.progress is Progress.TORN for storage in scope._stale):
        cause = "The state is not usable now: this call comes from the middle of another."
        raise StepgraphError(cause, "in a signal handler, only set a flag, and save after the run")


def check_usable(scope: Scope) -> None:
    if scope._spoiled:
        cause = "The state is not usable: an earlier call failed part-way through changing it."
        raise StepgraphError(cause, _RECOVER)


@contextmanager
def reading(doing: str) -> Iterator[None]:
    """Around a call that changes no state."""
    try:
        yield
    except Exception as error:
        if (shortage := shortage_behind(error)) is None:
            raise
        cause = f"{doing} ran out of memory. The state is as it was. {shortage}"
        raise OutOfMemory(cause, _MAKE_ROOM) from error


@contextmanager
def changing(doing: str, storage: Storage, scope: Scope, *, communicates: bool) -> Iterator[None]:
    """Around a call that writes the state. If it leaves that half written, the scope is marked."""
    guard = storage.guard
    with signals.deferred(can_stop=lambda: guard.progress is Progress.UNTOUCHED):
        try:
            yield
        except BaseException as error:
            shortage = shortage_behind(error)
            if guard.progress is Progress.TORN or (communicates and shortage):
                scope._spoiled.update(name for name in storage.variables if name in scope)
            if isinstance(error, OverBudget) and not communicates:
                fix = "feed smaller batches and merge their gradients, or raise the budget"
                raise OutOfMemory(f"{error} The state is as it was.", fix) from error
            if shortage is not None:
                raise _lack_of_memory(doing, shortage, guard.progress, communicates) from error
            raise
        finally:
            guard.progress = Progress.UNTOUCHED


@contextmanager
def advising(advice: Callable[[], str]) -> Iterator[None]:
    """Around `reading` or `changing`. If a GPU's memory has run out, `advice` says what to do."""
    try:
        yield
    except StepgraphError as error:
        vague = next((fix for fix in (_NEED_LESS, _MAKE_ROOM) if error.fix.endswith(fix)), None)
        if vague and any(
            isinstance(link, torch.OutOfMemoryError) for link in _causes(error.__cause__)
        ):
            with suppress(Exception):  # the shortage matters more than why it cannot be estimated
                error.fix = error.fix.removesuffix(vague) + advice()
                error.args = error.cause, error.fix
        raise


@contextmanager
def computing_on_feeds() -> Iterator[None]:
    """Around the ops of a step, which are the first to see the dtypes that export was given."""
    try:
        yield
    except Exception as error:
        if not any(map(_is_of_dtypes, _causes(error))):
            raise
        raise WrongDtype(
            error.cause if isinstance(error, StepgraphError) else f"run() failed: {error}",
            "feeds are converted to the example's dtypes, so export with those that the model "
            "takes in eager PyTorch (NumPy's default is float64, and class labels are int64)",
        ) from error


def _is_of_dtypes(error: BaseException) -> bool:
    """ATen has no class for this error, so only its words tell."""
    from_aten = type(error) in (RuntimeError, NotImplementedError)
    return from_aten and bool(_OF_DTYPES.search(str(error)))


def _lack_of_memory(doing: str, shortage: str, progress: Progress, communicates: bool) -> Exception:
    failed = f"{doing} ran out of memory"
    if communicates:  # a second try would pair its collectives with the wrong ones of its peers
        cause = f"{failed}. This rank is now out of step with the others: the state is not usable."
        return StepgraphError(f"{cause} {shortage}", f"restart from a checkpoint, and {_NEED_LESS}")
    if progress is Progress.TORN:
        cause = f"{failed} when it may have begun to write, so the state is not usable."
        return StepgraphError(f"{cause} {shortage}", _RECOVER)
    if progress is Progress.DONE:
        cause = f"{failed} for its results. The run itself has taken effect."
        return OutOfMemory(f"{cause} {shortage}", "fetch less")
    return OutOfMemory(f"{failed}. The state is as it was. {shortage}", _NEED_LESS)


def shortage_behind(error: BaseException) -> str | None:
    """The allocator's message, if `error` comes of a failed allocation.

    It also frees the tensors that the tracebacks hold, so that a handler has room to try again.
    """
    chain = list(_causes(error))
    found = next(filter(_is_shortage, reversed(chain)), None)
    if found is None:
        return None
    for link in chain:
        traceback.clear_frames(link.__traceback__)
    return str(found).strip().partition("\n")[0] or type(found).__name__


def _is_shortage(error: BaseException) -> bool:
    worded = isinstance(error, RuntimeError) and any(words in str(error) for words in _SYMPTOMS)
    return worded or isinstance(error, torch.OutOfMemoryError | MemoryError)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """Not the contexts: one may be an earlier shortage, which the caller is handling."""
    while error is not None:
        yield error
        error = error.__cause__
