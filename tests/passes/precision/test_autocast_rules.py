"""Amp's O1 against CUDA's torch.autocast: its registrations, and what it does to each op."""

import functools
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from stepgraph.passes._precision import autocast_rules as rules
from tests.passes.precision.autocast import DTYPES, differences_from_autocast, dtypes_of

# Kernels that only autocast's composite ops reach, and the one op that it refuses to run.
NEVER_EXPORTED = {"_cudnn_rnn", "_thnn_fused_gru_cell", "_thnn_fused_lstm_cell"}
NEVER_EXPORTED |= {"cudnn_convolution", "cudnn_convolution_transpose"}


def autocast_policies():
    """The dispatcher says which ops are registered, and the header that torch ships says how."""
    registered = torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCUDA")
    header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text()
    policies = {}
    for policy, text in re.findall(r"#define AT_FORALL_(\w+)\(_\)((?:.*\\\n)*.*)", header):
        policies |= dict.fromkeys(re.findall(r"_\((?:ADD_NS\()?(\w+)", text), policy)
    ours = (name for name in registered if name.startswith("aten::"))  # not torchvision's
    names = {name.removeprefix("aten::").partition(".")[0] for name in ours}
    return {name: policies.get(name, "FP32") for name in names - NEVER_EXPORTED}


def test_the_lists_hold_every_op_that_autocast_registers():
    policies = autocast_policies()
    assert len(policies) > 90
    for name, policy in policies.items():
        full = name in rules.FULL or rules.lacks_half_kernel(name)
        listed = "LOWER_PRECISION_FP" if name in rules.HALF else "FP32" if full else "PROMOTE"
        assert listed == (policy if policy in ("LOWER_PRECISION_FP", "PROMOTE") else "FP32"), name


def test_the_lists_name_only_real_ops():
    names = (rules.HALF | rules.FULL | rules.REDUCTIONS | rules.NORMS) - {"cross_entropy"}
    assert [name for name in names if not hasattr(torch.ops.aten, name)] == []
    assert not rules.HALF & rules.FULL


INDEX = torch.tensor([1, 0, 3, 2])
# `h` is in half precision under autocast and `f` is not. Both are [4, 4].
CALLS = [
    lambda h, f: (f @ f, torch.addmm(f, h, f), torch.einsum("ij,jk", f, h), torch.mv(f, f[0])),
    lambda h, f: (F.conv1d(f, f[..., None]), F.prelu(f, f[0]), torch.bmm(f[None], h[None])),
    lambda h, f: F.scaled_dot_product_attention(f[None, None], h[None, None], f[None, None], f),
    lambda h, f: (h.exp(), h.log(), h.square(), h**3, h.rsqrt(), 1 / h, h.arccos(), F.softplus(h)),
    lambda h, f: (h.sum(), h.sum(0), h.cumsum(0), h.prod(), h.norm(), h.sum_to_size(1, 4)),
    lambda h, f: (h.mean(), h.var(), h.amax(0), h.max(0).values, h.sort().values, h.logsumexp(0)),
    lambda h, f: (h.softmax(0), h.log_softmax(0), torch.special.softmax(h, 0), F.softmin(h, 0)),
    lambda h, f: (F.layer_norm(h, [4], f[0]), F.group_norm(h, 2), F.normalize(h)),
    lambda h, f: F.batch_norm(h, None, None, f[0], f[1], training=True),
    lambda h, f: (F.cross_entropy(h, INDEX), F.mse_loss(h, f), F.pairwise_distance(h, h)),
    lambda h, f: (F.binary_cross_entropy_with_logits(h, h), F.cosine_similarity(h, h)),
    lambda h, f: (h.relu(), F.gelu(h), h.tanh(), h.sigmoid(), h.sqrt(), F.silu(h), F.dropout(h)),
    lambda h, f: (h + f, h * h, h * 0.5, h * f[0, 0], h / f.sum(), torch.where(f > 0, h, f)),
    lambda h, f: (torch.cat([h, f]), torch.stack([h, h]), h.t(), h[INDEX], h.chunk(2)[1]),
    lambda h, f: (torch.addcmul(h, h, f[0, 0]), torch.atan2(h, f), torch.dot(h[0], f[0])),
    lambda h, f: (h.index_put((INDEX,), f), h.scatter_add(0, INDEX.expand(4, 4), f)),
    lambda h, f: (torch.tensordot(h, f), torch.tensordot(f, f), torch.outer(h[0], h[1])),
    lambda h, f: (F.interpolate(h[None], scale_factor=2), F.max_pool1d(h, 2), F.pad(h, [1, 1])),
    lambda h, f: (F.embedding(INDEX, f), torch.zeros_like(h), h.masked_fill(f > 0, -torch.inf)),
]


class Calls(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        f = x.sum(0)
        results = (call(self.linear(f), f) for call in CALLS)
        flat = [y for found in results for y in (found if isinstance(found, tuple) else [found])]
        return {f"y{index}": y for index, y in enumerate(flat)}


@functools.cache
def exported_calls():
    return sg.export(Calls(), {"x": torch.rand(2, 4, 4)})


@pytest.mark.quick(1)
@pytest.mark.parametrize("dtype", DTYPES)
def test_each_op_has_autocasts_dtype(dtype, device):
    forward = exported_calls()
    program = forward.apply(P.Amp(dtype))
    assert differences_from_autocast(forward, program, DTYPES[dtype], fake=device == "cpu") == []
    assert program.outputs == forward.outputs
    results = sg.Executor(program, device=device, backend="reference").run(
        {"x": torch.rand(2, 4, 4)}
    )
    assert {name: y.dtype for name, y in results.items()} == dict.fromkeys(results, torch.float32)


@pytest.mark.parametrize("dtype", DTYPES)
def test_ops_without_half_kernels_run_in_fp32(dtype, device):
    def step(model, x):
        h = model(x)
        inverse = torch.linalg.inv(h.t() @ h + torch.eye(3))
        return torch.fft.rfft(h).abs().mean() + inverse.mean() + torch.special.erfcx(h).mean()

    model, batch = nn.Linear(4, 3), {"x": torch.randn(5, 4)}
    program = sg.export(model, batch, fn=step).apply(P.Amp(dtype), P.Backward())
    assert dtypes_of(program, "fft_rfft") == [torch.float32]
    found = sg.Executor(program, device=device, backend="reference").run(batch)["loss"]
    torch.testing.assert_close(found.cpu(), step(model, **batch), rtol=2e-2, atol=0)
