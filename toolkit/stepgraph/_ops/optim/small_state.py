"""What `state="bf16"` and `"int8"` mean: the encodings of an update's results, and their rounding.

Rounding to nearest would lose every change below half a step: a small update of a weight, and all
of a second moment's decay. So results are rounded stochastically. The draws depend only on the
count of updates and on the place in the tensor, so no rank and no resume changes them.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from stepgraph._ir.state.encodings import ENCODINGS
from stepgraph._ir.types import HALF_DTYPES, dtype_name

# In the order of `Width` in csrc/optim/optimizer.h: the bits of a master's correction, and the
# encodings of the two moments.
_FORMS = {"fp32": (0, None, None), "bf16": (16, "bf16", "bf16"), "int8": (8, "e3m4", "ue4m4")}
STATE_WIDTHS = tuple(_FORMS)
_WORD = 2**32 - 1


def check_state(state: str) -> None:
    if state not in STATE_WIDTHS:
        raise ValueError(f"the state is one of {STATE_WIDTHS}, not {state!r}")


def state_encodings(state: str, half: torch.dtype | None) -> tuple[str | None, ...]:
    """Those of the master, which has one only beside a copy in `half`, and of the moments."""
    bits, *moments = _FORMS[state]
    return f"{dtype_name(half)}+{bits}" if bits and half and half in HALF_DTYPES else None, *moments


def draws(step: Tensor, start: int, count: int) -> Tensor:
    """32 random bits for each of these elements of a tensor, as `Draws` in encodings.cuh.

    A hash of the step, and from there strides of the golden ratio: each element's draws are
    independent, and those of neighbours are spread evenly.
    """
    seed = (step + 1) & _WORD
    for _ in range(2):
        seed = ((seed ^ seed >> 16) * 0x45D9F3B) & _WORD
    places = torch.arange(start, start + count, device=step.device) & _WORD
    return ((seed ^ seed >> 16) + places * 0x61C88647) & _WORD


def as_stored(
    results: Sequence[Tensor], step: Tensor, state: str, half: torch.dtype | None
) -> tuple[Tensor, ...]:
    """The new master and moments, rounded as their encodings do. Only fp32 has any."""
    if state == "fp32" or results[0].dtype != torch.float32:
        return tuple(results)
    bits = draws(step, 0, results[0].numel())
    pairs = zip(results, state_encodings(state, half), strict=True)
    return tuple(ENCODINGS[name].rounded(x, bits) if name else x for x, name in pairs)
