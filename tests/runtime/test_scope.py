import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from tests.support.models import Mlp, mlp_batch
from tests.support.updates import assert_same_bits, state_of


@pytest.fixture(scope="module")
def model():
    return Mlp()


@pytest.fixture(scope="module")
def forward(model):
    return sg.export(model, mlp_batch())


@pytest.fixture(scope="module")
def fused(forward):
    return forward.apply(P.Backward(), P.GradientMerge(2), P.Lamb(0.1), P.FuseOptimizer())


def executor(program, scope=None, device="cpu"):
    return sg.Executor(program, device=device, backend="reference", scope=scope)


def test_it_lists_logical_names_however_they_are_stored(model, fused):
    scope = executor(fused).scope
    assert set(scope) == set(executor(fused.baseline()).scope)
    assert {"first.weight", "first.weight@m", "first.weight@v", "@lr", "@step"} <= set(scope)
    assert torch.equal(scope["first.weight"], model.first.weight)
    assert scope.get("nothing") is None
    assert "first.weight" in repr(scope)


def test_reading_and_assigning_both_copy(fused, device):
    scope, ones = executor(fused, device=device).scope, torch.ones(3, device=device)
    scope["last.bias"] = ones
    ones.zero_()
    scope["last.bias"].zero_()
    assert scope["last.bias"].tolist() == [1, 1, 1]


def test_a_number_keeps_its_precision_and_acts_on_the_next_run(forward, device):
    exe = executor(forward.apply(P.Backward(), P.Sgd(1.0), P.FuseOptimizer()), device=device)
    exe.scope["@lr"] = 0.1
    assert exe.scope["@lr"].item() == 0.1
    before = exe.scope["last.bias"]
    gradient = exe.run(mlp_batch(), ["last.bias@GRAD"])["last.bias@GRAD"]
    torch.testing.assert_close(exe.scope["last.bias"], before - 0.1 * gradient)


@pytest.mark.parametrize("fuse", [[], [P.FuseOptimizer()]], ids=["unfused", "fused"])
def test_assigning_a_master_refreshes_its_half_copy(forward, fuse):
    program = forward.apply(P.Amp("bf16", level="O2"), P.Backward(), P.Sgd(0.1), *fuse)
    exe, batch, weight = executor(program), mlp_batch(), torch.randn(3, 8)
    exe.scope["last.weight"] = weight
    assert torch.equal(exe.scope["last.weight"], weight)
    assert exe.run(batch) == executor(program.with_state({"last.weight": weight})).run(batch)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("last.bais", torch.ones(3), "did you mean 'last.bias'"),
        ("last.bias", torch.ones(1), r"shape \[3\] in the program, but is given \[1\]"),
        ("last.bias", 0.0, r"is given \[\]"),
        ("last.bias", torch.ones(3).cfloat(), "cannot hold"),
        ("@lr", "fast", "is a str"),
        ("@step", 1.5, "cannot hold"),
        ("@step", -1, "must be at least 0"),
        ("@lr", -0.1, "must be at least 0"),
        ("@lr", 1e300, "finite in fp32"),
        ("@lr", True, "value of True"),
    ],
)
def test_a_bad_assignment_changes_nothing(fused, name, value, message):
    exe = executor(fused)
    before = state_of(exe)
    with pytest.raises(sg.StepgraphError, match=message):
        exe.scope[name] = value
    assert_same_bits(state_of(exe), before)


def test_startup_fills_only_what_the_scope_lacks(model, fused):
    scope = sg.Scope()
    scope["last.bias"], scope["@lr"] = [1.0, 2.0, 3.0], 0.5
    executor(fused, scope)
    assert scope["last.bias"].tolist() == [1, 2, 3]
    assert scope["@lr"] == 0.5
    assert torch.equal(scope["last.weight"], model.last.weight)


