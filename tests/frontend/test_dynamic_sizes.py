"""A program gives eager's result at every size that it accepts."""

import pytest
import torch
import torch.nn.functional as F

import stepgraph as sg
from tests.frontend.toys import Toy, check, refused, rows, scored
from tests.support.eager import assert_runs_like_eager


def types(program):
    return " ".join(str(type)[3:] for type in program.feeds.values())


def rejects(program, batch, message):
    with pytest.raises(sg.StepgraphError, match=message):
        sg.Executor(program, device="cpu").run(batch)


@pytest.mark.quick(4)
@pytest.mark.parametrize("example", [1, 2, 4])
@pytest.mark.parametrize(
    "fn",
    [
        lambda m, x: m.a(x).view(len(x), 2, -1) / x.shape[0] ** 0.5,
        lambda m, x: m.a(x) * torch.tensor(x.size(0)) + torch.arange(len(x))[:, None],
        lambda m, x: F.mse_loss(m.a(x)[:, :1].squeeze(), x[:, 0]),
        lambda m, x: m.a(x) @ m.b(x).T.contiguous(),
    ],
    ids=["arithmetic", "as-tensor", "squeeze", "square"],
)
@pytest.mark.filterwarnings("ignore:Using a target size")
def test_any_example_serves_any_batch(fn, example):
    assert types(check(fn, example=example, sizes=(1, 2, 4, 7))) == "[batch,4]"


ODD_AT_ONE = [
    lambda m, x: m.a(x) if len(x) == 1 else m.b(x),
    lambda m, x: m.a(x) * m.a(x).detach() if x.shape[0] < 2 else m.a(x) * m.a(x),
    lambda m, x: m.a(x) / x[:2].shape[0],
    lambda m, x: m.a(x).view(-1, 2, 2).squeeze().softmax(1),
]


@pytest.mark.parametrize("fn", ODD_AT_ONE)
def test_a_model_that_differs_at_size_one(fn):
    rejects(check(fn, sizes=(2, 5)), rows(1), "batch >= 2")
    rejects(check(fn, example=1, sizes=(1,)), rows(4), r"must be f32\[1,4\]")


def test_a_branch_on_a_size_becomes_a_condition():
    program = check(lambda m, x: m.a(x) if len(x) < 5 else m.b(x), sizes=(1, 4))
    rejects(program, rows(5), "batch < 5")


@pytest.mark.parametrize(
    "fn",
    [
        lambda m, x: torch.stack([m.a(row) for row in x]),
        lambda m, x: m.a(x) * {3: 2.0}[x.shape[0]],
    ],
    ids=["loop", "lookup"],
)
def test_a_batch_size_that_the_model_needs_is_fixed(fn):
    rejects(check(fn, sizes=(3,)), rows(4), r"must be f32\[3,4\]")


def test_a_named_size_that_the_model_needs_is_refused():
    def fn(m, x):
        h = m.a(x)
        return sum(h[i] for i in range(len(x)))  # here

    refused(fn, "dimension 0 of 'x' to be 3", dynamic={"x": ["batch"]})


def test_a_named_size_of_one_that_is_special_is_refused():
    with pytest.raises(sg.StepgraphError, match="above 1"):
        sg.export(Toy(), rows(1), fn=ODD_AT_ONE[0], dynamic={"x": ["batch"]})


def test_names_spread_only_to_the_feeds_that_must_agree():
    def fn(m, x, label, weight, extra):
        logits = m.a(x).flatten(0, 1)
        return F.cross_entropy(logits, label.flatten(), weight) + m.b(extra).sum()

    def batch(count, length, others):
        x, label = torch.randn(count, length, 4), torch.randint(4, (count, length))
        return {"x": x, "label": label, "weight": torch.rand(4), "extra": torch.randn(others, 4)}

    model = Toy()
    program = sg.export(model, batch(4, 4, 3), fn=fn, dynamic={"x": [None, "seq"]})
    assert types(program) == "[batch,seq,4] [batch,seq] [4] [extra_rows,4]"
    assert_runs_like_eager(program, model, [batch(2, 5, 1), batch(1, 1, 6)], fn)


@pytest.mark.parametrize("count", [2, 3])
def test_a_row_that_broadcasts_stays_one_row(count):
    inputs = rows(count) | {"shift": torch.ones(1, 4)}
    program = sg.export(Toy(), inputs, fn=lambda m, x, shift: m(x + shift))
    assert types(program) == "[batch,4] [1,4]"


def test_sizes_that_depend_on_each_other_are_checked():
    def fn(m, x, both):
        return (m.a(x).repeat(2, 1) * both).sum()

    model = Toy()
    program = sg.export(model, rows(3) | {"both": torch.randn(6, 4)}, fn=fn)
    assert_runs_like_eager(program, model, [rows(5) | {"both": torch.randn(10, 4)}], fn)
    rejects(program, rows(5) | {"both": torch.randn(6, 4)}, "traced for")


