import pytest
import torch
from torch import nn

import stepgraph as sg

aten = torch.ops.aten
X = torch.randn(3, 4)


def applied(root, rule, **options):
    """The program `tanh(tanh(exp(x)))` after a rule, and its outcome."""
    outcomes = []

    class Once(sg.Pass):
        defining = True

        def rewrite(self, draft):
            outcomes.append(draft.apply_rule(root, rule, **options))

    forward = sg.export(nn.Identity(), {"x": X}, fn=lambda _, x: {"y": x.exp().tanh().tanh()})
    return forward.apply(Once()), outcomes[0]


@pytest.mark.parametrize("root", [aten.tanh.default, aten.tanh, "tanh", ["tanh", aten.cos.default]])
def test_each_match_sees_the_replacements_before_it(root):
    program, outcome = applied(root, lambda draft, node: draft.emit(torch.sin, node.args[0]))
    assert (outcome.rewritten, dict(program.op_counts())) == (2, {"exp": 1, "sin": 2})
    torch.testing.assert_close(
        sg.Executor(program, device="cpu").run({"x": X})["y"], X.exp().sin().sin()
    )


def test_a_pattern_gives_its_parts_and_a_string_declines():
    def rule(draft, node, x):
        return x if x.target is aten.tanh.default else "its input is no tanh"

    program, outcome = applied(sg.Pattern("tanh", sg.Pattern.any("x")), rule, reverse=True)
    assert program.op_counts()["tanh"] == outcome.rewritten == 1
    assert list(outcome.declined.values()) == ["its input is no tanh"]


def test_any_other_answer_is_refused():
    with pytest.raises(sg.StepgraphError, match="returned a list"):
        applied(None, lambda draft, node: [node])
