"""Assertions, branches and sizes that depend on data give eager's numbers, or an error."""

import os

import pytest
import torch
import torch.nn.functional as F

import stepgraph as sg
from stepgraph import passes as P
from tests.frontend.toys import Toy, check, marked_line, refused, rows, scored
from tests.support.eager import assert_runs_like_eager, eager_step

POSITIVE = {"x": torch.linspace(0.1, 1, 12).view(3, 4)}


def plain_assert(m, x):
    assert x.min() > 0, "not positive"  # here
    return m.a(x)


def tensor_check(m, x):
    torch._check_tensor_all(x > 0, lambda: "not positive")  # here
    return m.a(x)


def number_check(m, x):
    torch._check(x.min().item() > 0, lambda: "not positive")  # here
    return m.a(x)


def asynchronous(m, x):
    torch._assert_async((x > 0).all(), "not positive")  # here
    return m.a(x)


def branch(m, x):
    return m.b(x) if (x < 0).any().item() else m.a(x)  # here


def comparison(m, x):
    return m.a(x) if torch.equal(F.dropout(x, 1.0) + x, x.abs()) else m.b(x)  # here


def count(m, x):
    return m.a(x) if len(x[x < 0.5]) < 9 else m.b(x)  # here


@pytest.mark.quick(2)
@pytest.mark.parametrize(
    "fn", [plain_assert, number_check, tensor_check, asynchronous, branch, comparison, count]
)
def test_what_the_example_decides_is_checked_by_every_run(fn, device):
    model = Toy().to(device)
    program = sg.export(model, POSITIVE, fn=scored(fn))
    batches = [{"x": POSITIVE["x"][-n:] + 0.1} for n in (1, 3)]
    assert_runs_like_eager(program, model.cpu(), batches, scored(fn))
    exe = sg.Executor(program.apply(P.Backward(), P.Sgd(1.0)), device=device, backend="reference")
    with pytest.raises(sg.StepgraphError, match=os.path.basename(marked_line(fn))) as error:
        exe.run({"x": -POSITIVE["x"]})
        exe.state_dict()
    assert ("not positive" in error.value.cause) == (
        fn in (plain_assert, number_check, tensor_check, asynchronous)
    )


def test_a_question_whose_answer_changes_nothing_is_no_condition():
    def fn(m, x):
        if x.sum() > 0:
            print("positive")
        return m.a(x)

    assert "  check " not in str(check(fn))


def test_two_questions_that_matter_only_together():
    def fn(m, x):
        low, high = bool(x.min() < 0), bool(x.max() > 1)
        return m.b(x) if low and high else m.a(x)

    assert str(sg.export(Toy(), POSITIVE, fn=fn)).count("  check ") == 1


def test_a_branch_on_state_that_the_model_changes():
    def fn(m, x):
        h = m.a(x)
        if m.count > 0:
            h = m.b(h) / m.count.clone()
        if m.count < 2:
            m.count += 1
        return h

    model = Toy()
    model.register_buffer("count", torch.zeros(()))
    program = sg.export(model, rows(3), fn=scored(fn))
    exe = sg.Executor(program.apply(P.Backward()), device="cpu")
    for batch in map(rows, (3, 1, 4, 2)):
        wanted = eager_step(model, batch, scored(fn))
        torch.testing.assert_close(exe.run(batch, list(wanted)), wanted)
    assert exe.state_dict()["count"] == 2


def chosen(x):
    return x[:, 0] > 0


def put_back(m, x):
    y = m.b(x)
    y[chosen(x)] = m.a(y[chosen(x)]).tanh()
    return y


def experts(m, x):
    y = torch.zeros_like(x)
    for expert, mask in ((m.a, chosen(x)), (m.b, ~chosen(x))):
        (index,) = torch.where(mask)
        y.index_add_(0, index, expert(x[index]) * x[index, 1, None])
    return y


def contrastive(m, x):
    x = x[chosen(x)]
    return F.cross_entropy(m.a(x) @ m.b(x).T, torch.arange(len(x), device=x.device))


def attention(m, x):
    h = m.a(x)[chosen(x)]
    h = F.scaled_dot_product_attention(h, m.b(h), h.sin())
    return F.pad(h, (0, 0, 0, len(x) - len(h)), value=2.0)


def batch_norm(m, x):
    h = m.a(x)[chosen(x)].view(-1, 1, 4).expand(-1, 4, 4) * m.b.weight
    return F.batch_norm(h, m.total, torch.ones_like(m.total), training=True).tanh().sum(0)


def by_class(m, x):
    values, places, counts = x.argmax(1)[chosen(x)].unique(True, True, True)
    return (m.a(x)[chosen(x)] / counts[places, None]).sum(0) * values.sum() / len(values)


