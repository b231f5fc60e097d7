"""What a comparison reports, what it refuses, and the ways in which it could be fooled."""

import functools
import json
import linecache
import math
import pickle
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from stepgraph._runtime import executor, interpreter
from stepgraph._runtime.backends import Backend
from tests.comparison.planted import BUGS, SplitAdd, every, find, net_program
from tests.support.models import Mlp, mlp_batch

aten = torch.ops.aten
compare = functools.partial(sg.compare, device="cpu")


@functools.cache
def mlp():
    return sg.export(Mlp(), mlp_batch())


@dataclass(frozen=True)
class Edit(sg.Pass):
    edit: object

    def rewrite(self, draft):
        self.edit(draft)


def through(op, function):
    """A pass that sends the result of the first `op` through `function`."""
    return Edit(lambda draft: draft.replace(node := find(draft, op), draft.emit(function, node)))


def bug(name):
    return BUGS[name][0]


def test_the_report_names_the_first_tensor_with_its_module_and_line():
    report = compare(net_program().apply(bug("ChangesAnEpsilon"), SplitAdd(), P.Backward()))
    first = report.first_divergence
    assert (bool(report), report.culprit) == (False, "ChangesAnEpsilon")
    assert (first.op, first.module, first.run) == ("layer_norm", "norm", 1)
    file, line = first.source.rsplit(":", 1)
    assert "self.norm(" in linecache.getline(file, int(line))
    assert "the culprit is ChangesAnEpsilon" in str(report)
    assert f"in norm ({first.source})" in str(report)

    data = json.loads(report.to_json())
    assert (data["version"], data["ok"], data["culprit"]) == (1, False, "ChangesAnEpsilon")
    assert data["first_divergence"]["source"] == first.source
    worst = data["tensors"][0]
    assert (worst["test"], worst["stage"], worst["ok"]) == ("logic", "output", False)
    assert worst["error"] > worst["allowed"] == pytest.approx(1e-6)


def test_a_wrong_gradient_is_traced_to_its_op():
    report = compare(net_program().apply(P.Backward(), bug("ScalesAnInnerGradient")))
    assert report.first_divergence.op == "grad[batch_norm]"  # the first that reads the new product


def test_a_value_that_differs_harmlessly_is_not_the_first_divergence():
    def edit(draft):
        norm = find(draft, "layer_norm")
        linear = norm.args[0]  # shifting it changes nothing after the norm
        draft.replace(linear, draft.emit(aten.add, linear, 1.0))
        find(draft, "tanh").target = aten.sigmoid.default

    assert compare(mlp().apply(Edit(edit))).first_divergence.op == "sigmoid"


def test_a_loss_of_precision_fails_the_rounding_test_alone():
    report = compare(mlp().apply(through("tanh", lambda x: x.half().float()), P.Backward()))
    assert {row["test"] for row in json.loads(report.to_json())["tensors"] if not row["ok"]} == {
        "rounding"
    }
    assert report.culprit == "Edit"


@pytest.mark.parametrize("name", ["DropsABias", "FoldsAParameter"])
def test_biases_of_zero_and_gains_of_one_hide_nothing_without_an_optimizer(name):
    assert compare(net_program().apply(bug(name))).culprit == name


def test_a_learning_rate_of_zero_hides_nothing():
    program = mlp().apply(P.Backward(), P.Lamb(0.0), bug("LosesTheWeightDecay"))
    assert compare(program).culprit == "LosesTheWeightDecay"


def test_masked_logits_do_not_drown_an_error():
    def masked(model, x):
        return model(x).tanh().masked_fill(torch.arange(3) == 0, -1e9)

    forward = sg.export(nn.Linear(4, 3), {"x": torch.randn(5, 4)}, fn=masked)
    assert compare(forward.apply(through("tanh", lambda x: x * 1.01))).culprit == "Edit"
    assert compare(forward.apply(through("tanh", lambda x: x / 3 * 3)))


def test_an_optimizing_pass_that_hides_an_op_from_a_defining_one_is_blamed():
    class HalveTanh(sg.Pass):
        defining = True

        def rewrite(self, draft):
            for node in every(draft, "tanh"):
                draft.replace(node, draft.emit(aten.mul, node, 0.5))

    def spell_out(draft):
        node = find(draft, "tanh")
        draft.replace(node, draft.emit(lambda x: 2 * (2 * x).sigmoid() - 1, node.args[0]))
        draft.prune()

    assert compare(mlp().apply(Edit(spell_out), HalveTanh())).culprit == "Edit"


