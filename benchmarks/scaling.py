"""Do export, the passes and loading grow linearly with depth, and do passes copy no weights?

python -m benchmarks.scaling [--layers 12] [--width 128]

A one-layer model first pays for imports and caches. Time is CPU time, the least of three samples.
The two depths take turns, and a sample of the shallow one is the mean of ten runs, so that both
meet the same noise. Memory is the peak of Python's allocations, plus the tensors that were made.
"""

from __future__ import annotations

import argparse
import gc
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._subclasses.fake_tensor import is_fake
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import stepgraph as sg
from stepgraph import passes as P

GROWTH, LIMIT, VOCABULARY = 10, 13, 64
Work = Callable[[], object]


class Encoder(nn.Module):
    def __init__(self, layers: int, width: int) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, width), nn.Linear(width, VOCABULARY)
        self.layers = nn.Sequential(
            *(nn.TransformerEncoderLayer(width, 2, 2 * width) for _ in range(layers))
        )

    def forward(self, tokens: Tensor) -> Tensor:
        logits = self.head(self.layers(self.embed(tokens.T)))
        return F.cross_entropy(logits.flatten(0, 1), tokens.T.flatten())


class TensorBytes(TorchDispatchMode):
    """Adds up the memory of all the real tensors that ops make."""

    total = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def memories(tree: Any) -> dict[int, int]:
            tensors = (x for x in tree_leaves(tree) if isinstance(x, Tensor))
            real = (x.untyped_storage() for x in tensors if not is_fake(x) and not x.is_meta)
            return {memory.data_ptr(): memory.nbytes() for memory in real}

        result = op(*args, **(kwargs or {}))
        given = memories((args, kwargs))
        self.total += sum(
            size for address, size in memories(result).items() if address not in given
        )
        return result


@dataclass(frozen=True)
class Cost:
    seconds: float
    python_bytes: int
    tensor_bytes: int

    @property
    def bytes(self) -> int:
        return self.python_bytes + self.tensor_bytes


def seconds_of(work: Work) -> float:
    gc.collect()
    start = time.process_time()
    work()
    return time.process_time() - start


def bytes_of(work: Work) -> tuple[int, int]:
    """Memory has a run of its own, since counting it slows the work down."""
    gc.collect()
    tracemalloc.start()
    with TensorBytes() as tensors:
        work()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak, tensors.total


def costs_of(shallow: Work, deep: Work) -> tuple[Cost, Cost]:
    samples = [
        (fmean(seconds_of(shallow) for _ in range(GROWTH)), seconds_of(deep)) for _ in range(3)
    ]
    one, ten = map(min, zip(*samples, strict=True))
    return Cost(one, *bytes_of(shallow)), Cost(ten, *bytes_of(deep))


def measure(models: list[Encoder], width: int) -> dict[str, tuple[Cost, Cost]]:
    """The costs of each stage."""
    example = {"tokens": torch.randint(VOCABULARY, (2, 8))}
    passes = P.training(P.Lamb(1e-3), precision="fp16", merge_steps=2, max_norm=1.0)
    sg.export(Encoder(1, width), example).apply(*passes)
    exports = [partial(sg.export, model, example, check=False) for model in models]
    applies = [partial(export().apply, *passes) for export in exports]
    with tempfile.TemporaryDirectory() as folder:
        loads = []
        for index, apply in enumerate(applies):
            apply().save(path := f"{folder}/{index}.sgp")
            loads.append(partial(sg.load, path))
        gc.collect()
        gc.freeze()  # or a full collection of torch's own objects falls into one run or another
        stages = {"export": exports, "passes": applies, "load": loads}
        return {stage: costs_of(*works) for stage, works in stages.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=12, help="of the smaller model")
    parser.add_argument("--width", type=int, default=128)
    options = parser.parse_args()
    depths = (options.layers, GROWTH * options.layers)
    models = [Encoder(layers, options.width) for layers in depths]
    stages = measure(models, options.width)
    weights = sum(parameter.nbytes for parameter in models[1].parameters())
    print(f"{'':14}{depths[0]:>5} layers{depths[1]:>5} layers   ratio")
    worst = 0.0
    for stage, costs in stages.items():
        for unit, field, scale in (("s", "seconds", 1), ("MB", "bytes", 1e6)):
            one, ten = (getattr(cost, field) / scale for cost in costs)
            print(f"{f'{stage}, {unit}':14}{one:12.2f}{ten:12.2f}{ten / one:8.1f}")
            worst = max(worst, ten / one)
    made = stages["passes"][1].tensor_bytes
    print(f"The passes made {made} bytes of tensors; the weights are {weights} bytes.")
    ok = worst <= LIMIT and made < weights / 1000
    print(f"{'OK' if ok else 'FAILED'}: the largest ratio is {worst:.1f}, and the limit {LIMIT}.")
    return 0 if ok else 1


if __name__ == "__main__":
    sys.exit(main())
