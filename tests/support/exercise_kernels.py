"""Launches kernels for compute-sanitizer to watch: see `make sanitize`."""

import itertools

import torch

from stepgraph import passes as P
from stepgraph._ir.context import Context
from stepgraph._ops.attention import packed_attention
from stepgraph._ops.cross_entropy.hopper import _Classifier
from stepgraph._ops.kernels import DTYPE_CODES, address, extension, matrix_of, stream
from stepgraph._ops.linear.cuda import _join
from stepgraph._ops.mlp import hopper as mlp
from tests.support.displace import Misalign
from tests.support.moe import ROUTERS, around_experts
from tests.support.updates import fed_program, random_like, run_updates

CHUNK = 8192  # kChunk in csrc/optim/optimizer.h
SIZES = (0, 1, 3, 127, CHUNK, 2 * CHUNK + 5)
MORE_THAN_ONE_LAUNCH_CARRIES = 449  # see AddressBatch in csrc/optim/segments.cu


def beyond_lambs_slots():
    """An element count that LAMB cannot keep on the chip, so that it takes a second pass."""
    gpu = torch.cuda.get_device_properties()
    return gpu.multi_processor_count * (gpu.max_threads_per_multi_processor // 256) * CHUNK + 5


def exercise(title, sizes, dtype, *passes, runs=2):
    tensors = {f"p{index}": torch.randn(size).to(dtype) for index, size in enumerate(sizes)}
    program = fed_program(tensors, *passes, P.FuseOptimizer())
    gradients = [random_like(tensors) for _ in range(runs)]
    exe = run_updates(program, gradients, "cuda")
    assert exe.scope["@step"] > 0, title
    print(f"ran: {title}", flush=True)


def exercise_moe(dtype):
    """Blocks of tokens that are not full, rows that move whole or singly, drops and idle rows."""
    cases = (32, 4, 32, 16, 2), (301, 35, 1043, 14, 3), (1, 9, 144, 4, 2), (17_001, 3, 8, 6000, 1)
    for (tokens, experts, width, capacity, k), router in itertools.product(cases, ROUTERS):
        x = torch.randn(tokens, width, device="cuda").to(dtype).requires_grad_()
        logits = torch.randn(tokens, experts, device="cuda", requires_grad=True)
        y, loss, _ = around_experts(
            router, x, logits, capacity, k=k, renormalize="after", aux="all"
        )
        (y.float().sum() + loss).backward()
        assert x.grad.isfinite().all() and logits.grad.isfinite().all()
    print(f"ran: a mixture of experts in {dtype}", flush=True)


def exercise_attention(dtype):
    """Tiles that are not full, in the short kernel and the long ones, with and without a mask."""
    context = Context(torch.device("cuda"))
    for length, width, key_heads in (5, 8, 2), (100, 64, 2), (330, 40, 1), (330, 128, 2):
        for mask in None, torch.rand(2, 1, 1, length, device="cuda") < 0.8:
            x = torch.randn(2, length, (2 + 2 * key_heads) * width, device="cuda").to(dtype)
            leaves = x.requires_grad_(), torch.zeros_like(x[0, 0], requires_grad=True)
            y = packed_attention(context, *leaves, 2, key_heads, mask, 0.1, mask is None, None)
            assert all(g.isfinite().all() for g in torch.autograd.grad(y.sum(), leaves))
    print(f"ran: attention in {dtype}", flush=True)


def exercise_around_cublas(dtype):
    """The kernels of split_linear and linear_cross_entropy, without their calls of cuBLAS."""
    _join([torch.randn(2001, width, device="cuda").to(dtype) for width in (264, 64, 8, 512)], True)
    logits = torch.randn(9, 30528, device="cuda").to(dtype)
    targets, losses = torch.arange(-1, 8, device="cuda"), torch.empty(9, device="cuda")
    addresses = map(address, (logits, targets, losses))
    options = 30522, -1, 0.1, 1.0, stream(logits.device)
    extension().cross_entropy(DTYPE_CODES[dtype], *addresses, matrix_of(logits), *options)
    assert losses.isfinite().all()
    print(f"ran: a join and a loss in {dtype}", flush=True)


def exercise_matmuls():
    """Ragged tiles, more than one for a block; ignored rows, and a shift that is too low.

    It goes around the ops, whose cuBLAS calls abort racecheck.
    """

    def random(*shape):
        return torch.randn(shape, device="cuda").bfloat16()

    x, weight, bias = random(1100, 200), random(2056, 200), random(2056)
    for laid_out in weight, weight.t().contiguous().t():
        _, slopes = mlp._activated(x, laid_out, bias, "gelu", None, True)
        assert all(y.isfinite().all() for y in mlp._times_slopes(x, laid_out, slopes, False, True))
    for gate in 0, 1:
        _, slopes = mlp._activated(x, weight[:1920], bias[:1920], "silu", gate, True)
        found = mlp._times_slopes(x, weight[:960], slopes, True, True)
        assert all(y.isfinite().all() for y in found)
    leaves = [tensor.requires_grad_() for tensor in (x[:300], weight[:1001], bias[:1001])]
    target = torch.randint(1001, (300,)).where(torch.rand(300) < 0.5, -100).cuda()
    losses = _Classifier.apply(*leaves, target, -100)
    assert all(g.isfinite().all() for g in torch.autograd.grad(losses.sum(), leaves))
    print("ran: matmuls", flush=True)


def main():
    clip, lamb = P.ClipByGlobalNorm(1.0), P.Lamb(0.1, no_decay=["p2"], always_adapt=False)
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        exercise(f"LAMB in {dtype}", SIZES, dtype, clip, lamb)
        exercise_moe(dtype)
        exercise_around_cublas(dtype)
    exercise_attention(torch.bfloat16)
    if extension().has_hopper():
        exercise_matmuls()
    exercise("Adam", SIZES, torch.float32, P.Adam(0.1))
    exercise("AdamW", SIZES, torch.bfloat16, P.AdamW(0.1))
    exercise("SGD", SIZES, torch.float32, P.Sgd(0.1))
    exercise("SGD with momentum", SIZES, torch.float16, P.Sgd(0.1, momentum=0.9))
    exercise("a norm and a merge", SIZES, torch.float16, clip, P.GradientMerge(2), lamb)
    exercise("misaligned gradients", SIZES, torch.float32, Misalign(1, torch.float16), lamb)
    exercise("many tensors", [3] * MORE_THAN_ONE_LAUNCH_CARRIES, torch.float32, lamb, runs=1)
    exercise("second pass", [beyond_lambs_slots()], torch.float16, P.Lamb(0.1), runs=1)
    torch.cuda.synchronize()


if __name__ == "__main__":
    main()
