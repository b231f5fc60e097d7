"""Each way in which a pass can leave a broken graph is caught, and blamed on that pass."""

from dataclasses import dataclass
from typing import Any

import pytest
import torch

import stepgraph as sg
from stepgraph import passes as P
from stepgraph.ir import Role, annotate
from tests.support.models import Mlp, mlp_batch

aten = torch.ops.aten


@dataclass(frozen=True)
class Edit(sg.Pass):
    edit: Any

    def rewrite(self, draft):
        (tanh,) = draft.step.find_nodes(op="call_function", target=aten.tanh.default)
        self.edit(draft, tanh)


class DefiningEdit(Edit):
    defining = True


def becomes(target, *more):
    def edit(draft, node):
        node.target, node.args = target, (node.args[0], *more)

    return edit


def reads_itself(draft, node):
    negated = draft.emit(aten.neg.default, node)
    node.replace_all_uses_with(negated)


def reads_another_graph(draft, node):
    node.args = (torch.fx.Graph().placeholder("stranger"),)


def drops_the_loss(draft, node):
    del draft.outputs["loss"]


def widens_the_loss(draft, node):
    draft.outputs["loss"] = draft.emit(aten.unsqueeze.default, draft.outputs["loss"], 0)


def assigns_another_shape(draft, node):
    draft.assign("last.bias", draft.read("first.bias"))


def outputs_a_tuple(draft, node):
    draft.outputs["@extremes"] = draft.emit(aten.aminmax.default, node)


def forward_reads_the_update(draft, node):
    node.args = (draft.emit(aten.neg.default, node.args[0]),)


def gives_a_gradient_another_shape(draft, node):
    draft.gradients["last.bias"] = draft.gradients["first.bias"]


def changes_a_differentiated_input(draft, node):
    with draft.before(node):
        node.args = (draft.emit(aten.neg.default, node.args[0]),)


@pytest.fixture(scope="module")
def forward():
    return sg.export(Mlp(), mlp_batch())


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (becomes(torch.tanh), "not an op"),
        (becomes(aten.tanh_.default), "writes into its argument"),
        (becomes(aten.mul.Tensor, torch.ones(())), "has a Tensor as an argument"),
        (becomes(aten.narrow.default, 1, 0, 3), r"linear in last \(.*models\.py:\d+\)"),
        (reads_itself, "depends on its own result"),
        (reads_another_graph, "not in the graph"),
        (drops_the_loss, "optimizing pass, but it changed loss"),
        (widens_the_loss, r"f32\[\] became f32\[1\]"),
        (assigns_another_shape, r"'last\.bias' is f32\[8\], but the state is f32\[3\]"),
        (outputs_a_tuple, "all the results of aminmax"),
    ],
)
def test_a_broken_forward(forward, edit, message):
    text = str(forward)
    with pytest.raises(sg.StepgraphError, match=message) as raised:
        forward.apply(Edit(edit), P.Backward())
    assert str(raised.value).startswith("Edit (pass 1 of 2)")
    assert str(forward) == text


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (forward_reads_the_update, "belongs to the update"),
        (gives_a_gradient_another_shape, r"gradient of 'last\.bias' is f32\[8\]"),
        (changes_a_differentiated_input, "move the pass before Backward"),
    ],
)
def test_a_broken_training_step(forward, edit, message):
    with pytest.raises(sg.StepgraphError, match=message):
        forward.apply(P.Backward(), DefiningEdit(edit))


def test_nodes_may_be_put_anywhere_and_get_their_types(forward):
    def tanh_by_sigmoid(draft, node):  # appended with torch.fx, after their readers
        call = draft.step.call_function
        sigmoid = call(aten.sigmoid.default, (call(aten.mul.Tensor, (node.args[0], 2)),))
        node.replace_all_uses_with(call(aten.sub.Tensor, (call(aten.mul.Tensor, (sigmoid, 2)), 1)))
        draft.step.erase_node(node)

    program, batch = forward.apply(Edit(tanh_by_sigmoid)), mlp_batch()
    assert "sigmoid: f32[batch,8] = sigmoid(mul)" in str(program)
    found, expected = (sg.Executor(p, device="cpu").run(batch) for p in (program, forward))
    torch.testing.assert_close(found, expected)


def test_a_change_is_followed_to_ops_that_the_pass_has_not_touched():
    def loss(model, x):
        return model[1](model[0](x).tanh().sin().cos()).sum()

    model = torch.nn.ModuleList([torch.nn.Linear(4, 8), torch.nn.Linear(8, 2)])
    forward = sg.export(model, {"x": torch.randn(3, 4)}, fn=loss, check=False)
    with pytest.raises(sg.StepgraphError, match=r"linear in 1 .* cannot take \(f32\[batch,3\]"):
        forward.apply(Edit(becomes(aten.narrow.default, 1, 0, 3)))


def test_an_op_that_only_moves_to_the_update_is_noticed(forward):
    with pytest.raises(sg.StepgraphError, match="belongs to the update"):
        forward.apply(Edit(lambda _, node: annotate(node, role=Role.UPDATE)))
