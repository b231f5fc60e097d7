"""Fine-tune the pretrained distilgpt2 on real text, beside the same run in eager PyTorch.

python samples/finetune_gpt2.py                  on Python's language reference
python samples/finetune_gpt2.py --text book.txt  on a text of your own
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import stepgraph as sg
from stepgraph import passes as P

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
LEARNING_RATE, WEIGHT_DECAY, MAX_NORM = 5e-5, 0.01, 1.0
# How far a step's loss may be from eager's: the two runs round differently, and drift apart.
TOLERANCE = {"fp32": 0.001, "bf16": 0.02}


def step(model: nn.Module, tokens: Tensor) -> Tensor:
    return model(input_ids=tokens, labels=tokens, use_cache=False).loss


def train(model: nn.Module, batches: list[Tensor], precision: str) -> Iterator[float]:
    forward = sg.export(
        model, {"tokens": batches[0]}, fn=step, dynamic={"tokens": ["batch", "seq"]}
    )
    optimizer = P.AdamW(LEARNING_RATE, weight_decay=WEIGHT_DECAY)
    exe = sg.Executor(forward.apply(*P.training(optimizer, precision=precision, max_norm=MAX_NORM)))
    for tokens in batches:
        yield exe.run({"tokens": tokens})["loss"].item()
    model.load_state_dict(exe.state_dict())


def train_eagerly(model: nn.Module, batches: Iterable[Tensor], precision: str) -> Iterator[float]:
    model.to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY)
    for tokens in batches:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=precision == "bf16"):
            loss = step(model, tokens.to(DEVICE))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--text", type=Path, help="a UTF-8 file to train on")
    parser.add_argument("--steps", type=int, default=100 if ON_GPU else 10)
    parser.add_argument("--batch-size", type=int, default=8 if ON_GPU else 2)
    parser.add_argument("--length", type=int, default=128 if ON_GPU else 32)
    parser.add_argument("--precision", choices=TOLERANCE, default="bf16" if ON_GPU else "fp32")
    options = parser.parse_args()

    text = options.text.read_text("utf-8") if options.text else "\n".join(topics.values())
    tokens = torch.tensor(
        AutoTokenizer.from_pretrained(options.model)(text, verbose=False).input_ids
    )
    if len(tokens) < (options.batch_size + 1) * options.length * 2:
        parser.error(f"the text has only {len(tokens)} tokens: too few for batches of this size")
    torch.manual_seed(0)
    rows = tokens.unfold(0, options.length, options.length)
    rows = rows[torch.randperm(len(rows))]
    held_out, rows = rows[: options.batch_size], rows[options.batch_size :]
    batches = list(rows[torch.randint(len(rows), (options.steps, options.batch_size))])

    def pretrained() -> nn.Module:
        # It comes in eval mode, without dropout, so that two runs can be compared step by step.
        return AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)

    expected = list(train_eagerly(pretrained(), batches, options.precision))
    model = pretrained()
    with torch.no_grad():
        before = step(model, held_out).item()
    print("step  stepgraph     eager")
    worst = 0.0
    for index, loss in enumerate(train(model, batches, options.precision)):
        worst = max(abs(loss / expected[index] - 1), worst) if loss == loss else float("inf")
        if index % max(1, options.steps // 10) == 0:
            print(f"{index:4}  {loss:9.5f} {expected[index]:9.5f}")
    with torch.no_grad():
        after = step(model, held_out).item()
    print(f"loss on held-out text: {before:.3f} before, {after:.3f} after")
    ok = worst <= TOLERANCE[options.precision] and after < before
    print(
        f"{'OK' if ok else 'FAILED'}: the losses differ from eager's by at most {worst:.0e} of them"
    )
    return 0 if ok else 1


if __name__ == "__main__":
    sys.exit(main())
