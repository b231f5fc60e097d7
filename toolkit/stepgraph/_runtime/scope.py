"""State by name, shared between executors."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from stepgraph._ir.errors import StepgraphError, listing, suggest
from stepgraph._ir.parallel.placement import REPLICATED, Partial, Varying
from stepgraph._ir.state.given_values import (
    as_tensor,
    check_holds,
    check_no_overflow,
    check_range,
    in_range,
    may_overflow,
    range_of,
)
from stepgraph._ir.state.variables import LEARNING_RATE, UPDATE_COUNT, Kind, Variable

from .deferred_checks import DeferredChecks
from .distributed.checksums import checksum
from .storage import Storage


class Scope(Mapping[str, Tensor]):
    """The state of one or more executors, as whole tensors under their logical names.

    Reading gives a copy, and assigning takes effect at the next run without recompiling. On
    several ranks, every rank must read sharded state together, and assign the same value.
    Threads take turns with a scope and with its executors.

    Example:
        >>> exe = sg.Executor(program, scope=sg.Scope())
        >>> exe.scope["@lr"] = 3e-4
        >>> exe.scope["0.weight@m"].shape
        torch.Size([32, 8])
    """

    # Each executor lays its state out in its own way. The scope knows which of them wrote a name
    # last, and brings the others up to date before they run.

    def __init__(self) -> None:
        self._latest: dict[str, Storage | Tensor] = {}  # a tensor until a program uses the name
        self._aliases: dict[str, str] = {}  # the other names of tied tensors
        self._stale: weakref.WeakKeyDictionary[Storage, set[str]] = weakref.WeakKeyDictionary()
        self._last_writer: Storage | None = None
        self._merged_runs = 0  # runs since the last update
        self._window: frozenset[str] = frozenset()  # the sums that those runs added to
        self._spoiled: set[str] = set()  # what a failed call may have left half written
        self._checks = DeferredChecks()
        weakref.finalize(self, self._checks.close)
        self._unconfirmed: dict[str, int] = {}  # checksums of values that ranks must compare
        self._lock = threading.RLock()

    def __getitem__(self, name: str) -> Tensor:
        with self._exclusive():
            return self._read(name)

    def __setitem__(self, name: str, value: Any) -> None:
        tensor = as_tensor(value, f"The value for {name!r}")
        with self._exclusive():
            self._assign(self._aliases.get(name, name), tensor)

    def __contains__(self, name: object) -> bool:
        return name in self._latest or name in self._aliases

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._latest))

    def __len__(self) -> int:
        return len(self._latest)

    def __repr__(self) -> str:
        return f"<Scope: {listing(self._latest)}>"

    def __deepcopy__(self, memo: dict[int, Any]) -> Scope:
        """A snapshot of the values, which no executor uses yet."""
        snapshot = Scope()
        with self._exclusive():
            snapshot._latest, snapshot._aliases = dict(self.items()), dict(self._aliases)
            snapshot._merged_runs, snapshot._window = self._merged_runs, self._window
            snapshot._spoiled = set(self._spoiled)
        return snapshot

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        """Come after all earlier uses of the state, by any thread and on any CUDA stream."""
        with self._lock, torch.inference_mode(False), torch.no_grad():
            for storage in self._stale:
                storage.follow_stream()
            yield

    def _read(self, name: str) -> Tensor:
        name = self._aliases.get(name, name)
        if name not in self._latest:
            raise _UnknownName(f"The scope has no {name!r}.", suggest(name, self._latest))
        holder = self._latest[name]
        return holder.clone() if isinstance(holder, Tensor) else holder.read(name)

    def _assign(self, name: str, tensor: Tensor) -> None:
        holder = self._latest.get(name)
        if not isinstance(holder, Storage):
            if self._stale and holder is None:
                raise _UnknownName(f"The scope has no {name!r}.", suggest(name, self._latest))
            if range_of(name) and not tensor.dim():
                check_holds(name, torch.float64, tensor.cpu())
            self._latest[name] = tensor.clone()
            return
        _check_value(holder.variables[name], tensor)
        if range_of(name) and not tensor.is_cpu:
            tensor = self._kept_in_range(name, tensor, holder)
        self._note_assignment(name, tensor, holder)
        for storage, stale in self._stale.items():
            if name in storage.variables:
                storage.write(name, tensor)
                stale.discard(name)
        self._last_writer = None

    def _kept_in_range(self, name: str, scalar: Tensor, holder: Storage) -> Tensor:
        """A schedule may be computed on the GPU. Then the error comes later, without a wait."""
        waits_anyway = holder.context.mesh.world_size > 1 or scalar.device != holder.context.device
        if scalar.dtype == torch.bool or waits_anyway:
            check_range(name, scalar.item())
            return scalar
        self._checks.add(functools.partial(check_range, name), scalar)
        old = holder.read(name)
        return torch.where(in_range(name, scalar.double()), scalar.to(old.dtype), old)

    def _note_assignment(self, name: str, value: Tensor, holder: Storage) -> None:
        placements = (
            storage.placements.get(name, REPLICATED) for storage in (holder, *self._stale)
        )
        may_differ = any(found.axis_of(Partial, Varying) for found in placements)
        if holder.context.mesh.world_size > 1 and not may_differ:
            self._unconfirmed[name] = checksum(value.to(holder.variables[name].type.dtype))

    @contextmanager
    def _admitting(self) -> Iterator[None]:
        """If a new executor fails to start, its unfilled tensors must not pass for the state."""
        before = dict(self._latest), dict(self._aliases), self._stale.copy()
        try:
            yield
        except BaseException:
            self._latest, self._aliases, self._stale = before
            raise

    def _attach(self, storage: Storage) -> list[str]:
        """Give a new executor what the scope has. Returns the names that it must fill itself."""
        shared = [v for v in storage.variables.values() if v.kind not in (Kind.CONSTANT, Kind.COPY)]
        known = {v.name: key for v in shared if (key := self._source_of(v)) is not None}
        self._check_another_optimizer(shared)
        for variable in shared:
            name, holder = variable.name, self._latest.get(variable.name)
            if name in known:
                storage.write(name, value := self._read(known[name]))
                if isinstance(self._latest[known[name]], Tensor):
                    self._note_assignment(name, value, storage)
            # Reads come from the widest copy: a trainer's master, not an evaluator's half weight.
            if not isinstance(holder, Storage) or _width(holder, name) < _width(storage, name):
                self._latest[name] = storage
            for key in set(variable.keys) - {name}:
                self._latest.pop(key, None)
                self._aliases[key] = name
        self._stale[storage] = set()
        self._last_writer = None
        return [variable.name for variable in shared if variable.name not in known]

    def _check_another_optimizer(self, variables: Collection[Variable]) -> None:
        """A scope has one rate and one update count, which a second optimizer may not expect."""
        joining = {variable.name: variable for variable in variables}
        rated, counting = self._latest.get(LEARNING_RATE), self._latest.get(UPDATE_COUNT)
        cause = "Another program already trains in this scope"
        fix = (
            "for an optimizer of its own, run program.with_state(other.state_dict()) in a new scope"
        )
        if isinstance(rated, Storage) and LEARNING_RATE in joining:
            asked, now = joining[LEARNING_RATE].fill, rated.read(LEARNING_RATE).item()
            if asked not in (rated.variables[LEARNING_RATE].fill, now):
                cause += f", whose {LEARNING_RATE} of {now} would replace this program's {asked}."
                raise StepgraphError(cause, f"assign that rate to the scope first; or, {fix}")
        fresh = [name for name in joining if name.endswith("@v") and name not in self._latest]
        if isinstance(counting, Storage) and fresh:
            raise StepgraphError(
                f"{cause}, and {UPDATE_COUNT} counts its updates. {listing(fresh)} would start "
                "afresh, and get the wrong bias correction.",
                fix,
            )

    def _join_window(self, sums: frozenset[str]) -> None:
        """Before a call that uses these sums of gradients. One count of runs serves them all."""
        if self._merged_runs and sums is not self._window and sums != self._window:
            raise StepgraphError(
                "Another program in this scope is part-way through a merge of other gradients.",
                "finish or flush() its merge first, or give each program a scope of its own",
            )
        self._window = sums

    def _source_of(self, variable: Variable) -> str | None:
        """The name under which the scope has a value for `variable`, once it is known to fit."""
        names = dict.fromkeys((variable.name, *variable.keys))
        found = [name for name in (self._aliases.get(n, n) for n in names) if name in self._latest]
        for name in found:
            holder = self._latest[name]
            if isinstance(holder, Tensor):
                _check_value(variable, holder)
                if name != found[0] and not _equal(holder, self[found[0]]):
                    cause = f"{listing(names)} are tied, but the scope gives them different values."
                    raise StepgraphError(cause, "assign only one of them")
            elif name != variable.name:
                raise StepgraphError(
                    f"{variable.name!r} and {name!r} are not tied alike in this program and in "
                    "another that uses the scope.",
                    "export both programs from one model, or give this one a scope of its own",
                )
            else:
                _check_shape(variable, holder.variables[name].whole_shape)
        return found[0] if found else None

    def _refresh(self, storage: Storage) -> None:
        """Before a run: fetch what other executors have written since."""
        if stale := self._stale[storage]:
            for name in sorted(stale):
                storage.write(name, self._read(name))
            stale.clear()
            self._last_writer = None

    def _wrote(self, storage: Storage, names: Collection[str]) -> None:
        """After a run. `names` is the same every time, so a streak of runs costs nothing."""
        if self._last_writer is not storage and names:
            self._latest.update(dict.fromkeys(names, storage))
            for other, stale in self._stale.items():
                if other is not storage:
                    stale.update(name for name in names if name in other.variables)
            self._last_writer = storage


class _UnknownName(StepgraphError, KeyError):
    """Also a KeyError, so that `get` works."""


def _width(storage: Storage, name: str) -> int:
    return storage.variables[name].type.dtype.itemsize


def _equal(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and torch.allclose(a, b.to(a), rtol=0, atol=0, equal_nan=True)


def _check_value(variable: Variable, value: Tensor) -> None:
    _check_shape(variable, value.shape)
    check_holds(variable.name, variable.type.dtype, value)
    if may_overflow(variable, value.dtype):
        check_no_overflow(variable.name, value)


def _check_shape(variable: Variable, shape: Collection[int]) -> None:
    if tuple(shape) != variable.whole_shape:
        raise StepgraphError(
            f"{variable.name!r} has shape {list(variable.whole_shape)} in the program, but is "
            f"given {list(shape)}.",
            "assign the whole tensor, and share a scope only between programs of one model",
        )
