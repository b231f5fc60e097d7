"""What samples cannot show: targets out of range, the range of fp16, and CUDA graphs."""

import pytest
import torch
import torch.nn.functional as F

from stepgraph._ir.context import Context
from stepgraph._ops.cross_entropy import linear_cross_entropy
from stepgraph._ops.cross_entropy.samples import head
from stepgraph._ops.kernels import HOPPER_KERNEL, without_hopper


def losses(x, weight, bias, target, reduction="none", by=""):
    context = Context(x.device)
    options = {"reduction": reduction, "ignore_index": -100, "label_smoothing": 0.0}
    found = linear_cross_entropy.run(context, x, weight, bias, target, **options)
    assert context.kernels["linear_cross_entropy"].startswith(by)
    assert x.is_cpu or "plain torch" not in context.kernels["linear_cross_entropy"]
    return found


def gpu_head(*sizes, dtype=torch.bfloat16):
    return [x.cuda() for x in head(dtype, *sizes)]


@pytest.fixture
def at_any_size(monkeypatch):
    if reason := without_hopper():
        pytest.skip(reason)
    monkeypatch.setattr("stepgraph._ops.cross_entropy.hopper.FEWEST_CLASSES", 0)
    monkeypatch.setattr("stepgraph._ops.cross_entropy.hopper.FEWEST_LOGITS", 0)


def test_a_batch_with_every_row_ignored_has_a_zero_gradient(device):
    x, weight = (torch.randn(rows, 8, device=device, requires_grad=True) for rows in (3, 10))
    losses(x, weight, None, torch.full((3,), -100, device=device), "mean").backward()
    assert not x.grad.any() and not weight.grad.any()


@pytest.mark.gpu
@pytest.mark.parametrize("loss_scale", [1.0, 2.0**15])
def test_the_fp16_head_keeps_the_small_gradients_of_a_mean_over_many_rows(loss_scale):
    x, weight = (torch.randn(n, 64, device="cuda").half() / 32 for n in (2**16, 8))
    target = (x @ weight.T).argmax(1)
    exact = weight.double().requires_grad_()
    (loss_scale * F.cross_entropy(x.double() @ exact.T, target)).backward()
    (loss_scale * losses(x, weight.requires_grad_(), None, target, "mean")).backward()
    assert (weight.grad - exact.grad).norm() < 2e-3 * exact.grad.norm()


@pytest.mark.gpu
def test_a_target_out_of_range_gives_nan_rather_than_a_wrong_number():
    x, weight, _, _ = gpu_head(3, 10, 8, dtype=torch.float32)
    found = losses(x, weight, None, torch.tensor([1, 10, -1]).cuda())
    assert found.isnan().tolist() == [False, True, True]


@pytest.mark.gpu
def test_our_matmul_with_targets_that_cannot_be_hit(at_any_size):
    x, weight, bias, _ = gpu_head(5, 5003, 8)
    bias[7] = -torch.inf
    found = losses(x, weight, bias, torch.tensor([1, 5003, -1, 2**32, 7]).cuda(), by=HOPPER_KERNEL)
    assert found.isnan().tolist() == [False, True, True, True, False] and found[4] == torch.inf


@pytest.mark.gpu
def test_one_cuda_graph_serves_any_number_of_counted_rows(at_any_size):
    x, weight, bias, target = gpu_head(900, 5003, 72)
    weight.requires_grad_()

    def run():
        loss = losses(x, weight, bias, target, "mean", by=HOPPER_KERNEL)
        return torch.autograd.grad(loss, weight)[0]

    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = run()
    for counted in (1, 0.01, 0, 0.5):
        target.copy_(gpu_head(900, 5003, 72, counted)[3])
        graph.replay()
        assert torch.equal(found, run()) and found.any() == bool(counted)
