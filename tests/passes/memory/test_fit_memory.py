"""FitMemory lowers the peak to its budget, and changes no result."""

import copy
import functools
import gc
import itertools
import re
from dataclasses import replace
from unittest import mock

import pytest
import torch
import transformers as hf
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from stepgraph._lowering.memory import WORKSPACES, choices
from stepgraph._lowering.memory.budget import OutOfMemory
from stepgraph._runtime.backends.lowered import LoweredBackend
from stepgraph.ir import Budget
from tests.passes.memory.test_recompute import Stack, make_batch
from tests.support.lowering import without_inductor
from tests.support.memory import PeakBytes

GIB = 2**30


class Block(nn.Linear):
    def forward(self, x):
        return x + super().forward(super().forward(super().forward(x)))


class Score(nn.Module):
    def forward(self, x):
        return x.mean()


@functools.cache
def stack():
    model = nn.Sequential(*(Block(16, 16) for _ in range(6)), Score())
    return model, sg.export(model, make_batch(64), fn=lambda m, x: m(x), check=False)


def keeping(program, share, feed=None):
    """The budget that leaves so much of the activations."""
    estimate = sg.estimate_memory(program, feed)
    return (estimate.peak_bytes - (1 - share) * estimate.parts["activations"]) / GIB


def trained(program, *batches, backend="lowered"):
    torch.manual_seed(0)
    exe = sg.Executor(program, device="cpu", backend=backend)
    return [exe.run(batch) for batch in batches], exe.state_dict()


@pytest.mark.parametrize("backend", ["lowered", pytest.param("compiled", marks=pytest.mark.slow)])
def test_a_run_stays_within_its_budget_and_gives_the_same_bits(backend, monkeypatch):
    """In one segment, where Inductor could move what runs again back up to the forward."""
    monkeypatch.setenv("STEPGRAPH_SKIP_PASSES", "CutAtRepeats")
    plain, batch = stack()[1].apply(P.Backward(), P.Sgd(0.1)), make_batch(64)
    program, peaks = plain.apply(P.FitMemory(gib := keeping(plain, 0.5))), []
    assert sg.estimate_memory(program).peak_bytes <= gib * GIB
    results = []
    for each in (plain, program):
        exe = sg.Executor(each, device="cpu", backend=backend)
        exe.run(batch)
        with PeakBytes() as counter:
            results.append((exe.run(batch), exe.state_dict()))
        peaks.append(counter.peak)
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert peaks[1] < 0.7 * peaks[0]


def test_a_budget_that_cannot_be_met_is_refused_with_the_least_that_can():
    plain = stack()[1].apply(P.Backward(), P.Sgd(0.1))
    with pytest.raises(sg.StepgraphError, match=r"(?s)cannot fit.*parameters.*fix: allow") as error:
        plain.apply(P.FitMemory(WORKSPACES / GIB))
    least = float(re.search(r"it can take is ([\d.]+) GiB", str(error.value))[1])
    assert least < keeping(plain, 0.5)
    assert sg.estimate_memory(plain.apply(P.FitMemory(least))).peak_bytes <= least * GIB


def test_an_ample_budget_changes_nothing_and_is_saved(tmp_path):
    plain = stack()[1].apply(P.Backward(), P.Sgd(0.1))
    plain.apply(P.FitMemory(1)).save(tmp_path / "fitted.sgp")
    program = sg.load(tmp_path / "fitted.sgp")
    assert "memory 1,073,741,824 bytes" in str(program)
    assert sg.lower(program, device="cpu").op_counts() == sg.lower(plain, device="cpu").op_counts()


@pytest.mark.parametrize("seed", range(5))
def test_a_blocks_choices_are_the_best_at_every_price(seed):
    """Against all sets of ops."""
    torch.manual_seed(seed)
    times, sizes = torch.randint(1, 50, (2, 7)).tolist()
    readers = [tuple(j for j in range(i + 1, 7) if torch.rand(()) < 0.4) for i in range(7)]
    wanted = (torch.rand(7) < 0.7).tolist()
    values = tuple(choices._Value(sizes[i], i or None, wanted[i], readers[i]) for i in range(7))

    def cost(ops, price):
        kept = (i for i in range(7) if i not in ops and (wanted[i] or set(ops) & set(readers[i])))
        return sum(times[i] for i in ops) + price * sum(sizes[i] for i in kept)

    found = choices._best_cuts(tuple(times), values)
    sets = [ops for n in range(7) for ops in itertools.combinations(range(1, 7), n)]
    for price in (0.1, 0.5, 1, 2, 5, 1000):
        assert min(cost(ops, price) for ops in found) == min(cost(ops, price) for ops in sets)


