"""TensorParallel on Hugging Face transformers, alone and with the other passes."""

import functools
import re

import pytest
import torch

import stepgraph as sg
from stepgraph import passes as P
from tests.support import sharding
from tests.support.transformers_zoo import MODELS, make_batch, make_model, step

BLOOMS = [name for name in MODELS if name.startswith("bloom")]
# A region takes one all-reduce in each direction. A lookup adds one to the forward, and a head one
# to the backward, as does the encoder's output, which cross-attention reads.
ALL_REDUCES = {"vit": (2, 2), "t5": (5 + 2, 5 + 1 + 1)}
ALL_REDUCES |= dict.fromkeys(BLOOMS, (2 + 1, 2))
ALL_REDUCES |= dict.fromkeys(("bloom-lm", "gpt2", "bert", "llama"), (2 + 1, 2 + 1))


@functools.cache
def exported(name, dropout=0.0):
    model = make_model(name, dropout)
    return model, sg.export(model, make_batch(name), fn=step)


def run_against_eager(on_ranks, name, *passes):
    model, forward = exported(name)
    program, batch = forward.apply(*passes, P.Backward()), make_batch(name, rows=4)
    expected = sharding.eager(model, batch, step)
    matrices = [x for key, x in expected.items() if key.endswith("@GRAD") and x.dim() == 2]
    assert min(gradient.abs().max() for gradient in matrices) > 1e-3
    observed = on_ranks(2, sharding.observe, program, batch)
    sharding.assert_all_ranks_match(observed, expected)
    return program, sharding.split_parameters(model, observed)


@pytest.mark.quick(1)
@pytest.mark.parametrize("name", MODELS)
def test_a_transformer_is_sharded_and_equals_eager(on_ranks, name):
    program, split = run_against_eager(on_ranks, name, P.TensorParallel(2))
    matrices = {key for key, found in program.parameters.items() if len(found.shape) == 2}
    in_layers = {key for key in matrices if re.search(r"\.0\.", key)}
    vocabularies = {key for key in matrices if program.parameters[key].shape[0] == 101}
    assert len(in_layers) >= 4
    assert split & matrices == in_layers | vocabularies
    counts = on_ranks(2, sharding.count_all_reduces, program, make_batch(name))
    assert counts == [ALL_REDUCES[name]] * 2


@pytest.mark.slow
@pytest.mark.parametrize("sharded", [False, True], ids=["whole", "sharded"])
@pytest.mark.parametrize("fused", [False, True], ids=["plain-norm", "fused-norm"])
@pytest.mark.parametrize("name", BLOOMS)
def test_shardformers_bloom_scenario(on_ranks, name, fused, sharded):
    passes = [P.TensorParallel(2)] * sharded + [P.FuseNorm()] * fused
    program, split = run_against_eager(on_ranks, name, *passes)
    assert program.op_counts()["add_norm"] == 4 * fused
    for ending in ("query_key_value.weight", "word_embeddings.weight"):
        assert any(key.endswith(ending) for key in split) == sharded


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_the_other_forward_passes_keep_the_result_and_the_sharding(on_ranks, name):
    _, alone = run_against_eager(on_ranks, name, P.TensorParallel(2))
    fusions = [P.FuseCrossEntropy(), P.FuseLinears()]
    program, split = run_against_eager(
        on_ranks, name, P.Simplify(), P.FuseNorm(), P.TensorParallel(2), *fusions
    )
    assert split == alone
    assert program.op_counts()["split_linear"] >= 1
    for fusion in fusions:
        fix = f"move TensorParallel before {type(fusion).__name__}"
        with pytest.raises(sg.StepgraphError, match=fix):
            exported(name)[1].apply(fusion, P.TensorParallel(2))


@pytest.mark.slow
def test_layers_that_share_a_position_bias_at_lengths_that_vary(on_ranks):
    model, batch = make_model("t5"), make_batch("t5")
    model.config.num_layers = 2
    model = type(model)(model.config)
    dynamic = {"input_ids": ["batch", "source"], "labels": ["batch", "target"]}
    forward = sg.export(model, batch, fn=step, dynamic=dynamic)
    program = forward.apply(P.TensorParallel(2), P.Backward())
    batch = {name: x[:2, : 3 if name == "labels" else 5].clone() for name, x in batch.items()}
    observed = on_ranks(2, sharding.observe, program, batch)
    sharding.assert_all_ranks_match(observed, sharding.eager(model, batch, step))
    assert "SelfAttention.o.weight (2 times)" in program.history[0]
    assert sum("attention_bias" in key for key in sharding.split_parameters(model, observed)) == 2


@pytest.mark.slow
def test_the_history_says_what_was_sharded_and_what_blocked_the_rest():
    (line,) = exported("bert")[1].apply(P.TensorParallel(2)).history
    assert (
        "columns of bert.encoder.layer.*.intermediate.dense.weight "
        "with rows of bert.encoder.layer.*.output.dense.weight;"
    ) in line
    assert "vocabulary of bert.embeddings.word_embeddings.weight; cross_entropy on parts" in line
    assert re.search(r"whole: cls.predictions.transform.dense.weight, as layer_norm in bert", line)


def test_key_heads_that_do_not_divide_are_refused():
    with pytest.raises(sg.StepgraphError, match=r"(?s)divide by 4.*\[batch,2,.*widths \(2\)"):
        exported("llama")[1].apply(P.TensorParallel(4))


