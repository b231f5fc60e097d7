"""The fused updates against float64: the CUDA kernels on a GPU, their definition on a CPU."""

import pytest
import torch

import stepgraph as sg
from stepgraph import passes as P
from tests.ops.optim.displace import ColumnMajor, Misalign
from tests.ops.optim.programs import (
    CHUNK,
    MORE_THAN_ONE_LAUNCH_CARRIES,
    beyond_lambs_slots,
)
from tests.support.updates import (
    as_feed,
    assert_near_float64,
    assert_same_bits,
    fed_program,
    global_norm,
    in_float64,
    random_like,
    run_updates,
    state_of,
)

ODD_SIZES = (1, 2, 3, 5, 63, 65, 1021, CHUNK - 1, CHUNK, CHUNK + 1, 3 * CHUNK + 7)
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
VARIED = {
    "weight_decay": 0.1,
    "no_decay": ["p1"],
    "groups": [{"params": ["p0", "p2"], "lr_scale": 0.5, "weight_decay": 0.3}],
}
RULES = {
    "lamb": P.Lamb(0.05, **VARIED),
    "lamb-not-always-adapting": P.Lamb(0.05, always_adapt=False, **VARIED),
    "adam": P.Adam(0.05, **VARIED),
    "adamw": P.AdamW(0.05, **VARIED),
    "sgd": P.Sgd(0.05, **VARIED),
    "sgd-momentum": P.Sgd(0.05, momentum=0.9, **VARIED),
    "sgd-nesterov": P.Sgd(0.05, momentum=0.9, nesterov=True, **VARIED),
}


def tensors_of(shapes, dtype=torch.float32):
    return {f"p{index}": torch.randn(shape).to(dtype) for index, shape in enumerate(shapes)}


def check(tensors, passes, device, *, rounded_to=None, scales=(1.0, 0.01, 0.5, 0.02)):
    """Runs whose norms lie on both sides of the clips here, which are all at 10."""
    runs = [random_like(tensors, scale) for scale in scales]
    if rounded_to:
        runs = [{name: g.to(rounded_to).float() for name, g in run.items()} for run in runs]
    exe = run_updates(fed_program(tensors, *passes, P.FuseOptimizer()), runs, device)
    assert_near_float64(exe.scope, in_float64(tensors, passes, runs), tensors)
    return exe, runs


@pytest.mark.quick(5)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rule", RULES)
def test_odd_sizes(rule, dtype, device):
    tensors = tensors_of(ODD_SIZES, DTYPES[dtype])
    exe, runs = check(tensors, [P.ClipByGlobalNorm(10.0), RULES[rule]], device)
    assert exe.scope["@grad_norm"].item() == pytest.approx(global_norm(runs[-1]).item(), rel=1e-6)


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("rule", ["lamb", "adamw"])
def test_the_half_copies_are_the_rounded_masters(rule, dtype, device):
    tensors = tensors_of(ODD_SIZES, DTYPES[dtype])
    exe, _ = check(tensors, [RULES[rule]], device)
    copies = [name for name in exe._storage.tensors if name.startswith("p") and "16" in name]
    assert len(copies) == len(tensors)
    for copy in copies:
        master = exe.scope[copy.partition("@")[0]]
        assert torch.equal(exe._storage.tensors[copy], master.to(DTYPES[dtype]))


def test_mixed_dtypes_share_one_norm(device):
    dtypes = list(DTYPES.values())
    tensors = {f"p{i}": torch.randn(size).to(dtypes[i % 3]) for i, size in enumerate(ODD_SIZES)}
    check(tensors, [P.ClipByGlobalNorm(10.0), RULES["lamb"]], device)


@pytest.mark.quick(8)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("offset", [1, 2, 4])
@pytest.mark.parametrize("merge", [1, 2])
def test_misaligned_gradients_between_nans(merge, offset, dtype, device):
    passes = [Misalign(offset, DTYPES[dtype]), P.ClipByGlobalNorm(10.0), P.GradientMerge(merge)]
    tensors = tensors_of((1, 7, CHUNK, CHUNK + 3))
    check(tensors, [*passes, RULES["lamb"]], device, rounded_to=DTYPES[dtype])


def test_gradients_that_are_not_contiguous(device):
    check(tensors_of([(3, 5), (129, 67), (1, 9)]), [ColumnMajor(), RULES["lamb"]], device)


@pytest.mark.gpu
def test_more_tensors_than_one_launch_has_addresses_for():
    sizes = [1 + index % 7 for index in range(MORE_THAN_ONE_LAUNCH_CARRIES + 1)]
    check(tensors_of(sizes), [RULES["lamb"]], "cuda", scales=(1.0, 0.1))


def test_padding_stays_zero(device):
    tensors = tensors_of(ODD_SIZES, torch.float16)
    exe, _ = check(tensors, [P.GradientMerge(3), RULES["lamb"]], device)
    storage, buffers = exe._storage, exe.program._body.buffers
    assert len(buffers) == 5  # masters, m, v, copies, merged gradients
    for name, buffer in buffers.items():
        in_members = sum(storage.tensors[member].count_nonzero() for member in buffer.members)
        assert storage.tensors[name].count_nonzero() == in_members > 0


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_tensors_around_the_size_that_lamb_keeps_on_the_chip(dtype):
    # Whatever the occupancy, some of these wait on the chip for their norm and some do not fit.
    most = beyond_lambs_slots()
    tensors = tensors_of([most, 5, most // 8, most * 5 // 8 - 3, most * 6 // 8 - 3], DTYPES[dtype])
    check(tensors, [P.ClipByGlobalNorm(10.0), RULES["lamb"]], "cuda", scales=(1.0, 1e-3))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["reference", "compiled"])
def test_reruns_give_the_same_bits(backend):
    tensors = tensors_of([beyond_lambs_slots(), 3, 100 * CHUNK + 1, 300 * CHUNK], torch.float16)
    program = fed_program(tensors, P.ClipByGlobalNorm(1.0), RULES["lamb"], P.FuseOptimizer())
    runs = [{n: g.cuda() for n, g in random_like(tensors).items()}] * 4
    first = state_of(run_updates(program, runs, "cuda", backend))
    assert first["@step"] == 4
    for _ in range(3):
        assert_same_bits(state_of(run_updates(program, runs, "cuda", backend)), first)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["reference", "compiled"])
def test_an_update_never_waits_for_the_host(backend):
    tensors = tensors_of(ODD_SIZES, torch.float16)
    passes = [P.LossScale(), P.ClipByGlobalNorm(1.0), RULES["lamb"], P.FuseOptimizer()]
    exe = sg.Executor(fed_program(tensors, *passes), device="cuda", backend=backend)
    feed = as_feed({name: g.cuda() for name, g in random_like(tensors).items()})
    for _ in range(4):
        exe.run(feed)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for step in range(16):
            exe.scope["@lr"] = 0.01 / (1 + step)
            exe.run(feed)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert exe.scope["@step"] == 20
