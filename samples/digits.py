"""Train a ResNet-18 on handwritten digits with fp16 and fused LAMB, beside its unfused baseline.

python samples/digits.py
torchrun --standalone --nproc-per-node 2 samples/digits.py
"""

from __future__ import annotations

import argparse
import math
import os
import statistics
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from matplotlib.figure import Figure
from rich.console import Console
from rich.progress import track
from rich.table import Table
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn
from torchvision.models import resnet

import stepgraph as sg
from stepgraph import passes as P

Batch = dict[str, Tensor]

IMAGES_PER_UPDATE, MERGE_STEPS, PEAK_LR = 128, 2, 0.03
ON_GPU = torch.cuda.is_available()
# Most CPUs emulate fp16, so they get smaller pictures and fewer channels.
COLORS, SIDE = (3, 32) if ON_GPU else (1, 16)
NARROW_WIDTH = 16
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
console = Console(quiet=RANK > 0, highlight=False, markup=False, soft_wrap=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--accuracy", type=float, default=0.97, help="fail below this")
    parser.add_argument("--picture", type=Path, default=Path("out/digits.png"))
    options = parser.parse_args()
    if options.epochs < 1:
        parser.error("--epochs must be at least 1")

    torch.manual_seed(0)
    training, held_out = load_data()
    batches = list(shuffled_batches(training, options.epochs))
    model = make_model()

    console.rule("1. Export the model and apply the passes")
    forward = sg.export(model, batches[0], fn=step)
    lamb = P.Lamb(PEAK_LR, no_decay=["*.bias"])
    program = forward.apply(
        *P.training(lamb, precision="fp16", merge_steps=MERGE_STEPS, max_norm=1.0)
    )
    show_passes(forward, program)

    console.rule("2. Compare the program with its unfused baseline")
    with console.status("Comparing" + (", which compiles first" if ON_GPU else "")):
        report = sg.compare(program)
    console.print(str(report))

    console.rule("3. Train both")
    inference = sg.export(model.eval(), held_out, fn=step)
    results = {}
    for name, exe in {
        "stepgraph": sg.Executor(program),
        "baseline": sg.Executor(program.baseline(), backend="reference"),
    }.items():
        results[name] = train(name, exe, batches)
        live = sg.Executor(inference, scope=exe.scope, backend="reference")
        guesses = live.run(held_out, ["logits"])["logits"].argmax(1).cpu()
        results[name].accuracy = (guesses == held_out["label"]).float().mean().item()
    show_results(results, len(held_out["label"]))
    if RANK == 0:
        draw_losses(results, options.epochs, options.picture)
    passed = report.ok and results["stepgraph"].accuracy >= options.accuracy
    wanted = f"agree with the baseline, and reach {options.accuracy:.0%}"
    console.print(f"{'PASSED' if passed else 'FAILED'}: the program had to {wanted}.")
    if dist.is_initialized():
        dist.barrier()
    return 0 if passed else 1


def step(model: nn.Module, image: Tensor, label: Tensor) -> Batch:
    logits = model(image)
    return {"loss": F.cross_entropy(logits, label), "logits": logits}


@dataclass
class Result:
    losses: list[float] = field(default_factory=list)  # for each update, over this rank's images
    seconds: list[float] = field(default_factory=list)
    skipped: int = 0
    accuracy: float = 0.0


def train(name: str, exe: sg.Executor, batches: list[Batch]) -> Result:
    result, updates = Result(), len(batches) // MERGE_STEPS
    for update in track(range(updates), f"{name:<9}", console=console):
        warm_up, cosine = 10 * (update + 1) / updates, math.cos(math.pi * update / updates)
        exe.scope["@lr"] = PEAK_LR * min(warm_up, (1 + cosine) / 2)
        window = batches[update * MERGE_STEPS : (update + 1) * MERGE_STEPS]
        start = time.perf_counter()
        losses = [exe.run(batch)["loss"] for batch in window]
        result.losses.append(torch.stack(losses).mean().item())  # waits for the device
        result.seconds.append(time.perf_counter() - start)
    result.skipped = updates - int(exe.scope["@step"])
    return result


def load_data() -> tuple[Batch, Batch]:
    """scikit-learn's 1,797 digits of 8 x 8 pixels, enlarged. A fifth of them is held out."""
    digits = load_digits()
    small = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
    image = F.interpolate(small, size=SIDE, mode="bilinear").repeat(1, COLORS, 1, 1)
    label = torch.tensor(digits.target)
    split = train_test_split(range(len(label)), test_size=0.2, stratify=label, random_state=0)
    training, held_out = ({"image": image[rows], "label": label[rows]} for rows in split)
    return training, held_out


def shuffled_batches(data: Batch, epochs: int) -> Iterator[Batch]:
    """This rank's share of each run's images, each slightly turned, stretched and shifted."""
    per_rank = IMAGES_PER_UPDATE // MERGE_STEPS // RANKS
    updates = len(data["label"]) // IMAGES_PER_UPDATE
    for _ in range(epochs):
        order = torch.randperm(len(data["label"]))[: updates * MERGE_STEPS * RANKS * per_rank]
        for rows in order.view(-1, RANKS, per_rank)[:, RANK]:
            image = data["image"][rows]
            warp = torch.eye(2, 3) + 0.05 * torch.randn(len(rows), 2, 3)
            grid = F.affine_grid(warp, list(image.shape), align_corners=False)
            image = F.grid_sample(image, grid, align_corners=False)
            yield {"image": image, "label": data["label"][rows]}


def make_model() -> nn.Module:
    if ON_GPU:
        console.print(f"ResNet-18 on {torch.cuda.get_device_name()}, ranks: {RANKS}")
        return resnet.resnet18(num_classes=10)
    width = NARROW_WIDTH
    console.print(
        f"There is no GPU, so this is scaled down: ResNet-18's layers all have {width} channels, "
        f"the pictures are {SIDE} x {SIDE}, and fused ops run as plain torch."
    )
    stem = nn.Conv2d(COLORS, width, 7, 2, 3, bias=False)
    layers = [stem, nn.BatchNorm2d(width), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    for stride in (1, 2, 2, 2):
        shortcut = nn.Sequential(resnet.conv1x1(width, width, stride), nn.BatchNorm2d(width))
        layers.append(resnet.BasicBlock(width, width, stride, shortcut if stride > 1 else None))
        layers.append(resnet.BasicBlock(width, width))
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10))