def assert_sound(on_ranks, program, ranks=2, backend="gloo", device="cpu"):
    compare = functools.partial(sharding.compared, device=device)
    for ok, text in on_ranks(ranks, compare, program, backend=backend):
        assert ok, text


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "bloom-lm"])
def test_dropout_drops_what_the_unsharded_program_drops_even_when_recomputed(on_ranks, name):
    passes = [P.TensorParallel(2), P.FuseNorm(), P.Backward(), P.Recompute(["*.h.*"])]
    program = exported(name, 0.3)[1].apply(*passes)
    assert "run again" in program.history[-1]
    assert {"sharded_attention", "sharded_dropout"} & program.op_counts().keys()
    assert_sound(on_ranks, program)
    first, second = on_ranks(2, sharding.seeded_apart, program, make_batch(name))
    assert first == second
    assert first[0] != first[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("order", "level"),
    [
        pytest.param(1, "O1", id="before-O1"),
        pytest.param(-1, "O2", id="after-O2"),
        pytest.param(1, "O2", id="before-O2", marks=pytest.mark.slow),
        pytest.param(-1, "O1", id="after-O1", marks=pytest.mark.slow),
    ],
)
def test_it_composes_with_amp(on_ranks, order, level):
    passes = [P.TensorParallel(2), P.Amp("bf16", level=level)][::order]
    program = exported("gpt2")[1].apply(*passes, P.Backward(), P.Sgd(0.1), P.FuseOptimizer())
    assert "split 7 of 16 parameters" in "".join(program.history)
    assert re.search(r"bf16\[6\*batch,32\] = leave_region", str(program))
    assert_sound(on_ranks, program)


@pytest.mark.slow
def test_each_ranks_heads_get_the_fused_attention(on_ranks):
    batch = {name: x for name, x in make_batch("gpt2").items() if name != "attention_mask"}
    forward = sg.export(make_model("gpt2"), batch, fn=step)
    fusions = P.Amp("bf16"), P.Simplify(), P.FuseLinears(), P.FuseAttention()
    program = forward.apply(P.TensorParallel(2), *fusions, P.Backward())
    assert program.op_counts()["packed_attention"] + program.op_counts()["fused_attention"] == 1
    assert_sound(on_ranks, program)


@pytest.mark.slow
def test_the_training_recipe_all_reduces_gradients_in_half_precision():
    recipe = P.training(P.Sgd(0.1), precision="bf16")
    program = exported("llama")[1].apply(P.TensorParallel(2), *recipe)
    assert re.findall(r"(\w+)\[\S*\] = enter_region", str(program)) == ["bf16"] * 3


@pytest.mark.slow
def test_two_by_two_ranks_train_as_one_does_and_it_resumes_their_checkpoint(on_ranks, tmp_path):
    forward = exported("gpt2")[1]
    # A large eps, or LAMB would turn the rounding of the key bias's zero gradient into a full step.
    lamb = P.Lamb(1e-2, eps=1e-3)
    recipe = P.training(lamb, precision="fp32", max_norm=0.5)
    plain = forward.apply(P.Backward(), P.ClipByGlobalNorm(0.5), lamb)
    batches = [make_batch("gpt2", rows=4) for _ in range(7)]
    for batch in batches:  # as many labels on each data rank
        batch["labels"] = batch["input_ids"]
    program, folder = forward.apply(P.TensorParallel(2), *recipe), tmp_path / "checkpoint"
    assert program.op_counts()["distributed_fused_lamb"] == 1

    expected = sharding.train(plain, batches[:5])
    assert expected["norms"].min() > 0.5
    for state in on_ranks(4, sharding.train, program, batches[:5], None, folder):
        torch.testing.assert_close(state, expected, atol=1e-5, rtol=1e-5)

    expected = sharding.train(plain, batches)
    expected["norms"] = expected["norms"][5:]
    resumed = sharding.train(forward.apply(*recipe), batches[5:], load=folder)
    torch.testing.assert_close(resumed, expected, atol=1e-5, rtol=1e-5)


@pytest.mark.slow
def test_compare_starts_the_ranks_of_a_two_by_two_mesh():
    recipe = P.training(P.Lamb(1e-3), precision="fp16", max_norm=1.0, merge_steps=2)
    program = exported("llama")[1].apply(P.TensorParallel(2), *recipe)
    report = sg.compare(program, ranks=4, device="cpu")
    assert report.ok, str(report)


def test_a_saved_program_keeps_its_splits(on_ranks, tmp_path):
    model, forward = exported("gpt2")
    forward.apply(P.TensorParallel(2), P.Backward()).save(tmp_path / "model.sgp")
    batch = make_batch("gpt2")
    observed = on_ranks(2, sharding.observe, sg.load(tmp_path / "model.sgp"), batch)
    sharding.assert_all_ranks_match(observed, sharding.eager(model, batch, step))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bloom-lm", "llama"])
def test_one_trace_serves_all_sizes(on_ranks, name):
    model = make_model(name)
    forward = sg.export(model, make_batch(name), fn=step, dynamic={"input_ids": ["batch", "seq"]})
    program, full = forward.apply(P.TensorParallel(2), P.Backward()), make_batch(name, rows=7)
    sizes = [(2, 6), (3, 5), (7, 3), (4, 4)]
    batches = [{n: x[:rows, :length].clone() for n, x in full.items()} for rows, length in sizes]
    expected = [sharding.eager(model, batch, step) for batch in batches]
    for found, traces in on_ranks(2, sharding.traced_for_any_size, program, batches):
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
        assert traces == 2  # for the first sizes, and for all others
