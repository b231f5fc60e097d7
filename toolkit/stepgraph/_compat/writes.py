"""Tells, without reading a tensor or waiting for its device, that nothing has written into it.

A version counter misses writes through `.data`, which is how most code updates a teacher. So the
memory is also marked as copy-on-write. It has one owner, so a write copies nothing, and only takes
the mark away.
"""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor

from .tensors import write_count

_is_marked = torch._C._is_cow_tensor  # type: ignore[attr-defined]
_WHOLE_BYTES, _SAMPLES = 2**20, 256
# Marks are numbered, since one watcher's new mark would hide a write from another.
_marks: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()
_numbers = itertools.count()


def version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else write_count(tensor)


def watch(tensor: Tensor) -> Hashable:
    """The tensor's stamp, which a write from now on changes."""
    memory = tensor.untyped_storage()
    # NumPy's memory, or memory that NumPy has a view of, can be written behind torch's back.
    if memory.resizable() and not _is_marked(tensor):
        with contextlib.suppress(RuntimeError):  # mapped files and shared memory take no mark
            torch._lazy_clone(tensor.detach())
        _marks[memory] = next(_numbers)
        WriteWatch.latest = None
    return stamp(tensor)


def stamp(tensor: Tensor) -> Hashable:
    """It may change without a write, when some op asks for a pointer that it could write to."""
    if _is_marked(tensor):
        return id(tensor), version(tensor), _marks.get(tensor.untyped_storage())
    if not tensor.is_cpu:
        return id(tensor), version(tensor)
    memory = torch.empty(0, dtype=torch.uint8, device="cpu").set_(tensor.untyped_storage())
    words = memory[: len(memory) // 4 * 4].view(torch.int32) if len(memory) > 64 else memory
    return id(tensor), version(tensor), sample(numpy.from_dlpack(words))


class WriteWatch:
    """For tensors that stepgraph has allocated, and that a CUDA graph may write behind any mark.

    Whoever replays one calls `start` afterwards, which makes all other watches report everything.
    """

    latest: object = None

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._count, self._token = len(tensors), object()
        sharing = defaultdict[torch.UntypedStorage, list[int]](list)  # a mark is a storage's
        for index, tensor in enumerate(tensors):
            sharing[tensor.untyped_storage()].append(index)
        self._indices = list(sharing.values())
        self._tensors = [tensors[indices[0]] for indices in self._indices]

    def start(self) -> None:
        for tensor in itertools.filterfalse(_is_marked, self._tensors):
            torch._lazy_clone(tensor)
            _marks[tensor.untyped_storage()] = next(_numbers)
        WriteWatch.latest = self._token

    def written(self) -> Sequence[int]:
        """The indices of those that may have been written since `start`."""
        if WriteWatch.latest is not self._token:
            return range(self._count)
        pairs = zip(self._tensors, self._indices, strict=True)
        return [index for tensor, indices in pairs if not _is_marked(tensor) for index in indices]


def sample(array: Any) -> bytes:
    """All of a NumPy array, or evenly spaced elements of a large one."""
    if array.nbytes > _WHOLE_BYTES:
        array = array.flat[:: array.size // _SAMPLES | 1]
    return bytes(array.tobytes())
