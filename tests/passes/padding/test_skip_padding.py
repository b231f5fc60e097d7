"""What is skipped and what is not, in a small model with many kinds of mask, head and loss."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from tests.passes.padding.batches import (
    KINDS,
    LENGTH,
    ROWS,
    WIDTH,
    Model,
    assert_as_eager,
    cases,
    causal,
    own_labels,
    padded,
)

ALL = ROWS * LENGTH
SKIP = (P.Simplify(), P.FuseCrossEntropy(), P.SkipPadding())


MASKS = {
    "causal": causal,
    "is_causal": lambda present, q, k: None,
    "both ways": lambda present, q, k: present[:, None, None],
    "window": lambda present, q, k: causal(present, q, k) & (q - k < 3),
    "looks ahead": lambda present, q, k: (k <= q + 2) & present[:, None, None],
    "prefix": lambda present, q, k: causal(present, q, k) | (k < 2),
    "no formula": lambda present, q, k: causal(present, q, k) & ((q * k) % 3 != 1),
    "finite fill": lambda *given: torch.where(causal(*given), 0, torch.finfo().min),
}


def shifted_logits(model, labels, **batch):
    return F.cross_entropy(model.head(model(**batch))[:, :-1].transpose(1, 2), labels[:, 1:])


def losses_by_row(model, labels, **batch):
    logits = model.head(model(**batch)).flatten(0, 1)
    losses = F.cross_entropy(logits, labels.flatten(), reduction="none")
    return losses.view(labels.shape).sum(1).sqrt().nan_to_num().add(losses.mean()).log1p().mean()


def chosen_tokens(model, labels, **batch):
    probabilities = model.head(model(**batch)).softmax(-1)[:, :-1]
    chosen = probabilities.gather(2, batch["input_ids"][:, 1:, None])[..., 0].log()
    return F.logsigmoid((chosen * (labels[:, 1:] >= 0)).sum(1) / 50).mean()


def first_token(model, labels, **batch):
    return F.cross_entropy(model.head(model(**batch)[:, 0]), batch["input_ids"][:, 1])


def last_token(model, labels, **batch):
    last = batch["attention_mask"].cumsum(1).argmax(1)
    return model.head(model(**batch))[torch.arange(labels.shape[0]), last].square().mean()


def mean_of_tokens(model, labels, **batch):
    h = model(**batch)
    weights = batch["attention_mask"][..., None].expand(h.shape).float()
    return model.head((h * weights).sum(1) / weights.sum(1)).square().mean()


def filled(model, labels, **batch):
    return model.head(model(**batch)).masked_fill(labels[..., None] < 0, -1).amax(1).mean()


def with_logits(model, labels, **batch):
    logits = model.head(hidden := model(**batch))
    loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten())
    return {"loss": loss, "logits": logits, "hidden": hidden, "spread": hidden.std()}


def exported(model, fn, example=None, dynamic=()):
    return sg.export(model, example or padded(), fn=fn, dynamic=dict(dynamic), check=False)


def skipping(*arguments, **options):
    return exported(*arguments, **options).apply(*SKIP, P.Backward())


def tokens(sizes):
    return [max((n for name, n in each.items() if "tokens" in name), default=ALL) for each in sizes]


@pytest.mark.slow
@pytest.mark.parametrize("mask", cases(MASKS, "causal", "window", "finite fill"))
def test_every_kind_of_padding_under_each_mask(mask):
    model = Model(MASKS[mask])
    sizes = assert_as_eager(skipping(model, own_labels), model, own_labels, map(padded, KINDS))
    assert tokens(sizes)[0] <= ALL // 2 and tokens(sizes)[-1] == ALL


def test_only_the_tokens_that_matter_are_counted():
    model, batch = Model(), padded("none")
    batch["attention_mask"][:, :8] = 0
    batch["labels"][:, :15] = batch["labels"][:, 16:] = batch["labels"][3] = -100
    assert tokens(assert_as_eager(skipping(model, own_labels), model, own_labels, [batch])) == [24]


HEADS = [
    shifted_logits,
    losses_by_row,
    chosen_tokens,
    first_token,
    last_token,
    mean_of_tokens,
    filled,
]


@pytest.mark.quick(1)
@pytest.mark.parametrize("fn", cases(HEADS, chosen_tokens, last_token, mean_of_tokens))
def test_other_heads_and_losses(fn):
    model = Model(MASKS["both ways" if fn in (first_token, mean_of_tokens) else "causal"])
    kinds = [kind for kind in KINDS if not (kind == "empty row" and fn is losses_by_row)]
    sizes = assert_as_eager(skipping(model, fn), model, fn, map(padded, kinds))
    assert tokens(sizes)[0] <= ALL // 2


@pytest.mark.slow
@pytest.mark.parametrize("rows", cases([1, 3], 1))
def test_changing_shapes(rows):
    model, example = Model(), padded(rows=rows)
    dynamic = {name: ["batch" if rows > 1 else None, "seq"] for name in example}
    batches = [padded("left", rows, 19), padded("holes", 1, 24), padded("none", rows, 7)]
    sizes = assert_as_eager(
        skipping(model, own_labels, example, dynamic=dynamic), model, own_labels, batches
    )
    assert tokens(sizes)[0] < rows * 19


def test_a_batch_without_any_label():
    def total(model, labels, **batch):
        return F.cross_entropy(model.head(model(**batch)).mT, labels, reduction="sum")

    model, batch = Model(), padded() | {"labels": torch.full((ROWS, LENGTH), -100)}
    assert tokens(assert_as_eager(skipping(model, total), model, total, [batch])) == [8]


def test_a_run_that_fetches_values_of_tokens_computes_them_all():
    model = Model()
    check = functools.partial(
        assert_as_eager, skipping(model, with_logits), model, with_logits, [padded("left")]
    )
    assert tokens(check()) < [ALL]
    for output in ("logits", "hidden", "spread"):
        assert tokens(check(("loss", output))) == [ALL]


def test_outputs_that_mask_their_tokens_do_not_need_the_others():
    def fn(model, labels, **batch):
        logits, present = model.head(model(**batch)), batch["attention_mask"] != 0
        return {
            "loss": F.cross_entropy(logits.mT, labels),
            "right": ((logits.argmax(-1) == labels) & present).sum(),
            "largest": logits.amax(-1) * present,
            "unmasked": logits.amax(-1) * 2,
        }

    model = Model()
    check = functools.partial(assert_as_eager, skipping(model, fn), model, fn, [padded("prompts")])
    assert tokens(check(("right", "largest"))) < tokens(check(("unmasked",))) == [ALL]


def test_another_loss_than_the_one_that_it_counted_for():
    model = Model()
    forward = exported(model, with_logits)
    plain, packed = (
        sg.Executor(forward.apply(*passes, P.Backward(loss="spread"))).run(
            padded(), ["words.weight@GRAD"]
        )
        for passes in ((), SKIP)
    )
    torch.testing.assert_close(packed, plain)


def test_the_gradient_of_a_weight_of_zero():
    def weighted(model, labels, **batch):
        return (model.head(model(**batch))[..., 0] * labels).sum()

    model, batch = Model(), padded()
    batch["labels"] = batch["attention_mask"].float()
    program = exported(model, weighted, batch).apply(*SKIP, P.Backward(inputs=["labels"]))
    assert program.op_counts()["pack_tokens"]
    found = sg.Executor(program, device="cpu").run(batch, ["labels@GRAD"])["labels@GRAD"]
    expected = model.head(model(batch["input_ids"], batch["attention_mask"]))[..., 0]
    torch.testing.assert_close(found, expected)


def test_a_mask_in_a_buffer_counts_with_its_present_value():
    model = Model()
    model.register_buffer("allowed", torch.ones(LENGTH, LENGTH).tril().bool())
    model.mask = lambda *_: model.allowed
    forward = exported(model, own_labels)
    exe = sg.Executor(forward.apply(*SKIP), device="cpu")
    assert exe.program.op_counts()["pack_tokens"]
    for allowed in (model.allowed.clone(), model.allowed.T.clone()):
        exe.scope["allowed"] = model.allowed = allowed
        torch.testing.assert_close(exe.run(padded())["loss"], own_labels(model, **padded()))


MIXING = {
    "a mean over positions": lambda h: h + h.mean(1, keepdim=True),
    "a mean over rows": lambda h: h + h.mean(0),
    "a shift": lambda h: h + h.roll(-1, 1),
    "a slice and a pad": lambda h: h + F.pad(h[:, 1:], (0, 0, 0, 1)),
    "a sum from the end": lambda h: h.flip(1).cumsum(1).flip(1) / 9,
    "a scrambling reshape": lambda h: h.mT.reshape(h.shape),
    "a softmax over positions": lambda h: h.softmax(1),
    "the last position": lambda h: h + h[:, -1][:, None],
}


@pytest.mark.quick(1)
@pytest.mark.parametrize("between", cases(MIXING, "a scrambling reshape", "a slice and a pad"))
def test_ops_that_mix_tokens_get_them_all(between):
    model = Model(between=MIXING[between])
    assert_as_eager(skipping(model, own_labels), model, own_labels, [padded(), padded("holes")])


def routed(h, dim=-1):
    weights, chosen = h.softmax(-1).topk(2, dim)
    return h + torch.zeros_like(h).scatter(dim, chosen, weights)


def turned(h):
    angles = torch.arange(LENGTH)[:, None] * torch.arange(WIDTH // 2)
    pairs = torch.view_as_complex(h.unflatten(2, (-1, 2)))
    return torch.view_as_real(pairs * torch.polar(angles.cos(), angles.sin())).flatten(2)


TOKENWISE = {
    "a router": routed,
    "a complex rotation": turned,
    "a sort": lambda h: h.sort(-1).values * F.one_hot(h.argmax(-1), WIDTH),
    "a distillation": lambda h: F.kl_div(h.log_softmax(-1), h.sigmoid(), reduction="none"),
    "other losses": lambda h: F.logsigmoid(F.mse_loss(h, h.cos(), reduction="none").neg()),
}
ACROSS = {
    "experts that choose tokens": lambda h: routed(h, 1),
    "a scatter over positions": lambda h: h.scatter_add(1, torch.zeros_like(h).long(), h / 9),
    "a scatter into the first rows": lambda h: h.scatter(2, torch.zeros(2, 5, 1).long(), 1.0),
    "a reduced loss": lambda h: h + F.mse_loss(h, h.cos()),
}


@pytest.mark.quick(2)
@pytest.mark.parametrize("name", TOKENWISE)
def test_ops_that_treat_each_token_by_itself_let_all_layers_skip(name):
    program = skipping(model := Model(between=TOKENWISE[name]), own_labels)
    assert "3 products" in program.history[2] and "all tokens" not in program.history[2]
    assert_as_eager(program, model, own_labels, [padded(), padded("holes")])


@pytest.mark.quick(1)
@pytest.mark.parametrize("name", ACROSS)
def test_the_same_ops_across_tokens_get_them_all(name):
    program = skipping(model := Model(between=ACROSS[name]), own_labels)
    assert "3 products" not in program.history[2]
    assert_as_eager(program, model, own_labels, [padded(), padded("holes")])


@pytest.mark.parametrize("of_padding", [0, 1])
def test_a_routers_balance_needs_only_the_tokens_that_it_counts(of_padding):
    def fn(model, labels, **batch):
        h, weights = model(**batch), batch["attention_mask"].flatten().clamp(min=of_padding).float()
        chosen = h.flatten(0, 1).topk(2).indices.flatten()
        counts = torch.zeros(WIDTH).scatter_add(0, chosen, weights.repeat_interleave(2))
        return F.cross_entropy(model.head(h).mT, labels) * (counts / 50).square().sum()

    program = skipping(model := Model(), fn)
    sizes = assert_as_eager(program, model, fn, [padded("prompts"), padded("holes")])
    assert "3 products" in program.history[2] and (tokens(sizes)[0] == ALL) == of_padding


def test_it_says_where_it_had_to_stop():
    program = skipping(Model(between=MIXING["a shift"]), own_labels)
    assert "all tokens are computed before roll" in program.history[2]


def test_statistics_that_a_run_assigns_are_those_of_all_tokens():
    norm = nn.BatchNorm1d(WIDTH)

    def fn(model, labels, **batch):
        norm(h := model(**batch).mT)
        return F.cross_entropy(model.head(h.mT).mT, labels)

    model = Model()
    model.statistics = norm
    exe = sg.Executor(skipping(model, fn), device="cpu")
    exe.run(padded()), fn(model, **padded())
    torch.testing.assert_close(exe.scope["statistics.running_mean"], norm.running_mean)


@pytest.mark.parametrize(
    ("mask", "fn", "example", "reason"),
    [
        (MASKS["is_causal"], own_labels, "none", "no tokens to skip"),
        (causal, lambda model, labels, **batch: model.head(model(**batch)).mean(), "right", ""),
        (
            causal,
            lambda model, labels, **batch: {"loss": model(**batch).logsumexp(1).sum()},
            "right",
            "",
        ),
    ],
)
def test_what_it_leaves_alone(mask, fn, example, reason):
    program = exported(Model(mask), fn, padded(example)).apply(*SKIP)
    assert "nothing to do" in program.history[-1] and reason in program.history[-1]


def test_a_mild_fill_does_not_hide_a_key():
    model = Model(lambda *given: torch.where(causal(*given), 0, -2.0))
    sizes = assert_as_eager(skipping(model, own_labels), model, own_labels, [padded()])
    assert tokens(sizes) == [ALL]


@pytest.mark.slow
def test_a_fed_mask_is_enough_even_if_the_example_is_not_padded():
    model = Model()
    program = skipping(model, own_labels, padded("none"))
    assert tokens(assert_as_eager(program, model, own_labels, [padded()])) < [ALL]


def test_attention_with_its_heads_folded_into_the_batch():
    def fn(model, input_ids, attention_mask, labels):
        heads = model.layers[0](model.words(input_ids)).unflatten(2, (3, 2, -1))
        query, key, value = (x.flatten(0, 1) for x in heads.permute(2, 0, 3, 1, 4))
        scores = torch.bmm(query, key.mT).unflatten(0, (ROWS, 2))
        scores = scores.masked_fill(attention_mask[:, None, None] == 0, -torch.inf)
        out = torch.bmm(scores.softmax(-1).flatten(0, 1), value).unflatten(0, (ROWS, 2))
        return F.cross_entropy(model.head(out.transpose(1, 2).flatten(2)).mT, labels)

    program = exported(model := Model(), fn).apply(
        P.Amp("bf16"), P.FuseAttention(), *SKIP[2:], P.Backward()
    )
    assert "2 products" in program.history[2]
    assert_as_eager(program, model, fn, [padded("prompts")], tolerance=0.02)
