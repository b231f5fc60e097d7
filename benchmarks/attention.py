"""Attention alone, on the workloads' shapes: our kernels beside cuDNN, flash and flex attention.

python -m benchmarks.attention [SHAPE ...]

Each time is that of a CUDA graph. Our forward includes the map of a mask's tiles, which a model's
layers share, while flex attention gets a ready block mask.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import torch
import torch.nn.functional as F
import typer
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from stepgraph._ir.context import Context
from stepgraph._ir.dispatch import Implementation, apply
from stepgraph._ops.attention import fused_attention

from .timing import Step, milliseconds
from .workers import locked
from .workloads import packed_documents

Attend = Callable[..., Tensor]  # of query, key and value
_CALLS = 2  # in a graph, so that the host is not what is timed
_TOLERANCE = 0.01


class Shape(NamedTuple):
    batches: int
    length: int
    heads: int
    key_heads: int
    width: int
    dropout: float = 0.0
    causal: bool = True
    first_key: Callable[[Tensor], Tensor] | None = None  # that each query sees


def _start_of_document(at: Tensor) -> Tensor:
    return at - packed_documents(len(at))["position_ids"][0].to(at.device)


SHAPES = {
    "qwen3-0.6b": Shape(4, 2048, 16, 8, 128),
    "llama-8b-slice": Shape(1, 8192, 32, 8, 128),
    "llama-1b": Shape(4, 2048, 32, 8, 64),
    "gpt2": Shape(8, 1024, 12, 12, 64, dropout=0.1),
    "whisper": Shape(16, 1500, 12, 12, 64, causal=False),
    "qwen3-packed": Shape(1, 8192, 16, 8, 128, first_key=_start_of_document),
    "gemma3-1b": Shape(4, 2048, 4, 1, 256, first_key=lambda at: at - 511),
}


def contestants(shape: Shape, device: torch.device) -> Iterator[tuple[str, Attend]]:
    at = torch.arange(shape.length, device=device)
    first, mask = shape.first_key(at) if shape.first_key else None, {}
    if first is not None:
        ranges = torch.stack([first, at]).view(1, 1, 2, 1, 1, -1)
        mask = {"ranges": ranges, "labels": at.view(1, 1, 1, 1, -1)}

    def ours(kernel: Implementation, *heads: Tensor) -> Any:
        options = None, shape.dropout, shape.causal, None
        return apply(kernel.function, bind(*heads, *options, **mask))

    def torchs(backend: SDPBackend, *heads: Tensor) -> Tensor:
        options = {"dropout_p": shape.dropout, "is_causal": shape.causal, "enable_gqa": True}
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(*heads, **options)

    def visible(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return key <= query if first is None else (key <= query) & (key >= first[query])

    bind = partial(fused_attention.bind, Context(device))
    yield from ((each.name, partial(ours, each)) for each in fused_attention.implementations)
    if first is None:
        yield "cuDNN", partial(torchs, SDPBackend.CUDNN_ATTENTION)
        yield "flash", partial(torchs, SDPBackend.FLASH_ATTENTION)
    if shape.causal and not shape.dropout:
        blocks = create_block_mask(visible, None, None, shape.length, shape.length, device)
        flex = torch.compile(flex_attention, dynamic=False)
        yield "flex", partial(flex, block_mask=blocks, enable_gqa=True)


def _replay(step: Step) -> Step:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        for _ in range(_CALLS):
            step()
    return graph.replay


def _both_ways(attend: Attend, heads: list[Tensor], cotangent: Tensor) -> list[Tensor]:
    torch.manual_seed(0)
    return _differentiated(attend, heads, cotangent)


def _differentiated(attend: Attend, heads: list[Tensor], cotangent: Tensor) -> list[Tensor]:
    out = attend(*heads)
    return [out.detach(), *torch.autograd.grad(out, heads, cotangent)]


def report(name: str, shape: Shape, lock: Path | None) -> None:
    device, counts = torch.device("cuda"), (shape.heads, shape.key_heads, shape.key_heads)
    *heads, cotangent = (
        torch.randn(*shape[:2], count, shape.width, device=device).bfloat16().transpose(1, 2)
        for count in (*counts, shape.heads)
    )
    heads, expected, found = [x.requires_grad_() for x in heads], None, {}
    for contestant, attend in contestants(shape, device):
        results, again = (_both_ways(attend, heads, cotangent) for _ in range(2))
        expected = expected or results
        error = max((x - y).norm() / y.norm() for x, y in zip(results, expected, strict=True))
        assert shape.dropout or error < _TOLERANCE, f"{contestant} is off by {error:.1e}"
        steps = partial(attend, *heads), partial(_differentiated, attend, heads, cotangent)
        found[contestant] = [*map(_replay, steps)], all(map(torch.equal, results, again))
    with locked(lock):
        for contestant, (graphs, repeats) in found.items():
            forward, both = (1000 * milliseconds(graph) / _CALLS for graph in graphs)
            times = f"forward {forward:6.0f} us, backward {both - forward:6.0f} us"
            print(f"{name:16}{contestant:16}{times}", "" if repeats else "(not repeatable)")


def main(
    shapes: Annotated[list[str] | None, typer.Argument(help=", ".join(SHAPES))] = None,
    lock: Annotated[Path | None, typer.Option(help="A file to lock while timing.")] = None,
) -> None:
    with torch.cuda.stream(torch.cuda.Stream()):  # the default one cannot be captured
        for name in shapes or SHAPES:
            report(name, SHAPES[name], lock)


if __name__ == "__main__":
    typer.run(main)
