"""A block that repeats is compiled once."""

import re
from unittest import mock

import pytest
import torch
import transformers
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from stepgraph._compat import inductor
from stepgraph._ir.nodes import is_item, operand
from stepgraph._ir.op import op_name
from stepgraph._lowering.passes import repeats
from stepgraph._lowering.segments import segments_of
from stepgraph._ops.kernels import imagining_a_gpu
from stepgraph._runtime.backends.compiled.backend import CompiledBackend
from tests.support.lowering import assert_runs_as_the_reference, notes, without_inductor


class Block(nn.Module):
    def __init__(self, slope):
        super().__init__()
        self.norm, self.slope = nn.BatchNorm1d(8), slope
        self.gate, self.up, self.down = (nn.Linear(8, 8, bias=False) for _ in range(3))

    def forward(self, x):
        h = self.norm(x)
        mixed = (h @ h.t() / len(h) ** 0.5).softmax(-1) @ h
        return x + self.down((self.gate(mixed) * self.slope).sigmoid() * self.up(mixed)).tanh()


def batch(rows=6):
    return {"x": torch.randn(rows, 8)}


def stack(slopes, *passes):
    forward = sg.export(nn.Sequential(*map(Block, slopes)), batch(), fn=lambda m, x: m(x).std())
    return forward.apply(P.FuseLinears(), P.Backward(), *passes, P.Sgd(0.01), P.FuseOptimizer())


@pytest.fixture(autouse=True)
def _cut_shallow_models(monkeypatch):
    monkeypatch.setattr(repeats, "_COMPILATION_COST", 8)


@pytest.fixture(scope="module")
def deep():
    return stack([1.0] * 5)


def compiled_ops(program):
    with without_inductor() as modules:
        assert_runs_as_the_reference(program, [batch()], backend="compiled")
    return sum(node.op == "call_function" for module in modules for node in module.graph.nodes)


@pytest.mark.slow
def test_depth_adds_next_to_nothing_to_compile(deep, monkeypatch):
    shared = compiled_ops(deep)
    assert compiled_ops(stack([1.0] * 6)) <= shared + 4
    monkeypatch.setenv("STEPGRAPH_SKIP_PASSES", "CutAtRepeats")
    assert compiled_ops(deep) > 1.4 * shared


def test_cuts_part_no_elementwise_chain(deep):
    """Sigmoid, tanh and exp, and their gradients, each lie within one."""
    lines = str(sg.lower(deep, device="cpu")).splitlines()
    last_ops = [lines[i - 1] for i, line in enumerate(lines) if line.endswith(", again:")]
    assert len(last_ops) >= 4
    assert not [line for line in last_ops if re.search(r"= (sigmoid|tanh|exp|mul)", line)]


def test_blocks_that_differ_in_a_number_do_not_share_code():
    alternating = stack([1.0, 2.0] * 3)
    assert "CutAtRepeats" in notes(sg.lower(alternating, device="cpu"))
    compiled_ops(alternating)


def test_shared_code_serves_varying_sizes(deep):
    exe, reference = (sg.Executor(deep, device="cpu") for _ in range(2))
    exe._backend = CompiledBackend(exe._body, exe._storage, generalize=True)
    with without_inductor():
        for feed in map(batch, (6, 7, 3)):
            torch.testing.assert_close(exe.run(feed), reference.run(feed))
    assert [len(codes) for codes in exe._backend.lowered.values()] == [2]


@pytest.fixture
def tied(monkeypatch):
    """The embedding's rows are added in place to the head's gradient, a whole backward later."""
    monkeypatch.setattr("stepgraph._ops.optim.table_gradients.FEWEST_ELEMENTS", 0)

    def loss(model, ids):
        x = model[0](ids)
        for layer in model[1:]:
            x = x + layer(x).sin()
        return nn.functional.cross_entropy(nn.functional.linear(x, model[0].weight), ids)

    model = nn.ModuleList([nn.Embedding(8, 8), *(nn.Linear(8, 8, bias=False) for _ in range(6))])
    forward = sg.export(model, feed := {"ids": torch.arange(12) % 5}, fn=loss, check=False)
    passes = P.Amp("bf16"), P.Backward(), P.Sgd(0.1), P.FuseOptimizer()
    return forward.apply(*passes), feed


def test_a_write_in_place_does_not_keep_the_blocks_before_it_together(tied):
    lowered = sg.lower(tied[0], device="cpu")
    assert "KeepTableGradientsHalf" in notes(lowered)
    ops = [[op_name(node.target) for node in run] for run in lowered._graph.segments()]
    assert max(each.count("cos") for each in ops) <= 2


@pytest.mark.slow
def test_inductor_writes_into_what_an_earlier_segment_has_made(tied, device):
    program, feed = tied
    changes = []
    for backend in "reference", "compiled":
        exe = sg.Executor(program, device=device, backend=backend)
        before = exe.scope["0.weight"]
        exe.run(feed)
        changes.append(exe.scope["0.weight"] - before)
    assert (changes[1] - changes[0]).norm() < 0.03 * changes[0].norm()


def test_only_segments_that_write_much_are_tuned():
    deep = stack([1.0] * 5, P.LossScale())
    with without_inductor(), mock.patch.object(inductor, "tuning", return_value={}) as tuning:
        sg.Executor(deep, device="cpu", backend="compiled").run(batch())
    wanted = [call.args[0] for call in tuning.call_args_list]
    assert all(wanted[:2]) and not wanted[-1]  # the last only updates the loss scale


def test_a_few_assignments_of_scalars_are_not_compiled(deep):
    *_, last = segments_of(sg.lower(deep, device="cpu")._graph)
    assert "copy_" in [op_name(node.target) for node in last.own] and not last.is_compiled


@pytest.mark.gpu
@pytest.mark.parametrize("passes", [[], [P.Recompute("?")]], ids=["kept", "recomputed"])
def test_inductor_runs_shared_code_on_each_blocks_own_tensors(passes):
    report = sg.compare(stack([1.0] * 5, *passes), [batch(rows) for rows in [6] * 3])
    assert report.ok, report


@pytest.mark.slow
def test_no_cut_can_fall_between_a_call_and_its_results():
    """FinishSumsTogether makes one call for all the norms, whose results many ops read."""
    sizes = {"hidden_size": 64, "num_attention_heads": 1, "intermediate_size": 64}
    config = transformers.BertConfig(num_hidden_layers=2, vocab_size=100, **sizes)
    ids = torch.randint(100, (2, 8))
    batch = {"input_ids": ids, "labels": ids}
    forward = sg.export(transformers.BertForMaskedLM(config), batch, check=False)
    with imagining_a_gpu():
        lowered = sg.lower(forward.apply(*P.training(P.Sgd(0.1), precision="bf16")), device="cpu")
    assert "FinishSumsTogether" in notes(lowered)
    for item in filter(is_item, lowered._graph.nodes):
        assert operand(item) is (operand(item.prev) if is_item(item.prev) else item.prev)