def test_an_evaluator_sees_the_live_weights_every_time(model, forward, fused, device):
    trainer = executor(fused, device=device)
    evaluator, eager, batch = executor(forward, trainer.scope), copy.deepcopy(model), mlp_batch()
    losses = set()
    for _ in range(3):
        for _ in range(2):
            trainer.run(batch)
        eager.load_state_dict(trainer.state_dict())
        loss = evaluator.run(batch)["loss"]
        torch.testing.assert_close(loss, eager(**batch))
        losses.add(loss.item())
    assert len(losses) == 3


def test_two_layouts_take_turns_even_within_a_merge(fused):
    alone, first = executor(fused), executor(fused)
    second = executor(fused.baseline(), first.scope)
    for turn, exe in enumerate((first, second, second, second, first, first, second, first)):
        if turn == 3:
            alone.scope["@lr"] = first.scope["@lr"] = 0.01
        batch = mlp_batch()
        torch.testing.assert_close(exe.run(batch), alone.run(batch))
    torch.testing.assert_close(state_of(second), state_of(alone))
    assert alone.scope["@step"] == 4


def test_two_merges_of_different_gradients_cannot_interleave(model, forward, tmp_path):
    def trainer(frozen, scope=None):
        passes = P.Backward(freeze=[frozen]), P.GradientMerge(2), P.Sgd(0.1)
        return executor(forward.apply(*passes), scope)

    head = trainer("first.*")
    rest, eager, batch = trainer("last.*", head.scope), copy.deepcopy(model), mlp_batch()
    head.run(batch)
    for call in (lambda: rest.run(batch), rest.flush, lambda: rest.save(tmp_path / "saved")):
        with pytest.raises(sg.StepgraphError, match="merge of other gradients"):
            call()
    head.flush()
    rest.run(batch), rest.run(batch)
    for frozen in ("first.", "last."):
        eager.zero_grad()
        eager(**batch).backward()
        torch.optim.SGD([p for n, p in eager.named_parameters() if frozen not in n], 0.1).step()
    torch.testing.assert_close(rest.state_dict(), dict(eager.state_dict()))


def test_loading_weights_leaves_another_executors_merge_to_finish(forward, fused, tmp_path):
    trainer, batch = executor(fused), mlp_batch()
    executor(forward).save(tmp_path / "weights")
    trainer.run(batch)
    executor(forward, trainer.scope).load(tmp_path / "weights")
    trainer.run(batch)
    assert trainer.scope["@step"] == 1


def test_a_second_optimizer_cannot_take_a_rate_or_a_count_that_is_not_its_own(forward):
    def head(rate):
        return forward.apply(P.Backward(freeze=["first.*"]), P.Adam(rate))

    scope = executor(head(0.1)).scope
    scope["@lr"] = 0.05
    executor(head(0.1), scope), executor(head(0.05), scope)
    with pytest.raises(sg.StepgraphError, match=r"@lr of 0\.05 would replace this program's 0\.2"):
        executor(head(0.2), scope)
    with pytest.raises(sg.StepgraphError, match=r"first\.weight@v.* wrong bias correction"):
        executor(forward.apply(P.Backward(), P.Adam(0.1)), scope)
    assert "first.weight@v" not in scope


@pytest.mark.parametrize("scale", [0, 1e-60, 1e39, torch.nan])
def test_the_scope_refuses_the_loss_scales_that_the_pass_does(forward, scale):
    program = forward.apply(P.Backward(), P.LossScale(), P.Sgd(0.1))
    for refuses in (
        lambda: P.LossScale(init=scale),
        lambda: executor(program).scope.__setitem__("@loss_scale", scale),
        lambda: sg.Scope().__setitem__("@loss_scale", scale),
        lambda: program.with_state({"@loss_scale": scale}),
    ):
        with pytest.raises(sg.StepgraphError, match=r"positive|above 0"):
            refuses()


