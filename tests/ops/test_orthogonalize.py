"""The kernel takes another way than torch's Muon, so it is held to float64 on hard spectra."""

import pytest
import torch
import torch.nn.functional as F

from stepgraph._ir.context import Context
from stepgraph._ops.kernels import TRITON_KERNEL
from stepgraph.ops import orthogonalize

MUON = (3.4445, -4.775, 2.0315), 5, 1e-7


def with_singular_values(values, rows, columns):
    u, v = (torch.linalg.qr(torch.randn(size, len(values)))[0] for size in (rows, columns))
    return u * values @ v.T


MATRICES = {
    "random": torch.randn,
    "falling": lambda *shape: with_singular_values(torch.arange(1.0, 257) ** -1, *shape),
    "falling fast": lambda *shape: with_singular_values(torch.arange(1.0, 257) ** -2, *shape),
    "rank 1": lambda *shape: with_singular_values(torch.ones(1), *shape),
    "rank 8": lambda *shape: with_singular_values(torch.ones(8), *shape),
    "uneven rows": lambda *shape: torch.randn(shape) * (3 * torch.randn(shape[0], 1)).exp(),
    "constant": torch.ones,
    "one element": lambda rows, columns: F.pad(torch.ones(1, 1), (0, columns - 1, 0, rows - 1)),
    "tiny": lambda *shape: 1e-11 * torch.randn(shape),
    "huge": lambda *shape: 1e12 * torch.randn(shape),
    "zero": torch.zeros,
}


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape", [(256, 1024), (256, 384), (1001, 300), (512, 512), (2048, 8192)], ids=str
)
def test_the_kernel_is_as_near_to_float64_as_torchs_iteration(shape):
    for name, make in MATRICES.items():
        with torch.device("cuda"):
            x = make(*shape).bfloat16()
        context, exact = Context(x.device), orthogonalize(x.double(), *MUON)
        error = (orthogonalize.run(context, x, *MUON) - exact).norm()
        assert context.kernels["orthogonalize"] == TRITON_KERNEL
        assert error <= max((orthogonalize(x, *MUON) - exact).norm(), 0.04 * exact.norm()), name


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(16, 64), (64, 256), (300, 100)], ids=str)
def test_no_matrix_of_rank_1_makes_it_diverge(shape):
    x = torch.randn(256, shape[0], 1, device="cuda") @ torch.randn(256, 1, shape[1], device="cuda")
    found = orthogonalize.run(Context(x.device), x.bfloat16(), *MUON).double()
    assert (found - orthogonalize(x.bfloat16().double(), *MUON)).norm(dim=(1, 2)).max() < 0.2
