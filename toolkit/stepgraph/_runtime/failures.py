"""Says what has become of the state when a call fails, above all for lack of memory."""

from __future__ import annotations

import re
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch

from stepgraph._ir.errors import StepgraphError
from stepgraph._lowering.memory.budget import OutOfMemory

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


Advice = Callable[[], str]  # what to do about a full GPU; it may take seconds to work out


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
def reading(doing: str, advice: Advice | None = None) -> Iterator[None]:
    """Around a call that changes no state."""
    try:
        yield
    except Exception as error:
        if (lack := _with_remedy(error, _MAKE_ROOM, advice)) is None:
            raise
        raise _told(doing, lack, Progress.UNTOUCHED, communicates=False) from error


@contextmanager
def changing(
    doing: str, storage: Storage, scope: Scope, advice: Advice | None, *, communicates: bool
) -> Iterator[None]:
    """Around a call that writes the state. If it leaves that half written, the scope is marked."""
    guard = storage.guard
    with signals.deferred(can_stop=lambda: guard.progress is Progress.UNTOUCHED):
        try:
            yield
        except BaseException as error:
            lacks = isinstance(error, OutOfMemory) or shortage_behind(error)
            if guard.progress is Progress.TORN or (communicates and lacks):
                scope._spoiled.update(name for name in storage.variables if name in scope)
            if (lack := _with_remedy(error, _NEED_LESS, advice)) is None:
                raise
            raise _told(doing, lack, guard.progress, communicates=communicates) from error
        finally:
            guard.progress = Progress.UNTOUCHED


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


def _with_remedy(error: BaseException, fix: str, advice: Advice | None) -> OutOfMemory | None:
    """Any lack of memory as our error. An allocator's gets `fix`, or on a GPU the `advice`."""
    if isinstance(error, OutOfMemory):
        return error
    if (shortage := shortage_behind(error)) is None:
        return None
    if advice and any(isinstance(link, torch.OutOfMemoryError) for link in _causes(error)):
        with suppress(Exception):  # the shortage matters more than why it cannot be estimated
            fix = advice()
    return OutOfMemory(shortage, fix)


def _told(doing: str, lack: OutOfMemory, progress: Progress, *, communicates: bool) -> Exception:
    failed = f"{doing} ran out of memory"
    if communicates:  # a second try would pair its collectives with the wrong ones of its peers
        cause = f"{failed}. This rank is now out of step with the others: the state is not usable."
        return StepgraphError(f"{cause} {lack.cause}", f"restart from a checkpoint, and {lack.fix}")
    if progress is Progress.TORN:
        cause = f"{failed} when it may have begun to write, so the state is not usable."
        return StepgraphError(f"{cause} {lack.cause}", _RECOVER)
    if progress is Progress.DONE:
        cause = f"{failed} for its results. The run itself has taken effect."
        return OutOfMemory(f"{cause} {lack.cause}", "fetch less")
    return OutOfMemory(f"{failed}. The state is as it was. {lack.cause}", lack.fix)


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
    if isinstance(error, OutOfMemory):
        return False
    worded = isinstance(error, RuntimeError) and any(words in str(error) for words in _SYMPTOMS)
    return worded or isinstance(error, torch.OutOfMemoryError | MemoryError)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """Not the contexts: one may be an earlier shortage, which the caller is handling."""
    while error is not None:
        yield error
        error = error.__cause__