def test_draws_line_up_though_earlier_passes_renumber_them():
    class Noise(sg.Pass):
        defining = True

        def rewrite(self, draft):
            for name, gradient in draft.gradients.items():
                draft.gradients[name] = draft.emit(lambda g: g + torch.randn_like(g), gradient)

    def redo_dropout(draft):  # with torch.fx alone, so without a site, and on other strides
        old = find(draft, "dropout")
        with draft.before(old):
            x = draft.emit(lambda x: x.t().contiguous().t(), old.args[0])
        new = draft.step.call_function(old.target, (x, *old.args[1:]))
        old.replace_all_uses_with(new)

    passes = (Edit(redo_dropout), P.Amp("bf16"), P.Backward(), Noise(), P.Sgd(0.1))
    report = sg.testing.assert_matches_baseline(net_program().apply(*passes), device="cpu")
    assert "off in all tests" not in str(report)


@pytest.mark.parametrize(("p", "ok"), [(0.5, True), (0.4, False), (0.0, False)])
def test_a_dropout_that_moves_into_another_op_is_switched_off_if_it_keeps_its_probability(p, ok):
    def attention(model, x):
        v = model(x)
        return F.dropout((v @ v.mT).softmax(-1), 0.5) @ v

    def fuse(draft):
        v, last = find(draft, "linear"), find(draft, "matmul", -1)
        fused = draft.emit(F.scaled_dot_product_attention, v, v, v, dropout_p=p, scale=1.0)
        draft.replace(last, fused)
        draft.prune()

    forward = sg.export(nn.Linear(4, 2), {"x": torch.randn(2, 5, 4)}, fn=attention)
    report = compare(forward.apply(Edit(fuse)))
    assert (report.ok, "off in all tests" in str(report)) == (ok, ok), report


def test_a_fused_dropout_stays_on_in_the_logic_test():
    program = net_program().apply(P.FuseNorm(), P.Backward(), P.Recompute("drop"))
    assert program.op_counts()["dropout_mask"] == 1
    report = sg.testing.assert_matches_baseline(program, device="cpu")
    assert "off in all tests" not in str(report)


def test_a_constant_that_was_folded_in_half_precision_raises_no_alarm():
    table = torch.randn(4, 4)
    forward = sg.export(nn.Linear(4, 4), {"x": torch.randn(3, 4)}, fn=lambda m, x: m(x) @ table)
    program = forward.apply(P.Amp("bf16"), P.Simplify())
    assert any(value.dtype == torch.bfloat16 for value in program._body.values.values())
    sg.testing.assert_matches_baseline(program, device="cpu")


@pytest.mark.parametrize("passes", [(), (P.Backward(),), (P.Backward(), P.Sgd(0.1))], ids=len)
def test_nan_on_both_sides_never_passes(passes):
    batch = mlp_batch() | {"x": torch.full((6, 4), math.nan)}
    report = compare(mlp().apply(*passes), [batch])
    assert (report.ok, report.culprit) == (False, None)
    assert "did not exercise" in str(report)


def test_nan_on_one_side_is_a_divergence_and_valid_json():
    report = compare(mlp().apply(through("tanh", torch.log)))
    assert (report.culprit, report.first_divergence.op) == ("Edit", "log")
    assert json.loads(report.to_json())["tensors"][0]["error"] is None


def test_overflows_pass_while_the_scale_falls_but_not_on_one_side_alone():
    passes = (P.Amp("fp16"), P.Backward(), P.LossScale(init=2.0**22), P.Sgd(0.1))
    data = json.loads(compare(mlp().apply(*passes)).to_json())
    assert data["ok"] and data["updates"] == 3 and data["runs"] > 6

    huge = through("tanh", lambda x: (x.half() / 2**15 * 2**15).float())  # overflows backward
    report = compare(
        mlp().apply(passes[0], huge, P.Backward(), P.LossScale(dynamic=False, init=4096.0))
    )
    assert report.culprit == "Edit", report


