"""An optimizer leaves a layer alone, count and all, after draws that gave it no gradient."""

import copy
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim

import stepgraph as sg
from stepgraph import passes as P


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))


def layer_drop(model, x):
    x = model.layers[0](x)
    for layer in model.layers[1:]:
        if torch.rand(()) > 0.6:
            x = x + layer(x).tanh()
    return x.square().mean()


def one_of_three(model, x):
    """FuseLinears merges these layers, since they read the same tensor."""
    drawn = torch.rand(())
    return model.layers[0 if drawn < 0.3 else 1 if drawn > 0.7 else 2](x).square().mean()


class Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value, extra):
        return value.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, gradient.new_ones(())


def with_a_loss_of_its_own(model, x):
    x = model.layers[0](x)
    if torch.rand(()) > 0.4:
        x = x + Attach.apply(y := model.layers[1](x), y.square().mean())
    return x.square().mean()


class Momentum(sg.Optimizer):
    state = ("m",)

    def update(self, parameter, gradient, m, lr):
        m = 0.9 * m + gradient
        return parameter - lr * m, m


ADAM = P.AdamW(0.05, weight_decay=0.3), lambda p: optim.AdamW(p, 0.05, weight_decay=0.3)
OWN = Momentum(0.05), lambda p: optim.SGD(p, 0.05, momentum=0.9)
BATCH = {"x": torch.arange(12.0).reshape(3, 4).cos()}


def follow(run, model, optimizer, fn, merge=1):
    """Gives `run` and the eager model the same draws."""
    for seed in range(10):
        torch.manual_seed(seed)
        run(BATCH)
        torch.manual_seed(seed)
        (fn(model, **BATCH) / merge).backward()
        if (seed + 1) % merge == 0:
            optimizer.step()
            optimizer.zero_grad()


@pytest.mark.quick(2)
@pytest.mark.parametrize(
    ("fn", "optimizers", "merge", "fused"),
    [
        (layer_drop, ADAM, 1, True),
        (with_a_loss_of_its_own, OWN, 1, True),
        (one_of_three, OWN, 2, True),
        (layer_drop, ADAM, 2, False),
        (one_of_three, ADAM, 2, True),
    ],
)
def test_the_weights_follow_eager(fn, optimizers, merge, fused):
    model, (ours, stock) = Stack(), optimizers
    passes = P.training(ours, precision="fp32", merge_steps=merge)
    program = sg.export(model, BATCH, fn=fn).apply(*(passes if fused else passes[:-1]))
    assert bool(program._body.buffers) == fused
    exe = sg.Executor(program, device="cpu")
    follow(exe.run, model, stock(model.parameters()), fn, merge)
    torch.testing.assert_close(exe.state_dict(), model.state_dict())


def test_a_train_step_keeps_each_parameters_count():
    twin = copy.deepcopy(model := Stack())
    ours, stock = (ADAM[1](each.parameters()) for each in (model, twin))
    follow(sg.TrainStep(model, ours, fn=layer_drop, precision="fp32"), twin, stock, layer_drop)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    torch.testing.assert_close(ours.state_dict()["state"], stock.state_dict()["state"])


@dataclass(frozen=True)
class Penalty(sg.Pass):
    defining = True

    def rewrite(self, draft):
        loss, weight = draft.outputs["loss"], draft.read("layers.1.weight")
        draft.outputs["loss"] = draft.emit(lambda loss, w: loss + w.square().sum(), loss, weight)


def test_a_penalty_that_a_pass_adds_trains_a_dropped_layer():
    def penalized(model, x):
        return layer_drop(model, x) + model.layers[1].weight.square().sum()

    model = Stack()
    program = sg.export(model, BATCH, fn=layer_drop).apply(Penalty(), P.Backward(), ADAM[0])
    exe = sg.Executor(program, device="cpu")
    follow(exe.run, model, ADAM[1](model.parameters()), penalized)
    torch.testing.assert_close(exe.state_dict(), model.state_dict())


def rarely(model, x):
    for layer in model.layers[1:]:
        x = x + layer(x).tanh() if torch.rand(()) > 0.75 else x
    return model.layers[0](x).square().mean()


def beside_eager(sharded, device="cpu"):
    """Each rank draws for itself. Eager follows the layers that this rank's gradients show."""
    model = Stack()
    passes = P.training(ADAM[0], precision="fp32", shard_parameters=sharded)
    forward = sg.export(model, BATCH, fn=rarely, check=False)
    exe, stock = sg.Executor(forward.apply(*passes), device=device), ADAM[1](model.parameters())
    for _ in range(10):
        found = exe.run(BATCH, [f"{name}@GRAD" for name, _ in model.named_parameters()])
        for parameter, gradient in zip(model.parameters(), found.values(), strict=True):
            if exe.data_size > 1:
                dist.all_reduce(gradient)
            parameter.grad = gradient.cpu() / exe.data_size if gradient.any() else None
        stock.step()
    torch.testing.assert_close(exe.state_dict(), model.state_dict(), check_device=False)
    assert exe.scope["@steps"][0] == stock.state[model.layers[1].bias]["step"] < 10


@pytest.mark.gpu
def test_the_kernels_leave_a_dropped_layer_alone():
    beside_eager(False, "cuda")


@pytest.mark.slow
@pytest.mark.parametrize("sharded", [False, True])
def test_a_layer_trains_if_any_rank_has_kept_it(on_ranks, sharded):
    on_ranks(2, beside_eager, sharded)
