"""Pre-train BERT on a text file with masked tokens and fused, sharded LAMB.

python samples/bert.py
torchrun --standalone --nproc-per-node 8 samples/bert.py --text corpus.txt --size base

Kill it at any moment and start it again, on any number of ranks: it goes on from its checkpoint.
"""

from __future__ import annotations

import argparse
import hashlib
import re
import sys
from collections import Counter
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from transformers import BertConfig, BertForMaskedLM, BertTokenizer

import stepgraph as sg
from stepgraph import passes as P

Batch = dict[str, Tensor]

# Layers, width and vocabulary.
SIZES = {"tiny": (2, 64, 1000), "small": (4, 512, 8000), "base": (12, 768, 30522)}
SPECIAL_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
IGNORED = -100
MOST_HELD_OUT = 256  # sequences


def parse_options() -> argparse.Namespace:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--text", type=Path, help="UTF-8; by default, the language reference that Python ships")
    add("--out", type=Path, default=Path("out/bert"), help="gets checkpoint/ and model/")
    add("--size", choices=SIZES, default="small" if on_gpu else "tiny")
    add("--precision", choices=["fp32", "bf16", "fp16"], default="bf16" if on_gpu else "fp32")
    add("--updates", type=int, default=500)
    add("--batch-size", type=int, default=32, help="sequences in an update, over all ranks")
    add("--merge", type=int, default=2, help="runs in an update")
    add("--length", type=int, default=128 if on_gpu else 32, help="tokens in a sequence")
    add("--lr", type=float, default=0.01)
    add("--save-every", type=int, default=100, help="updates between evaluations and saves")
    options = parser.parse_args()
    if min(options.updates, options.batch_size, options.merge, options.save_every) < 1:
        parser.error("--updates, --batch-size, --merge and --save-every must be at least 1")
    if not 8 <= options.length <= 512:
        parser.error("--length must be from 8 to 512")
    return options