@pytest.mark.gpu
def test_a_bad_rate_from_the_gpu_changes_nothing_and_is_reported_without_a_wait(fused):
    exe, rates = executor(fused, device="cuda"), torch.tensor([0.5, -1.0], device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        exe.scope["@lr"], exe.scope["@lr"] = rates
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert exe.scope["@lr"] == 0.5
    with pytest.raises(sg.StepgraphError, match=r"value of -1\.0"):
        exe.run(mlp_batch())


@pytest.mark.parametrize("executors", [1, 2])
def test_threads_take_turns(fused, executors, device):
    alone, batch, scope = executor(fused, device=device), mlp_batch(), sg.Scope()
    shared = [executor(fused, scope, device) for _ in range(executors)]

    def work(index):
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
            for _ in range(10):
                shared[index % executors].run(batch)
                if device == "cuda":
                    torch.cuda._sleep(10**7)

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(work, range(2)))
    for _ in range(20):
        alone.run(batch)
    assert_same_bits(state_of(shared[0]), state_of(alone))


def test_a_deep_copy_is_a_snapshot_even_within_a_merge(fused):
    original, batch = executor(fused), mlp_batch()
    original.run(batch)
    snapshot, spare = copy.deepcopy(original.scope), copy.deepcopy(original.scope)
    spare["last.bias"] = torch.full((3,), 7.0)
    original.run(batch)
    resumed = executor(fused, snapshot)
    resumed.run(batch)
    assert_same_bits(state_of(resumed), state_of(original))
    assert spare["last.bias"].tolist() == [7, 7, 7]
    with pytest.raises(sg.StepgraphError, match=r"deepcopy\(exe.scope\)"):
        copy.deepcopy(original)


def test_the_state_outlives_its_writer_and_an_idle_reader_is_freed(forward, fused):
    trainer, batch = executor(fused), mlp_batch()
    scope, reader = trainer.scope, weakref.ref(executor(forward, trainer.scope)._storage)
    trainer.run(batch), trainer.run(batch)
    trained = trainer.state_dict()
    del trainer
    gc.collect()
    assert reader() is None
    assert_same_bits(executor(forward, scope).state_dict(), trained)


def test_the_master_is_read_even_if_a_half_precision_evaluator_came_first():
    batch = mlp_batch()
    forward = sg.export(Mlp().bfloat16(), batch | {"x": batch["x"].bfloat16()})
    scope = executor(forward).scope
    executor(forward.apply(P.Backward(), P.Sgd(0.1)), scope)
    scope["last.bias"] = value = torch.randn(3)
    assert torch.equal(scope["last.bias"], value)


def test_another_model_cannot_join(fused):
    exe = executor(fused)
    before = state_of(exe)
    with pytest.raises(sg.StepgraphError, match="only between programs of one model"):
        executor(sg.export(Mlp(width=5), mlp_batch()), exe.scope)
    assert_same_bits(state_of(exe), before)


def two_layers(*, tied):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    if tied:
        model[1].weight = model[0].weight
    return sg.export(model, {"input": torch.ones(3, 2)})


@pytest.mark.parametrize("name", ["0.weight", "1.weight"])
def test_tied_tensors_answer_to_each_name(name):
    scope = sg.Scope()
    scope[name] = torch.eye(2)
    exe = executor(two_layers(tied=True), scope)
    assert scope["0.weight"].tolist() == scope["1.weight"].tolist() == [[1, 0], [0, 1]]
    scope[name] = torch.ones(2, 2)
    state = executor(exe.program, scope).state_dict()
    assert state["0.weight"].tolist() == state["1.weight"].tolist() == [[1, 1], [1, 1]]


def test_tied_tensors_cannot_start_from_two_values():
    scope = sg.Scope()
    scope["0.weight"], scope["1.weight"] = torch.eye(2), torch.ones(2, 2)
    with pytest.raises(sg.StepgraphError, match="tied, but the scope gives them different values"):
        executor(two_layers(tied=True), scope)


@pytest.mark.parametrize("tied", [False, True])
def test_programs_that_tie_differently_cannot_share(tied):
    scope = executor(two_layers(tied=tied)).scope
    with pytest.raises(sg.StepgraphError, match="not tied alike"):
        executor(two_layers(tied=not tied), scope)
