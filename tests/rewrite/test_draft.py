"""What a user's pass can do with a Draft and a Pattern."""

import functools
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from tests.comparison.planted import find
from tests.support.models import Mlp, mlp_batch

aten = torch.ops.aten
x, y = sg.Pattern.any("x"), sg.Pattern.any("y")


@dataclass(frozen=True, repr=False)
class Edit(sg.Pass):
    edit: object

    defining = True

    def rewrite(self, draft):
        self.edit(draft)


@functools.cache
def doubling():
    return sg.export(nn.Identity(), {"x": torch.randn(5, 4)}, fn=lambda model, x: x * 2)


@functools.cache
def mlp():
    return sg.export(Mlp(), mlp_batch())


def emitting(function):
    def edit(draft):
        draft.outputs["@result"] = draft.emit(function, draft.read("x"))

    return doubling().apply(Edit(edit))


TABLE = torch.randn(3, 4)
FUNCTIONS = {
    "arithmetic": lambda x: (1 - x) ** 2 / (x.abs() + 1) - 3 * x,
    "a packet": aten.relu,
    "a torch function": torch.tanh,
    "a dynamic size": lambda x: x.sum(0) / x.shape[0],
    "views": lambda x: x.view(x.shape[0], 2, 2).transpose(1, 2).contiguous().flatten()[1:],
    "indexing": lambda x: x[:, None, ::2] + x[-1, :2],
    "factories": lambda x: x + torch.arange(x.shape[0], device=x.device)[:, None] * x.new_ones(4),
    "constants": lambda x: F.linear(x, TABLE) * torch.tensor([1.0, 2.0, 3.0]),
    "casts": lambda x: x.double().to(torch.float16).type_as(x).to(x.device),
    "several results": lambda x: x.max(1).values + x.chunk(2, 1)[1].sum(1),
    "a choice": lambda x: torch.where(x > 0, x, 0.0),
    "its argument": lambda x: x,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_an_emitted_function_computes_what_it_does_in_eager_at_any_size(name):
    exe = sg.Executor(emitting(FUNCTIONS[name]), device="cpu")
    for rows in (1, 7):
        feed = torch.randn(rows, 4)
        torch.testing.assert_close(exe.run({"x": feed})["@result"], FUNCTIONS[name](feed))


def test_high_level_ops_stay_whole_so_that_later_passes_know_them():
    program = emitting(lambda x: F.layer_norm(F.linear(x, TABLE), [3]))
    assert program.op_counts() == {"mul": 1, "linear": 1, "layer_norm": 1}
    assert "bf16[batch,3] = linear" in str(program.apply(P.Amp("bf16")))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.clone().add_(1), r"test_draft.py:\d+\), add_ writes into a tensor"),
        (lambda x: x if x.sum() > 0 else -x, "torch.where"),
        (lambda x: x / x.sum().item(), "reads a tensor's value"),
        (lambda x: x / len(x), "holds only if batch == 5"),
        (lambda x: x if x.shape[0] > 3 else -x, "holds only if batch > 3"),
        (lambda x: x @ TABLE, "matmul cannot take"),
        (lambda x: x[x > 0], "index cannot take"),
        (lambda x: 3, "not all tensors"),
        (lambda x: (x, x), "emit_many"),
        (lambda: 0, "failed"),
        ("mul", "neither an op nor a function"),
    ],
)
def test_a_function_that_is_no_static_program_is_refused(function, message):
    with pytest.raises(sg.StepgraphError, match=message):
        emitting(function)


def test_a_tensor_argument_is_a_snapshot():
    table = torch.ones(4)

    def edit(draft):
        draft.outputs["output"] = draft.emit(aten.add.Tensor, draft.read("x"), table)

    program = doubling().apply(Edit(edit))
    table.zero_()
    assert sg.Executor(program, device="cpu").run({"x": torch.zeros(1, 4)})["output"].sum() == 4


def test_a_replacement_may_read_the_old_value_and_takes_its_place_in_the_model():
    def edit(draft):
        node = find(draft, "linear")
        draft.replace(node, draft.emit(lambda y: y * 2 - y, node))

    program = mlp().apply(Edit(edit), P.Amp("bf16", skip=["first"]))
    lines = [line for line in str(program).splitlines() if "mul(" in line or "sub(" in line]
    assert len(lines) == 2
    assert all("f32[batch,8]" in line and "# first models.py" in line for line in lines)


