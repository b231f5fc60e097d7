"""Wrong passes that only other sizes reveal, and right programs that varied feeds could break."""

from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from tests.comparison.planted import SplitAdd, find
from tests.frontend.toys import Toy, rows, scored

aten = torch.ops.aten
SEQUENCES = {"x": ["batch", "seq"]}
TRAINING = P.training(P.AdamW(1e-3), precision="fp32")


@dataclass
class Replace(sg.Pass):
    op: str
    function: object

    def rewrite(self, draft):
        node = find(draft, self.op)
        draft.replace(node, draft.emit(self.function, node.args[0]))


def passes(program, device="cpu"):
    sg.testing.assert_matches_baseline(program, device=device, backend="reference")


def culprit(program, device="cpu"):
    return sg.compare(program, device=device, backend="reference").culprit


def test_a_pass_that_bakes_in_a_length_is_blamed(device):
    fn = scored(lambda m, x: m.a(x).mean(1))
    forward = sg.export(Toy(), {"x": torch.randn(3, 5, 4)}, fn=fn, dynamic=SEQUENCES)
    wrong = Replace("mean", lambda x: x.sum(1) / 5)
    assert culprit(forward.apply(wrong, *TRAINING), device) == "Replace"


def test_a_pass_that_is_wrong_for_one_row_is_blamed():
    forward = sg.export(Toy(), rows(3), fn=scored(lambda m, x: m.a(x)[:, :1].squeeze(1)))
    assert culprit(forward.apply(Replace("squeeze", aten.squeeze.default))) == "Replace"


def test_an_index_beyond_the_shortened_feed_does_no_harm(device):
    def span_loss(m, x, end):
        return F.cross_entropy(m.a(x).sum(2), end)

    batch = {"x": torch.randn(3, 5, 4), "end": torch.full((3,), 4)}
    passes(sg.export(Toy(), batch, fn=span_loss, dynamic=SEQUENCES).apply(*TRAINING), device)
    assert torch.ones(2, device=device).sum() == 2


def test_a_loss_that_vanishes_for_one_row_raises_no_alarm():
    def contrast(m, x):
        scores = m.a(x) @ m.b(x).T + m.total[0]
        return (scores.logsumexp(1) - scores.diagonal()).mean()

    spelled = Replace("logsumexp", lambda x: (x * 0.1 * 10).exp().sum(1).log())
    passes(sg.export(Toy(), rows(3), fn=contrast).apply(spelled, *TRAINING))


def test_varied_offsets_stay_in_order():
    batch = {"y": torch.randn(3, 4), "ids": torch.arange(6), "offsets": torch.tensor([0, 2, 5])}

    def fn(m, y, ids, offsets):
        return F.mse_loss(m(ids, offsets), y)

    passes(sg.export(nn.EmbeddingBag(9, 4), batch, fn=fn).apply(*TRAINING))


def test_a_disturbed_probability_stays_one_at_most():
    model = Toy()
    model.total.fill_(1)
    fn = scored(lambda m, x: m.a(x) * torch.bernoulli(m.total))
    passes(sg.export(model, rows(3), fn=fn).apply(*TRAINING))


def test_a_model_that_reads_the_bits_of_floats():
    def truncated(m, x):
        return m.a((x.view(torch.int32) & -(2**16)).view(torch.float32))

    passes(sg.export(Toy(), rows(3), fn=scored(truncated)).apply(*TRAINING))


def test_an_empty_parameter_may_lose_its_gradient():
    model = Toy()
    model.registers = nn.Parameter(torch.zeros(4, 0))
    fn = scored(lambda m, x: torch.cat([m.a(x), x @ m.registers], 1))
    passes(sg.export(model, rows(3), fn=fn).apply(*TRAINING))


@dataclass(frozen=True)
class RandomRates(sg.Pass):
    defining = True

    def rewrite(self, draft):
        for name, gradient in draft.gradients.items():
            rates = draft.add_state(f"{name}@rates", torch.rand(draft.type_of(gradient).shape))
            draft.gradients[name] = draft.emit(torch.mul, gradient, rates)


@pytest.mark.parametrize(("function", "blamed"), [(torch.tanh, None), (torch.sin, "Replace")])
def test_a_defining_pass_may_draw_its_initial_state(function, blamed):
    forward = sg.export(Toy(), rows(3), fn=lambda m, x: m(x + x))
    forward = forward.apply(SplitAdd(), Replace("tanh", function))
    program = forward.apply(P.Backward(), RandomRates(), P.Sgd(0.1), P.FuseOptimizer())
    assert culprit(program) == blamed


def test_a_pass_is_replayed_with_the_options_that_it_had():
    given = Replace("tanh", torch.sin)
    program = sg.export(Toy(), rows(3)).apply(given, *TRAINING)
    given.function = torch.tanh
    assert culprit(program) == "Replace"


@pytest.mark.parametrize("rtol", [None, 1e-3])
def test_a_running_mean_that_should_be_zero_is_no_difference(rtol):
    """As in MobileNet's bottlenecks, whose inputs have a mean of zero until the biases move."""
    layers = nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.Conv2d(8, 16, 1, bias=False)
    model, feed = nn.Sequential(*layers, nn.BatchNorm2d(16)), {"x": torch.randn(4, 8, 9, 9) + 3}
    program = sg.export(model, feed, fn=scored(lambda m, x: m(x).sin()))
    report = sg.compare(program.apply(P.ChannelsLast(), P.Backward(), P.Sgd(0.0)), rtol=rtol)
    assert report.ok, report
