"""Branches whose both sides the program holds: `torch.cond`, and those on random draws."""

import itertools
import random

import numpy
import pytest
import torch
from torch import cond, nn
from torch.utils.checkpoint import checkpoint

import stepgraph as sg
from stepgraph import passes as P
from stepgraph._compat.transformers import spec_augment
from tests.frontend.toys import Toy, refused, rows, scored
from tests.support.eager import eager_step


def test_cond_keeps_the_nan_and_the_assertions_of_the_other_side_out():
    def root(m, h, x):
        assert (x > 0).all()
        return (h.square() * x).sqrt() * m.b.bias

    def fn(m, x, cond=cond):
        h = m.a(x)
        return cond((x > 0).all(), lambda h: {"y": root(m, h, x)}, lambda h: {"y": m.b(h)}, (h,))[
            "y"
        ]

    def in_python(m, x):
        return fn(m, x, lambda pred, yes, no, operands: (yes if pred else no)(*operands))

    model, x = Toy(), torch.rand(3, 4) + 0.1
    program = sg.export(model, {"x": x}, fn=scored(fn))
    exe = sg.Executor(program.apply(P.Backward()), device="cpu")
    for batch in ({"x": x[:1]}, {"x": -x}):
        wanted = eager_step(model, batch, scored(in_python))
        torch.testing.assert_close(exe.run(batch, list(wanted)), wanted)


def test_the_sides_of_cond_must_be_alike_and_write_nothing():
    def unlike(m, x):
        return torch.cond(x.sum() > 0, m.a, lambda x: x[:, :2], (x,))  # here

    def count(x):
        return x + model.total.add_(1)  # here

    refused(unlike, "other shapes or dtypes")
    model = Toy()
    refused(lambda m, x: cond(x.sum() > 0, m.a, count, (x,)), "one side of", model, at=count)


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        layers = (nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh()) for _ in range(3))
        self.layers = nn.ModuleList(layers)


def layer_drop(m, x):
    for layer in m.layers:
        if not torch.rand([]) < 0.4:
            x = x + layer(x)
    return m.layers[0][0](x)


def drawn_beforehand(m, x):
    x, kept = m.layers[0][0](x), [bool(flag) for flag in torch.rand(3) < 0.45]
    for layer in itertools.compress(m.layers, kept):
        x = layer(x)
    return x


def rare_layers_and_all_states(m, x):
    states = [x := m.layers[0](x)]
    for layer in m.layers[1:]:
        x = layer(x) if torch.rand(1) > 0.6 else x
        states.append(x)
    return torch.stack(states)


def one_of_three(m, x):
    drawn = torch.rand(())
    return m.layers[0](x) if drawn < 0.3 else m.layers[1](x) if drawn > 0.7 else m.layers[2](x)


def by_the_count_of_kept_layers(m, x):
    x, kept = m.layers[0](x), 1
    for layer in m.layers[1:]:
        if torch.rand(()) < 0.6:
            x, kept = x + layer(x), kept + 1
    return (x / kept).sort(1).values


def one_within_another(m, x):
    first, second = torch.rand(2)
    if first < 0.7:
        x = m.layers[1](x) if second < 0.4 else m.layers[2](x.flip(0))
    return m.layers[0](x)


BRANCHES = [layer_drop, by_the_count_of_kept_layers, rare_layers_and_all_states, one_of_three]


