"""Initial values that are made only when an executor starts, and that no program holds."""

from __future__ import annotations

import random
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from stepgraph._ir.errors import StepgraphError, listing

from .given_values import as_tensor, check_holds, check_no_overflow
from .host_random import random_state, set_random_state
from .quantization import Quantization


@dataclass(frozen=True)
class Missing:
    """No value at all: the model's tensor was on the meta device."""

    name: str
    in_state_dict: bool

    def read(self) -> Tensor:
        raise lack_of_values([self])


def lack_of_values(missing: Sequence[Missing]) -> StepgraphError:
    if saved := [each.name for each in missing if each.in_state_dict]:
        return StepgraphError(
            f"The program has no values for {listing(map(repr, saved))}, since they were on the "
            "meta device when it was exported.",
            "give them with program.with_state(path), or with_state(function)",
        )
    names = [each.name for each in missing]
    return StepgraphError(
        f"The program has no values for {listing(map(repr, names))}. They were on the meta device, "
        "and are not in the model's state_dict, so neither files nor a function give them.",
        f"add .with_state({{{names[0]!r}: tensor}}); or put only the parameters on the meta "
        "device, as accelerate's init_empty_weights() does",
    )


@dataclass(frozen=True)
class FromFile:
    """A tensor of a safetensors file. Each rank reads what it needs of it."""

    path: Path
    key: str
    stamp: tuple[int, int]  # the file's, when the program was made

    def read(self) -> Tensor:
        """A view of the mapped file: only the elements that are used get read."""
        try:
            if file_stamp(self.path) == self.stamp:
                with safe_open(self.path, "pt") as file:
                    tensor: Tensor = file.get_tensor(self.key)
                return tensor
            trouble = "has changed since with_state was given it"
        except (OSError, SafetensorError) as error:
            trouble = f"can no longer be read ({error})"
        raise StepgraphError(
            f"The program takes {self.key!r} from {self.path}, which {trouble}.",
            "call with_state again, or leave the file as it is until the executor has started",
        )


@dataclass(frozen=True)
class FromFiles:
    """A tensor that is made from several stored ones, such as the experts of a layer."""

    sources: tuple[FromFile, ...]
    convert: Callable[[Sequence[Tensor]], Mapping[str, Tensor]]
    key: str

    def read(self) -> Tensor:
        return self.convert([source.read() for source in self.sources])[self.key]


@dataclass(frozen=True)
class FromFunction:
    """What a user's function returns, or else `previous` if it returns None."""

    function: Callable[[str, torch.Size, torch.dtype], Any]
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    seed: int
    previous: Tensor | Initializer
    is_weight: bool = False

    def read(self) -> Tensor:
        given = self._call()
        if given is None:
            return self.previous if isinstance(self.previous, Tensor) else self.previous.read()
        what = f"What with_state's function returned for {self.name!r}"
        value = as_tensor(given, what)
        if value.shape != self.shape:
            cause = f"{what} has shape {list(value.shape)}, not {list(self.shape)}."
            raise StepgraphError(cause, "return a tensor of the shape that it is given")
        check_holds(self.name, self.dtype, value)
        if self.is_weight and self.dtype == torch.float16 != value.dtype:
            check_no_overflow(self.name, value)
        return value.to(self.dtype)

    def _call(self) -> Any:
        """The global generators are seeded by the name, so no other call has a say in the value."""
        seed = zlib.crc32(self.name.encode(), self.seed)
        gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
        outer = random_state()
        try:
            with torch.random.fork_rng(gpus):
                random.seed(seed)
                numpy.random.seed(seed)
                torch.default_generator.manual_seed(seed)
                for gpu in gpus:
                    torch.cuda.default_generators[gpu].manual_seed(seed)
                return self.function(self.name, torch.Size(self.shape), self.dtype)
        except Exception as error:
            raise StepgraphError(
                f"with_state's function raised {type(error).__name__} for {self.name!r}: {error}",
                "make function(name, shape, dtype) return a tensor, or None to keep the value",
            ) from error
        finally:
            set_random_state(outer)


@dataclass(frozen=True)
class FromCodes:
    """A matrix that a program file holds in 4 or 8 bits."""

    rows: Tensor
    quantization: Quantization

    def read(self) -> Tensor:
        return self.quantization.dequantize(self.rows)


Initializer = Missing | FromFile | FromFiles | FromFunction | FromCodes


def file_stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns
