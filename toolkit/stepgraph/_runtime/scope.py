"""State by name, shared between executors."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from stepgraph._ir.errors import StepgraphError, suggest
from stepgraph._ir.variables import Kind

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

    def __getitem__(self, name: str) -> Tensor:
        name = self._aliases.get(name, name)
        if name not in self._latest:
            raise _UnknownName(f"The scope has no {name!r}.", suggest(name, self._latest))
        holder = self._latest[name]
        with torch.inference_mode(False), torch.no_grad():
            return holder.clone() if isinstance(holder, Tensor) else holder.read(name)

    def __setitem__(self, name: str, value: Any) -> None:
        name = self._aliases.get(name, name)
        tensor = _as_tensor(name, value)
        holder = self._latest.get(name)
        if not isinstance(holder, Storage):
            if self._stale and holder is None:
                raise _UnknownName(f"The scope has no {name!r}.", suggest(name, self._latest))
            self._latest[name] = tensor.clone()
            return
        _check_shape(name, tensor.shape, holder)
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

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def _attach(self, storage: Storage) -> list[str]:
        """Give a new executor what the scope has. Returns the names that it must fill itself."""
        shared = [v for v in storage.variables.values() if v.kind not in (Kind.CONSTANT, Kind.COPY)]
        known = {v.name: key for v in shared for key in (*v.keys, v.name) if key in self._latest}
        for name, key in known.items():
            holder = self._latest[key]
            shape = (
                holder.shape if isinstance(holder, Tensor) else holder.variables[key].whole_shape
            )
            _check_shape(name, shape, storage)
        for variable in shared:
            name = variable.name
            if name in known:
                storage.write(name, self[known[name]])
            if not isinstance(self._latest.get(name), Storage):
                self._latest[name] = storage
            for key in set(variable.keys) - {name}:
                if not isinstance(self._latest.get(key), Storage):
                    self._latest.pop(key, None)
                    self._aliases[key] = name
        self._stale[storage] = set()
        self._last_writer = None
        return [variable.name for variable in shared if variable.name not in known]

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


def _as_tensor(name: str, value: Any) -> Tensor:
    try:
        if isinstance(value, float):
            return torch.tensor(value, dtype=torch.float64)
        return torch.as_tensor(value).detach()
    except (TypeError, ValueError, RuntimeError):
        cause = f"{name!r} cannot be set to a {type(value).__name__}."
        raise StepgraphError(cause, "assign a tensor, an array or a number") from None


def _check_shape(name: str, shape: Collection[int], storage: Storage) -> None:
    expected = storage.variables[name].whole_shape
    if tuple(shape) != expected:
        raise StepgraphError(
            f"{name!r} has shape {list(expected)} in the program, but {list(shape)} in the scope.",
            "assign the whole tensor, and share a scope only between programs of one model",
        )
