"""Random draws follow torch's default generators; on several data ranks each gets its own stream."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from stepgraph._ir.mesh import DATA, Mesh


def generator_of(device: torch.device) -> torch.Generator:
    if device.type == "cuda":
        torch.cuda.init()
        return torch.cuda.default_generators[device.index]
    return torch.default_generator


def derived_seed(*parts: object) -> int:
    """Hashed rather than added, so that no two sets of parts share a stream."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest(), "little")


@contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Draw from `seed`, and leave the generator as it was."""
    generator = generator_of(device)
    state = generator.get_state()
    generator.manual_seed(seed)
    try:
        yield
    finally:
        generator.set_state(state)


@contextmanager
def rank_stream(device: torch.device, mesh: Mesh) -> Iterator[None]:
    """Scripts seed all ranks alike, yet their dropout masks must differ."""
    if mesh.size(DATA) == 1:
        yield
        return
    generator = generator_of(device)
    if device.type == "cuda":  # advance it on the host: a draw would wait for the device
        position = (generator.initial_seed(), generator.get_offset())
        generator.set_offset(position[1] + 4)
    else:
        position = (int(torch.randint(2**62, (), generator=generator)), 0)
    with seeded(device, derived_seed(*position, mesh.rank(DATA))):
        yield
