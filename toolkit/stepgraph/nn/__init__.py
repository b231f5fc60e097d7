"""Layers that are ordinary torch modules, and that passes know how to fuse."""

from ._moe import MoE

__all__ = ["MoE"]
