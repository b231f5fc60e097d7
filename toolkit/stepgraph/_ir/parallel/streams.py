"""A second stream of random numbers on the GPU, which differs between the ranks of a tensor group.

They share the default stream, since they must draw the same masks for the activations that all of
them compute. A kernel that draws for one rank's part of a tensor runs between two switches. A
trace records those, and the compiled back end cuts there, so that no other draw moves in between.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch

# By device index, and then by whether it is the rank's own: generators that hold the two states.
_STREAMS: dict[int, dict[bool, torch.Generator]] = {}


@torch.library.custom_op("stepgraph::switch_stream", mutates_args=())
def switch_stream(device: int, own: bool) -> None:
    torch.cuda.default_generators[device].graphsafe_set_state(_STREAMS[device][own])


switch_stream.register_fake(lambda device, own: None)
SWITCH = torch.ops.stepgraph.switch_stream.default  # as it appears in a trace


@contextmanager
def own_stream(device: torch.device) -> Iterator[None]:
    """For op definitions: what is drawn inside comes from this rank's own stream."""
    switch_stream(device.index or 0, True)
    yield
    switch_stream(device.index or 0, False)


@contextmanager
def own_stream_seeded(device: torch.device, seed: int) -> Iterator[None]:
    """For the runtime, around each run. A replayed CUDA graph reads the new seed too."""
    if device.type != "cuda":
        yield
        return
    default = torch.cuda.default_generators[device.index]
    if device.index not in _STREAMS:
        _STREAMS[device.index] = {True: torch.Generator(device)}
    streams = _STREAMS[device.index]
    streams[False] = default.graphsafe_get_state()
    streams[True].manual_seed(seed)
    try:
        yield
    finally:  # the run may have failed between two switches
        default.graphsafe_set_state(streams[False])


def register_own_stream(graph: torch.cuda.CUDAGraph) -> None:
    """Let a graph that is about to be captured draw from the current device's own stream."""
    # From 2.14 on, torch does this at the first draw, and deprecates the call.
    if torch.__version__ < "2.14" and (streams := _STREAMS.get(torch.cuda.current_device())):
        graph.register_generator_state(streams[True])
