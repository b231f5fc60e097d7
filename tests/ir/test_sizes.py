import pytest
import torch

import stepgraph as sg
from stepgraph._ir.sizes import Size
from stepgraph._ir.types import TensorType


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("batch", 3),
        ("batch*seq - 1", 23),
        ("(seq - 1)//2 + seq % 3", 5),
        ("-batch**2", -9),
        ("max(1, batch, seq) + min(batch, 2)", 10),
        ("ceil(seq/batch)", 3),
        ("seq % 4 == 0 and batch != 1", True),
        ("not (seq >= 8 or batch < 2)", False),
    ],
)
def test_arithmetic(text, value):
    assert Size(text).evaluate({"batch": 3, "seq": 8}) == value


def test_names_are_the_dimensions_and_not_the_functions():
    assert Size("max(batch, 1)*seq").names == {"batch", "seq"}


@pytest.mark.parametrize("text", ["", "batch +", "batch.real", "print(1)", "'8'", "[1]", "2**99"])
def test_anything_else_is_refused(text):
    with pytest.raises(sg.StepgraphError):
        Size(text).evaluate({"batch": 3})


def test_a_type_prints_its_sizes_as_written():
    assert str(TensorType(torch.bfloat16, (Size("batch*seq"), 4))) == "bf16[batch*seq,4]"
    assert str(TensorType(torch.bool, ())) == "bool[]"


def test_a_graph_holds_sizes_as_literals_and_no_size_arithmetic():
    program = sg.export(
        torch.nn.Identity(), {"x": torch.ones(3, 4)}, fn=lambda _, x: x.new_ones(2 * x.shape[0] + 1)
    )
    assert program.op_counts().total() == 1
    assert sg.Executor(program, device="cpu").run({"x": torch.ones(5, 4)})["output"].shape == (11,)


@pytest.mark.parametrize("text", ["((((((9**16)**16)**16)**16)**16)**16)**16", "batch//0", "other"])
def test_a_size_without_a_value_is_an_error(text):
    with pytest.raises(sg.StepgraphError):
        Size(text).evaluate({"batch": 2})
