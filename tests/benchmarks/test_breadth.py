import dataclasses

import pytest
import torch

import stepgraph as sg
from benchmarks.breadth import architectures, table, trial
from stepgraph import passes as P

SAMPLE = [
    "transformers/qwen3",
    "diffusers/DiTTransformer2DModel",
    "timm/mlp_mixer",
    "torchvision/resnet",
    "transformers/t5",
]


@pytest.mark.quick(1)
@pytest.mark.parametrize("name", SAMPLE)
def test_a_sample_trains_with_eagers_gradients(name):
    row = trial.run({"name": name}, {"bf16": "lowered", "fp32": "lowered"})
    assert row["outcome"] == "trains", row.get("traceback") or row["message"]
    line = next(line for line in table.page([row]).splitlines() if name in line)
    assert "| trains | " in line and "%, lowered | " in line and " of " in line


@pytest.mark.slow
def test_every_library_lists_its_architectures():
    names = architectures.names()
    assert len(set(names)) == len(names) > 400 and set(SAMPLE) < set(names)


@dataclasses.dataclass(frozen=True)
class Distort(sg.Pass):
    name: str
    factor: float

    def rewrite(self, draft):
        gradient = draft.gradients[self.name]
        draft.gradients[self.name] = draft.emit(torch.mul, gradient, self.factor)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "planted"),
    [
        ("transformers/qwen3", Distort("model.layers.0.self_attn.k_norm.weight", 1.2)),
        ("transformers/qwen3", Distort("model.layers.0.mlp.up_proj.weight", 0.0)),
        ("torchvision/resnet", Distort("layer1.0.bn1.bias", 1.05)),  # bf16 alone would miss it
    ],
)
def test_one_wrong_gradient_is_noticed(monkeypatch, name, planted):
    def training(optimizer, precision):
        casts = [] if precision == "fp32" else [P.Amp(precision)]
        return [*casts, P.Backward(), planted, optimizer]

    monkeypatch.setattr(P, "training", training)
    row = trial.run({"name": name}, {"bf16": "reference", "fp32": "reference"})
    assert row["outcome"] == "wrong" and planted.name in row["message"]


@pytest.mark.slow
def test_shrinking_leaves_no_layer_idle():
    """This model zips its attentions with its residual blocks."""
    case = architectures.build("diffusers/AutoencoderKL", torch.device("cpu"))
    case.loss(case.model, **case.batch()).backward()
    assert any("attentions" in name for name, _ in case.model.named_parameters())
    assert all(parameter.grad is not None for parameter in case.model.parameters())
