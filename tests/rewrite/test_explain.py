import functools
import re
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from typer.testing import CliRunner

import stepgraph as sg
from stepgraph import passes as P
from stepgraph._cli.app import app
from stepgraph.ops import ACTIVATIONS

FUSIONS = P.FuseCrossEntropy(), P.FuseNorm(), P.FuseLinears(), P.FuseAttention(), P.FuseBatchNorm()


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c, self.d = (nn.Linear(16, 16) for _ in range(4))
        self.mix = nn.Conv2d(2, 2, 1)
        self.frozen, self.batch_norm = nn.Linear(16, 16).requires_grad_(False), nn.BatchNorm2d(2)


def explained(function, *passes, half=True):
    feed = {"x": torch.randn(3, 2, 4, 16), "y": torch.randint(16, (3, 2, 4))}
    dynamic = {"x": [None] * 4, "y": [None] * 3}
    forward = sg.export(Layers(), feed, fn=function, dynamic=dynamic, check=False)
    return forward.apply(*[P.Amp("bf16")] * half, P.Simplify(), *passes).explain()


def spelled_out(x, scores=lambda s: s, weights=lambda w: w):
    return weights(scores(x @ x.transpose(2, 3)).softmax(-1)) @ x


def head(m, x, y, **options):
    return F.cross_entropy(m.a(x).flatten(0, 2), y.flatten(), **options)


def distilled(m, x, y):
    logits = m.a(x).flatten(0, 2)
    return F.cross_entropy(logits, y.flatten()) + logits.sin().mean()


class OwnTanh(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.tanh())
    backward = staticmethod(lambda ctx, gradient: gradient)


# Each layer differs from one that fuses in the one thing that its reason names.
CASES = {
    "fused into mlp by FuseLinears": lambda m, x, y: m.b(F.gelu(m.a(x))),
    "fused into gated_mlp": lambda m, x, y: m.c(F.silu(m.a(x)) * m.b(x)),
    "fused into gated_mlp by": lambda m, x, y: m.c(F.silu(m.a(x)) * m.b(x)) * m.d(x).sigmoid(),
    "one matmul with others": lambda m, x, y: m.c(F.silu(m.a(x))) + m.b(x),
    "layers are convolutions": lambda m, x, y: m.mix(F.gelu(m.mix(x))),
    "made with mish": lambda m, x, y: m.b(F.mish(m.a(x))),
    "dropout lies between": lambda m, x, y: m.b(F.gelu(F.dropout(m.a(x)))),
    "pow lies between": lambda m, x, y: m.b(F.relu(m.a(x)) ** 3),
    "an autograd.Function": lambda m, x, y: m.b(OwnTanh.apply(m.a(x))),
    "between its layers is read elsewhere": lambda m, x, y: m.b(F.gelu(h := m.a(x))) + h,
    "weights are not alike": lambda m, x, y: m.c(F.silu(m.a(x)) * m.frozen(x)),
    "read different inputs": lambda m, x, y: m.c(F.silu(m.a(x)) * m.b(-x)),
    "fused into fused_attention": lambda m, x, y: spelled_out(x),
    "width, 12, is not": lambda m, x, y: spelled_out(x[..., :12]),
    "scores come from sin": lambda m, x, y: spelled_out(x, scores=torch.sin),
    "weights go to sin": lambda m, x, y: spelled_out(x, weights=torch.sin),
    "fused into linear_cross_entropy": head,
    "class weights": functools.partial(head, weight=torch.ones(16)),
    "sin needs whole rows": distilled,
    "targets are probabilities": lambda m, x, y: F.cross_entropy(m.a(x)[0, 0], x[0, 0]),
    "passes fuses mse_loss": lambda m, x, y: F.mse_loss(m.a(x), x),
    "fused into add_norm": lambda m, x, y: x * (x.square().mean(-1, True) + 1e-6).rsqrt(),
    "another dimension": lambda m, x, y: x * (x.square().mean(1, True) + 1e-6).rsqrt(),
    "its formula is not": lambda m, x, y: F.normalize(x, dim=-1),
    "several dimensions": lambda m, x, y: F.layer_norm(x, (4, 16)),
    "2 channels are not a multiple of 8": lambda m, x, y: m.batch_norm(x),
}


@pytest.mark.quick(8)
@pytest.mark.parametrize("expected", CASES)
def test_a_layer_is_listed_once_with_what_fused_it_or_the_condition(expected):
    _, place, verdict = explained(CASES[expected], *FUSIONS).splitlines()
    assert expected in verdict and ("not fused" in verdict) != expected.startswith("fused")
    assert "(test_explain.py:" in place


def test_repeated_blocks_are_listed_once_and_a_file_keeps_it_all(tmp_path):
    def block(activation):
        return nn.Sequential(nn.Linear(4, 4), activation(), nn.Linear(4, 4))

    model = nn.Sequential(*map(block, [nn.GELU, nn.GELU, nn.Mish, nn.GELU]))
    program = sg.export(model, {"input": torch.randn(2, 4)}, check=False).apply(P.FuseLinears())
    assert re.sub(r"test_explain.py:\d+", "here", program.explain()).splitlines() == [
        "MLP",
        "  {0-1,3} (here), 3 times",
        "    fused into mlp by FuseLinears",
        "  2 (here)",
        "    not fused by FuseLinears: its activation is made with mish, and is none of "
        + ", ".join(ACTIVATIONS),
    ]
    program.save(path := tmp_path / "model.sgp")
    shown = CliRunner().invoke(app, ["show", str(path), "--explain"])
    assert shown.stdout == f"{program.explain()}\n"


def test_a_later_pass_of_the_user_overrules_a_reason_and_gives_its_own():
    @dataclass(frozen=True)
    class Mine(sg.Pass):
        def rewrite(self, draft):
            def flattened(draft, node):
                return draft.emit(
                    lambda x: F.layer_norm(x.flatten(2), (64,)).view_as(x), node.args[0]
                )

            draft.apply_rule("layer_norm", flattened, layer="norm")
            draft.apply_rule("cos", lambda draft, node: "it is too small to pay")

    def function(m, x, y):
        normalized = F.layer_norm(x, (4, 16))
        return normalized.cos()

    assert "none of the program's passes fuses layer_norm" in explained(function, half=False)
    text = explained(function, P.FuseNorm(), Mine(), half=False)
    assert "FuseNorm" not in text and "not fused by Mine: it is too small to pay" in text
    assert text.startswith("norm\n") and "fused into" in text
