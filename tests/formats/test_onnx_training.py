"""Whole training steps as ONNX files, run by stock ONNX Runtime against the reference back end."""

import functools
import time

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from tests.support.models import Mlp, mlp_batch
from tests.support.onnx import run, train, written


def assert_same_training(program, batches, path, **tolerance):
    runs, state = train(written(program, path), batches)
    exe = sg.Executor(program, device="cpu", backend="reference")
    before = dict(exe.scope)
    for batch, outputs in zip(batches, runs, strict=True):
        torch.testing.assert_close(
            outputs["loss"], exe.run(batch)["loss"], equal_nan=True, **tolerance
        )
    state.pop("@merged_runs", None)
    for name in set(exe.scope) - set(state):  # the file leaves out only what never changes
        assert torch.equal(exe.scope[name], before[name]), name
    torch.testing.assert_close(state, {n: exe.scope[n] for n in state}, equal_nan=True, **tolerance)
    return state


OPTIMIZERS = {
    "lamb": P.Lamb(1e-2, no_decay=["*.bias"], always_adapt=False),
    "adamw": P.AdamW(1e-2, groups=[{"params": ["last.*"], "lr_scale": 0.5}]),
    "sgd": P.Sgd(0.1, momentum=0.9, nesterov=True, weight_decay=0.01),
}


@pytest.mark.parametrize("fused", [False, True], ids=["unfused", "fused"])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_merge_clip_loss_scale_and_skip(tmp_path, optimizer, fused):
    program = sg.export(Mlp(), mlp_batch()).apply(
        P.Backward(),
        P.LossScale(growth_interval=2),
        P.GradientMerge(3),
        P.AllReduce(),
        P.ClipByGlobalNorm(0.5),
        OPTIMIZERS[optimizer],
        *([P.FuseOptimizer()] if fused else []),
    )
    batches = [mlp_batch(rows) for rows in (6, 1, 3, 2, 6, 9, 4, 4, 1, 5, 5, 5, 7)]
    batches[4]["x"][0, 0] = torch.nan
    state = assert_same_training(program, batches, tmp_path / "step.onnx")
    assert state["@step"] == 3
    assert state["last.weight@merged"].any()


def test_fp16_with_recomputation(tmp_path):
    forward = sg.export(Mlp(), mlp_batch())
    early = (P.Amp("fp16", level="O2"), P.Backward(), P.Recompute(modules=["first", "norm"]))
    program = forward.apply(*early, P.LossScale(init=256.0), P.Sgd(0.1), P.FuseOptimizer())
    batches = [mlp_batch(rows) for rows in (6, 1, 3)]
    state = assert_same_training(program, batches, tmp_path / "step.onnx", rtol=5e-3, atol=5e-4)
    assert (state["@step"], state["first.weight"].dtype) == (3, torch.float32)


def test_fused_dropout_draws_a_new_mask_each_run(tmp_path):
    def step(model, x):
        y = F.layer_norm(x + F.dropout(x @ model.weight.T + model.bias, 0.25), [64])
        return (y * torch.arange(64.0)).sum()

    batch = {"x": torch.randn(1, 64)}
    program = sg.export(nn.Linear(64, 64), batch, fn=step).apply(P.FuseNorm(), P.Backward())
    assert program.op_counts()["dropout_mask"] == 1
    opened = written(program, tmp_path / "step.onnx")
    dropped = torch.stack([run(opened, batch)["bias@GRAD"] == 0 for _ in range(50)])
    assert dropped.float().mean().item() == pytest.approx(0.25, abs=0.04)
    assert len(dropped.unique(dim=0)) == 50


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


slow = functools.partial(pytest.param, marks=pytest.mark.slow)
MODELS = {
    "small-resnet": small_resnet,
    "bert": lambda: language_model("bert", 1),
    "gpt2": lambda: language_model("gpt2", 1),
    "bert-4-layers": lambda: language_model("bert", 4),
    "gpt2-4-layers": lambda: language_model("gpt2", 4),
}


@pytest.mark.parametrize(
    "name",
    [
        "small-resnet",
        "bert",
        "gpt2",
        slow("bert-4-layers"),
        slow("gpt2-4-layers"),
    ],
)
def test_ten_steps_match_in_every_state_tensor(tmp_path, name):
    forward, batches = MODELS[name]()
    optimizer = P.Sgd(1e-3, momentum=0.9) if "resnet" in name else P.AdamW(1e-3, eps=1e-6)
    program = forward.apply(*P.training(optimizer, precision="fp32", max_norm=1.0))
    start = time.process_time()
    state = assert_same_training(program, batches, tmp_path / "step.onnx", rtol=1e-4, atol=1e-5)
    print(
        f"FIGURE {name}: {len(state)} state tensors, {time.process_time() - start:.0f} CPU seconds"
    )
    assert state["@step"] == 10


@pytest.mark.slow
def test_ten_steps_of_resnet18(tmp_path):
    """Among a million ReLUs, rounding flips a few on each run, and those move whole gradients.

    So the yardstick for each tensor is how far the reference back end itself lies from float64.
    """
    model = pytest.importorskip("torchvision.models").resnet18(num_classes=10)
    recipe = P.training(P.Sgd(1e-3, momentum=0.9), precision="fp32", max_norm=1.0)
    program = sg.export(model, images(8, 64), fn=classify).apply(*recipe)
    batches = [images(8 + run % 3, 64) for run in range(10)]
    _, state = train(written(program, tmp_path / "step.onnx"), batches)

    exe = sg.Executor(program, device="cpu", backend="reference")
    optimizer = torch.optim.SGD(model.double().parameters(), 1e-3, momentum=0.9)
    for batch in batches:
        exe.run(batch)
        optimizer.zero_grad()
        classify(model, batch["image"].double(), batch["label"]).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    exact = model.state_dict() | {"@grad_norm": norm}
    exact |= {f"{n}@m": optimizer.state[p]["momentum_buffer"] for n, p in model.named_parameters()}

    assert set(state) == set(exe.scope) - {"@lr"}
    distances = {}
    for name, found in state.items():
        if not found.is_floating_point():
            assert torch.equal(found, exe.scope[name]), name
            continue
        pairs = ((found, exe.scope[name]), (exe.scope[name], exact[name]))
        distances[name] = [((a - b).norm() / exact[name].norm()).item() for a, b in pairs]
    apart, rounding = torch.tensor(list(distances.values())).amax(0).tolist()
    print(
        f"FIGURE resnet18: {len(state)} state tensors, at worst {apart:.1e} from the reference, "
        f"which is at worst {rounding:.1e} from float64"
    )
    assert {n: d for n, d in distances.items() if d[0] > 4 * d[1] + 1e-5} == {}
