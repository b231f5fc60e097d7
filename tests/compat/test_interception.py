"""Each patch is still on the path that torch takes."""

import contextlib
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from stepgraph._compat import custom_gradients, recording
from stepgraph._compat.fakes import expression_of
from stepgraph._compat.interception import TorchPatches


@pytest.fixture
def patches():
    with TorchPatches() as patches:
        yield patches


def noting(events):
    @contextlib.contextmanager
    def region(*args):
        events.append(args)
        yield
        events.append("left")

    return region


def test_regions(patches):
    events = []
    patches.autocast(noting(events), lambda frame: frame.f_code.co_name)
    patches.checkpoints(noting(events))
    with torch.autocast("cpu"), torch.autocast("cpu", enabled=False):
        checkpoint(events.append, "inside", use_reentrant=False)
    assert events == [(True,), (False,), (), "inside", "left", "left", "left"]
    assert torch.is_autocast_enabled("cpu") == "test_regions"


def test_layers(patches):
    seen = []
    patches.module_assignments(lambda assign, *args: (seen.append(args[1]), assign(*args)))
    layer = nn.TransformerEncoderLayer(4, 2, 4, batch_first=True)
    patches.attention(lambda original, query, *args: seen.append("attention") or query)
    patches.transformer_encoder(lambda forward, *args: seen.append("encoder") or forward(*args))
    nn.TransformerEncoder(layer, 1)(torch.ones(1, 2, 4))
    assert "linear1" in seen and seen[-2:] == ["encoder", "attention"]


def test_seeds_and_saved_tensors(patches):
    seen = []
    patches.seeding(lambda original, *args, **kwargs: seen.append("seed"))
    patches.saved_tensor_hooks(seen.append)
    with torch.random.fork_rng(devices=[]), (hooks := torch.autograd.graph.save_on_cpu()):
        pass
    assert seen == [hooks, "seed"]


def test_an_unseeded_generator(patches):
    patches.unseeded_generators(lambda original, generator: "asked")
    generator = torch.Generator()
    assert generator.seed() == "asked" and isinstance(torch.default_generator, torch.Generator)
    assert torch.rand(2, generator=generator).shape == (2,)


def test_questions(patches):
    bound, here = torch.compiler.is_compiling, sys._getframe()
    patches.as_if_compiled(lambda frame: frame)
    assert torch.compiler.is_compiling() is torch.compiler.is_exporting() is here and bound()
    torch.distributions.Normal(0.0, -1.0)
    fake = recording.new_fake(recording.strict_fake_mode(print), torch.empty((), device="meta"))
    patches.device_of_fakes(lambda frame: torch.device("cuda" if frame is here else "cpu"))
    assert fake.device.type == "cuda" and (lambda: fake.device.type)() == "cpu"
    patches.lists_of_fakes(lambda original, x: x)
    assert fake.tolist() is fake


def test_questions_about_sizes(patches):
    count, heard = recording.new_count(recording.strict_fake_mode(id), "count", 5), []
    patches.size_questions(lambda frame, question, ask: heard.append(ask()) or ask(), heard.append)
    symbol = expression_of(count)
    assert count != 0 and not count < 2 and int(count) == 5
    assert heard == [True, False, symbol]


def test_checks_get_the_truth_of_their_condition(patches):
    patches.checks(bool)
    torch._check(torch.tensor(True))
    with pytest.raises(ValueError, match="said"):
        torch._check_value(torch.tensor(False), lambda: "said")


def test_einsum_gets_its_plan_from_us(patches, monkeypatch):
    asked = []
    monkeypatch.setattr("stepgraph._compat.interception.example_of", lambda n: asked.append(n) or n)
    patches.einsum_plans()
    torch.einsum("i,i,i", *torch.ones(3, 5))
    assert asked == [5, 5, 5]


def test_functions_bound_or_not(patches):
    class Twice(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return 2 * x

    def apply(function, x):
        return function.forward(None, x) + torch.is_grad_enabled()

    bound, x = Twice.apply, torch.ones((), requires_grad=True)
    custom_gradients.intercept_functions(patches, apply, torch.clone, lambda cls: cls is Twice)
    assert Twice.apply(x) == bound(x) == 3
    with torch.no_grad():
        assert bound(x) == 2


def test_a_custom_op_as_a_function():
    @torch.library.custom_op("compat_tests::softer", mutates_args=())
    def softer(x: torch.Tensor) -> torch.Tensor:
        return F.softplus(x)

    seen, op = [], torch.ops.compat_tests.softer.default
    softer.register_autograd(print, setup_context=lambda ctx, inputs, output: seen.append(output))
    function = custom_gradients.as_function(op, "softer")
    function.setup_context(None, (), function.forward(torch.tensor(50.0)))
    assert custom_gradients.is_custom_op(op) and function.backward is print and seen == [50]
    softer.register_kernel("cpu", torch.neg)
    assert custom_gradients.as_function(op, "softer") is None
