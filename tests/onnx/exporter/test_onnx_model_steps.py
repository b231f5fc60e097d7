"""Ten steps of real architectures in stock ONNX Runtime, against the reference back end."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from tests.onnx.files import DEVICES, train, written


def assert_same_state(state, exe, title):
    """Each element is held to its tensor's scale: a fixed atol would let any second moment pass."""
    expected = {name: exe.scope[name].double() for name in state}
    assert state["@step"] == 10
    largest = {}
    for name in state:
        kind = name.partition("@")[2]
        largest[kind] = max(largest.get(kind, 0), expected[name].abs().max().item())
    distances = {}
    for name, found in state.items():
        if not found.is_floating_point():
            assert torch.equal(found, exe.scope[name]), name
            continue
        # A gradient that is zero but for rounding, as a key bias has, gives no scale of its own.
        scale = max(expected[name].abs().max().item(), 1e-3 * largest[name.partition("@")[2]])
        distances[name] = (found - expected[name]).abs().max().item() / scale
    worst = max(distances, key=distances.get)
    print(f"FIGURE {title}: {len(state)} state tensors, at worst {distances[worst]:.1e} in {worst}")
    assert {name: d for name, d in distances.items() if not d < 2e-4} == {}


def training(forward, optimizer):
    return forward.apply(*P.training(optimizer, precision="fp32", max_norm=1.0))


def images(rows, side):
    return {"image": torch.randn(rows, 3, side, side), "label": torch.randint(10, (rows,))}


def classify(model, image, label):
    return F.cross_entropy(model(image), label)


def small_resnet():
    block = pytest.importorskip("torchvision.models.resnet").BasicBlock
    shortcut = nn.Sequential(nn.Conv2d(4, 8, 1, 2, bias=False), nn.BatchNorm2d(8))
    stem = (nn.Conv2d(3, 4, 7, 2, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU())
    head = (nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 10))
    model = nn.Sequential(*stem, nn.MaxPool2d(3, 2, 1), block(4, 8, 2, shortcut), *head)
    forward = sg.export(model, images(8, 32), fn=classify)
    return forward, [images(8 + run % 3, 32) for run in range(10)]


def language_model(kind, layers):
    transformers = pytest.importorskip("transformers")
    if kind == "bert":
        config = transformers.BertConfig(
            vocab_size=50, hidden_size=16, num_hidden_layers=layers, num_attention_heads=2,
            intermediate_size=32, max_position_embeddings=32, hidden_dropout_prob=0,
            attention_probs_dropout_prob=0,
        )  # fmt: skip
        model = transformers.BertForMaskedLM(config)
    else:
        config = transformers.GPT2Config(
            vocab_size=50, n_embd=16, n_layer=layers, n_head=2, n_positions=32, use_cache=False,
            resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, bos_token_id=0, eos_token_id=0,
        )  # fmt: skip
        model = transformers.GPT2LMHeadModel(config)

    def batch(rows=3, length=9):
        ids, mask = torch.randint(50, (rows, length)), torch.ones(rows, length, dtype=torch.int64)
        mask[0, -2:] = 0
        return {
            "input_ids": ids,
            "attention_mask": mask,
            "labels": ids.masked_fill(mask == 0, -100),
        }

    forward = sg.export(model.train(), batch(), dynamic={"input_ids": ["batch", "seq"]})
    return forward, [batch(1 + run % 4, 5 + run) for run in range(10)]


MODELS = {
    "small-resnet": small_resnet,
    "bert": lambda: language_model("bert", 1),
}
DEEPER = {
    "bert-4-layers": lambda: language_model("bert", 4),
    "gpt2-4-layers": lambda: language_model("gpt2", 4),
}


@pytest.mark.quick(0)
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "name", [*MODELS, *(pytest.param(name, marks=pytest.mark.slow) for name in DEEPER)]
)
def test_ten_steps_match_in_every_state_tensor(tmp_path, name, device):
    forward, batches = (MODELS | DEEPER)[name]()
    optimizer = P.Sgd(1e-2, momentum=0.9) if "resnet" in name else P.AdamW(1e-3, eps=1e-6)
    program = training(forward, optimizer)
    runs, state = train(written(program, tmp_path / "step.onnx", device), batches)

    exe = sg.Executor(program, device="cpu", backend="reference")
    before = dict(exe.scope)
    losses = [exe.run(batch)["loss"] for batch in batches]
    assert_same_state(state, exe, f"{name} on {device}")
    torch.testing.assert_close([outputs["loss"] for outputs in runs], losses)
    for left_out in set(exe.scope) - set(state):  # only what never changes
        assert torch.equal(exe.scope[left_out], before[left_out]), left_out


class Kink(nn.Module):
    """A ReLU or ResNet's max pool that reports the branch it takes, or takes a given one."""

    def __init__(self, pools, log):
        super().__init__()
        self.pools, self.log = pools, log

    def forward(self, x):
        own, branch = (
            F.max_pool2d(x, 3, 2, 1, return_indices=True) if self.pools else (x.relu(), x > 0)
        )
        name = f"branch{len(self.log['results'])}"
        if name not in self.log["given"]:
            self.log["results"][name] = branch
            return own
        given = self.log["given"][name]
        y = x.flatten(2).gather(2, given.flatten(2)).view_as(own) if self.pools else x * given
        self.log["results"][name] = (y - own).detach().abs().max()
        return y


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_ten_steps_of_resnet18(tmp_path, device):
    """Of a million ReLUs, rounding flips a few in each run, and one flip moves a gradient by 1e-3.

    So the file, which is the plain ResNet-18, also tells its branches. The reference takes those,
    and checks that they differ from its own only where rounding decides.
    """
    model, log = pytest.importorskip("torchvision.models").resnet18(num_classes=10), {}
    model.maxpool = Kink(True, log)
    for module in [module for module in model.modules() if hasattr(module, "relu")]:
        module.relu = Kink(False, log)

    def step(model, image, label, **given):
        log.update(given=given, results={})
        return {"loss": classify(model, image, label), **log["results"]}

    def program(example):
        return training(sg.export(model, example, fn=step), P.Sgd(1e-2, momentum=0.9))

    batches = [images(8 + run % 3, 64) for run in range(10)]
    runs, state = train(written(program(batches[0]), tmp_path / "step.onnx", device), batches)

    branches = [name for name in runs[0] if name.startswith("branch")]
    assert len(branches) == 18
    feeds = [b | {n: found[n] for n in branches} for b, found in zip(batches, runs, strict=True)]
    exe = sg.Executor(program(feeds[0]), device="cpu", backend="reference")
    results = [exe.run(feed, ["loss", *branches]) for feed in feeds]
    flips = [found[name].item() for found in results for name in branches if found[name]]
    print(
        f"FIGURE resnet18: {len(flips)} layers with a flip, by at most {max(flips, default=0):.1e}"
    )
    assert_same_state(state, exe, f"resnet18 on {device}")
    assert set(state) == set(exe.scope) - {"@lr"}
    assert max(flips, default=0) < 1e-4
    torch.testing.assert_close([found["loss"] for found in runs], [r["loss"] for r in results])
