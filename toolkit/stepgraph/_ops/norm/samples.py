"""Sample inputs of the fused norm."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from stepgraph._ir.dispatch import KERNEL
from stepgraph._ops.dropout import unpack_mask
from stepgraph._ops.kernels import TRITON_KERNEL
from stepgraph._ops.samples import Sample, randn, samples

from . import add_norm, modulated_norm


def _stock(
    residual: Tensor,
    x: Tensor | None,
    bias: Tensor | None,
    mask: Tensor | None,
    weight: Tensor | None,
    shift: Tensor | None,
    eps: float,
    rms: bool,
    dtypes: list[torch.dtype],
) -> list[Tensor]:
    total = residual
    if x is not None:
        branch = x if bias is None else x + bias
        total = total + (branch if mask is None else branch * unpack_mask(mask) / 0.75)
    y = (F.rms_norm if rms else F.layer_norm)(total, total.shape[-1:], weight, eps=eps)
    return [total, *[y if shift is None else y + shift] * len(dtypes)]


@samples(add_norm, reference=_stock, served_by=KERNEL)
def _with_everything(dtype: torch.dtype, large: bool) -> Iterator[Sample]:
    rows, dtypes = (3, 1001 if large else 5), list(dict.fromkeys([dtype, torch.float32]))
    for width, rms in itertools.product((8, 96, 264, 768, 6144), (False, True)):
        branch = randn(dtype, *rows, width), randn(dtype, width)
        bits = torch.randint(256, (2, *rows, width // 8), dtype=torch.uint8)
        mask, keep_scale = bits[0] | bits[1], torch.tensor(1 / 0.75)
        operands = torch.randn(*rows, width) + 3, *branch, mask, keep_scale, *torch.randn(2, width)
        yield Sample(*operands, eps=1e-3, rms=rms, dtypes=dtypes).frozen(keep_scale)


@samples(add_norm, reference=_stock, served_by=KERNEL)
def _in_one_dtype_without_parameters(dtype: torch.dtype) -> Iterator[Sample]:
    for x in None, randn(dtype, 40, 7).t():
        yield Sample(randn(dtype, 40, 7).t(), x, *[None] * 5, eps=1e-5, rms=False, dtypes=[dtype])


@samples(add_norm, reference=_stock, served_by=KERNEL)
def _as_in_a_decoder(dtype: torch.dtype, large: bool) -> Iterator[Sample]:
    shape = 1001 if large else 3, 6144 if dtype.itemsize > 2 else 8192
    for carried in dict.fromkeys([dtype, torch.float32]):
        operands = randn(carried, *shape), randn(dtype, *shape), *[None] * 3, torch.randn(shape[1])
        yield Sample(*operands, None, eps=1e-5, rms=True, dtypes=[dtype])


def _stock_modulated(
    residual: Tensor,
    x: Tensor | None,
    bias: Tensor | None,
    gate: Tensor | None,
    weight: Tensor | None,
    shift: Tensor | None,
    branch_eps: float | None,
    eps: float | None,
    rms: bool,
) -> list[Tensor]:
    total, width = residual, residual.shape[-1:]
    if x is not None:
        x = x if bias is None else x + bias
        x = x if branch_eps is None else F.rms_norm(x, width, eps=branch_eps)
        total = total + (x if gate is None else gate * x)
    y = total if eps is None else (F.rms_norm if rms else F.layer_norm)(total, width, eps=eps)
    y = y if weight is None else y * weight
    return [total, y if shift is None else y + shift]


@samples(modulated_norm, reference=_stock_modulated, served_by=TRITON_KERNEL)
def _gates_and_modulations(dtype: torch.dtype, large: bool) -> Iterator[Sample]:
    # The vectors are the bias, gate, weight and shift: of each column, of each sample, or absent.
    for width, vectors, branch_eps, eps, rms, carried in [
        (1152, "-cc-", 1e-2, 1e-3, True, torch.float32),
        (77, "csss", None, 1e-3, False, torch.float32),
        (40, "cscs", 1e-2, 1e-3, False, dtype),
        (8192 if large else 16, "-c--", 1e-2, None, True, torch.float32),
        (768, "--ss", None, 1e-3, False, dtype),
    ]:
        shape = 3, 401 if large else 7, width
        of_samples = iter(randn(dtype, 3, 1, 4 * width).chunk(4, 2))
        given = [{"c": torch.randn(width), "s": next(of_samples)}.get(kind) for kind in vectors]
        residual, x = (
            randn(carried, *shape) + 3,
            None if vectors[1] == "-" else randn(dtype, *shape),
        )
        options = {"branch_eps": branch_eps, "eps": eps, "rms": rms, "carried": carried}
        yield Sample(residual, x, *given, **options, dtype=dtype)
    yield Sample(residual[:, :0], None, *given, **options, dtype=dtype)
