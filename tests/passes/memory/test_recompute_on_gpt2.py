"""GPT-2's compiled step with and without Recompute: the same results, and what it saves."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor, as_completed

import pytest
import torch

import stepgraph as sg
from stepgraph import passes as P

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow


def step(model, ids):
    return model(input_ids=ids, labels=ids, use_cache=False).loss


def training(model, ids, optimizer, precision, recompute):
    blocks = ["*.h.*"] if recompute else []
    passes = P.training(optimizer, precision=precision, max_norm=1.0, recompute=blocks)
    program = sg.export(model, {"ids": ids}, fn=step).apply(*passes)
    assert (f"in {model.config.n_layer} regions" in "".join(program.history)) == recompute
    return program


def seeded_run(exe, batch, fetch, seed):
    """Recompute adds no draw and moves none, so one seed gives both programs the same masks."""
    torch.manual_seed(seed)
    return exe.run(batch, fetch)


def worst_difference(found, expected):
    return max(((found[name] - x).norm() / x.norm()).item() for name, x in expected.items())


@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 1e-2), ("fp32", 1e-4)])
def test_from_the_same_masks_the_gradients_are_the_same(precision, tolerance, device):
    rates = dict.fromkeys(["attn_pdrop", "resid_pdrop", "embd_pdrop"], 0.5)
    sizes = {"vocab_size": 256, "n_positions": 128, "n_embd": 128, "n_layer": 2, "n_head": 2}
    config = transformers.GPT2Config(**sizes, **rates, bos_token_id=0, eos_token_id=0)
    batch = {"ids": torch.randint(256, (2, 128))}
    model = transformers.GPT2LMHeadModel(config).train()
    programs = [training(model, batch["ids"], P.Sgd(0.01), precision, on) for on in (False, True)]
    plain, lean = (sg.Executor(program, device=device, backend="compiled") for program in programs)
    fetch = ["loss", *(f"{name}@GRAD" for name in programs[0].parameters)]
    for seed in range(4):  # on a GPU: the warm-up, the capture and two replays
        expected, found = (seeded_run(exe, batch, fetch, seed) for exe in (plain, lean))
        difference = worst_difference(found, expected)
        print(f"FIGURE same masks, {precision}: the gradients differ by {difference:.1e}")
        assert difference <= tolerance
    expected, found = seeded_run(plain, batch, fetch, 4), seeded_run(lean, batch, fetch, 5)
    assert worst_difference(found, expected) > 0.1  # other masks would have shown


def seconds_of_a_step(exe, batch):
    torch.cuda.synchronize()
    began = time.perf_counter()
    exe.run(batch)
    exe.run(batch)
    torch.cuda.synchronize()
    return (time.perf_counter() - began) / 2


def measure(recompute, both, turn):
    """The peak memory, state included; the seconds of a step; and the first six losses."""
    torch.manual_seed(0)
    config = transformers.GPT2Config()
    ids = torch.randint(config.vocab_size, (16, 1024))
    model = transformers.GPT2LMHeadModel(config).train()
    program = training(model, ids, P.AdamW(1e-4), "bf16", recompute)
    exe, batch = sg.Executor(program, backend="compiled"), {"ids": ids.cuda()}
    losses = [seeded_run(exe, batch, None, 0)["loss"].item()]
    torch.cuda.reset_peak_memory_stats()  # compiling tries kernels on tensors of its own
    losses += [seeded_run(exe, batch, None, seed)["loss"].item() for seed in range(1, 6)]
    peak = torch.cuda.max_memory_allocated()
    print(f"recompute={recompute}: a peak of {peak} bytes, and the losses {losses}", flush=True)
    times = []
    for _ in range(8):  # in turns, and the best of each, since other work may share the GPU
        both.wait(timeout=600)
        with turn:
            times.append(seconds_of_a_step(exe, batch))
    return peak, min(times), losses


@pytest.mark.gpu
def test_it_saves_35_percent_of_the_memory_for_at_most_35_percent_more_time():
    spawn = multiprocessing.get_context("spawn")  # a process each, so that they compile at once
    with spawn.Manager() as manager, ProcessPoolExecutor(2, spawn) as pool:
        both, turn = manager.Barrier(2), manager.Lock()
        jobs = [pool.submit(measure, recompute, both, turn) for recompute in (False, True)]
        for job in as_completed(jobs):
            if error := job.exception():
                both.abort()
                raise error
    peaks, times, losses = zip(*(job.result() for job in jobs), strict=True)
    saved, added = 1 - peaks[1] / peaks[0], times[1] / times[0] - 1
    plain, lean = torch.tensor(losses)
    apart = (lean / plain - 1).abs().max()
    print(
        f"\nFIGURE Recompute, GPT-2 124M, bf16, 16x1024, {torch.cuda.get_device_name()}: "
        f"peak {peaks[0] / 2**30:.2f} -> {peaks[1] / 2**30:.2f} GiB ({-saved:+.1%}), "
        f"step {times[0] * 1e3:.1f} -> {times[1] * 1e3:.1f} ms ({added:+.1%}); "
        f"the losses move by {apart:.1e}"
    )
    assert apart <= 1e-3  # other masks alone move a loss by up to 2e-2
    assert lean[-1] < lean[0]
    assert saved >= 0.35
    assert added <= 0.35
