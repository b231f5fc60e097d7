"""Attention over the packed tokens, and packed lengths beyond the batch's own."""

import pytest
import torch.nn.functional as F
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from stepgraph._ir.counted_sizes import bucketed
from tests.passes.padding.batches import (
    KINDS,
    WIDTH,
    Model,
    assert_as_eager,
    attending_as_kernels_do,
    causal,
    own_labels,
    padded,
    skipping_for_any_shape,
)

MASKS = {
    "causal": causal,
    "is_causal": lambda present, q, k: None,
    "both ways": lambda present, q, k: present[:, None, None],
    "window or prefix": lambda present, q, k: causal(present, q, k) & ((q - k < 3) | (k < 2)),
}
BATCHES = [padded(kind, 2 + n % 3, 24 - 2 * n) for n, kind in enumerate(KINDS)]


def attentions(program):
    return [line for line in str(program).splitlines() if "_attention(" in line]


@pytest.fixture
def rounding_up(monkeypatch):
    """As for CUDA graphs."""
    monkeypatch.setattr("stepgraph._runtime.backends.ReferenceBackend.captures", lambda *_: True)


@pytest.mark.quick(1)
@pytest.mark.parametrize("mask", MASKS)
def test_rows_do_not_see_each_other_and_empty_slots_do_not_count(mask, rounding_up):
    model = Model(MASKS[mask])
    program = skipping_for_any_shape(model, own_labels)
    assert ["rows=" in line for line in attentions(program)] == [True, True]
    assert not program.op_counts()["unpack_tokens"]
    sizes = assert_as_eager(program, model, own_labels, BATCHES)
    assert {each["tokens"] for each in sizes} <= {64, 128}
    assert any(each["batch"] * each["seq"] < 64 for each in sizes)
    with attending_as_kernels_do():
        assert_as_eager(program, model, own_labels, BATCHES)


class Translator(Model):
    def __init__(self):
        super().__init__(MASKS["both ways"])
        self.targets = nn.Linear(WIDTH, WIDTH)

    def loss(self, labels, **batch):
        keys = self(**batch).unflatten(2, (2, -1)).transpose(1, 2)
        h = self.targets(self.words(batch["input_ids"][:, 3:]))
        queries, mask = h.unflatten(2, (2, -1)).transpose(1, 2), batch["attention_mask"] != 0
        out = F.scaled_dot_product_attention(queries, keys, keys * 2, mask[:, None, None])
        return F.cross_entropy(self.head(h + out.transpose(1, 2).flatten(2)).mT, labels[:, 3:])


@pytest.mark.slow
def test_queries_and_keys_that_are_packed_apart(rounding_up):
    model, batches = Translator(), BATCHES[:3]
    program = skipping_for_any_shape(model, Translator.loss)
    assert "tokens2" in str(program) and all("rows=" in line for line in attentions(program))
    assert_as_eager(program, model, Translator.loss, batches)
    with attending_as_kernels_do():
        assert_as_eager(program, model, Translator.loss, batches)


@pytest.mark.slow
def test_a_bias_keeps_the_padded_layout(rounding_up):
    model = Model(lambda present, q, k: (k - q).float().where(causal(present, q, k), -float("inf")))
    program = skipping_for_any_shape(model, own_labels)
    assert ["rows=" in line for line in attentions(program)] == [False, False]
    assert_as_eager(program, model, own_labels, BATCHES)


def test_unpadded_batches_of_any_length_have_few_sizes():
    sizes = {n: bucketed(n, n, any_length=True) for n in range(1, 8193)}
    assert len(set(sizes.values())) == 64
    assert all(n <= size <= max(n + 63, n * 17 / 16) for n, size in sizes.items())


@pytest.mark.slow
def test_a_fixed_length_is_never_exceeded(rounding_up):
    model, batch = Model(), padded("none", rows=3)
    program = sg.export(model, padded(), fn=own_labels, check=False).apply(
        P.SkipPadding(), P.Backward()
    )
    assert assert_as_eager(program, model, own_labels, [batch])[0]["tokens"] == 72


def test_torchs_own_transformer_layer_attends_in_the_packed_row(rounding_up):
    def fn(model, input_ids, attention_mask, labels):
        h = model.layer(model.words(input_ids), src_key_padding_mask=attention_mask == 0)
        return F.cross_entropy(model.head(h).mT, labels)

    model = Model()
    model.layer = nn.TransformerEncoderLayer(WIDTH, 2, 8, dropout=0, batch_first=True)
    program = skipping_for_any_shape(model, fn)
    assert program.op_counts()["fused_attention"] == 1 and not program.op_counts()["unpack_tokens"]
    with attending_as_kernels_do():
        assert_as_eager(program, model, fn, BATCHES)
