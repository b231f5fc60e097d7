"""The states of torch's default generators: the CPU's, and each GPU's once CUDA has started."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor


def generator_states() -> dict[torch.Generator, Tensor]:
    return {g: g.get_state() for g in (torch.default_generator, *torch.cuda.default_generators)}


def set_generator_states(states: Mapping[torch.Generator, Tensor]) -> None:
    for generator, state in states.items():
        generator.set_state(state)


@contextmanager
def keeping_generators() -> Iterator[None]:
    states = generator_states()
    try:
        yield
    finally:
        set_generator_states(states)
