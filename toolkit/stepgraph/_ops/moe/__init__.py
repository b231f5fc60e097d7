"""The three steps around a mixture's experts, in ordinary ops: route, dispatch and combine.

The experts work on one buffer of [experts, capacity, width]. `rows` is [tokens, k]: the row of
that buffer, counted through all experts, to which each choice goes, or -1 if it is dropped.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from stepgraph._ir.op import op
from stepgraph._ir.types import at_least_fp32

RENORMALIZE = ("none", "before", "after")
AUX = ("all", "first")


@op(discontinuous="value")
def moe_route(
    logits: Tensor, capacity: int, *, k: int, renormalize: str, aux: str
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The choices' weights and rows, each expert's load before drops, and the auxiliary loss.

    Ties go to the lower expert. Slots go to all first choices in token order, then to the second.
    """
    check_route(logits, capacity, k, renormalize, aux)
    logits = logits.to(at_least_fp32(logits.dtype))
    tokens, experts = logits.shape
    numbers = torch.arange(experts, device=logits.device)
    scores, picks = logits.detach().nan_to_num(), []
    for _ in range(k):  # topk promises no order among equals
        picks.append(scores.argmax(1))
        scores = scores.masked_fill(picks[-1].unsqueeze(1) == numbers, -torch.inf)
    chosen, queue = torch.stack(picks, 1), torch.cat(picks).unsqueeze(0)
    wanted = (queue == numbers.unsqueeze(1)).long()
    slots = wanted.cumsum(1).gather(0, queue).reshape(k, tokens).t() - 1
    kept = slots < capacity

    probabilities = logits.softmax(1)
    if renormalize == "none":
        weights = probabilities.gather(1, chosen)
    elif renormalize == "before":
        weights = logits.gather(1, chosen).softmax(1)
    else:
        lowest = torch.finfo(logits.dtype).min
        weights = logits.gather(1, chosen).masked_fill(~kept, lowest).softmax(1).where(kept, 0)
    shares = (wanted if aux == "all" else wanted[:, :tokens]).to(logits.dtype).mean(1)
    loss = experts * (probabilities.mean(0) * shares).sum()
    rows = (chosen * capacity + slots).masked_fill(~kept, -1)
    return weights.contiguous(), rows.contiguous(), wanted.sum(1), loss


@op()
def moe_dispatch(x: Tensor, rows: Tensor, load: Tensor, capacity: int) -> Tensor:
    """The experts' buffer: each token in the rows of its choices, and zeros in the others."""
    check_dispatch(x, rows, load, capacity)
    experts, width = load.shape[0], x.shape[1]
    buffer = x.new_zeros((1 + experts * capacity, width))  # the first row takes what is dropped
    for choice in rows.unbind(1):
        buffer = buffer.index_add(0, choice + 1, x)
    return buffer[1:].reshape(experts, capacity, width)


@op()
def moe_combine(buffer: Tensor, weights: Tensor, rows: Tensor, load: Tensor) -> Tensor:
    """For each token, the weighted sum of the rows of its kept choices, in at least fp32."""
    check_combine(buffer, weights, rows, load)
    padded = F.pad(buffer.flatten(0, 1), (0, 0, 1, 0))
    weights = weights.to(at_least_fp32(buffer.dtype)).where(rows >= 0, 0)
    terms = [
        padded.index_select(0, choice + 1) * weight.unsqueeze(1)
        for choice, weight in zip(rows.unbind(1), weights.unbind(1), strict=True)
    ]
    return sum(terms[1:], terms[0]).to(buffer.dtype)


def check_route(logits: Tensor, capacity: int, k: int, renormalize: str, aux: str) -> None:
    if logits.dim() != 2 or not logits.is_floating_point():
        raise ValueError("its logits must be a matrix of floats")
    _check_sizes(k, logits.shape[1], capacity)
    if renormalize not in RENORMALIZE or aux not in AUX:
        raise ValueError(f"renormalize must be one of {RENORMALIZE}, and aux one of {AUX}")


def check_dispatch(x: Tensor, rows: Tensor, load: Tensor, capacity: int) -> None:
    _check_tables(rows, load, capacity)
    check_tokens(x, rows.shape[0])


def check_tokens(x: Tensor, count: int) -> None:
    if x.dim() != 2 or x.shape[0] != count:
        raise ValueError("its tokens must be a matrix, with a row for each token that is routed")


def check_combine(buffer: Tensor, weights: Tensor, rows: Tensor, load: Tensor) -> None:
    if buffer.dim() != 3 or buffer.shape[:1] != load.shape or weights.shape != rows.shape:
        raise ValueError("it needs a matrix for each expert, and a weight for each choice")
    _check_tables(rows, load, buffer.shape[1])


def _check_tables(rows: Tensor, load: Tensor, capacity: int) -> None:
    if (rows.dim(), load.dim()) != (2, 1) or {rows.dtype, load.dtype} != {torch.int64}:
        raise ValueError("its rows must be a matrix of int64, and its load a vector of int64")
    _check_sizes(rows.shape[1], load.shape[0], capacity)


def _check_sizes(k: int, experts: int, capacity: int) -> None:
    if not 1 <= k <= experts:
        raise ValueError(f"a token cannot choose {k} of {experts} experts")
    if not isinstance(capacity, torch.SymInt) and not (type(capacity) is int and capacity > 0):
        raise ValueError(f"the capacity must be a positive integer, not {capacity}")