def show_passes(forward: sg.Program, program: sg.Program) -> None:
    for line in program.history:
        console.print(f"  {line}")
    counts = [each.op_counts() for each in (forward, program.baseline(), program)]
    table = Table("op", "exported", "baseline", "stepgraph")
    for op, _ in (counts[1] + counts[2]).most_common():
        row = [count[op] for count in counts]
        if max(row) >= 10 or op.startswith("distributed_fused"):
            table.add_row(op, *map(str, row))
    table.add_section()
    table.add_row("all ops, the rare ones too", *(str(count.total()) for count in counts))
    console.print(table)


def show_results(results: dict[str, Result], held_out: int) -> None:
    medians = {name: statistics.median(result.seconds) for name, result in results.items()}
    for name, result in results.items():
        console.print(
            f"{name:<9}  accuracy {result.accuracy:.1%} on {held_out} held-out digits, "
            f"{1000 * medians[name]:.1f} ms a step, {result.skipped} skipped by the loss scale",
        )
    console.print(
        f"stepgraph runs at {medians['baseline'] / medians['stepgraph']:.1f}x the speed of the "
        f"baseline, which runs op by op. A step is {MERGE_STEPS} runs and their update; the "
        "times are medians."
    )


def draw_losses(results: dict[str, Result], epochs: int, path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for (name, result), style in zip(results.items(), ("-", "--"), strict=True):
        places = torch.linspace(0, epochs, len(result.losses))
        axes.semilogy(
            places, result.losses, style, label=f"{name} ({result.accuracy:.1%} held out)"
        )
    axes.set(xlabel="epoch", ylabel="training loss", title="ResNet-18 on digits: fp16, LAMB")
    axes.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)
    console.print(f"The loss curves are in {path}")


if __name__ == "__main__":
    sys.exit(main())
