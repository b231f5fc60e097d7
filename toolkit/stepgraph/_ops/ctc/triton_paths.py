"""CTC's recursion over time. One block has all states of one row, in one direction.

    paths[t, s] = emitted[t, s] + logsumexp(paths[t-1, s], paths[t-1, s-1], paths[t-1, s-2])

The last term counts only where `skips`. A frame's neighbours are read back from memory, so the
latency of that is the limit, and not the bandwidth.

Reference: ctc_losses.
"""

# mypy: ignore-errors
# ruff: noqa: ANN001, ANN202

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor


@triton.jit(do_not_specialize=["time", "states"])
def _recur(emitted, skips, paths, time, states, BLOCK: tl.constexpr):
    row, state = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    is_state, at = state < states, row * time * states + state
    skip = tl.load(skips + row * states + state, is_state, other=0) != 0
    stayed = tl.load(emitted + at, is_state & (state < 2), other=-float("inf"))
    tl.store(paths + at, stayed, is_state)
    for _ in range(1, time):
        here = tl.load(emitted + at + states, is_state, other=0)
        tl.debug_barrier()
        moved = tl.load(paths + at - 1, is_state & (state >= 1), other=-float("inf"))
        skipped = tl.load(paths + at - 2, skip & (state >= 2), other=-float("inf"))
        top = tl.maximum(tl.maximum(stayed, moved), skipped)
        top = tl.where(top == -float("inf"), 0.0, top)
        total = tl.exp(stayed - top) + tl.exp(moved - top) + tl.exp(skipped - top)
        stayed = here + top + tl.log(total)
        at += states
        tl.store(paths + at, stayed, is_state)


def launch(emitted: Tensor, skips: Tensor, paths: Tensor) -> None:
    time, states = emitted.shape[-2:]
    block = max(triton.next_power_of_2(states), 128)
    grid, warps = (emitted.shape[:-2].numel(),), min(block // 32, 32)
    _recur[grid](emitted, skips, paths, time, states, BLOCK=block, num_warps=warps)