@pytest.mark.quick(2)
@pytest.mark.parametrize("fn", [*BRANCHES, drawn_beforehand, one_within_another])
def test_each_run_takes_the_sides_that_eager_takes_with_its_draws(fn):
    model, taken = Stack(), set()
    program = sg.export(model, rows(3), fn=scored(fn))
    exe = sg.Executor(program.apply(P.Backward()), device="cpu", backend="reference")
    for seed in range(16):
        batch = rows(3 + seed % 2)
        torch.manual_seed(seed)
        wanted = eager_step(model, batch, scored(fn))
        taken.add(frozenset(wanted))
        wanted = {f"{n}@GRAD": torch.zeros_like(x) for n, x in model.named_parameters()} | wanted
        torch.manual_seed(seed)
        torch.testing.assert_close(exe.run(batch, list(wanted)), wanted, atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(exe.state_dict(), model.state_dict())
    assert len(taken) >= 3


@pytest.mark.quick(1)
@pytest.mark.parametrize(
    "draw",
    [
        lambda: random.random(),
        lambda: numpy.random.uniform(-1, 1) / 2 + 0.5,
        lambda: numpy.random.beta(2, 1) ** 2,
        lambda: random.gauss(1.6, 2),
    ],
)
def test_a_number_of_pythons_or_numpys_is_drawn_in_every_run(draw):
    program = sg.export(Toy(), rows(3), fn=lambda m, x: m(x) * 0 + (1 if draw() < 0.25 else 0))
    exe = sg.Executor(program, device="cpu")
    assert 30 < sum(exe.run(rows(2))["loss"] for _ in range(200)) < 70


@pytest.mark.slow
def test_a_program_with_checkpointed_layers_that_are_dropped_is_saved(tmp_path):
    def fn(m, x):
        for layer, rate in zip((m.a, m.b) * 3, (0.1, 0.9, 0.1) * 2, strict=True):
            x = checkpoint(layer, x, use_reentrant=False) if random.random() > rate else x
        return m(x)

    program = sg.export(Toy(), rows(3), fn=fn).apply(*P.training(P.Sgd(0.1), precision="fp32"))
    program.save(tmp_path / "step.sgp")
    assert sg.compare(sg.load(tmp_path / "step.sgp"), backend="lowered").ok


def test_what_follows_on_nested_branches_is_computed_once():
    def nested(m, x):
        return m(x.flip(0) if torch.rand(()) < 0.9 or torch.rand(()) < 0.5 else x.sin())

    assert sg.export(Toy(), rows(3), fn=nested).op_counts()["linear"] == 2


def test_branches_with_too_many_paths_or_with_effects_are_refused():
    def counted(m, x):
        kept = 1
        for _ in range(5):
            kept += 1 if torch.rand(()) < 0.9 else 0  # here
        return x / kept

    def with_an_effect(m, x):
        if torch.rand(()) < 0.1:
            m.skips = getattr(m, "skips", 0) + 1  # here
        return m.a(x)

    refused(counted, "with over 16 paths")
    refused(with_an_effect, "changes model.skips on some calls")


def test_spec_augments_spans_have_the_distribution_of_transformers():
    from transformers.models.wav2vec2.modeling_wav2vec2 import _compute_mask_indices

    present = (torch.arange(30) < torch.tensor([30, 17, 5, 2]).repeat(25)[:, None]).long()
    arguments = present.shape, 0.35, 4, present, 1
    numpy.random.seed(0)
    theirs = numpy.concatenate([_compute_mask_indices(*arguments) for _ in range(80)])
    ours = torch.cat([spec_augment.spans(*arguments) for _ in range(80)])
    shares = (torch.as_tensor(x).view(-1, 4, 30).float().mean(0) for x in (ours, theirs))
    torch.testing.assert_close(*shares, atol=0.07, rtol=0)


@pytest.mark.slow
def test_wav2vec2_trains_on_ctc_with_its_default_regularizers():
    import transformers

    config = transformers.Wav2Vec2Config(
        hidden_size=16, num_hidden_layers=3, num_attention_heads=2, intermediate_size=16,
        conv_dim=(8, 8), conv_stride=(2, 2), conv_kernel=(4, 4), num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2, vocab_size=6,
    )  # fmt: skip
    batch = {
        "input_values": torch.randn(2, 200),
        "attention_mask": (torch.arange(200) < torch.tensor([[200], [150]])).long(),
        "labels": torch.tensor([[1, 2, 2, 3], [4, 5, -100, -100]]),
    }
    model = transformers.Wav2Vec2ForCTC(config).train()
    dynamic = {"input_values": ["batch", "samples"], "labels": ["batch", "letters"]}
    forward = sg.export(model, batch, fn=lambda m, **batch: m(**batch).loss, dynamic=dynamic)
    exe = sg.Executor(forward.apply(*P.training(P.AdamW(1e-2), precision="bf16")))
    losses = [exe.run(batch)["loss"].item() for _ in range(30)]
    assert max(losses[-5:]) < losses[0] / 2