def messages(m, x):
    h, to = m.a(x)[chosen(x)], x.argmin(1)[chosen(x)]
    wide, table = to[:, None].expand(-1, 4), h.new_ones(4, 4)
    pooled = [table.scatter_reduce(0, wide, h, how, include_self=False) for how in ("mean", "amax")]
    return sum(pooled) * table[0].scatter_add(0, to, h[:, 0])


def similarities(m, x):
    h = m.a(x)[chosen(x)]
    pairs = h @ h.T + torch.outer(h[:, 0], h[:, 1])
    others = pairs * (1 - torch.eye(len(h), device=x.device))
    return pairs.triu(1).sum() + 2 * pairs.diagonal().mean() + others.tril().sum()


def within_rows(m, x):
    h = m.a(x)[chosen(x)]
    h = h.flip(1).roll(1, 1).cummax(1).values.scatter(1, h.argmax(1, keepdim=True), 0.5)
    h = h * torch.linalg.norm(torch.cross(h[:, :3], h[:, 1:] + 1, dim=1), dim=1, keepdim=True)
    return torch.hstack([F.hardswish(h).tile(1, 2), torch.fft.rfft(h).real]).nanmean(0)


def written(m, x):
    h = m.a(x)[chosen(x)].clone()
    h[h < 0] *= 3
    h[-1 - torch.arange(len(h), device=x.device), x.argmin(1)[chosen(x)]] = 0.9
    return (h @ h.T).fill_diagonal_(0).sum() + h.cumsum(0).mean(0)