def main() -> None:
    options = parse_options()
    torch.manual_seed(0)
    layers, width, vocabulary = SIZES[options.size]
    text = read_text(options.text)
    tokenizer = make_tokenizer(text, vocabulary)
    training, held_out = sequences(text, tokenizer, options.length)
    held_out_batch = masked(held_out, tokenizer, torch.Generator().manual_seed(0))
    config = BertConfig(
        vocab_size=len(tokenizer),
        num_hidden_layers=layers,
        hidden_size=width,
        num_attention_heads=max(2, width // 64),
        intermediate_size=4 * width,
    )
    model = BertForMaskedLM(config)

    # Runs and ranks mask different numbers of tokens. Weighted by that number, every update is
    # the one that a single rank would make on the whole batch.
    example = {name: tensor[:2] for name, tensor in held_out_batch.items()}
    lamb = P.Lamb(options.lr, no_decay=["*.bias", "*LayerNorm*"])
    passes = P.training(
        lamb, precision=options.precision, merge_steps=options.merge, max_norm=1.0, weight="tokens"
    )
    exe = sg.Executor(sg.export(model.train(), example, fn=step).apply(*passes))
    inference = sg.export(model.eval(), example, fn=step)
    evaluator = sg.Executor(inference, scope=exe.scope, backend="reference")
    runs = options.merge * exe.data_size
    if options.batch_size < runs:
        sys.exit(f"--batch-size must be at least {runs}: a sequence for each run of each rank.")

    def say(line: str) -> None:
        if exe.data_rank == 0:
            print(line, flush=True)

    checkpoint, done = options.out / "checkpoint", 0
    corpus = hashlib.sha256(text.encode()).hexdigest()
    if checkpoint.exists():
        saved = exe.load(checkpoint)
        if saved["corpus"] != corpus:
            sys.exit(f"{checkpoint} was trained on another text: name another --out.")
        done = saved["updates"]
        say(f"resumed after update {done}, on {exe.data_size} ranks")
    say(f"update {done}: held-out loss {evaluate(evaluator, held_out_batch):.4f}")

    for update in range(done + 1, options.updates + 1):
        exe.scope["@lr"] = options.lr * warm_up_and_decay(update, options.updates)
        # A batch follows from its number alone, so a checkpoint needs nothing else of the data.
        generator = torch.Generator().manual_seed(update)
        chosen = torch.randint(len(training), (options.batch_size,), generator=generator)
        batch = masked(training[chosen], tokenizer, generator)
        for run in range(exe.data_rank, runs, exe.data_size):
            exe.run({name: tensor[run::runs] for name, tensor in batch.items()})
        if update % options.save_every == 0 or update == options.updates:
            exe.save(checkpoint, {"updates": update, "corpus": corpus})
            say(f"update {update}: held-out loss {evaluate(evaluator, held_out_batch):.4f}")

    weights = exe.state_dict()  # collective, so every rank calls it
    if exe.data_rank == 0:
        model.load_state_dict(weights)
        model.save_pretrained(options.out / "model")
        tokenizer.save_pretrained(options.out / "model")
    say(f"wrote {options.out / 'model'}")


def step(model: nn.Module, input_ids: Tensor, labels: Tensor) -> Batch:
    loss = model(input_ids=input_ids, labels=labels).loss
    return {"loss": loss, "tokens": (labels != IGNORED).sum()}


def warm_up_and_decay(update: int, updates: int) -> float:
    """Rises linearly to 1 over the first tenth of the updates, then falls linearly towards 0."""
    warm_up = max(1, updates // 10)
    return min(update / warm_up, (updates + 1 - update) / (updates + 1 - warm_up))


def evaluate(evaluator: sg.Executor, batch: Batch) -> float:
    """The mean loss over the masked tokens. Every rank takes part: the weights are sharded."""
    pieces = zip(batch["input_ids"].split(32), batch["labels"].split(32), strict=True)
    results = [evaluator.run({"input_ids": ids, "labels": labels}) for ids, labels in pieces]
    return float(sum(r["loss"] * r["tokens"] for r in results) / sum(r["tokens"] for r in results))


def read_text(path: Path | None) -> str:
    if path is None:
        return "\n".join(topics[name] for name in sorted(topics))
    try:
        return path.read_text(encoding="utf-8")
    except (OSError, UnicodeError) as error:
        sys.exit(f"{path} cannot be read as UTF-8 text: {error}")


def make_tokenizer(text: str, size: int) -> BertTokenizer:
    """WordPiece from the text's commonest characters and words: the same on every rank."""
    words = Counter(re.findall(r"\w+|[^\w\s]", text.lower()))
    letters = [letter for letter, _ in Counter("".join(words)).most_common(size // 4)]
    pieces = [*SPECIAL_TOKENS, *letters, *(f"##{letter}" for letter in letters)]
    tokens = list(dict.fromkeys([*pieces, *(word for word, _ in words.most_common())]))[:size]
    return BertTokenizer(vocab={token: index for index, token in enumerate(tokens)})


def sequences(text: str, tokenizer: BertTokenizer, length: int) -> tuple[Tensor, Tensor]:
    """The text in rows of `length` tokens. The last twentieth is held out."""
    lines = tokenizer(text.splitlines() or [""], add_special_tokens=False)["input_ids"]
    tokens = torch.tensor([token for line in lines for token in line])
    count = len(tokens) // (length - 2)
    if count < 4:
        sys.exit(f"The text has {len(tokens)} tokens, and needs at least {4 * (length - 2)}.")
    rows = torch.full((count, length), tokenizer.cls_token_id)
    rows[:, 1:-1] = tokens[: count * (length - 2)].view(count, -1)
    rows[:, -1] = tokenizer.sep_token_id
    held_out = min(max(2, count // 20), MOST_HELD_OUT)
    return rows[:-held_out], rows[-held_out:]


def masked(rows: Tensor, tokenizer: BertTokenizer, generator: torch.Generator) -> Batch:
    """Of the 15% of tokens to predict, 80% become [MASK], 10% a random token, and 10% stay."""
    chance, treatment = torch.rand((2, *rows.shape), generator=generator)
    chance[:, [0, -1]] = 1
    # At least one in each row, since the mean loss of no tokens is NaN.
    predicted = (chance < 0.15) | (chance == chance.amin(1, keepdim=True))
    others = torch.randint(len(SPECIAL_TOKENS), len(tokenizer), rows.shape, generator=generator)
    replaced = torch.where(treatment < 0.8, tokenizer.mask_token_id, others)
    return {
        "input_ids": torch.where(predicted & (treatment < 0.9), replaced, rows),
        "labels": torch.where(predicted, rows, IGNORED),
    }


if __name__ == "__main__":
    try:
        main()
    except sg.StepgraphError as error:
        sys.exit(str(error))
