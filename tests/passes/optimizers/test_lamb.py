import pytest
import torch

import stepgraph as sg
from stepgraph import passes as P
from tests.support.models import Mlp, mlp_batch
from tests.support.updates import (
    assert_near_float64,
    fed_program,
    in_float64,
    random_like,
    run_updates,
)


def test_it_adds_one_update_and_two_moments_for_each_parameter():
    program = sg.export(Mlp(), mlp_batch()).apply(P.Backward(), P.Lamb(0.25))
    assert program.op_counts()["lamb"] == len(program.parameters)
    scope = sg.Executor(program, device="cpu").scope
    assert (scope["@lr"], scope["@step"]) == (0.25, 0)
    for name in program.parameters:
        for moment in (f"{name}@m", f"{name}@v"):
            assert torch.equal(scope[moment], torch.zeros_like(scope[name]))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"betas": (0.5, 0.8), "eps": 0.1},
        {"weight_decay": 0.5, "no_decay": ["b*"]},
        {"weight_decay": 0.5, "no_decay": ["b*"], "always_adapt": False},
        {
            "no_decay": ["bias"],
            "groups": [
                {"params": ["b*"], "lr_scale": 0.1, "weight_decay": 0.9},
                {"params": ["*"], "lr_scale": 2.0},
            ],
        },
    ],
    ids=["defaults", "betas", "no-decay", "not-always-adapting", "first-group-wins"],
)
def test_it_follows_the_formula(options, device):
    tensors = {"weight": torch.randn(5, 3), "bias": torch.randn(5), "beta": torch.randn(2)}
    lamb, runs = P.Lamb(0.1, **options), [random_like(tensors) for _ in range(4)]
    exe = run_updates(fed_program(tensors, lamb), runs, device)
    assert_near_float64(exe.scope, in_float64(tensors, [lamb], runs), tensors)


@pytest.mark.parametrize("fuse", [[], [P.FuseOptimizer()]], ids=["unfused", "fused"])
@pytest.mark.parametrize("master_norm", [True, False])
def test_master_norm_picks_the_norm_that_sets_the_length_of_a_step(master_norm, fuse, device):
    master = torch.full((9,), 1.003)  # which is 1 in bf16
    program = fed_program({"w": master.bfloat16()}, P.Lamb(0.5, master_norm=master_norm), *fuse)
    exe = sg.Executor(program, device=device, backend="reference")
    exe.scope["w"] = master
    exe.run({"w@GRAD": torch.randn(9).bfloat16()})
    length = (exe.scope["w"].cpu() - master).norm().item()
    assert length == pytest.approx(0.5 * 3 * (1.003 if master_norm else 1.0), rel=1e-5)


@pytest.mark.parametrize(
    "options",
    [{"lr": -1}, {"betas": (0.9, 1.0)}, {"eps": 0}, {"groups": [{"params": ["*"], "lr": 1}]}],
    ids=str,
)
def test_bad_options(options):
    with pytest.raises(sg.StepgraphError, match="Lamb cannot take"):
        P.Lamb(**{"lr": 0.1, **options})


def test_a_pattern_that_matches_nothing():
    with pytest.raises(sg.StepgraphError, match="'bais' in no_decay matches no parameter"):
        fed_program({"bias": torch.ones(1)}, P.Lamb(0.1, no_decay=["bais"]))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda node: node.update_arg(0, node.args[3]), "moments of the parameter's shape"),
        (lambda node: node.update_kwarg("state", "fp7"), "the state is one of"),
        (lambda node: node.update_kwarg("gamma", 1.0), "unexpected keyword"),
    ],
)
def test_an_update_with_wrong_arguments_is_refused(spoil, message):
    class Spoil(sg.Pass):
        def rewrite(self, draft):
            spoil(next(node for node in draft.body.graph.nodes if node.target is sg.ops.lamb))

    with pytest.raises(sg.StepgraphError, match=message):
        sg.export(Mlp(), mlp_batch()).apply(P.Backward(), P.Lamb(0.25), Spoil())
