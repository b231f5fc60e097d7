"""Mixtures without a capacity, dealt out over gloo ranks, against one process."""

import functools
from dataclasses import dataclass

import pytest
import torch

import stepgraph as sg
from stepgraph import passes as P
from tests.mixtures.spellings import Mixture, Unit, by_one_hot, by_sorting, routed, spread
from tests.passes.experts.expert_ranks import compared, mean_gradients, trained
from tests.support.experts import adapted, language_loss, padded, published


@dataclass(frozen=True)
class ByNorms(sg.Optimizer):
    """A user's rule that needs whole tensors."""

    def update(self, parameter, gradient, lr):
        return (parameter - lr * gradient * parameter.norm() / (gradient.norm() + 1),)


@functools.cache
def written(spelling):
    torch.manual_seed(3)
    model = Mixture(spelling)
    return model, sg.export(model, spread(3))


@functools.cache
def exported(name):
    model = adapted("qwen3_moe") if name == "lora" else published(name)
    return sg.export(model, padded(), fn=language_loss)


@pytest.mark.slow
@pytest.mark.parametrize("spelling", [by_sorting, by_one_hot], ids=["stacked", "modules"])
def test_gradients_also_where_a_ranks_experts_are_all_idle(on_ranks, spelling, device):
    model, forward = written(spelling)
    dealt = forward.apply(P.ExpertParallel(2))
    programs = [dealt.apply(*fuse, P.Backward()) for fuse in ([], [P.FuseMoe()])]
    assert programs[1].op_counts()["expert_mlp"] == 1
    experts = sum(x.numel() for n, x in model.named_parameters() if n[:4] not in ("firs", "gate"))
    on_rank_0 = routed(*[[3, 0, 2, 1]] * 3)
    for batches in [spread(3), spread(3)], [on_rank_0, on_rank_0]:
        loss = sum(model(**batch) for batch in batches) / 2
        gradients = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
        expected = dict(zip(dict(model.named_parameters()), gradients, strict=True))
        for results in on_ranks(2, mean_gradients, programs, batches, device):
            for found, stored in results:
                torch.testing.assert_close(found, expected)
                assert stored == sum(x.numel() for x in model.parameters()) - experts // 2


@pytest.mark.slow
def test_the_choices_of_other_ranks_give_no_nan_where_experts_divide(on_ranks):
    model, batch = Mixture(by_one_hot, Unit), spread(3)
    program = sg.export(model, batch).apply(P.ExpertParallel(2), P.FuseMoe(), P.Backward())
    model(**batch).backward()
    for ((found, _),) in on_ranks(2, mean_gradients, [program], [batch, batch], "cpu"):
        torch.testing.assert_close(found["gate.weight"], model.gate.weight.grad)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "layout", "optimizer", "options"),
    [
        ("qwen3_moe", [P.ExpertParallel(2), P.TensorParallel(2)], P.AdamW(0.01, eps=1e-3), {}),
        ("gpt_oss", [P.ExpertParallel(2)], P.Lamb(0.01, eps=1e-3), {"shard_parameters": True}),
        ("deepseek_v3", [P.TensorParallel(2), P.ExpertParallel(2)], P.Sgd(0.1, momentum=0.9), {}),
        (
            "llama4_text",
            [P.ExpertParallel(4)],
            P.Muon(0.01, rest=P.Sgd(0.1)),
            {"shard_parameters": True},
        ),
        ("mixtral", [P.ExpertParallel(2)], ByNorms(0.1), {}),
        ("lora", [P.ExpertParallel(2)], P.Sgd(0.1), {"shard_parameters": True}),
    ],
)
def test_training_resumes_on_any_ranks(on_ranks, tmp_path, name, layout, optimizer, options):
    training = functools.partial(P.training, optimizer, precision="fp32", max_norm=0.5, weight=None)
    ranks = 2 if len(layout) == 2 else 4  # that see different data
    alone = exported(name).apply(*training(merge_steps=ranks))
    exported(name).apply(*layout, *training(**options)).save(tmp_path / "dealt.sgp")
    dealt, batches = sg.load(tmp_path / "dealt.sgp"), [padded() for _ in range(3 * ranks)]
    assert {"expert_mlp", "gather_tokens"} <= dealt.op_counts().keys()

    # The three updates pass through a checkpoint each way: one process, four, and one again.
    trained(alone, batches[:ranks], save=tmp_path / "first")
    on_ranks(4, trained, dealt, batches[ranks:-ranks], tmp_path / "first", tmp_path / "second")
    resumed = trained(alone, batches[-ranks:], load=tmp_path / "second")
    limit = 2e-3 if isinstance(optimizer, P.Muon) else 1e-5  # Muon iterates in bf16
    torch.testing.assert_close(resumed, trained(alone, batches), atol=limit, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mixtral", "lora"])
def test_compare_accepts_it(on_ranks, name):
    passes = P.training(P.AdamW(0.01), precision="bf16", merge_steps=2, max_norm=1.0)
    program = exported(name).apply(P.ExpertParallel(2), *passes)
    for ok, report in on_ranks(2, compared, program, [padded() for _ in range(4)]):
        assert ok, report


@pytest.mark.parametrize(
    ("passes", "message"),
    [
        ([P.ExpertParallel(3)], "4 experts of the layer do not divide among 3 ranks"),
        ([P.FuseMoe(), P.ExpertParallel(2)], "before FuseMoe"),
        ([P.ExpertParallel(2), P.Backward(), P.ClipByGlobalNorm(1.0)], "after AllReduce"),
    ],
)
def test_pipelines_that_cannot_be_right_are_refused(passes, message):
    with pytest.raises(sg.StepgraphError, match=message):
        written(by_sorting)[1].apply(*passes)
