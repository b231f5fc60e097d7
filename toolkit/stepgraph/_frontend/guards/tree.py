"""The paths that the guards follow, and what must stay equal at the end of each."""

from __future__ import annotations

import collections
import enum
import operator
import types
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch
from torch import Tensor

from stepgraph._compat import writes
from stepgraph._compat.patches import ABSENT
from stepgraph._frontend.tracer.python.places import BUFFERS_OF_BYTES, PLAIN, Access, is_a, itself

_VALUES = (*PLAIN, torch.dtype, torch.device, torch.memory_format, enum.Enum, type, frozenset,
           range, slice, types.ModuleType)  # fmt: skip


class Subject(enum.Enum):
    """What has changed. The last three are guarded only for a caller that follows the model."""

    VALUE = "value"  # an attribute, a global, an entry of a container, a submodule
    TENSOR = "tensor"  # one that is neither a parameter nor a buffer of the model
    MODE = "mode"  # a module's `training`
    HOOKS = "hooks"
    STATE = "state"  # a parameter or a buffer: which tensor it is, and its requires_grad


@dataclass(eq=False)
class Entry:
    """One value at the end of a path."""

    name: str
    subject: Subject
    probe: Callable[[Any], Any]  # what must stay equal
    seen: Any
    is_named: bool = True  # code names it; otherwise it may only have been read
    is_optional: bool = False  # it may go away
    contents: Tensor | None = None  # of a TENSOR
    shape: torch.Size | None = None  # of a parameter, which any other of that shape may replace
    branches: list[Branch] = field(default_factory=list)


@dataclass(eq=False)
class Branch:
    """The entries of one place."""

    access: Access
    label: Callable[[Any], str]
    entries: dict[Any, Entry]
    keys: Collection[Any]  # all that it had; for a long container, a range of their number
    additions: Subject | None  # what a new key would be; for attributes, if code names it
    ignored: Collection[Any] = ()


def passes(entry: Entry, value: Any) -> bool:
    if entry.probe is itself:
        return value is entry.seen or (is_value(value) and bool(value == entry.seen))
    try:
        return bool(entry.probe(value) == entry.seen)
    except (AttributeError, TypeError, RuntimeError):  # it is another kind of object now
        return False


def quick_test(
    roots: Sequence[tuple[Callable[[], Any], Entry]], *, hooks: bool
) -> Callable[[], bool]:
    """A fast test that is true only if nothing has changed."""
    entries, steps, done = [entry for _, entry in roots], [], 0
    while done < len(entries):  # one level of the tree at a time
        by_view = collections.defaultdict(list)
        for index, entry in enumerate(entries[done:], done):
            for branch in entry.branches:
                by_view[branch.access.view].append((index, branch))
        done = len(entries)
        for view, pairs in by_view.items():
            indices, branches = zip(*pairs, strict=True)
            inner = [(i, k, e) for i, b in enumerate(branches) for k, e in b.entries.items()]
            inner = [item for item in inner if hooks or not _is_empty_hook_table(item[2])]
            counts, keys = [len(b.keys) for b in branches], [key for _, key, _ in inner]
            steps.append((view, _picker(indices), counts, _picker([i for i, *_ in inner]), keys))
            entries += (entry for _, _, entry in inner)
    by_probe = collections.defaultdict[Any, dict[int, Any]](dict)
    for index, entry in enumerate(entries):
        if entry.probe is state_of:  # its parts are builtins, and so faster
            for probe, seen in zip((id, _REQUIRES_GRAD), entry.seen, strict=True):
                by_probe[probe][index] = seen
        elif entry.name and not _is_tested_as_a_holder(entry):  # a nameless root only holds others
            by_probe[entry.probe][index] = entry.seen
    probes = [(p, _picker(list(seen)), tuple(seen.values())) for p, seen in by_probe.items()]
    getters = [get for get, _ in roots]

    def holds() -> bool:
        values = [get() for get in getters]
        try:
            for view, holders, counts, owners, keys in steps:
                views = holders(values) if view is itself else list(map(view, holders(values)))
                if list(map(len, views)) != counts:
                    return False
                values += map(operator.getitem, owners(views), keys)
            return all(
                (pick(values) if probe is itself else tuple(map(probe, pick(values)))) == seen
                for probe, pick, seen in probes
            )
        except Exception:  # whatever lies on a path now
            return False

    return holds


def _is_tested_as_a_holder(entry: Entry) -> bool:
    return bool(entry.branches) and entry.probe is type and issubclass(entry.seen, dict)


def _is_empty_hook_table(entry: Entry) -> bool:
    return entry.subject is Subject.HOOKS and [len(b.keys) for b in entry.branches] == [0]


def _picker(keys: Sequence[Any]) -> Callable[[Any], tuple[Any, ...]]:
    if len(keys) > 1:
        return operator.itemgetter(*keys)
    return (lambda found, key=keys[0]: (found[key],)) if keys else lambda found: ()  # type: ignore[misc]


_REQUIRES_GRAD = operator.attrgetter("requires_grad")


def state_of(tensor: Tensor) -> tuple[int, bool]:
    return id(tensor), tensor.requires_grad


def _array(values: Any) -> tuple[Any, bytes]:
    return values.shape, writes.sample(values)


def _bytes(buffer: Any) -> bytes:
    return writes.sample(numpy.frombuffer(buffer, numpy.uint8))


_CODE_OF, _SHAPE_OF = operator.attrgetter("__code__"), operator.attrgetter("shape")


def is_value(value: Any) -> bool:
    if is_a(value, tuple):
        return all(map(is_value, value))
    is_function = type(value) is types.BuiltinFunctionType and is_value(value.__self__)
    return is_function or value is ABSENT or is_a(value, _VALUES)


def probe_of(value: Any) -> Callable[[Any], Any]:
    """Any other object may be replaced by one of its class whose entries are the same."""
    if is_value(value):
        return itself
    if is_a(value, numpy.ndarray):
        return _array
    if is_a(value, BUFFERS_OF_BYTES):  # as in a `multiprocessing.Value`
        return _bytes
    return (
        _SHAPE_OF if is_a(value, Tensor) else _CODE_OF if is_a(value, types.FunctionType) else type
    )