@pytest.mark.parametrize("options", [{"gib": 0}, {"gib": "8"}, {"gib": 8, "ranks": 0}])
def test_bad_options_are_refused(options):
    with pytest.raises(sg.StepgraphError, match="FitMemory cannot take"):
        P.FitMemory(**options)


@pytest.mark.slow
def test_larger_sizes_get_a_plan_of_their_own():
    plain = stack()[1].apply(P.Backward(), P.Sgd(0.1))
    program = plain.apply(P.FitMemory(gib := keeping(plain, 1.3)))
    batches = [make_batch(rows) for rows in (4, 6, 120, 7, 118)]
    assert sg.estimate_memory(program, batches[2]).peak_bytes <= gib * GIB
    with without_inductor():
        exe = sg.Executor(program, device="cpu", backend="compiled")
        exe._backend._generalize = True  # as on a GPU
        losses = [exe.run(batch) for batch in batches]
    torch.testing.assert_close((losses, exe.state_dict()), trained(plain, *batches))
    (codes,) = exe._backend.lowered.values()
    assert len(codes) == 3 and "batch <= 128" in map(str, codes[2].assumptions)


@pytest.mark.slow
def test_with_dropout_it_draws_nothing_again_and_passes_the_comparison():
    forward = sg.export(Stack(p=0.5), batch := make_batch(64), check=False)
    plain = forward.apply(*P.training(P.AdamW(1e-2), precision="fp32"))
    program = plain.apply(P.FitMemory(keeping(plain, 0.8)))
    assert "MeetBudget: nothing to do" not in sg.lower(program, device="cpu").history
    torch.testing.assert_close(trained(program, batch), trained(plain, batch), rtol=0, atol=0)
    sg.testing.assert_matches_baseline(program, device="cpu", backend="lowered")


@pytest.mark.slow
def test_a_train_step_takes_the_option():
    (model, forward), batch = stack(), make_batch(64)
    gib = keeping(forward.apply(*P.training(P.Sgd(0.1), precision="fp32")), 0.6)
    ours, eager = copy.deepcopy(model), copy.deepcopy(model)
    optimizers = [torch.optim.SGD(m.parameters(), 0.1) for m in (ours, eager)]
    step = sg.TrainStep(ours, optimizers[0], lambda m, x: m(x), memory=gib, backend="lowered")
    step(batch)
    eager(batch["x"]).backward()
    optimizers[1].step()
    torch.testing.assert_close(ours.state_dict(), eager.state_dict())
    assert sg.estimate_memory(step.program).peak_bytes <= gib * GIB


@pytest.mark.slow
@pytest.mark.parametrize(("width", "tokens", "share"), [(4096, 16384, 0.9), (8704, 2048, 1)])
def test_the_least_is_below_what_recomputing_each_block_takes(width, tokens, share):
    """With sharded weights. A norm's shortcut must not chain one block to the one before, nor an
    op that runs again hold the forward's gather. The wider norms have no kernel."""
    sizes = {"hidden_size": width, "num_attention_heads": width // 128, "vocab_size": 4096}
    config = hf.LlamaConfig(**sizes, num_hidden_layers=8, use_cache=False)
    with torch.device("meta"):
        model = hf.LlamaForCausalLM(config).bfloat16()
    ids = torch.randint(4096, (2, tokens))
    forward = sg.export(model, {"ids": ids}, fn=lambda m, ids: m(ids, labels=ids).loss)
    training = functools.partial(P.training, P.AdamW(1e-3), precision="bf16", shard_parameters=True)
    by_blocks = sg.estimate_memory(forward.apply(*training(recompute="*.layers.*")), ranks=8)
    program = forward.apply(*training(), P.FitMemory(share * by_blocks.peak_bytes / GIB, ranks=8))
    assert sg.estimate_memory(program, ranks=8).peak_bytes <= share * by_blocks.peak_bytes


@pytest.mark.slow
def test_an_8b_llama_with_lora_on_a_quantized_base_fits_12_gib():
    peft = pytest.importorskip("peft")
    sizes = {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128_256}
    with torch.device("meta"):
        base = hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, use_cache=False)).bfloat16()
        model = peft.get_peft_model(base, peft.LoraConfig(r=16, target_modules="all-linear"))
    ids = torch.randint(32000, (2, 2048))
    forward = sg.export(model, {"ids": ids}, fn=lambda m, ids: m(ids, labels=ids).loss)
    passes = P.training(P.AdamW(1e-4), precision="bf16", memory=12)
    program = forward.apply(P.QuantizeFrozen(), *passes)
    assert 11.5 * GIB < sg.estimate_memory(program).peak_bytes <= 12 * GIB


