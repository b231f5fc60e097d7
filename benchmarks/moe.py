"""Routing for a mixture of experts, forward and backward, in a CUDA graph.

python -m benchmarks.moe

From the gate's logits to the combined output and the auxiliary loss, and back to the gradients of
the tokens and the logits. The experts are left out: their answers, and the gradient of their
inputs, are given, so that no compiler can fuse the dispatch with the combine.
"""

from __future__ import annotations

import sys
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.timing import captured, copy_bandwidth, milliseconds, peak_megabytes
from stepgraph._ir.context import Context
from stepgraph._ops.moe.fused_moe import fused_moe_combine, fused_moe_route_dispatch

TOKENS, EXPERTS, WIDTH, K = 16_384, 16, 1_024, 2
PASSES = 14  # over the tokens: see csrc/moe/moe_route.cu and moe_move.cu
TARGET = 2.0
Results = tuple[Tensor, ...]
Form = Callable[[Tensor, Tensor, Tensor], Results]


def fused(x: Tensor, logits: Tensor, answers: Tensor) -> Results:
    context, capacity = Context(x.device), answers.shape[1]
    weights, rows, load, loss, inputs = fused_moe_route_dispatch.run(
        context, logits, x, capacity, k=K, renormalize="none", aux="all"
    )
    return inputs, fused_moe_combine.run(context, answers, weights, rows, load), loss


def route(logits: Tensor, capacity: int) -> Results:
    """Each choice's weight, row and whether it is kept, as [k, tokens]; and the auxiliary loss."""
    probabilities, first = logits.softmax(1), logits.argmax(1)
    numbers = torch.arange(EXPERTS, device=logits.device)
    second = logits.masked_fill(first[:, None] == numbers, -torch.inf).argmax(1)
    chosen = torch.stack([first, second])
    wanted = chosen.view(1, -1) == numbers[:, None]
    slots = wanted.cumsum(1).gather(0, chosen.view(1, -1)).view(K, -1) - 1
    kept = slots < capacity
    loss = EXPERTS * (probabilities.mean(0) * wanted.float().mean(1)).sum()
    return probabilities.t().gather(0, chosen) * kept, chosen * capacity + slots, kept, loss


def by_index(x: Tensor, logits: Tensor, answers: Tensor) -> Results:
    size = EXPERTS * answers.shape[1]
    weights, rows, kept, loss = route(logits, answers.shape[1])
    tokens = torch.arange(len(x), device=x.device).expand(K, -1)
    sources = rows.new_full((size + 1,), -1).index_put((rows.where(kept, size),), tokens)[:size]
    inputs = x[sources.clamp_min(0)] * (sources >= 0)[:, None]
    y = (answers.flatten(0, 1)[rows.where(kept, 0)] * weights[..., None]).sum(0)
    return inputs.view_as(answers), y.to(x.dtype), loss


def one_hot(x: Tensor, logits: Tensor, answers: Tensor) -> Results:
    weights, rows, kept, loss = route(logits, answers.shape[1])
    blank, columns = x.new_zeros(len(x), EXPERTS * answers.shape[1]), rows.where(kept, 0).t()
    mask = blank.scatter_add(1, columns, kept.t().to(x.dtype))
    mix = blank.scatter_add(1, columns, weights.t().to(x.dtype))
    return (mask.t() @ x).view_as(answers), mix @ answers.flatten(0, 1), loss


def step_of(form: Form, tokens: int) -> Callable[[], Results]:
    torch.manual_seed(0)
    x, dy = torch.randn(2, tokens, WIDTH, device="cuda").half()
    answers, dinputs = torch.randn(2, EXPERTS, K * tokens // EXPERTS, WIDTH, device="cuda").half()
    logits, dloss = torch.randn(tokens, EXPERTS, device="cuda"), torch.ones((), device="cuda")

    def step() -> Results:
        leaves = [tensor.detach().requires_grad_() for tensor in (x, logits, answers)]
        results = form(*leaves)
        gradients = torch.autograd.grad(results, leaves, (dinputs, dy, dloss))
        return *(result.detach() for result in results), *gradients

    return step


def measure(form: Form, tokens: int = TOKENS) -> tuple[float, float]:
    """Milliseconds, and megabytes beyond the operands, once the results are known to agree."""
    step = step_of(form, tokens)
    for found, expected in zip(step(), step_of(by_index, tokens)(), strict=True):
        error = F.mse_loss(found.float(), expected.float()) / expected.float().square().mean()
        assert error.sqrt() < 2e-3, f"a result is off by {error.sqrt():.1e}"
    before = torch.cuda.memory_allocated() / 2**20
    memory = peak_megabytes(step) - before
    return milliseconds(captured(step)), memory


def main() -> int:
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA device.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    print(f"{TOKENS:,} tokens, {EXPERTS} experts, width {WIDTH:,}, fp16, top-{K}, factor 1\n")
    print("| Form | ms | MB |\n|---|---:|---:|")
    floor = PASSES * TOKENS * WIDTH * 2 / copy_bandwidth()
    print(f"| memory floor: {PASSES} passes at the speed of a copy | {floor:.3f} | |")

    def row(name: str, form: Form, tokens: int = TOKENS) -> float:
        time, memory = measure(form, tokens)
        print(f"| {name} | {time:.3f} | {memory:,.0f} |", flush=True)
        return time

    ours = row("stepgraph", fused)
    row("stepgraph, 4 times the tokens", fused, 4 * TOKENS)
    row("dense one-hot", one_hot)
    row("index-based", by_index)
    peer = row("index-based, torch.compile", torch.compile(by_index, dynamic=False))
    verdict = "met" if peer / ours >= TARGET else "missed"
    print(f"\n{peer / ours:.2f}x torch.compile: the target of {TARGET:g}x is {verdict}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
