"""GPT-2's compiled step with and without Recompute: the same results, and what it saves."""

import gc
import time

import pytest
import torch

import stepgraph as sg
from stepgraph import passes as P

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow


def step(model, ids):
    return model(input_ids=ids, labels=ids, use_cache=False).loss


def plain_and_recomputing(config, ids, passes):
    model = transformers.GPT2LMHeadModel(config).train()
    cut = next(i for i, given in enumerate(passes) if isinstance(given, P.Backward)) + 1
    shared = sg.export(model, {"ids": ids}, fn=step).apply(*passes[:cut])
    programs = [shared.apply(*extra, *passes[cut:]) for extra in ([], [P.Recompute("*.h.*")])]
    assert f"in {config.n_layer} regions" in programs[1].history[cut]
    return model, programs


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
    passes = P.training(P.Sgd(0.01), precision=precision, max_norm=1.0)
    _, programs = plain_and_recomputing(config, batch["ids"], passes)
    plain, lean = (sg.Executor(program, device=device, backend="compiled") for program in programs)
    fetch = ["loss", *(f"{name}@GRAD" for name in programs[0].parameters)]
    for seed in range(4):  # on a GPU: the warm-up, the capture and two replays
        expected, found = (seeded_run(exe, batch, fetch, seed) for exe in (plain, lean))
        difference = worst_difference(found, expected)
        print(
            f"FIGURE same masks, {precision}: {difference:.1e}, {found['loss'] - expected['loss']}"
        )
        assert difference <= tolerance
    expected, found = seeded_run(plain, batch, fetch, 4), seeded_run(lean, batch, fetch, 5)
    assert worst_difference(found, expected) > 0.1  # other masks would have shown


def start(program, batch):
    """A warm executor, and the most memory that it has had allocated, state included."""
    gc.collect()
    torch.cuda.synchronize()
    before = torch.cuda.memory_allocated()
    exe = sg.Executor(program, backend="compiled")
    exe.run(batch)  # compiles, and tries kernels on tensors of its own
    torch.cuda.reset_peak_memory_stats()
    for _ in range(3):  # the capture, then replays
        exe.run(batch)
    return exe, torch.cuda.max_memory_allocated() - before


def seconds_of_a_step(exe, batch):
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(2):
        exe.run(batch)
    torch.cuda.synchronize()
    return (time.perf_counter() - began) / 2


def first_losses(exe, model, batch, seed):
    """Six steps from the model's own weights."""
    for name, parameter in model.named_parameters():
        exe.scope[name] = parameter.detach()
        exe.scope[f"{name}@m"] = exe.scope[f"{name}@v"] = torch.zeros_like(parameter)
    exe.scope["@step"] = 0
    return torch.stack([seeded_run(exe, batch, None, seed + n)["loss"] for n in range(6)])


@pytest.mark.gpu
def test_it_saves_35_percent_of_the_memory_for_at_most_35_percent_more_time():
    config = transformers.GPT2Config()
    ids = torch.randint(config.vocab_size, (16, 1024))
    passes = P.training(P.AdamW(1e-4), precision="bf16", max_norm=1.0)
    model, programs = plain_and_recomputing(config, ids, passes)
    batch = {"ids": ids.cuda()}
    executors, peaks = zip(*(start(program, batch) for program in programs), strict=True)
    # In turns, and the best of each, since other work may share the GPU.
    rounds = [[seconds_of_a_step(exe, batch) for exe in executors] for _ in range(15)]
    times = [min(column) for column in zip(*rounds, strict=True)]
    saved, added = 1 - peaks[1] / peaks[0], times[1] / times[0] - 1
    print(
        f"\nFIGURE Recompute, GPT-2 124M, bf16, 16x1024, {torch.cuda.get_device_name()}: "
        f"peak {peaks[0] / 2**30:.2f} -> {peaks[1] / 2**30:.2f} GiB ({-saved:+.1%}), "
        f"step {times[0] * 1e3:.1f} -> {times[1] * 1e3:.1f} ms ({added:+.1%})"
    )
    model.cuda()
    seeds = range(0, 40, 10)
    plain, lean, again = (
        torch.stack([first_losses(exe, model, batch, seed) for seed in seeds])
        for exe in (*executors, executors[0])
    )
    print(plain, lean, again, sep="\n")
    pairs = {"Recompute": lean, "a rerun": again, "other masks": plain.roll(1, 0)}
    apart = {name: (losses / plain - 1).abs().max().item() for name, losses in pairs.items()}
    print("FIGURE the losses move by", ", ".join(f"{x:.1e} with {n}" for n, x in apart.items()))
    assert saved >= 0.35
    assert added <= 0.35
    assert apart["Recompute"] <= 1e-2
    assert (lean[:, -1] < lean[:, 0]).all()