def test_assigning_rounds_to_the_dtype_of_the_state():
    def edit(draft):
        total = draft.add_state("@total", torch.tensor(0.0))
        draft.assign("@total", draft.emit(aten.add, total, draft.learning_rate(0.25)))

    exe = sg.Executor(mlp().apply(P.Backward(), P.Sgd(0.25), Edit(edit)), device="cpu")
    exe.run(mlp_batch())
    torch.testing.assert_close(exe.scope["@total"], torch.tensor(0.25))


def test_apply_shows_the_program_or_the_diff_after_each_pass(capsys):
    result = mlp().apply(P.Amp("bf16"), P.Backward(), show="program")
    assert capsys.readouterr().out.endswith(f"=== {result.history[1]}\n{result}\n")
    result = mlp().apply(P.Backward(), show="diff")
    assert capsys.readouterr().out == f"=== {result.history[0]}\n{mlp().diff(result)}\n"
    added = [line for line in mlp().diff(result).splitlines() if line.startswith("+ ")]
    assert sum("grad[" in line for line in added) == result.op_counts()["grad"]
    assert mlp().diff(mlp()) == ""
    with pytest.raises(sg.StepgraphError, match="'program' or 'diff'"):
        mlp().apply(show=True)


def matches(pattern, function):
    found = []
    emitting(function).apply(Edit(lambda draft: found.extend(pattern.find(draft.step))))
    return found


SILU = x * sg.Pattern("sigmoid", x)


@pytest.mark.parametrize(
    ("pattern", "function", "count"),
    [
        (SILU, lambda t: t * t.sigmoid(), 1),
        (x**2, lambda t: t.square().pow(2) ** 3, 2),
        (SILU, lambda t: t.sigmoid() * t, 1),
        (SILU, lambda t: t * t.half().sigmoid().float(), 1),
        (SILU, lambda t: t * t.long().float().sigmoid(), 0),
        (SILU, lambda t: t.tanh() * t.sigmoid(), 0),
        (x + y, lambda t: t.add(t, alpha=2), 0),
        (sg.Pattern("add", x, sg.Pattern("tanh"), alpha=2), lambda t: t.add(t.tanh(), alpha=2), 1),
        (sg.Pattern("add", x, sg.Pattern("tanh"), alpha=2), lambda t: t.tanh().add(t, alpha=2), 0),
        (x / y, lambda t: t.div(3, rounding_mode="floor"), 0),
        (x - 1, lambda t: 1 - t, 0),
        (1 - x, lambda t: 1 - t, 1),
        (1 / x, lambda t: 1 / t, 1),
        (-x, lambda t: -t, 1),
        (x**3, lambda t: t**3.0, 1),
        (x * 0.1, lambda t: t * 0.10000000149011612, 1),
        (x * 0.1, lambda t: t * 0.1001, 0),
        (
            sg.Pattern("sum", x, [-1], keepdim=True),
            lambda t: t.sum(-1, True) + t.sum(-1, False)[:, None],
            1,
        ),
        (sg.Pattern("tanh") | sg.Pattern("exp"), lambda t: t.exp().tanh().sin(), 2),
        (sg.Pattern(aten.tanh), torch.tanh, 1),
        (sg.Pattern("max", x, 1).result(0), lambda t: t.max(1).values, 1),
    ],
)
def test_what_a_pattern_matches(pattern, function, count):
    assert len(matches(pattern, function)) == count


def test_a_match_gives_its_named_parts():
    ((node, parts),) = matches(sg.Pattern("exp", x).named("e") * y, lambda t: t.exp() * 3)
    assert (parts["e"], parts["y"]) == (node.args[0], 3)
    assert parts["x"].op == "placeholder"


def test_a_misspelled_op_is_refused_rather_than_never_found():
    with pytest.raises(sg.StepgraphError, match="'sigmod' is not"):
        matches(sg.Pattern("sigmod", x), torch.sigmoid)