def test_running_out_of_memory_quotes_the_estimate_and_a_budget_that_fits(monkeypatch):
    def run(*arguments):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    plain = stack()[1].apply(P.Backward(), P.Sgd(0.1))
    room = int(keeping(plain, 0.5) * GIB / 0.95)
    monkeypatch.setattr(LoweredBackend, "run", run)
    monkeypatch.setattr("stepgraph._runtime.out_of_memory.room_on", lambda *_: room)
    with pytest.raises(torch.OutOfMemoryError, match=r"P.FitMemory\(0.0\d+\); or feed") as error:
        trained(plain, make_batch(64))
    assert str(sg.estimate_memory(plain)) in str(error.value)


def decoder(family, rows=16, vocabulary=16384):
    sizes = {
        "hidden_size": 512,
        "intermediate_size": 2048,
        "head_dim": 64,
        "vocab_size": vocabulary,
    }
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2, "num_hidden_layers": 6}
    config = hf.AutoConfig.for_model(family, **sizes, **heads, use_cache=False)
    batch = {"ids": torch.randint(vocabulary, (rows, 1024), device="cuda")}
    model = hf.AutoModelForCausalLM.from_config(config).cuda()
    forward = sg.export(model, batch, fn=lambda m, ids: m(ids, labels=ids).loss, check=False)
    return forward.apply(*P.training(P.AdamW(1e-3), precision="bf16")), batch


@pytest.mark.gpu
def test_on_a_gpu_the_budget_holds_and_larger_sizes_are_refused():
    plain, batch = decoder("llama")
    gib = keeping(plain, 0.5)
    gc.collect()
    before, exe = torch.cuda.memory_allocated(), sg.Executor(plain.apply(P.FitMemory(gib)))
    losses = [exe.run(batch)["loss"].item()]
    torch.cuda.reset_peak_memory_stats()  # compiling tries kernels on tensors of its own
    losses += [exe.run(batch)["loss"].item() for _ in range(2)]
    peak = (torch.cuda.max_memory_allocated() - before) / GIB
    print(f"FIGURE FitMemory: {peak:.3f} GiB for a budget of {gib:.3f}")
    assert peak <= 1.02 * gib
    with pytest.raises(torch.OutOfMemoryError, match=r"(?s)least that a step can take.*smaller"):
        exe.run({"ids": batch["ids"].repeat(16, 1)})
    losses.append(exe.run(batch)["loss"].item())
    exe = sg.Executor(plain, backend="lowered")
    assert losses == pytest.approx([exe.run(batch)["loss"].item() for _ in losses], rel=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "share"), [("llama", 0.3), ("gemma3_text", 0.6)])
def test_on_a_gpu_a_plan_passes_the_comparison(family, share):
    plain, _ = decoder(family, rows=2, vocabulary=1024)
    estimate = sg.estimate_memory(plain)
    budget = Budget(int(keeping(plain, share) * GIB), binding=False)
    program = sg.Program(replace(plain._body, budget=budget), plain._baseline)
    assert sg.estimate_memory(program).peak_bytes < estimate.peak_bytes
    sg.testing.assert_matches_baseline(program, backend="lowered")


def test_sizes_beyond_the_budget_are_told_to_shrink_and_not_to_free_the_gpu():
    batch = {"input": torch.ones(2, 4)}
    exe = sg.Executor(sg.export(torch.nn.Linear(4, 4), batch), device="cpu")
    over = OutOfMemory("FitMemory allows 1 MiB.", "feed smaller batches, or raise the budget")
    with (
        mock.patch.object(exe._backend, "run", side_effect=over),
        pytest.raises(torch.OutOfMemoryError, match=r"(?s)allows 1 MiB.*smaller.*raise the budget"),
    ):
        exe.run(batch)