def test_dynamic_image_sides():
    def fn(m, image):
        small = F.max_pool2d(m(image), 2)
        return (F.interpolate(small, image.shape[2:], mode="bilinear") * image).mean()

    model, dynamic = torch.nn.Conv2d(2, 2, 3), {"image": ["batch", None, "height", "width"]}
    program = sg.export(model, {"image": torch.randn(2, 2, 8, 10)}, fn=fn, dynamic=dynamic)
    batches = [{"image": torch.randn(shape)} for shape in ((1, 2, 9, 7), (20, 2, 12, 13))]
    assert_runs_like_eager(program, model, batches, fn)


def test_a_shortened_size_may_be_one():
    def fn(m, x):
        shifted = torch.zeros_like(x)
        shifted[1:] = m.a(x)[:-1].clone()
        return shifted

    check(fn, example=4, sizes=(2, 3))


def test_a_shifted_loss_takes_two_positions():
    def fn(m, x, label):
        return F.cross_entropy(m.a(x)[:, :-1].flatten(0, 1), label[:, 1:].flatten())

    def batch(count, length):
        return {"x": torch.randn(count, length, 4), "label": torch.randint(4, (count, length))}

    program = sg.export(model := Toy(), batch(3, 9), fn=fn, dynamic={"x": ["batch", "seq"]})
    assert_runs_like_eager(program, model, [batch(2, 2), batch(1, 2), batch(4, 3)], fn)


@pytest.mark.quick(1)
@pytest.mark.parametrize(
    ("fn", "shortest"),
    [
        (lambda m, x: m.a(x[:, :-1]).reshape(-1, 4) * x[:, 1:].reshape(-1, 4), 2),
        (lambda m, x: m.a(x)[:, :-1].contiguous().view(-1, 4), 2),
        (lambda m, x: F.cross_entropy(m.a(x)[:, :-2].mT, x[:, 2:].argmax(2)), 3),
        (lambda m, x: m.a(x)[:, -3:].mean(1), 1),
        (lambda m, x: (h := m.a(x)[:, :4]).flatten(1) / h.shape[1], 1),
    ],
    ids=["shifted", "contiguous", "shifted-twice", "tail", "head"],
)
def test_the_shortest_lengths(fn, shortest):
    model, dynamic = Toy(), {"x": ["batch", "seq"]}
    program = sg.export(model, {"x": torch.randn(4, 6, 4)}, fn=scored(fn), dynamic=dynamic)
    batches = [{"x": torch.randn(b, n, 4)} for b in (1, 3) for n in range(shortest, shortest + 4)]
    assert_runs_like_eager(program, model, batches, scored(fn))


def test_a_slice_that_the_model_needs_whole():
    def fn(m, x):
        m.total = m.a(x)[:4, 0].detach()
        return m.b(x)

    rejects(check(fn, example=6, sizes=(4, 9)), rows(3), "batch >= 4")


def test_a_dynamic_size_is_an_int_to_the_model():
    check(lambda m, x: m.a(x) * (2 if isinstance(x.shape[0], int) else 3))


def test_planning_an_einsum_fixes_no_size():
    assert torch.backends.opt_einsum.is_available()
    program = check(lambda m, x: torch.einsum("bi,ij,jk->bk", x, m.a.weight, m.b.weight))
    assert "path=" in str(program)


def test_a_choice_of_method_inside_an_op_is_no_condition():
    check(lambda m, x: torch.cdist(m.a(x), m.b.weight), sizes=(3, 30))


def test_a_layout_rules_out_no_image_size():
    def function(conv, x):
        return conv(x.to(memory_format=torch.channels_last)).relu_().mean((2, 3))

    conv, dynamic = torch.nn.Conv2d(3, 4, 3), {"x": ["batch", None, "h", "w"]}
    program = sg.export(conv, {"x": torch.randn(2, 3, 5, 6)}, fn=function, dynamic=dynamic)
    flat = torch.randn(1, 3, 3, 7)
    found = sg.Executor(program, device="cpu").run({"x": flat})["output"]
    torch.testing.assert_close(found, function(conv, flat))


@pytest.mark.quick(1)
@pytest.mark.parametrize(
    "gain",
    [lambda n: {"9": 2}.get(str(n), 1), lambda n: 2 if f"{n}" == "9" else 1],
    ids=["key", "comparison"],
)
def test_a_size_whose_text_decides_is_fixed(gain):
    program = sg.export(Toy(), rows(3), fn=lambda m, x: m(x) * gain(len(x)))
    assert program.feeds["x"].shape == (3, 4)


def test_a_size_that_is_only_printed_stays_dynamic():
    program = sg.export(Toy(), rows(3), fn=lambda m, x: print(str(len(x)), x.shape) or m(x))
    assert str(program.feeds["x"]) == "f32[batch,4]"
