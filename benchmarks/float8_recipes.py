"""What each way of scaling float8 operands costs in the matmuls, and how exact it is.

python -m benchmarks.float8_recipes

The time is that of the twelve matmuls of one block of an 8B Llama on 8,192 tokens, without any
cast. The error is that of its longest forward sum, with seven inputs 100 times the others.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.timing import Step, captured, milliseconds

TOKENS, LAYERS = 8192, [(4096, 6144), (4096, 4096), (4096, 28672), (14336, 4096)]
Product = Callable[[], Tensor]


def _scaled(x: Tensor, kind: str) -> tuple[Tensor, Tensor]:
    """In E4M3, and its scales as cuBLAS wants them for a left operand."""
    block = {"TensorWise": x.shape, "RowWise": (1, x.shape[1]), "BlockWise1x128": (1, 128)}
    down, across = block.get(kind, (128, 128))
    blocks = x.float().unflatten(1, (-1, across)).unflatten(0, (-1, down))
    scales = blocks.abs().amax((1, 3), keepdim=True) / 448
    codes, scales = (blocks / scales).to(torch.float8_e4m3fn).view(x.shape), scales[:, 0, :, 0]
    return codes, scales.t().contiguous().t() if kind == "BlockWise1x128" else scales


def _float8(kinds: tuple[str, str], left: Tensor, right: Tensor, fast: bool = False) -> Product:
    (left, of_left), (right, of_right) = map(_scaled, (left, right), kinds)
    first, second = (getattr(F.ScalingType, kind) for kind in kinds)
    operands = left, right.t(), of_left, first, of_right.t(), second
    return partial(F.scaled_mm, *operands, use_fast_accum=fast)


RECIPES: dict[str, Callable[[Tensor, Tensor], Product]] = {
    "bf16": lambda left, right: partial(F.linear, left, right),
    "a scale for each tensor": partial(_float8, ("TensorWise", "TensorWise")),
    "the same, never summing in fp32": partial(_float8, ("TensorWise", "TensorWise"), fast=True),
    "a scale for each row": partial(_float8, ("RowWise", "RowWise")),
    "blocks of 1 x 128 and 128 x 128": partial(_float8, ("BlockWise1x128", "BlockWise128x128")),
}


def block_of(recipe: Callable[[Tensor, Tensor], Product]) -> Step:
    randn = partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    shapes = [s for k, n in LAYERS for s in ((TOKENS, n, k), (TOKENS, k, n), (n, k, TOKENS))]
    products = [recipe(randn(m, k), randn(n, k)) for m, n, k in shapes]

    def step() -> None:
        for product in products:
            product()

    step()
    replay = captured(step)
    return lambda: (replay(), products)  # the graph reads their operands


def error_of(recipe: Callable[[Tensor, Tensor], Product]) -> float:
    torch.manual_seed(0)
    x, weight = torch.randn(2, 2048, 14336, device="cuda", dtype=torch.bfloat16)
    x[:, ::2048] *= 100
    exact = F.linear(x.double(), weight.double())
    return float((recipe(x, weight)() - exact).norm() / exact.norm())


if __name__ == "__main__":
    print(f"| On an {torch.cuda.get_device_name()} | ms | Error |\n|---|---|---|")
    for name, recipe in RECIPES.items():
        print(f"| {name} | {milliseconds(block_of(recipe)):.2f} | {error_of(recipe):.2%} |")