SELECTIONS = {
    "loss": lambda m, x: F.cross_entropy(m.a(x[mask := chosen(x)]), x.argmax(1)[mask]),
    "two-masks": lambda m, x: F.mse_loss(m.a(x)[chosen(x)], x[chosen(x)]),
    "four-masks": lambda m, x: sum(F.mse_loss(f(x)[chosen(x)], x[chosen(x)]) for f in (m.a, m.b)),
    "elements": lambda m, x: (m.a(x).exp() * x)[x > 0].log().mean(),
    "masked_select": lambda m, x: m.a(x).masked_select(chosen(x)[:, None]).logsumexp(0),
    "nonzero": lambda m, x: m.a(x)[chosen(x).nonzero().squeeze(1)].amax(0),
    "len": lambda m, x: (h := m.a(x)[chosen(x)]).view(-1, 2).sum(0) / len(h) / h.numel(),
    "arange": lambda m, x: (h := m.a(x)[chosen(x)]).softmax(1)[torch.arange(len(h)), 1].sum(),
    "pooling": lambda m, x: (h := m.a(x)[chosen(x)])[:, 0].softmax(0) @ h,
    "twice": lambda m, x: (h := m.a(x)[chosen(x)])[h > 0].square().sum(),
    "scatter": lambda m, x: m.a(x).masked_scatter(chosen(x)[:, None].expand(-1, 4), m.b(x)),
    "spread": lambda m, x: (h := m.a(x)[chosen(x)]).var(0, correction=0) + h.std() + h.norm(),
    "sorted": lambda m, x: (h := m.a(x)[chosen(x)]).sort(0).values[0] + 2 * h.median(0).values,
    "hardest": lambda m, x: (h := m.a(x)[chosen(x)].flatten()).topk(len(h) // 2).values.mean(),
    "ends": lambda m, x: (h := m.a(x)[chosen(x)])[-1] + 2 * h[len(h) // 2] + h[1::2].sum(0),
    "last": lambda m, x: m.a(x)[chosen(x)][torch.tensor([-1, 0])],
    "joined": lambda m, x: torch.cat([m.a(x)[chosen(x)], x, m.b(x)[x[:, 1] > 0]]).cumsum(0).mean(0),
    "einsum": lambda m, x: torch.einsum("ij,ik->jk", h := m.a(x)[chosen(x)], h.exp()),
    "pairs": lambda m, x: torch.cdist(m.a(x)[chosen(x)], x[chosen(x)]).mean(),
    "contrastive": contrastive,
    "attention": attention,
    "images": lambda m, x: F.conv1d(x[chosen(x)][:, None], m.a.weight[:, None]).tanh().sum(0),
    "batch-norm": batch_norm,
    "unique": by_class,
    "up-to": lambda m, x: (
        m.a(x)[..., : chosen(x).sum()].mean(1) + m.b(x)[chosen(x).sum() - 2 :].sum()
    ),
    "position": lambda m, x: (
        m.a(x)[x[:, 1].argmax(), 1:] * m.b(x)[..., -chosen(x).any().long()].sum()
    ),
    "bincount": lambda m, x: m.a(x) * torch.bincount(x.argmax(1)[chosen(x)], minlength=4),
    "put-back": put_back,
    "experts": experts,
    "written": written,
    "messages": messages,
    "similarities": similarities,
    "within-rows": within_rows,
    "vectors": lambda m, x: (h := m.a(x)[chosen(x)]).T.mv(h[:, 0]) * h[:, 1].dot(h[:, 2]),
    "reversed": lambda m, x: torch.vstack([m.a(x)[chosen(x)].flip(0, 1), x]).cumsum(0).mean(0),
}


@pytest.mark.quick(1)
@pytest.mark.parametrize("name", SELECTIONS)
def test_selections(name, device):
    def batch(*signs):
        x = torch.randn(len(signs), 4)
        x[:, 0] = x[:, 0].abs() * torch.tensor(signs)
        return {"x": x}

    model, fn = Toy().to(device), scored(SELECTIONS[name])
    program = sg.export(model, batch(-1, 1, 1, -1, 1), fn=fn)
    batches = [batch(-1, -1, 1), batch(1), batch(1, 1), batch(1, -1, -1, 1, 1, 1, -1)]
    assert_runs_like_eager(program, model.cpu(), batches, fn)


def attended(m, x):
    h = m.a(x[chosen(x)])
    return m.b(h * h[:, :1].softmax(0)).sum(0)


# Each would give NaN on the rows that are not chosen, or on none.
EMPTY = {
    "log": lambda m, x: F.mse_loss(m.a(x[chosen(x)]), x[chosen(x)].log(), reduction="sum"),
    "missing": lambda m, x: (m.a(x)[chosen(x)] * x.sqrt()[chosen(x)]).sum(),
    "features": lambda m, x: m.b(m.a(x.log()[chosen(x)]).tanh()).sum(0),
    "centred": lambda m, x: m.b((h := m.a(x[chosen(x)])) - h.mean(0)).sum(0),
    "shares": lambda m, x: (m.a(x)[chosen(x)] * (w := m.b(x)[chosen(x)].exp()) / w.sum()).sum(0),
    "product": lambda m, x: m.a(x)[chosen(x)].T @ x.log()[chosen(x)],
    "twice": lambda m, x: ((h := m.a(x)[chosen(x)] * x[chosen(x)].log())[h > 0] ** 0.5).sum(),
    "softmax": attended,
    "put-back": put_back,
}


@pytest.mark.quick(2)
@pytest.mark.parametrize("name", EMPTY)
def test_nothing_selected(name):
    model, fn = Toy(), scored(EMPTY[name])
    batches = [{"x": -POSITIVE["x"]}, POSITIVE]
    assert_runs_like_eager(sg.export(model, POSITIVE, fn=fn), model, batches, fn)


def test_the_layers_of_a_selection_read_their_weights_directly():
    program = sg.export(Toy(), POSITIVE, fn=scored(EMPTY["features"]))
    assert all(f", {layer}.weight, {layer}.bias)" in str(program) for layer in "ab")


@pytest.mark.quick(3)
@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda m, x: m.a(x)[x > 0], "returns 'output', whose size depends on data"),
        (lambda m, x: m.a(x)[x > 0].roll(1).sum(), "calls roll on rows"),
        (lambda m, x: m.a(x)[x > 0].repeat(2).cumsum(0).sum(), "calls repeat on rows"),
        (lambda m, x: (h := m.a(x)[chosen(x)]).roll(len(h), 1).sum(0), "calls roll on rows"),
        (
            lambda m, x: (h := x[x.abs() > 0]).dot(torch.cat([h[:1], h[1:]])),
            "two sizes to be equal",
        ),
        (lambda m, x: m(x) * int(len(x[x > 0])), "needs as a Python number"),  # noqa: RUF046
    ],
)
def test_what_a_selection_cannot_do(fn, message):
    with pytest.raises(sg.StepgraphError, match=f"{message}.* selection at test_data_dependence"):
        sg.export(Toy(), rows(3), fn=fn)


def test_a_write_into_a_slice_by_data_is_refused():
    def fn(m, x):
        (h := m.a(x))[: x.argmax()].zero_()  # here
        return h

    refused(fn, "sliced by data")


def test_a_position_beyond_the_chosen_rows_is_an_error():
    program = sg.export(Toy(), POSITIVE, fn=lambda m, x: m.a(x)[chosen(x)][2].sum())
    with pytest.raises(sg.StepgraphError, match="out of range"):
        sg.Executor(program, device="cpu").run({"x": POSITIVE["x"] - 0.2})


def test_equal_masks_on_several_lines_give_the_same_checks_in_each_call():
    def loss(model, x, y, mask):
        logits = model(x)[mask != 0]
        labels = y[mask != 0]
        return F.cross_entropy(logits, labels)

    model, y = torch.nn.Linear(4, 5), torch.randint(5, (2, 6))
    feed = {"x": torch.randn(2, 6, 4), "y": y, "mask": torch.arange(12).reshape(2, 6) % 3}
    found = sg.Executor(sg.export(model, feed, fn=loss), device="cpu").run(feed)
    torch.testing.assert_close(found["loss"], loss(model, **feed))
