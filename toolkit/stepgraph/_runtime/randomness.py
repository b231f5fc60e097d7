"""Random draws follow torch's default generators, and each data rank gets its own stream."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor

from stepgraph._ir.parallel.mesh import DATA, TENSOR, Mesh
from stepgraph._ir.parallel.streams import own_stream_seeded


def generator_of(device: torch.device) -> torch.Generator:
    if device.type == "cuda":
        torch.cuda.init()
        return torch.cuda.default_generators[device.index]
    return torch.default_generator


def derived_seed(*parts: object) -> int:
    """Hashed rather than added, so that no two sets of parts share a stream."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest(), "little")


@contextmanager
def generator_kept(device: torch.device) -> Iterator[torch.Generator]:
    """Leave the device's generator as it was."""
    generator = generator_of(device)
    state = generator.get_state()
    try:
        yield generator
    finally:
        generator.set_state(state)


@contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Draw from `seed`, and leave the generator as it was."""
    with generator_kept(device) as generator:
        generator.manual_seed(seed)
        yield


@contextmanager
def rank_stream(
    device: torch.device, mesh: Mesh, gather: Callable[[list[int], Tensor], Tensor] | None
) -> Iterator[None]:
    """Data ranks draw different masks, however the script seeds them.

    The ranks of a tensor group compute the same activations. Given a way to `gather` CPU tensors
    from them, they all follow the generator of the first.
    """
    if mesh.size(DATA) == 1 and gather is None:
        yield
        return
    generator = generator_of(device)
    if device.type == "cuda":  # advance it on the host: a draw would wait for the device
        position = (generator.initial_seed(), generator.get_offset())
        generator.set_offset(position[1] + 4)
    else:
        position = (int(torch.randint(2**62, (), generator=generator)), 0)
    seed = derived_seed(*position, mesh.rank(DATA))
    if gather:
        seed = int(gather(mesh.peers(TENSOR), torch.tensor([seed], device="cpu"))[0])
    own = own_stream_seeded(device, derived_seed(seed, TENSOR, mesh.rank(TENSOR)))
    with seeded(device, seed), own if gather else nullcontext():
        yield


def random_state(device: torch.device) -> dict[str, Tensor]:
    """The state of the generators that a script on `device` draws from, by device type."""
    return {each.type: generator_of(each).get_state() for each in (torch.device("cpu"), device)}


def restore_random_state(device: torch.device, state: Mapping[str, Tensor]) -> None:
    torch.default_generator.set_state(state["cpu"])
    if device.type in state:
        generator_of(device).set_state(state[device.type])
    else:  # saved without a GPU
        generator_of(device).manual_seed(derived_seed(state["cpu"].tolist()))
