"""Padded batches, and a check of a program that skips their padding against its model."""

import copy
import dataclasses
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from stepgraph._ops.attention import plain

ROWS, LENGTH, WORDS, WIDTH = 4, 24, 40, 16
KINDS = ("right", "left", "holes", "label on padding", "empty row", "prompts", "none")
ANY_SHAPE = {name: ["batch", "seq"] for name in ("input_ids", "attention_mask", "labels")}


def cases(all_of_them, *quick):
    """Parameters of a test, of which only the `quick` ones run by default."""
    return [x if x in quick else pytest.param(x, marks=pytest.mark.slow) for x in all_of_them]


def padded(kind="right", rows=ROWS, length=LENGTH, seed=0):
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(3, WORDS, (rows, length), generator=generator)
    lengths = torch.randint(3, length * 2 // 3, (rows, 1), generator=generator)
    present = torch.arange(length) < (length if kind == "none" else lengths)
    present = present.expand(rows, length)
    if kind == "left":
        present = present.flip(1)
    if kind == "holes":
        present = torch.rand(rows, length, generator=generator) < 0.5
    labels = ids.masked_fill(~present, -100)
    if kind == "label on padding":
        labels[0, -2] = 5
    if kind == "empty row":
        labels[1] = -100
    if kind == "prompts":
        labels = labels.masked_fill(torch.arange(length) < lengths - 2, -100)
    return {"input_ids": ids, "attention_mask": present.long(), "labels": labels}


def causal(present, q, k):
    return (k <= q) & present[:, None, None]


class Model(nn.Module):
    def __init__(self, mask=causal, between=lambda h: h, dropout=0.0):
        super().__init__()
        self.mask, self.between, self.dropout = mask, between, dropout
        self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, 3 * WIDTH) for _ in range(2))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WORDS)

    def forward(self, input_ids, attention_mask):
        places = torch.arange(input_ids.shape[1])
        h, mask = self.words(input_ids), self.mask(attention_mask != 0, places[:, None], places)
        for layer in self.layers:
            heads = layer(self.norm(h + self.places(places))).unflatten(2, (3, 2, -1))
            out = F.scaled_dot_product_attention(
                *heads.permute(2, 0, 3, 1, 4), mask, is_causal=mask is None
            )
            h = self.between(h + F.dropout(out.transpose(1, 2).flatten(2).tanh(), self.dropout))
        return h


def own_labels(model, labels, **batch):
    return F.cross_entropy(model.head(model(**batch)).flatten(0, 1), labels.flatten())


def skipping_for_any_shape(model, fn):
    """In fp32, with the fused attention that half precision would get."""
    forward = sg.export(model, padded(), fn=fn, dynamic=ANY_SHAPE, check=False)
    with mock.patch("stepgraph._ops.attention.call.HALF_DTYPES", [torch.float32]):
        fused = forward.apply(P.Simplify(), P.FuseCrossEntropy(), P.FuseAttention())
    return fused.apply(P.SkipPadding(), P.Backward())


def attending_as_kernels_do():
    """By the mask of the packed tokens alone, and not in their rows."""

    def in_one_row(call, attend):
        return attend(dataclasses.replace(call, rows=None))

    return mock.patch.object(plain, "by_rows", in_one_row)


def sizes_of(exe):
    """A list that gains the dynamic sizes of each run."""
    seen, run = [], exe._backend.run

    def recording(schedule, feeds, dims, peers):
        seen.append(dict(dims))
        return run(schedule, feeds, dims, peers)

    exe._backend.run = recording
    return seen


def eager(model, fn, batch):
    """The outputs and the gradients, by the names that a run fetches them by."""
    model = copy.deepcopy(model)
    found = fn(model, **batch)
    found = dict(found) if isinstance(found, dict) else {"loss": found}
    found["loss"].backward()
    gradients = {f"{n}@GRAD": p.grad for n, p in model.named_parameters() if p.grad is not None}
    return {name: x.detach() for name, x in found.items()} | gradients


def assert_as_eager(program, model, fn, batches, outputs=("loss",), tolerance=2e-5, **options):
    """Returns the sizes of each run."""
    exe = sg.Executor(program, **{"device": "cpu"} | options)
    sizes = sizes_of(exe)
    for batch in batches:
        expected = {n: x for n, x in eager(model, fn, batch).items() if n in outputs or "@" in n}
        found = {name: x.cpu() for name, x in exe.run(batch, list(expected)).items()}
        torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)
    return sizes
