"""The "onnxruntime" back end, against the reference one."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from stepgraph._ir.sizes import Size
from stepgraph._ir.types import TensorType
from stepgraph._onnx.backend import operators_not_on
from stepgraph._onnx.exporter.graph import Graph
from tests.onnx.files import DEVICES, HAS_CUDA_PROVIDER, PROVIDERS, run, written
from tests.support.models import Mlp, mlp_batch

pytestmark = pytest.mark.filterwarnings("default:ONNX Runtime runs some nodes")
on_both = pytest.mark.parametrize("device", DEVICES)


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


@on_both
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


@pytest.mark.parametrize("device", DEVICES[1:])
def test_feeds_may_be_misaligned_and_still_in_flight_on_another_stream(device):
    program, batch = sg.export(Mlp(), mlp_batch()), mlp_batch(64)
    expected = sg.Executor(program, device="cpu").run(batch)
    exe = sg.Executor(program, device=device, backend="onnxruntime")
    exe.run(mlp_batch(64))
    given = {name: x.to(device) for name, x in batch.items()}
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        feed = {n: x.new_zeros(x.numel() + 1)[1:].view_as(x) for n, x in given.items()}
        torch.cuda._sleep(200_000_000)
        for name, x in feed.items():
            x.copy_(given[name])
        torch.testing.assert_close(exe.run(feed), expected, check_device=False)


@pytest.mark.parametrize("device", DEVICES[1:])
def test_a_node_that_only_the_cpu_can_run_is_announced(device):
    feed = {"x": torch.rand(4, 3)}
    program = sg.export(nn.Identity(), feed, fn=lambda m, x: x.atanh() + x.asin())
    with pytest.warns(RuntimeWarning, match="on the CPU, not on the GPU: .*A(sin|tanh)"):
        found = sg.Executor(program, device=device, backend="onnxruntime").run(feed)
    expected = sg.Executor(program, device="cpu").run(feed)
    torch.testing.assert_close(found, expected, check_device=False)


@pytest.mark.gpu
@pytest.mark.skipif(HAS_CUDA_PROVIDER, reason="needs an ONNX Runtime without a CUDA provider")
def test_asked_for_cuda_it_does_not_fall_back():
    with pytest.raises(sg.StepgraphError, match=r"no CUDA provider(.|\n)*onnxruntime-gpu"):
        sg.Executor(sg.export(Mlp(), mlp_batch()), device="cuda", backend="onnxruntime")


@on_both
def test_compare_judges_it_and_names_the_provider(device):
    program = sg.export(Mlp(), mlp_batch()).apply(*P.training(P.AdamW(1e-2), precision="fp32"))
    report = sg.compare(program, device=device, backend="onnxruntime")
    print(report)
    assert report.ok
    assert PROVIDERS[device] in str(report)


def test_nodes_on_another_provider_are_found():
    exe = sg.Executor(sg.export(Mlp(), mlp_batch()), device="cpu", backend="onnxruntime")
    exe.run(mlp_batch())
    ((own,),) = exe._backend._sessions.values()
    assert "LayerNormalization" in operators_not_on(own._session, PROVIDERS["cuda"])
    assert operators_not_on(own._session, PROVIDERS["cpu"]) == []


def test_only_arithmetic_on_sizes_may_run_on_the_cpu_unannounced():
    g = Graph()
    x = g.input("x", TensorType(torch.float32, (Size("batch"),)))
    rows = g.term(Size("batch"), torch.float32) * 2
    data = [x * rows, g("RandomUniformLike", rows)]
    assert g.nodes_on_sizes() == {node.outputs[0] for node in g.nodes} - {t.name for t in data}


@on_both
def test_a_failed_run_changes_nothing_and_one_row_is_not_kept_for_more(device):
    program = sg.export(Mlp(), mlp_batch()).apply(P.Backward(), P.Sgd(0.1))
    ours = sg.Executor(program, device=device, backend="onnxruntime")
    reference = sg.Executor(program, device="cpu", backend="reference")
    for rows, label in ((1, 7), (5, -1)):
        batch = mlp_batch(rows)
        with pytest.raises(sg.StepgraphError, match="out of range in cross_entropy"):
            ours.run(batch | {"label": torch.full([rows], label)})
        torch.testing.assert_close(ours.run(batch), reference.run(batch), check_device=False)
    torch.testing.assert_close(dict(ours.scope), dict(reference.scope), check_device=False)


LOOKUPS = {
    "embedding": lambda x, i: F.embedding(i, x),
    "index_select": lambda x, i: x.index_select(0, i),
    "gather": lambda x, i: x[:, 0].gather(0, i),
    "scatter": lambda x, i: x[:, 0].scatter(0, i, 1.0),
    "index": lambda x, i: x[i],
}


@on_both
@pytest.mark.parametrize("name", LOOKUPS)
def test_an_index_is_refused_where_torch_refuses_it(tmp_path, name, device):
    model = nn.Embedding(4, 3)
    program = sg.export(model, {"i": torch.arange(2)}, fn=lambda m, i: LOOKUPS[name](m.weight, i))
    exe = sg.Executor(program, device=device, backend="onnxruntime")
    opened = written(program, tmp_path / "m.onnx")
    for index in (-5, -4, -1, 0, 3, 4):
        feed = {"i": torch.tensor([1, index])}
        try:
            expected = {"output": LOOKUPS[name](model.weight.detach(), feed["i"])}
        except (IndexError, RuntimeError):
            with pytest.raises(sg.StepgraphError, match="out of range"):
                exe.run(feed)
            with pytest.raises(Exception, match="ONNXRuntimeError"):
                run(opened, feed)
        else:
            torch.testing.assert_close(exe.run(feed), expected, check_device=False)
            torch.testing.assert_close(run(opened, feed), expected)


@on_both
def test_dropout_draws_anew_and_follows_the_seed(device):
    feed = {"input": torch.ones(50, 200)}
    program = sg.export(nn.Dropout(0.25), feed)

    def masks(seed):
        torch.manual_seed(seed)
        exe = sg.Executor(program, device=device, backend="onnxruntime")
        return torch.stack([exe.run(feed)["output"] for _ in range(2)])

    first = masks(0)
    assert first.unique().tolist() == pytest.approx([0, 4 / 3])
    assert (first == 0).float().mean().item() == pytest.approx(0.25, abs=0.02)
    assert not torch.equal(first[0], first[1])
    assert torch.equal(first, masks(0))
    assert not torch.equal(first, masks(1))


@on_both
def test_a_resume_draws_the_same_masks_and_noise(tmp_path, device):
    def loss(model, x):
        return F.dropout(model(x) + torch.randn_like(x), 0.5).square().mean()

    def losses(exe):
        return [exe.run({"x": torch.ones(rows, 4)})["loss"].item() for rows in (3, 5)]

    forward = sg.export(nn.Linear(4, 4), {"x": torch.ones(3, 4)}, fn=loss)
    program = forward.apply(P.Backward(), P.Sgd(0.1))
    unbroken, resumed = (sg.Executor(program, device=device, backend="onnxruntime") for _ in "12")
    losses(unbroken)
    unbroken.save(tmp_path)
    expected = losses(unbroken)
    resumed.load(tmp_path)
    assert losses(resumed) == expected


class Maxima(nn.Module):
    """What ONNX leaves open for NaN."""

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(6, 3, 2, batch_first=True)
        self.gru, self.rnn = nn.GRU(6, 3, bidirectional=True), nn.RNN(6, 3, nonlinearity="relu")

    def forward(self, x):
        index, (y, (h, c)) = torch.arange(6).expand_as(x) // 2, self.lstm(x[:, 0])
        return {
            "max_pool1d": F.max_pool1d(x[:, 0], 2),
            "max_pool2d": F.max_pool2d(x, 3, 2, 1),
            "indices": F.max_pool2d(x, 2, return_indices=True)[1],
            "max_pool3d": F.max_pool3d(x[:, None], 2),
            "scattered": torch.zeros_like(x).scatter_reduce(3, index, x, "amax"),
            "scattered_into": x.scatter_reduce(3, index, torch.ones_like(x), "amin"),
            "lstm": y,
            "lstm_states": h + c,
            "gru": self.gru(x[:, 0].transpose(0, 1))[0],
            "rnn": self.rnn(x[:, 0].transpose(0, 1))[0],
        }


@pytest.mark.slow
@on_both
def test_nan_goes_where_it_goes_in_eager(device):
    model, x = Maxima().eval(), torch.randn(3, 2, 6, 6)
    exe = sg.Executor(sg.export(model, {"x": x}), device=device, backend="onnxruntime")
    x[0, 0, 0, 1] = x[0, 1, 3, 3] = x[1, 0, 4, 0] = torch.nan
    found = {name: value.cpu() for name, value in exe.run({"x": x}).items()}
    torch.testing.assert_close(found, model(x), equal_nan=True, rtol=1e-4, atol=1e-5)


def test_a_missing_kernel_is_a_clear_error():
    feed = {"input": torch.ones(2, 3)}
    program = sg.export(nn.Linear(3, 2), feed).apply(P.Amp("bf16"))
    with pytest.raises(sg.StepgraphError, match="ONNX Runtime cannot run this program on the CPU"):
        sg.Executor(program, device="cpu", backend="onnxruntime").run(feed)
