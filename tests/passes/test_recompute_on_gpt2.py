"""What Recompute saves and costs in GPT-2's compiled step."""

import gc
import time

import pytest
import torch

import stepgraph as sg
from stepgraph import passes as P

pytestmark = [pytest.mark.gpu, pytest.mark.slow]
BATCH, LENGTH = 16, 1024


def step(model, ids):
    return model(input_ids=ids, labels=ids, use_cache=False).loss


def start(program, batch):
    """A warm executor, and the most memory that it has had allocated, state included."""
    gc.collect()
    torch.cuda.synchronize()
    before = torch.cuda.memory_allocated()
    exe = sg.Executor(program, backend="compiled")
    exe.run(batch)  # compiles, and tries kernels on tensors of its own
    torch.cuda.reset_peak_memory_stats()
    losses = [exe.run(batch)["loss"].item() for _ in range(5)]  # the capture, then replays
    return exe, torch.cuda.max_memory_allocated() - before, losses


def seconds_of_a_step(exe, batch):
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(2):
        exe.run(batch)
    torch.cuda.synchronize()
    return (time.perf_counter() - began) / 2


def test_it_saves_35_percent_of_the_memory_for_at_most_35_percent_more_time():
    transformers = pytest.importorskip("transformers")
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config()).train()
    ids = torch.randint(model.config.vocab_size, (BATCH, LENGTH))
    passes = P.training(P.AdamW(1e-4), precision="bf16", max_norm=1.0)
    cut = next(i for i, given in enumerate(passes) if isinstance(given, P.Backward)) + 1
    shared = sg.export(model, {"ids": ids}, fn=step).apply(*passes[:cut])
    programs = [shared.apply(*extra, *passes[cut:]) for extra in ([], [P.Recompute("*.h.*")])]
    assert "in 12 regions" in programs[1].history[cut]

    batch = {"ids": ids.cuda()}
    executors, peaks, losses = zip(*(start(program, batch) for program in programs), strict=True)
    # In turns, and the best of each, since other work may share the GPU.
    rounds = [[seconds_of_a_step(exe, batch) for exe in executors] for _ in range(15)]
    times = [min(column) for column in zip(*rounds, strict=True)]
    saved, added = 1 - peaks[1] / peaks[0], times[1] / times[0] - 1
    print(
        f"\nFIGURE Recompute, GPT-2 124M, bf16, {BATCH}x{LENGTH}, {torch.cuda.get_device_name()}: "
        f"peak {peaks[0] / 2**30:.2f} -> {peaks[1] / 2**30:.2f} GiB ({-saved:+.1%}), "
        f"step {times[0] * 1e3:.1f} -> {times[1] * 1e3:.1f} ms ({added:+.1%})"
    )
    assert losses[1] == pytest.approx(losses[0], rel=1e-2)  # their dropout masks differ
    assert losses[1][-1] < losses[1][0]
    assert saved >= 0.35
    assert added <= 0.35
