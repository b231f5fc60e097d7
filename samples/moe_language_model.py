"""Train a small mixture-of-experts language model on real text, a byte at a time.

python samples/moe_language_model.py                     on Python's language reference
python samples/moe_language_model.py --text book.txt     on a text of your own
torchrun --nproc-per-node 2 samples/moe_language_model.py    with half the experts on each rank
"""

from __future__ import annotations

import argparse
import math
import os
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import stepgraph as sg
from stepgraph import passes as P

BYTES, WIDTH, HEADS, LENGTH, BATCH_SIZE, EXPERTS = 256, 64, 4, 32, 16, 4
AUX_WEIGHT = 0.01


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.before_attention, self.before_experts = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        experts = [
            nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH))
            for _ in range(EXPERTS)
        ]
        self.moe = sg.nn.MoE(WIDTH, experts, k=2, renormalize="before")

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        qkv = self.qkv(self.before_attention(x)).chunk(3, -1)
        heads = (part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in qkv)
        attended = F.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        y, *about_routing = self.moe(self.before_experts(x), counts=True)
        return x + y, *about_routing


class LanguageModel(nn.Module):
    def __init__(self, layers: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(BYTES, WIDTH)
        self.positions = nn.Parameter(torch.randn(LENGTH, WIDTH) * 0.1)
        self.blocks = nn.ModuleList(Block() for _ in range(layers))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, BYTES))

    def forward(self, text: Tensor) -> dict[str, Tensor]:
        x, routing = self.embedding(text[:, :-1]) + self.positions, []
        for block in self.blocks:
            x, *about = block(x)
            routing.append(about)
        aux, load, dropped = map(torch.stack, zip(*routing, strict=True))
        surprise = F.cross_entropy(self.head(x).flatten(0, 1), text[:, 1:].flatten())
        loss = surprise + AUX_WEIGHT * aux.mean()
        return {"loss": loss, "bits": surprise / math.log(2), "load": load, "dropped": dropped}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, help="a file to train on")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--layers", type=int, default=2)
    options = parser.parse_args()

    data = options.text.read_bytes() if options.text else "\n".join(topics.values()).encode()
    if len(data) < 100 * LENGTH:
        parser.error(f"the text has only {len(data)} bytes, and needs {100 * LENGTH}")
    text = torch.tensor(list(data))
    torch.manual_seed(0)
    rows = text.unfold(0, LENGTH + 1, LENGTH + 1)
    rows = rows[torch.randperm(len(rows))]
    held_out, rows = rows[: len(rows) // 50 + 1], rows[len(rows) // 50 + 1 :]

    model = LanguageModel(options.layers)
    precision = "bf16" if torch.cuda.is_available() else "fp32"
    program = sg.export(model, {"text": rows[:BATCH_SIZE]}).apply(
        P.ExpertParallel(math.gcd(EXPERTS, int(os.environ.get("WORLD_SIZE", "1")))),
        *P.training(P.AdamW(5e-3), precision=precision, max_norm=1.0),
    )
    exe = sg.Executor(program)
    order = torch.randint(len(rows), (options.steps, exe.data_size, BATCH_SIZE))
    for step, picked in enumerate(order[:, exe.data_rank]):
        found = exe.run({"text": rows[picked]}, ["bits", "load", "dropped"])
        if exe.data_rank == 0 and step % max(1, options.steps // 10) == 0:
            dropped = found["dropped"].sum() / found["load"].sum()
            print(
                f"step {step:4}: {found['bits']:.2f} bits a byte, {dropped:4.0%} dropped, "
                f"load {found['load'].tolist()}"
            )

    # The weights go back into the eager model, whichever ranks held the experts.
    model.load_state_dict(exe.state_dict())
    with torch.no_grad():
        bits = model.eval()(held_out)["bits"].item()
    unigram = torch.special.entr(text.bincount() / len(text)).sum().item() / math.log(2)
    if exe.data_rank == 0:
        verdict = "OK" if bits < unigram else "FAILED"
        print(
            f"{verdict}: {bits:.2f} bits a held-out byte; counting bytes alone gives {unigram:.2f}"
        )
    return 0 if bits < unigram else 1


if __name__ == "__main__":
    sys.exit(main())
