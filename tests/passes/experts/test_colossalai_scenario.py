"""ColossalAI's test of mixed precision, against torch.autocast and GradScaler.

ResNet-18 and a small MLP, with activation checkpointing, fp16 O1, a loss scale of 1280, and one
step of Adam at 1e-3.
"""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import stepgraph as sg
from stepgraph import passes as P
from stepgraph._ir.nodes import info, is_computation, tensor_type, value_type
from tests.passes.precision.autocast import differences_from_autocast

MODELS = ["mlp", "resnet18"]


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


class WideNorm(nn.LayerNorm):
    """CUDA's autocast widens a layer norm's input, and the CPU's does not."""

    def forward(self, x):
        return super().forward(x if x.is_cuda else x.float())


def step(model, x, label):
    logits = model(x)
    # CUDA's autocast would round the log-probabilities to fp16, which Amp does not.
    return {"loss": F.cross_entropy(logits.float(), label), "logits": logits}


@functools.cache
def exported(name):
    torch.manual_seed(0)
    if name == "mlp":
        layers = Checkpointed(nn.Linear(4, 8), WideNorm(8), nn.Linear(8, 4), WideNorm(4))
        model, x = nn.Sequential(nn.Embedding(20, 4), layers), torch.randint(20, (16,))
    else:
        model = pytest.importorskip("torchvision").models.resnet18(num_classes=10)
        for layer in ("layer1", "layer2", "layer3", "layer4"):
            setattr(model, layer, Checkpointed(*getattr(model, layer)))
        x = torch.randn(8, 3, 32, 32)
    batch = {"x": x, "label": torch.randint(4, (len(x),))}
    forward = sg.export(model, batch, fn=step)
    return model, batch, forward, forward.apply(P.Amp("fp16"), P.Backward(), P.Recompute())


@functools.cache
def training(name, dynamic):
    scale = P.LossScale(init=1280, dynamic=dynamic)
    return exported(name)[-1].apply(scale, P.Adam(1e-3), P.FuseOptimizer())


def stepgraph_step(name, dynamic, device):
    program = training(name, dynamic)
    exe = sg.Executor(program, device=device, backend="reference")
    gradients = [f"{parameter}@GRAD" for parameter in program.parameters]
    found = exe.run(exported(name)[1], ["loss", "logits", "@skipped", *gradients])
    assert not found.pop("@skipped")
    return found | {parameter: exe.scope[parameter] for parameter in program.parameters}


def torch_step(name, device):
    model, batch = copy.deepcopy(exported(name)[0]).to(device), exported(name)[1]
    optimizer, scaler = torch.optim.Adam(model.parameters(), 1e-3), torch.GradScaler(device, 1280)
    with torch.autocast(device, torch.float16):
        outputs = step(model, **{feed: tensor.to(device) for feed, tensor in batch.items()})
    scaler.scale(outputs["loss"]).backward()
    scaler.step(optimizer)
    parameters = dict(model.named_parameters())
    gradients = {f"{name}@GRAD": parameter.grad for name, parameter in parameters.items()}
    return {name: t.detach().float() for name, t in (outputs | gradients | parameters).items()}


@pytest.mark.quick(0)
@pytest.mark.parametrize("name", MODELS)
def test_a_step_equals_autocast_with_gradscaler(name, device):
    assert "regions run again" in exported(name)[-1].history[-1]
    # Adam's first step is 1e-3 times the gradient's sign, so both sides must round alike: with
    # cuDNN, eager would take another batch norm kernel, and convolutions sum in no fixed order.
    with torch.backends.cudnn.flags(enabled=False):
        expected = torch_step(name, device)
        static, dynamic = (stepgraph_step(name, dynamic, device) for dynamic in (False, True))
    torch.testing.assert_close(static, expected, rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(dynamic, static, rtol=0, atol=1e-6)
    for parameter, initial in exported(name)[0].named_parameters():
        update = expected[parameter].cpu() - initial
        assert (static[parameter] - expected[parameter]).norm().cpu() <= 1e-2 * update.norm()


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_every_op_has_autocasts_dtype(name, device):
    _, _, forward, program = exported(name)
    assert differences_from_autocast(forward, program, torch.float16, fake=device == "cpu") == []


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODELS)
def test_every_layer_gives_the_dtype_that_it_gives_in_the_eager_model(name):
    model, batch, forward, _ = exported(name)
    model, expected, found = copy.deepcopy(model).cuda(), {}, {}
    for path, layer in model.named_modules():
        if not list(layer.children()):
            layer.register_forward_hook(lambda _, x, y, path=path: expected.update({path: y.dtype}))
    with torch.autocast("cuda", torch.float16):
        model(batch["x"].cuda())
    for node in filter(is_computation, forward.apply(P.Amp("fp16"))._body.graph.nodes):
        several = isinstance(value_type(node), tuple)
        result = value_type(node)[0] if several else tensor_type(node)
        if result.dtype.is_floating_point and info(node).module in expected:
            found[info(node).module] = result.dtype
    assert found == expected


@pytest.mark.quick(0)
@pytest.mark.parametrize("name", ["mlp", pytest.param("resnet18", marks=pytest.mark.slow)])
def test_the_compiled_back_end_passes_the_comparison(name, device):
    report = sg.compare(training(name, True), device=device, backend="compiled")
    assert report.ok, report
