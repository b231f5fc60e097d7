"""State by name, shared between executors."""

from __future__ import annotations

import math
import weakref
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from stepgraph._ir.errors import StepgraphError, listing, suggest
from stepgraph._ir.variables import LEARNING_RATE, Kind, Variable

from .feeds import as_tensor, keeps_its_values
from .storage import Storage


class Scope(Mapping[str, Tensor]):
    """The state of one or more executors, as whole tensors under their logical names.

    Reading gives a copy, and assigning takes effect at the next run without recompiling. On
    several ranks, every rank must read sharded state together, and assign the same value.
    """

    # Each executor lays its state out in its own way. The scope knows which of them wrote a name
    # last, and brings the others up to date before they run.

    def __init__(self) -> None:
        self._latest: dict[str, Storage | Tensor] = {}  # a tensor until a program uses the name
        self._aliases: dict[str, str] = {}  # the other names of tied tensors
        self._stale: weakref.WeakKeyDictionary[Storage, set[str]] = weakref.WeakKeyDictionary()
        self._last_writer: Storage | None = None
        self._merged_runs = 0  # runs since the last update
        self._spoiled: set[str] = set()  # what a failed call may have left half written

    def __getitem__(self, name: str) -> Tensor:
        name = self._aliases.get(name, name)
        if name not in self._latest:
            raise _UnknownName(f"The scope has no {name!r}.", suggest(name, self._latest))
        holder = self._latest[name]
        with torch.inference_mode(False), torch.no_grad():
            return holder.clone() if isinstance(holder, Tensor) else holder.read(name)

    def __setitem__(self, name: str, value: Any) -> None:
        name = self._aliases.get(name, name)
        tensor = as_tensor(value, f"The value for {name!r}")
        holder = self._latest.get(name)
        if not isinstance(holder, Storage):
            if self._stale and holder is None:
                raise _UnknownName(f"The scope has no {name!r}.", suggest(name, self._latest))
            self._latest[name] = tensor.clone()
            return
        _check_value(holder.variables[name], tensor)
        if name == LEARNING_RATE and tensor.is_cpu and not math.isfinite(tensor.item()):
            cause = f"A learning rate of {tensor.item()} would destroy every weight."
            raise StepgraphError(cause, "check the schedule that computed it")
        with torch.inference_mode(False), torch.no_grad():
            for storage, stale in self._stale.items():
                if name in storage.variables:
                    storage.write(name, tensor)
                    stale.discard(name)
        self._last_writer = None

    def __contains__(self, name: object) -> bool:
        return name in self._latest or name in self._aliases

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._latest))

    def __len__(self) -> int:
        return len(self._latest)

    def __repr__(self) -> str:
        return f"<Scope: {listing(self._latest)}>"

    __eq__ = object.__eq__
    __hash__ = object.__hash__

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
        for variable in shared:
            name, holder = variable.name, self._latest.get(variable.name)
            if name in known:
                storage.write(name, self[known[name]])
            # Reads come from the widest copy: a trainer's master, not an evaluator's half weight.
            if not isinstance(holder, Storage) or _width(holder, name) < _width(storage, name):
                self._latest[name] = storage
            for key in set(variable.keys) - {name}:
                self._latest.pop(key, None)
                self._aliases[key] = name
        self._stale[storage] = set()
        self._last_writer = None
        return [variable.name for variable in shared if variable.name not in known]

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
                storage.write(name, self[name])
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
    if not keeps_its_values(value, variable.type.dtype):
        cause = f"{variable.name!r} is {variable.type.dtype}, which cannot hold the given values."
        raise StepgraphError(cause, "round or convert them yourself")


def _check_shape(variable: Variable, shape: Collection[int]) -> None:
    if tuple(shape) != variable.whole_shape:
        raise StepgraphError(
            f"{variable.name!r} has shape {list(variable.whole_shape)} in the program, but is "
            f"given {list(shape)}.",
            "assign the whole tensor, and share a scope only between programs of one model",
        )
