"""The model's tensors: their names, which are tied, and which cannot be made variables."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Hashable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from stepgraph._compat.hooks import BUFFERS, PARAMETERS, is_persistent
from stepgraph._compat.recording import memory_of
from stepgraph._compat.transformers import dynamic_rotary
from stepgraph._ir.errors import StepgraphError
from stepgraph._ir.state.extra_state import is_key
from stepgraph._ir.state.variables import Kind, Variable
from stepgraph._ir.types import TensorType


@dataclass(eq=False)
class Held:
    """One real tensor that the model can reach, and every place where a module keeps it."""

    tensor: Tensor
    kind: Kind  # CONSTANT for anything that is neither a parameter nor a buffer
    names: list[str] = field(default_factory=list)
    keys: list[str] = field(default_factory=list)  # its names in the state_dict
    places: list[tuple[dict[str, Tensor | None], str]] = field(default_factory=list)
    digest: Hashable = None  # of its contents, once that has been asked for
    used_at: str = ""  # the first line to use it, if it is a constant
    _copy: Tensor | None = None
    _copying: threading.Lock = field(default_factory=threading.Lock)

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def trainable(self) -> bool:
        return self.kind is Kind.PARAMETER and self.tensor.requires_grad

    def variable(self, name: str, kind: Kind) -> Variable:
        return Variable(name, TensorType.of(self.tensor), kind, self.trainable, tuple(self.keys))

    def snapshot(self) -> Tensor:
        """Its contents when this was first called. Nothing may write into them."""
        with self._copying:
            if self._copy is None:
                x = self.tensor.detach()
                # The driver copies for one thread at a time, and is slow on pages that are new.
                blank = torch.empty if x.is_cpu else torch.zeros
                self._copy = blank(x.shape, dtype=x.dtype, device="cpu").copy_(x)
            return self._copy

    def current(self) -> Tensor | None:
        """The tensor that lies in its place now."""
        return self.places[0][0].get(self.places[0][1]) if self.places else self.tensor


@contextmanager
def taking_snapshots(state: Iterable[Held]) -> Iterator[None]:
    """Of the parameters and buffers on a GPU, in the background: a trace leaves them alone."""
    on_gpus = [held for held in state if held.tensor.is_cuda and held.kind is not Kind.CONSTANT]
    for device in {held.tensor.device for held in on_gpus}:
        torch.cuda.current_stream(device).synchronize()  # the threads have another
    threads = ThreadPoolExecutor(8)
    try:
        for held in on_gpus:
            threads.submit(held.snapshot)  # if that fails, so does the next call
        yield
    finally:
        threads.shutdown(cancel_futures=True)


def held_by(model: nn.Module) -> list[Held]:
    """Parameters, then buffers, then tensors that are plain attributes. Tied ones appear once."""
    modules = list(model.named_modules(remove_duplicate=False))
    found: dict[int, Held] = {}
    for kind in (Kind.PARAMETER, Kind.BUFFER, Kind.CONSTANT):
        for path, module in modules:
            tables = {Kind.PARAMETER: vars(module)[PARAMETERS], Kind.BUFFER: vars(module)[BUFFERS]}
            table: dict[str, Tensor | None] = tables.get(kind, vars(module))
            for key, tensor in table.items():
                if not isinstance(tensor, Tensor):
                    continue
                name = f"{path}.{key}" if path else key
                held = found.setdefault(id(tensor), Held(tensor, kind))
                held.names.append(name)
                held.places.append((table, key))
                if kind is not Kind.CONSTANT:
                    check_dense(tensor, f"The model's {name!r}", needs_values=False)
                    if is_persistent(module, key):
                        held.keys.append(name)
    for path, module in model.named_modules():
        for key, length in (table := dynamic_rotary.state_for(module)).items():
            found[id(length)] = Held(length, Kind.CONSTANT, [f"{path}.{key}"], [], [(table, key)])
    _follow_renamed_keys(model, found)
    return list(found.values())


def _follow_renamed_keys(model: nn.Module, found: dict[int, Held]) -> None:
    """A wrapper, such as torch's `checkpoint_wrapper`, may hide itself from the state_dict."""
    keys: dict[int, list[str]] = {}
    for key, value in model.state_dict(keep_vars=True).items():
        keys.setdefault(id(value), []).append(key)
    for identity, held in found.items():
        if held.keys:
            held.keys = keys.get(identity, held.keys)


def extra_state(model: nn.Module) -> dict[str, Any]:
    """The entries of the state_dict that come from a module's `get_extra_state`."""
    entries = model.state_dict(keep_vars=True).items()
    return {key: value for key, value in entries if is_key(key)}


def same_bits(a: Tensor, b: Tensor) -> bool:
    if (a.dtype, a.shape) != (b.dtype, b.shape):
        return False
    dense = (x.detach().resolve_conj().cpu().contiguous().view(-1) for x in (a, b))
    return torch.equal(*(x.as_strided(x.shape, (1,)).view(torch.uint8) for x in dense))


def check_dense(tensor: Tensor, subject: str, *, needs_values: bool = True) -> None:
    if nn.parameter.is_lazy(tensor):
        raise StepgraphError(f"{subject} has no shape yet.", "call the model once before export")
    if tensor.is_meta and needs_values:
        raise StepgraphError(
            f"{subject} is on the meta device, where only parameters and buffers may be.",
            'make it with device="cpu"',
        )
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    if is_wrapper or tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
        raise StepgraphError(
            f"{subject} is sparse, nested, quantized or a tensor subclass, and a program holds "
            "only plain dense tensors.",
            "convert it before export",
        )


def check_separate(tensors: Iterable[Held], changing: set[Held]) -> None:
    """Two variables cannot share memory, so that a change of one would show in the other."""
    spans = sorted(
        ((*_address(h.tensor), h) for h in tensors if h.tensor.numel()), key=lambda s: s[:2]
    )
    for (space, start, first), (other_space, other_start, second) in itertools.pairwise(spans):
        overlaps = space == other_space and other_start < start + _dense_bytes(first.tensor)
        if overlaps and not changing.isdisjoint((first, second)):
            raise StepgraphError(
                f"{first.name!r} and {second.name!r} are two tensors that share memory, and a "
                "program would let them drift apart.",
                "tie them by assigning the same tensor to both, or clone one"
                + "; after init_empty_weights(), call model.tie_weights()" * first.tensor.is_meta,
            )


def _address(tensor: Tensor) -> tuple[str, int]:
    """On the meta device, each storage has addresses of its own."""
    return str(memory_of(tensor) if tensor.is_meta else tensor.device), tensor.data_ptr()


def _dense_bytes(tensor: Tensor) -> int:
    """The length of the gapless run of elements that the tensor starts with."""
    count = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        count *= size if stride == count else 1
    return count * tensor.element_size()
