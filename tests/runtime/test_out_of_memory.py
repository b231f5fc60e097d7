"""Wherever a call runs out of memory, what its error says about the state is true."""

import contextlib
import copy
import gc
import itertools
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import stepgraph as sg
from stepgraph import passes as P
from stepgraph._runtime.backends.compiled.executable import Executable
from tests.support.updates import assert_same_bits, state_of

AS_IT_WAS, TAKEN_EFFECT, NOT_USABLE = "as it was", "taken effect", "not usable"
MIB = 2**20


def classifier(width):
    layers = [nn.Linear(8, width, bias=False), nn.BatchNorm1d(width), nn.Dropout(0.1), nn.Tanh()]
    return nn.Sequential(*layers, nn.Linear(width, 3))


def batch_of(rows, device="cpu"):
    return {"x": torch.randn(rows, 8).to(device), "label": torch.randint(3, (rows,)).to(device)}


def exported(model):
    return sg.export(model, batch_of(6), fn=lambda m, x, label: F.cross_entropy(m(x), label))


def training(width, *last):
    merged = (P.Backward(), P.GradientMerge(2), P.AllReduce(), P.Sgd(0.1, momentum=0.9))
    return exported(classifier(width)).apply(*merged, *last)


def claim_of(error):
    (claim,) = (c for c in (AS_IT_WAS, TAKEN_EFFECT, NOT_USABLE) if c in error.cause)
    # A loop that retries on torch's error must not swallow the loss of the state.
    assert isinstance(error, torch.OutOfMemoryError) == (claim != NOT_USABLE)
    return claim


class FailingOp(TorchDispatchMode):
    """Op number `index` raises. Views do not count."""

    def __init__(self, index, error=None):
        super().__init__()
        self._left, self._error = index, error or torch.OutOfMemoryError("CUDA out of memory.")

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.is_view:
            return op(*args, **kwargs or {})
        self._left -= 1
        if self._left == -1:
            raise self._error
        return op(*args, **kwargs or {})


def claims_wherever_it_fails(exe, runs_before, failing, folder):
    """Lets one run fail at each place in turn, and holds the state to the error's claim."""
    batch, fetch, claims = batch_of(6), ["loss", "@grad_norm"], Counter()
    for _ in range(runs_before):
        exe.run(batch, fetch)
    exe.save(folder)
    before = state_of(exe)
    exe.run(batch, fetch), exe.run(batch, fetch)
    expected = state_of(exe)
    for index in itertools.count():
        exe.load(folder)
        try:
            with failing(index):
                exe.run(batch, fetch)
            return claims
        except sg.StepgraphError as error:
            claims[claim := claim_of(error)] += 1
        if claim == NOT_USABLE:
            for call in (lambda: exe.run(batch), lambda: exe.save(folder)):
                with pytest.raises(sg.StepgraphError, match=r"not usable.*\n.*load\(\)"):
                    call()
            continue
        if claim == AS_IT_WAS:
            assert_same_bits(state_of(exe), before)
            exe.run(batch, fetch)
        exe.run(batch, fetch)
        assert_same_bits(state_of(exe), expected)


@pytest.mark.slow
@pytest.mark.parametrize("last", [[], [P.FuseOptimizer()]], ids=["unfused", "fused"])
@pytest.mark.parametrize("runs_before", [0, 1], ids=["merges", "updates"])
def test_any_op_of_a_run_may_fail(last, runs_before, tmp_path):
    exe = sg.Executor(training(4, *last), device="cpu")
    claims = claims_wherever_it_fails(exe, runs_before, FailingOp, tmp_path)
    assert claims[AS_IT_WAS] > 20 and claims[NOT_USABLE] and claims[TAKEN_EFFECT]


@pytest.fixture
def failing_call(monkeypatch):
    """A context in which call number `index` of a compiled run raises, when it has ended."""

    @contextlib.contextmanager
    def failing(index):
        calls, call = itertools.count(), Executable.call

        def call_then_fail(*arguments):
            results = call(*arguments)
            if next(calls) == index:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return results

        with monkeypatch.context() as patch:
            patch.setattr(Executable, "call", call_then_fail)
            yield

    return failing


@pytest.mark.quick(0)
def test_any_call_of_a_compiled_run_may_fail(device, failing_call, tmp_path):
    """Its first segment assigns the statistics and the merge's count, which must be put back."""
    exe = sg.Executor(training(4, P.FuseOptimizer()), device=device, backend="compiled")
    exe._backend.graphs = None  # a replay makes no calls
    claims = claims_wherever_it_fails(exe, 1, failing_call, tmp_path)
    assert claims[AS_IT_WAS] and claims[NOT_USABLE]


def test_generated_code_that_writes_a_large_tensor_is_noticed(device, failing_call):
    feed = {"x": torch.ones(2, 256)}
    forward = sg.export(nn.Linear(256, 256), feed, fn=lambda model, x: model(x).sum())
    program = forward.apply(P.Backward(), P.Sgd(0.1))
    for _ in ("compiled", "from the cache"):
        exe = sg.Executor(program, device=device, backend="compiled")
        with pytest.raises(sg.StepgraphError, match=NOT_USABLE), failing_call(0):
            exe.run(feed)


