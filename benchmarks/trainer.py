"""Hugging Face's Trainer on batches of changing lengths: stock, compiled, with Liger and attached.

python -m benchmarks.trainer                        each contestant in a process of its own
python -m benchmarks.trainer --only attached --layers 4
"""

from __future__ import annotations

import argparse
import fcntl
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer, TrainerCallback, TrainingArguments

import stepgraph as sg
from stepgraph import passes as P
from stepgraph.integrations.transformers import attach

from .workloads import MAX_NORM, WEIGHT_DECAY, WORKLOADS, own_loss

CONTESTANTS = ("attached", "executor", "stock", "torch_compile", "liger")
RATE, ROWS, MULTIPLE, LONGEST = 1e-5, 8, 8, 2048


def batches(count: int) -> list[dict[str, Tensor]]:
    """Log-normal lengths with a median of 400 tokens, padded to the longest of each batch."""
    chooser, found = random.Random(0), []
    torch.manual_seed(0)
    for _ in range(count):
        lengths = [min(int(chooser.lognormvariate(6.0, 0.6)) + 2, LONGEST) for _ in range(ROWS)]
        present = (
            torch.arange(-(-max(lengths) // MULTIPLE) * MULTIPLE) < torch.tensor(lengths)[:, None]
        )
        tokens = torch.randint(32000, present.shape) * present
        labels = tokens.where(present, -100)
        found.append({"input_ids": tokens, "attention_mask": present.long(), "labels": labels})
    return found


class Clock(TrainerCallback):
    """Times the first step, and those after the warm-up."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._options, self._steps, self._start = options, 0, time.perf_counter()
        self._lock = open(options.lock, "w") if options.lock else None  # noqa: SIM115
        self.seconds: dict[str, float] = {}

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self._steps += 1
        warm, steps = self._options.warm_up, self._options.steps
        if name := {1: "first_step", warm: "warm_up", warm + steps: "timed"}.get(self._steps):
            torch.cuda.synchronize()
            self.seconds[name] = time.perf_counter() - self._start
        if name in ("warm_up", "timed"):
            if self._lock:
                fcntl.flock(self._lock, fcntl.LOCK_EX if name == "warm_up" else fcntl.LOCK_UN)
            self._start = time.perf_counter()


def _with_executor(model: nn.Module, data: list[dict[str, Tensor]], clock: Clock) -> sg.Executor:
    dynamic = {name: ["batch", "seq"] for name in data[0]}
    forward = sg.export(model, data[0], fn=own_loss, dynamic=dynamic)
    model.cpu()
    optimizer = P.AdamW(RATE, weight_decay=WEIGHT_DECAY)
    exe = sg.Executor(forward.apply(*P.training(optimizer, precision="bf16", max_norm=MAX_NORM)))
    for batch in data:
        exe.run(batch)
        clock.on_step_end()
    return exe


def _with_trainer(name: str, model: nn.Module, data: list[Any], clock: Clock) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            per_device_train_batch_size=1,  # of the batches that are made already
            train_sampling_strategy="sequential",
            num_train_epochs=1,
            learning_rate=RATE,
            weight_decay=WEIGHT_DECAY,
            max_grad_norm=MAX_NORM,
            bf16=True,
            torch_compile=name == "torch_compile",
            use_liger_kernel=name == "liger",
            logging_steps=10,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        trainer: Any = Trainer(model, arguments, lambda rows: rows[0], data, callbacks=[clock])
        (attach(trainer) if name == "attached" else trainer).train()
    return trainer


def measure(name: str, options: argparse.Namespace) -> dict[str, Any]:
    model = WORKLOADS[options.workload].with_layers(options.layers).build()[0]
    data, clock = batches(options.warm_up + options.steps), Clock(options)
    if name == "executor":
        exe, loss = _with_executor(model, data, clock), None
    else:
        trainer = _with_trainer(name, model, data, clock)
        exe = trainer.stepgraph.executor if name == "attached" else None
        loss = trainer.state.log_history[-1]["train_loss"]
    if exe:
        compilations = sum(map(len, exe._backend.lowered.values()))  # type: ignore[attr-defined]
    else:
        compilations = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    tokens = sum(int(batch["attention_mask"].sum()) for batch in data[options.warm_up :])
    return {
        "tokens/s": round(tokens / clock.seconds["timed"]),
        "first step, s": round(clock.seconds["first_step"], 1),
        "warm-up, s": round(clock.seconds["warm_up"], 1),
        "compilations": compilations,
        "peak GiB": round(torch.cuda.max_memory_allocated() / 2**30, 1),
        "mean loss": loss and round(loss, 4),
    }


def table(results: dict[str, dict[str, Any]]) -> str:
    columns = [*next(iter(results.values())), "attached / this"]
    lines = [["Trainer", *columns], ["---"] * (len(columns) + 1)]
    for name, row in results.items():
        ours = results.get("attached", {}).get("tokens/s")
        ratio = f"{ours / row['tokens/s']:.2f}x" if ours else ""
        lines.append([name, *("" if x is None else str(x) for x in row.values()), ratio])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    decoders = [name for name, workload in WORKLOADS.items() if workload.decoder]
    parser.add_argument("--workload", choices=decoders, default="qwen3-0.6b")
    parser.add_argument("--only", choices=CONTESTANTS)
    parser.add_argument("--layers", type=int, default=sys.maxsize)
    parser.add_argument("--warm-up", type=int, default=20, help="steps, at least 2")
    parser.add_argument("--steps", type=int, default=100, help="timed steps")
    parser.add_argument("--lock", help="a file to lock while timing, on a shared GPU")
    parser.add_argument("--out", type=Path, default=Path("out/trainer"))
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    files = {name: options.out / f"{name}.json" for name in CONTESTANTS}
    if options.only:
        files[options.only].write_text(json.dumps(result := measure(options.only, options)))
        print(table({options.only: result}))
        return 0
    command = [sys.executable, "-m", "benchmarks.trainer", *sys.argv[1:], "--only"]
    done = [name for name in CONTESTANTS if not subprocess.run([*command, name]).returncode]
    if done:
        print(table({name: json.loads(files[name].read_text()) for name in done}))
    return int(len(done) < len(CONTESTANTS))


if __name__ == "__main__":
    sys.exit(main())
