"""The "onnxruntime" back end, against the reference one."""

import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from stepgraph._runtime.onnx.backend import operators_not_on
from tests.support.models import Mlp, mlp_batch
from tests.support.onnx import session, train, written

CUDA = "CUDAExecutionProvider"
has_cuda_provider = CUDA in onnxruntime.get_available_providers()
needs_cuda_provider = pytest.mark.skipif(
    not has_cuda_provider, reason="needs the CUDA provider of onnxruntime-gpu"
)


def convolutional():
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3, 2, bias=False),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(36, 3),
    )

    def batch(rows):
        return {"x": torch.randn(rows, 3, 8, 8), "label": torch.randint(3, (rows,))}

    forward = sg.export(model, batch(4), fn=lambda m, x, label: F.cross_entropy(m(x), label))
    recipe = P.training(P.Lamb(1e-2), precision="fp32", merge_steps=2, max_norm=1.0)
    return forward.apply(*recipe), [batch(rows) for rows in (4, 2, 5, 3, 4)]


@pytest.mark.filterwarnings("ignore:ONNX Runtime runs some nodes")
@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, needs_cuda_provider])]
)
def test_merges_flushes_and_follows_the_scope(device):
    program, batches = convolutional()
    ours = sg.Executor(program, device=device, backend="onnxruntime")
    reference = sg.Executor(program, device="cpu", backend="reference")
    close = {"check_device": False, "rtol": 1e-4, "atol": 1e-5}
    for index, batch in enumerate(batches):
        ours.scope["@lr"] = reference.scope["@lr"] = 1e-2 / (1 + index)
        fetch = ["loss", "4.bias@GRAD", "@grad_norm"]
        torch.testing.assert_close(ours.run(batch, fetch), reference.run(batch, fetch), **close)
    ours.flush()
    reference.flush()
    assert ours.scope["@step"] == 3
    assert ours.scope["4.weight"].device.type == device
    torch.testing.assert_close(dict(ours.scope), dict(reference.scope), **close)


@pytest.mark.gpu
@needs_cuda_provider
def test_a_step_file_runs_on_the_cuda_provider(tmp_path):
    program, batches = convolutional()
    _, expected = train(written(program, tmp_path / "step.onnx"), batches * 2)
    onnxruntime.preload_dlls()
    opened = session(tmp_path / "step.onnx", [(CUDA, {"use_tf32": 0}), "CPUExecutionProvider"])
    assert opened.get_providers()[0] == CUDA
    torch.testing.assert_close(train(opened, batches * 2)[1], expected, rtol=1e-4, atol=1e-5)


@pytest.mark.gpu
@pytest.mark.skipif(has_cuda_provider, reason="needs an ONNX Runtime without a CUDA provider")
def test_asked_for_cuda_it_does_not_fall_back():
    with pytest.raises(sg.StepgraphError, match=r"no CUDA provider(.|\n)*onnxruntime-gpu"):
        sg.Executor(sg.export(Mlp(), mlp_batch()), device="cuda", backend="onnxruntime")


def test_compare_judges_it_and_names_the_provider():
    program = sg.export(Mlp(), mlp_batch()).apply(*P.training(P.AdamW(1e-2), precision="fp32"))
    report = sg.compare(program, device="cpu", backend="onnxruntime")
    assert report.ok, report
    assert "CPUExecutionProvider" in str(report)


def test_nodes_on_another_provider_are_found():
    exe = sg.Executor(sg.export(Mlp(), mlp_batch()), device="cpu", backend="onnxruntime")
    exe.run(mlp_batch())
    ((own,),) = exe._backend._sessions.values()
    assert "LayerNormalization" in operators_not_on(own._session, CUDA)
    assert operators_not_on(own._session, "CPUExecutionProvider") == []


def test_a_failed_run_changes_nothing_and_one_row_is_not_kept_for_more():
    program = sg.export(Mlp(), mlp_batch()).apply(P.Backward(), P.Sgd(0.1))
    ours, reference = (
        sg.Executor(program, device="cpu", backend=b) for b in ("onnxruntime", "reference")
    )
    for rows in (1, 5):
        batch = mlp_batch(rows)
        with pytest.raises(sg.StepgraphError, match="check the values in the feeds"):
            ours.run(batch | {"label": batch["label"] + 7})
        torch.testing.assert_close(ours.run(batch), reference.run(batch))
    torch.testing.assert_close(dict(ours.scope), dict(reference.scope))


def test_dropout_draws_anew_and_follows_the_seed():
    feed = {"input": torch.ones(50, 200)}
    program = sg.export(nn.Dropout(0.25), feed)

    def masks(seed):
        torch.manual_seed(seed)
        exe = sg.Executor(program, device="cpu", backend="onnxruntime")
        return torch.stack([exe.run(feed)["output"] for _ in range(2)])

    first = masks(0)
    assert first.unique().tolist() == pytest.approx([0, 4 / 3])
    assert (first == 0).float().mean().item() == pytest.approx(0.25, abs=0.02)
    assert not torch.equal(first[0], first[1])
    assert torch.equal(first, masks(0))
    assert not torch.equal(first, masks(1))


def test_a_missing_kernel_is_a_clear_error():
    feed = {"input": torch.ones(2, 3)}
    program = sg.export(nn.Linear(3, 2), feed).apply(P.Amp("bf16"))
    with pytest.raises(sg.StepgraphError, match="ONNX Runtime cannot run this program on the CPU"):
        sg.Executor(program, device="cpu", backend="onnxruntime").run(feed)
