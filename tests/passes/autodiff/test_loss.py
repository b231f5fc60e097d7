import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stepgraph as sg
from stepgraph import passes as P


def exported(model, x):
    return sg.export(model, {"x": x}, fn=lambda model, x: model(x))


@pytest.fixture(scope="module")
def linear():
    return exported(nn.Linear(4, 3), torch.randn(1, 4))


@pytest.mark.parametrize(
    ("model", "shape", "loss", "target", "eager"),
    [
        (
            lambda: nn.Linear(4, 3),
            (5, 4),
            P.Loss("cross_entropy", "output"),
            lambda: torch.tensor([0, 2, -100, 1, 1]),
            F.cross_entropy,
        ),
        (
            lambda: nn.Linear(4, 3),
            (5, 3, 4),
            P.Loss("cross_entropy", "output"),
            lambda: torch.randint(3, (5, 3)),
            lambda logits, label: F.cross_entropy(logits.transpose(1, 2), label),
        ),
        (
            lambda: nn.Conv2d(2, 3, 1),
            (5, 2, 3, 3),
            P.Loss("cross_entropy", "output", class_dim=1),
            lambda: torch.randint(3, (5, 3, 3)),
            F.cross_entropy,
        ),
        (
            lambda: nn.Linear(4, 3),
            (5, 4),
            P.Loss("mse", "output"),
            lambda: torch.randn(5, 3),
            F.mse_loss,
        ),
    ],
    ids=["rows", "tokens", "pixels", "mse"],
)
def test_loss_and_gradient_match_eager(model, shape, loss, target, eager):
    model, x, label = model(), torch.randn(shape), target()
    program = exported(model, x[:2]).apply(loss, P.Backward())
    found = sg.Executor(program, device="cpu").run(
        {"x": x, "label": label}, ["loss", "weight@GRAD"]
    )

    expected = eager(model(x), label)
    expected.backward()
    torch.testing.assert_close(found, {"loss": expected.detach(), "weight@GRAD": model.weight.grad})


def test_the_target_can_be_an_existing_feed():
    model, x = nn.Linear(4, 4), torch.randn(5, 4)
    program = exported(model, x).apply(P.Loss("mse", "output", target="x"))
    assert list(program.feeds) == ["x"]
    found = sg.Executor(program, device="cpu").run({"x": x})["loss"]
    torch.testing.assert_close(found, F.mse_loss(model(x), x).detach())


@pytest.mark.parametrize("kind", ["cross_entropy", "mse"])
def test_comparing_needs_no_data_even_from_an_example_of_one_row(linear, kind):
    program = linear.apply(P.Loss(kind, "output"), P.Backward(), P.Sgd(0.1), P.FuseOptimizer())
    assert sg.compare(program, device="cpu")


def test_half_precision_logits_get_an_fp32_loss():
    program = exported(nn.Linear(4, 3).bfloat16(), torch.randn(2, 4).bfloat16())
    assert program.apply(P.Loss("cross_entropy", "output")).outputs["loss"].dtype == torch.float32


@pytest.mark.parametrize(
    ("passes", "message"),
    [
        (lambda: [P.Loss("hinge", "output")], "'cross_entropy', 'mse'"),
        (lambda: [P.Loss("mse", "outptu")], "did you mean 'output'"),
        (lambda: [P.Loss("mse", "output", target="x")], "another name"),
        (lambda: [P.Loss("mse", "output", target="weight")], "another name"),
        (lambda: [P.Loss("cross_entropy", "output", class_dim=0)], "set class_dim"),
        (lambda: [P.Loss("cross_entropy", "output", class_dim=2)], "set class_dim"),
        (lambda: [P.Loss("mse", "output")] * 2, "keep only one"),
        (lambda: [P.Amp("fp16"), P.Loss("mse", "output")], "move Loss before Amp"),
    ],
)
def test_refusals(linear, passes, message):
    with pytest.raises(sg.StepgraphError, match=message):
        linear.apply(*passes())
