"""A checksum of a tensor that is the same on any device, and moves little of it to the host."""

from __future__ import annotations

import zlib

import torch
from torch import Tensor

_WIDTH = 1021  # a prime, so that rows do not line up with the tensor's own


def checksum(tensor: Tensor) -> int:
    """The bits are laid out as a table, of which the sums of the rows and columns are hashed."""
    dense = tensor.resolve_conj().resolve_neg().reshape(-1).contiguous()
    raw = dense.as_strided(dense.shape, (1,)).view(torch.uint8)
    if rows := len(raw) // (4 * _WIDTH):
        raw = raw.clone() if raw.storage_offset() % 4 else raw
        table = raw[: 4 * _WIDTH * rows].view(torch.int32).view(rows, _WIDTH)
        sums = (table.sum(dim).view(torch.uint8) for dim in (0, 1))
        raw = torch.cat([*sums, raw[table.nbytes :]])
    return zlib.crc32(raw.cpu().numpy().data)