def test_a_real_allocation_fails_on_the_cpu():
    def huge(model, x):
        return model(x).sum() + x.new_ones(x.shape[0] ** 3).sum()

    forward = sg.export(nn.Linear(1, 1), {"x": torch.ones(2, 1)}, fn=huge)
    exe = sg.Executor(forward.apply(P.Backward(), P.Sgd(0.1)), device="cpu")
    with pytest.raises(torch.OutOfMemoryError, match=r"as it was.*allocate.*\n.*smaller batches"):
        exe.run({"x": torch.ones(2**19, 1)})  # more bytes than there are addresses
    assert exe.scope["@step"] == 0


def test_an_executor_that_fails_to_start_leaves_the_scope_as_it_was():
    program = training(4, P.FuseOptimizer())
    expected = state_of(sg.Executor(program, device="cpu"))
    for index in itertools.count():
        scope = sg.Scope()
        try:
            with FailingOp(index):
                sg.Executor(program, device="cpu", scope=scope)
            break
        except torch.OutOfMemoryError as error:
            assert claim_of(error) == AS_IT_WAS
        assert_same_bits(state_of(sg.Executor(program, device="cpu", scope=scope)), expected)
    assert index > 20


def fail_on_every_rank():
    exe = sg.Executor(training(4), device="cpu")
    with pytest.raises(sg.StepgraphError, match="out of step") as failure, FailingOp(20):
        exe.run(batch_of(6))
    with pytest.raises(sg.StepgraphError, match=NOT_USABLE):
        exe.run(batch_of(6))
    return claim_of(failure.value)


@pytest.mark.slow
def test_one_of_several_ranks_cannot_try_again(on_ranks):
    assert on_ranks(2, fail_on_every_rank) == [NOT_USABLE] * 2


@contextlib.contextmanager
def room_for(mebibytes):
    """Caps this process at what it holds now, plus so much."""
    torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved() + mebibytes * MIB
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def assert_same_training(exe, expected):
    torch.testing.assert_close(state_of(exe), state_of(expected), rtol=1e-3, atol=1e-5)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:.*(graphs were dropped|Graph is empty)")
@pytest.mark.parametrize("backend", ["reference", "compiled"])
def test_training_goes_on_after_each_failure_under_a_rising_cap(backend):
    """Compiled, the failures hit the warm-ups and the captures, with and without the update."""
    program, batch = training(1024, P.FuseOptimizer()), batch_of(2**15, "cuda")
    exe, undisturbed = (sg.Executor(program, backend=backend) for _ in range(2))
    failures = Counter()
    gc.collect()
    torch.cuda.manual_seed(1)
    for run in range(6):
        for mebibytes in range(0, 4000, 48):
            before = state_of(exe)
            try:
                with room_for(mebibytes):
                    exe.run(batch)
                break
            except sg.StepgraphError as error:
                assert claim_of(error) == AS_IT_WAS, (run, mebibytes, error)
            failures[run] += 1
            assert_same_bits(state_of(exe), before)
    print("failures in each run:", failures)
    assert all(failures[run] for run in range(3))
    torch.cuda.manual_seed(1)
    for _ in range(6):
        undisturbed.run(batch)
    assert_same_training(exe, undisturbed)


@pytest.mark.gpu
def test_graphs_make_room_for_a_last_batch_and_for_an_evaluation():
    model = classifier(1024)
    model[2].p = 0.0
    program = exported(model).apply(P.Backward(), P.Sgd(0.1), P.FuseOptimizer())
    exe = sg.Executor(program)
    evaluator = sg.Executor(exported(copy.deepcopy(model).eval()), scope=exe.scope)
    full, last = batch_of(2**17, "cuda"), batch_of(2**16, "cuda")  # an activation: 512, 256 MiB
    for _ in range(3):
        exe.run(full)
    gc.collect()
    with room_for(200):
        with pytest.warns(RuntimeWarning, match="graphs were dropped"):
            exe.run(last)
        exe.run(full)
        assert exe._backend.graphs._captured
        with pytest.warns(RuntimeWarning, match="graphs were dropped"):
            loss = evaluator.run(last)["loss"]
    undisturbed = sg.Executor(program, backend="reference")
    for batch in (full, full, full, last, full):
        undisturbed.run(batch)
    assert_same_training(exe, undisturbed)
    model.load_state_dict(exe.state_dict())
    expected = F.cross_entropy(model.cuda().eval()(last["x"]), last["label"])
    torch.testing.assert_close(loss, expected, rtol=1e-4, atol=0)


@pytest.mark.gpu
def test_an_executors_graphs_outlive_those_of_another():
    """They are captured on one stream, whose cuBLAS workspace a graph's end may free."""
    program, batch = training(1024, P.FuseOptimizer()), batch_of(2**15, "cuda")
    first, second = (sg.Executor(program, backend="compiled") for _ in range(2))
    for exe, runs in ((first, 8), (second, 4)):
        torch.cuda.manual_seed(1)
        for _ in range(runs):
            exe.run(batch)
    expected = state_of(first)
    del first
    gc.collect()
    with room_for(1000):  # which gives the first one's pool back to the driver
        for _ in range(4):
            second.run(batch)
    torch.testing.assert_close(state_of(second), expected, rtol=1e-3, atol=1e-5)


@pytest.mark.gpu
def test_a_handler_has_the_failed_runs_memory_for_a_smaller_batch():
    exe = sg.Executor(training(1024, P.FuseOptimizer()), backend="reference")
    exe.run(batch_of(8, "cuda"))
    gc.collect()
    with room_for(1200):
        try:
            exe.run(batch_of(2**17, "cuda"))
        except torch.OutOfMemoryError:
            exe.run(batch_of(2**15, "cuda"))
        else:
            pytest.fail("the large batch fitted")
    assert exe.scope["@step"] == 1
