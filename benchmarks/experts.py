"""One layer of experts, forward and backward, beside torch's grouped matmul.

python -m benchmarks.experts

From the tokens, their choices and their scores to the weighted sum, and back to the gradients of
the tokens, the scores and the weights. The rates count the matmuls' operations, and all the time.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
import typer
from torch import Tensor

from benchmarks.timing import Step, captured, milliseconds, wait_for_quiet
from benchmarks.workers import locked
from stepgraph._ir.context import Context
from stepgraph.ops import expert_mlp

Form = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]


class Layer(NamedTuple):
    tokens: int
    width: int
    hidden: int
    experts: int
    k: int


LAYERS = {
    "qwen3-moe": Layer(8192, 1024, 384, 64, 8),
    "Qwen3-30B-A3B": Layer(8192, 2048, 768, 128, 8),
    "Mixtral-8x7B": Layer(8192, 4096, 14336, 8, 2),
}


def fused(x: Tensor, scores: Tensor, up: Tensor, down: Tensor, choices: Tensor) -> Tensor:
    layers = up.mT, None, down.mT, None, "silu", "first"
    return expert_mlp.run(Context(x.device), x, choices, scores, *layers)


def by_torch(x: Tensor, scores: Tensor, up: Tensor, down: Tensor, choices: Tensor) -> Tensor:
    numbers, order = choices.flatten().sort()
    ends = torch.histc(numbers.int(), len(up), 0, len(up) - 1).cumsum(0, dtype=torch.int32)
    gate, value = F.grouped_mm(x[order // choices.shape[1]], up.mT, offs=ends).chunk(2, 1)
    answers = F.grouped_mm(F.silu(gate) * value, down.mT, offs=ends)
    answers = torch.empty_like(answers).index_copy(0, order, answers).unflatten(0, choices.shape)
    return (answers * scores.unsqueeze(2)).sum(1)


def operands_of(layer: Layer) -> tuple[list[Tensor], Tensor, Tensor]:
    """Those that have gradients, the choices, and the cotangent. The experts' loads differ."""
    tokens, width, hidden, experts, k = layer
    torch.manual_seed(0)
    with torch.device("cuda"):
        x, cotangent = torch.randn(2, tokens, width, dtype=torch.bfloat16)
        up = torch.randn(experts, 2 * hidden, width, dtype=torch.bfloat16) / width**0.5
        down = torch.randn(experts, width, hidden, dtype=torch.bfloat16) / hidden**0.5
        logits = torch.randn(tokens, experts) + 0.3 * torch.randn(experts)
    scores, choices = logits.softmax(1).topk(k)
    return [x, scores.bfloat16(), up, down], choices, cotangent


def whole_layer(form: Form, layer: Layer) -> tuple[Step, Step]:
    """Its forward, and both ways, once the results are known to agree with torch's."""
    floats, choices, cotangent = operands_of(layer)

    def run(form: Form, backward: bool) -> list[Tensor]:
        leaves = [tensor.detach().requires_grad_() for tensor in floats]
        y = form(*leaves, choices)
        return [y.detach(), *(torch.autograd.grad(y, leaves, cotangent) if backward else ())]

    for found, expected in zip(run(form, True), run(by_torch, True), strict=True):
        error = float(
            (found - expected).norm(dtype=torch.float32) / expected.norm(dtype=torch.float32)
        )
        assert error < 2e-2, f"a result is off by {error:.1e}"
    return lambda: run(form, False), lambda: run(form, True)


def matmuls_alone(layer: Layer) -> tuple[Step, Step]:
    """torch's six products, on rows that are sorted already."""
    (x, _, up, down), choices, _ = operands_of(layer)
    ends = choices.flatten().bincount(minlength=layer.experts).cumsum(0, dtype=torch.int32)
    widths = layer.width, 2 * layer.hidden, layer.hidden
    rows, z, hidden = (x.new_empty(choices.numel(), width).normal_() for width in widths)
    pairs = [(rows, up.mT), (hidden, down.mT)]
    pairs += [(rows, down), (z, up), (rows.t(), hidden), (z.t(), rows)]

    def run(count: int) -> None:
        for a, b in pairs[:count]:
            F.grouped_mm(a, b, offs=ends)

    run(6)
    return lambda: run(2), lambda: run(6)


def main(
    layers: Annotated[list[str] | None, typer.Argument(help=", ".join(LAYERS))] = None,
    lock: Annotated[Path | None, typer.Option(help="A file to lock while timing.")] = None,
) -> None:
    if unknown := set(layers or ()) - set(LAYERS):
        raise typer.BadParameter(f"{sorted(unknown)} is not among {list(LAYERS)}")
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA device.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, bf16, TFLOP/s\n")
    print("| Layer | Form | Forward | Backward | Both | ms |\n|---|---|---:|---:|---:|---:|")
    forms: dict[str, tuple[Form | None, str]] = {
        "stepgraph": (fused, "1"),
        "stepgraph, with Triton's kernels alone": (fused, "0"),
        "`grouped_mm` under `torch.compile`": (torch.compile(by_torch, dynamic=False), ""),
        "`grouped_mm`'s six products alone": (None, ""),
    }
    for name in layers or LAYERS:
        layer = LAYERS[name]
        work = 6e-9 * layer.tokens * layer.k * layer.width * layer.hidden
        for label, (form, hopper) in forms.items():
            with mock.patch.dict(os.environ, STEPGRAPH_HOPPER=hopper):
                steps = whole_layer(form, layer) if form else matmuls_alone(layer)
                replays = list(map(captured, steps))
            with locked(lock):
                wait_for_quiet()
                forward, both = map(milliseconds, replays)
            rates = work / forward, 2 * work / (both - forward), 3 * work / both
            cells = " | ".join(f"{rate:.0f}" for rate in rates)
            print(f"| {name} | {label} | {cells} | {both:.2f} |", flush=True)
            del steps, replays


if __name__ == "__main__":
    typer.run(main)