def test_a_back_end_is_blamed_for_its_own_bug(monkeypatch):
    class Sloppy(Backend):
        name = "compiled"

        def __init__(self, storage):
            self._right = executor.ReferenceBackend(storage, interpreter.Interpreter)
            self._first = None

        def run(self, schedule, feeds, dims, peers):
            self._first = self._first or feeds  # as a CUDA graph that never copies new feeds in
            return self._right.run(schedule, self._first, dims)

    def make_backend(name, body, storage):
        return Sloppy(storage) if name == "compiled" else executor.ReferenceBackend(storage)

    monkeypatch.setattr(executor, "make_backend", make_backend)
    report = compare(mlp().apply(P.Backward(), P.Sgd(0.1), P.FuseOptimizer()), backend="compiled")
    assert (report.culprit, report.first_divergence.run) == ("compiled", 2)


def test_rtol_says_how_close_half_precision_is():
    half, full = (mlp().apply(*P.training(P.Adam(1e-2), precision=p)) for p in ("fp16", "fp32"))
    assert compare(half, baseline=full, rtol=2e-2)
    report = compare(half, baseline=full, rtol=1e-5)
    assert (report.ok, report.culprit) == (False, None)


def test_rtol_does_not_let_the_weights_hide_a_wrong_update():
    one, other = (mlp().apply(P.Backward(), P.Sgd(1e-3, weight_decay=d)) for d in (0.0, 0.1))
    assert not compare(one, baseline=other, rtol=1e-2)


def test_another_baseline_may_name_its_weights_otherwise_and_fix_the_batch_size():
    linear, x = nn.Linear(4, 2), torch.randn(3, 4)
    fixed = sg.export(nn.Sequential(linear), {"x": x}, fn=lambda model, x: model(x.view(3, 4)))
    assert compare(sg.export(linear, {"x": x}, fn=lambda model, x: model(x)), baseline=fixed)


def test_a_program_from_another_process_names_its_suspects():
    nothing = Edit(lambda draft: None)
    lone, two = ((nothing, bug("ChangesAnEpsilon"), *more) for more in ((), (SplitAdd(),)))
    lone, two = (pickle.loads(pickle.dumps(net_program().apply(*p))) for p in (lone, two))
    assert compare(lone).culprit == "ChangesAnEpsilon"
    assert "the culprit is one of ChangesAnEpsilon, SplitAdd" in str(compare(two))
    sound = pickle.loads(pickle.dumps(net_program().apply(SplitAdd())))
    assert compare(sound.apply(bug("ApproximatesGelu"))).culprit == "ApproximatesGelu"


def test_it_leaves_the_generator_and_the_batches_alone():
    program, batch = (
        net_program().apply(P.Backward()),
        {"x": torch.ones(2, 6).cumsum(0), "label": [0, 1]},
    )
    state = torch.get_rng_state()
    assert "compared with itself" in str(compare(program, iter([batch])))
    assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(batch["x"], torch.ones(2, 6).cumsum(0))


@pytest.mark.slow
def test_local_workers_find_a_lost_reduction_with_one_batch():
    program = mlp().apply(P.Backward(), P.AllReduce(), P.Sgd(0.1), bug("LosesAReduction"))
    assert compare(program)
    assert compare(program, [mlp_batch()], ranks=2).culprit == "LosesAReduction"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batches": []}, "batches is empty"),
        ({"batches": 3}, "batches must be feeds"),
        ({"batches": [{"x": torch.ones(2, 4)}]}, "lacks 'label'"),
        ({"baseline": Mlp()}, "takes programs"),
        ({"backend": "refrence"}, "did you mean 'reference'"),
        ({"ranks": 0}, "ranks=0"),
        ({"ranks": True}, "ranks=True"),
        ({"rtol": -1}, "rtol=-1"),
        ({"rtol": math.nan}, "rtol=nan"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(sg.StepgraphError, match=message):
        compare(mlp(), **options)


def test_programs_that_train_on_other_runs_are_refused():
    with pytest.raises(sg.StepgraphError, match="same runs"):
        compare(mlp().apply(P.Backward(), P.Sgd(0.1)), baseline=mlp())


def test_the_assertions():
    check = functools.partial(sg.testing.assert_pass_preserves, device="cpu")
    assert check(net_program(), SplitAdd()).op_counts()["div"] == 2
    with pytest.raises(AssertionError, match="nothing to do"):
        check(mlp(), SplitAdd())
    with pytest.raises(AssertionError, match="the culprit is DetachesABranch"):
        check(net_program(), bug("DetachesABranch"), then=[P.Backward()])
    with pytest.raises(sg.StepgraphError, match="defining pass"):
        check(mlp(), P.Backward())
