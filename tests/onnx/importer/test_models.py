"""Real files: they import, match ONNX Runtime, halve in fp16, fine-tune, and go back to ONNX."""

import pytest
import torch

import stepgraph as sg
from stepgraph import passes as P
from tests.onnx.files import run, run_program, session, written


def assert_matches_the_runtime(program, path, feeds):
    opened, worst = session(path), 0.0
    for feed in feeds:
        found, expected = run_program(program, feed), run(opened, feed)
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=2e-5)
        worst = max(worst, *((found[name] - expected[name]).abs().max().item() for name in found))
    return worst


def assert_halves(program, path, half_path, feed):
    opened = written(program.apply(P.Amp("fp16", level="O2")), half_path)
    share = half_path.stat().st_size / sum(
        p.stat().st_size for p in path.parent.glob(f"{path.name}*")
    )
    assert share < 0.55
    report = sg.compare(sg.from_onnx(half_path), baseline=program, rtol=1e-2, device="cpu")
    assert report.ok, report
    for name, expected in run_program(program, feed).items():
        assert (run(opened, feed)[name] - expected).norm() < 1e-2 * expected.norm()
    return share


def assert_fine_tunes(program, loss, feed, target, path):
    step = program.apply(loss, *P.training(P.AdamW(1e-4), precision="fp32"))
    exe = sg.Executor(step, device="cpu")
    before = exe.state_dict()
    losses = [exe.run(feed | {"label": target})["loss"].item() for _ in range(3)]
    assert losses[2] < losses[0]
    assert all(not torch.equal(exe.scope[name], before[name]) for name in program.parameters)
    tuned = program.with_state(exe.state_dict())
    sg.to_onnx(tuned, path)
    assert_matches_the_runtime(tuned, path, [feed])


@pytest.mark.slow
def test_minilm(tmp_path, request):
    hub = pytest.importorskip("huggingface_hub")
    folder = request.config.cache.mkdir("all-MiniLM-L6-v2")
    path = folder / "onnx/model.onnx"
    try:
        if not path.exists():
            hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", local_dir=folder)
    except Exception as error:
        pytest.skip(f"Xenova/all-MiniLM-L6-v2 cannot be downloaded: {type(error).__name__}")

    def batch(rows, length):
        ids, mask = torch.randint(1000, 20000, (rows, length)), torch.ones(rows, length).long()
        mask[0, length // 2 + 1 :] = 0
        return {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids % 2}

    program = sg.from_onnx(path)
    assert len(program.parameters) == 101
    assert str(program.outputs["last_hidden_state"]) == "f32[batch_size,sequence_length,384]"
    worst = assert_matches_the_runtime(program, path, [batch(1, 1), batch(3, 7), batch(2, 40)])
    share = assert_halves(program, path, tmp_path / "half.onnx", batch(2, 9))
    print(f"FIGURE MiniLM: within {worst:.1e} of ONNX Runtime; fp16 is {share:.1%} of the size")
    loss, target = P.Loss("mse", "last_hidden_state"), torch.zeros(2, 8, 384)
    assert_fine_tunes(program, loss, batch(2, 8), target, tmp_path / "tuned.onnx")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("exporter", "blocks"),
    [
        ("torchscript", 1),
        pytest.param("torchscript", 2, marks=pytest.mark.slow),
        pytest.param("dynamo", 2, marks=pytest.mark.slow),
        pytest.param("dynamo-optimized", 2, marks=pytest.mark.slow),
    ],
)
def test_torchvision_resnet(tmp_path, exporter, blocks):
    """With two blocks a stage, it is ResNet-18."""
    resnet = pytest.importorskip("torchvision.models.resnet")
    model = resnet.ResNet(resnet.BasicBlock, [blocks] * 4, num_classes=10)
    model(torch.randn(4, 3, 64, 64))  # gives the batch norms statistics of their own
    if exporter == "torchscript":
        how = {"dynamo": False, "dynamic_axes": {"image": {0: "batch"}}}
    else:
        pytest.importorskip("onnxscript")
        how = {"dynamo": True, "dynamic_shapes": ({0: "batch"},), "optimize": exporter != "dynamo"}
    path, names = tmp_path / "resnet.onnx", {"input_names": ["image"], "output_names": ["logits"]}
    torch.onnx.export(
        model.eval(), (torch.randn(2, 3, 32, 32),), path, verbose=False, **names, **how
    )
    feeds = [{"image": torch.randn(rows, 3, 32, 32)} for rows in (1, 3)]

    program = sg.from_onnx(path)
    if exporter == "dynamo":
        assert program.parameters.keys() == dict(model.named_parameters()).keys()
    assert_matches_the_runtime(program, path, feeds)
    assert_halves(program, path, tmp_path / "half.onnx", feeds[0])
    loss, target = P.Loss("cross_entropy", "logits"), torch.tensor([1, 5, 7])
    assert_fine_tunes(program, loss, feeds[1], target, tmp_path / "tuned.onnx")
