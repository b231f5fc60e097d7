"""However a batch is cut over ranks, the update is that of one rank on the whole batch."""

from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import stepgraph as sg
from stepgraph import passes as P
from tests.support.distributed import (
    SMALL_BUCKETS,
    Average,
    assert_identical,
    aten,
    batch,
    error_of,
    forward,
    lasting,
    net,
    program,
    rank,
    state,
    train,
)
from tests.support.models import export_holder

CLOSE = {"rtol": 1e-4, "atol": 1e-6}
FUSIONS = {
    "unfused": (),
    "sharded": (P.FuseOptimizer(bucket_mb=SMALL_BUCKETS),),
    "replicated": (P.FuseOptimizer(shard=False, bucket_mb=SMALL_BUCKETS),),
    "groups of 1": (P.FuseOptimizer(group_size=1),),
    "groups of 8": (P.FuseOptimizer(group_size=8),),
}


def with_torch(ranks):
    model = net()
    wrapped = DistributedDataParallel(model) if ranks > 1 else model
    optimizer = torch.optim.AdamW(model.parameters(), 0.02, eps=1e-3)
    for step in range(4):
        optimizer.zero_grad()
        wrapped(**batch(step, rank(), ranks))["loss"].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
    moments = {f"{n}@m": optimizer.state[p]["exp_avg"] for n, p in model.named_parameters()}
    return dict(model.state_dict()) | moments


def with_adamw():
    passes = P.Backward(), P.AllReduce(), P.ClipByGlobalNorm(0.5), P.AdamW(0.02, eps=1e-3)
    unfused, results = forward().apply(*passes), {}
    expected = with_torch(dist.get_world_size())
    for name, fusion in FUSIONS.items():
        exe = sg.Executor(unfused.apply(*fusion), device="cpu")
        train(exe, range(4))
        results[name] = {key: exe.scope[key] for key in expected}
    return expected, results


@pytest.mark.quick(1)
@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
def test_ranks_equal_eager_on_the_whole_batch_and_distributed_data_parallel(on_ranks, ranks):
    whole, outcomes = with_torch(1), on_ranks(ranks, with_adamw)
    for ddp, results in outcomes:
        assert_identical(results, outcomes[0][1])
        for result in results.values():
            torch.testing.assert_close(result, ddp, **CLOSE)
            torch.testing.assert_close(result, whole, **CLOSE)


def with_lamb(options):
    exe = sg.Executor(program(**options), device="cpu")
    for step in range(5):
        feed = batch(step, exe.data_rank, exe.data_size)
        uncounted = torch.arange(12).chunk(exe.data_size)[exe.data_rank] < 2 * step
        exe.run(feed | {"label": feed["label"].masked_fill(uncounted, -100)})
    exe.flush()
    return lasting(state(exe))


@pytest.mark.quick(1)
@pytest.mark.parametrize(("ranks", "group_size"), [(2, None), (3, None), (4, None), (4, 2)])
def test_lamb_with_weighted_merge_and_flush_equals_one_unfused_rank(on_ranks, ranks, group_size):
    """In the later batches some ranks count no label at all."""
    options = {"merge": 2, "weight": "count"}
    expected = with_lamb(options | {"fused": False})
    results = on_ranks(ranks, with_lamb, options | {"group_size": group_size})
    assert expected["@step"] == 3
    assert_identical(results, results[:1] * ranks)
    torch.testing.assert_close(results[0], expected, **CLOSE)


def in_every_order(group_size):
    merge, reduce, clip = P.GradientMerge(2), P.AllReduce(), P.ClipByGlobalNorm(0.3)
    for order in [
        (reduce, merge, clip),
        (clip, reduce, merge),
        (reduce, clip, merge),
        (merge, clip, reduce),
    ]:
        unfused = forward().apply(P.Amp("bf16"), P.Backward(), *order, P.Lamb(0.02))
        fused = unfused.apply(P.FuseOptimizer(bucket_mb=SMALL_BUCKETS, group_size=group_size))
        executors = [sg.Executor(each, device="cpu") for each in (fused, unfused)]
        for exe in executors:
            train(exe, range(3))  # one update, and half a window
        torch.testing.assert_close(*map(state, executors), **CLOSE)


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "group_size"), [(4, 2), (3, None)])
def test_gradient_passes_in_any_order_equal_unfused(on_ranks, ranks, group_size):
    on_ranks(ranks, in_every_order, group_size)


def with_groups_of_two():
    return error_of(sg.Executor, program(group_size=2), device="cpu")


def test_groups_must_divide_the_ranks(on_ranks):
    assert "size 2, which does not divide 3 ranks" in on_ranks(3, with_groups_of_two)[2]
    assert "shard=True" in error_of(P.FuseOptimizer, shard=False, group_size=2)


def two_elements():
    passes = P.Backward(), P.LossScale(), P.AllReduce(), P.ClipByGlobalNorm(0.1), P.Lamb(0.1)
    exported = export_holder({"w": torch.tensor([1.0, -3.0])})
    exe = sg.Executor(exported.apply(*passes, P.FuseOptimizer()), device="cpu")
    for step in range(4):
        x = torch.tensor([1.0, -2.0, torch.inf if step == 1 else step])
        exe.run({"x": x.chunk(exe.data_size)[exe.data_rank] * exe.data_size / 3})
    return state(exe)


def test_ranks_with_empty_shards_take_part(on_ranks):
    expected = two_elements()
    assert expected["@step"] == 3 and expected["@loss_scale"] == 32768
    torch.testing.assert_close(on_ranks(3, two_elements), [expected] * 3, **CLOSE)


def with_a_reader_of(suffix, fused):
    exe = sg.Executor(program("bf16", fused=fused, extra=(Average(suffix),)), device="cpu")
    train(exe, [0])
    return state(exe)


@pytest.mark.parametrize("suffix", ["", "@m"], ids=["weights", "moments"])
def test_a_users_pass_reads_whole_tensors_from_the_sharded_optimizer(on_ranks, suffix):
    fused, unfused = (on_ranks(3, with_a_reader_of, suffix, each) for each in (True, False))
    torch.testing.assert_close(fused, unfused, **CLOSE)


@dataclass(frozen=True)
class Noise(sg.Pass):
    defining = True
    phase = sg.Phase.GRADIENT

    def rewrite(self, draft):
        for name, gradient in draft.gradients.items():
            noise = draft.emit(aten.randn_like.default, gradient)
            draft.gradients[name] = draft.emit(aten.add.Tensor, gradient, noise)


def spread_of_noise(after, fusion):
    order = (P.AllReduce(), Noise()) if after else (Noise(), P.AllReduce())
    exported = export_holder({"w": torch.zeros(4000)})
    exe = sg.Executor(
        exported.apply(P.Backward(), *order, P.Sgd(1.0), *FUSIONS[fusion]), device="cpu"
    )
    exe.run({"x": torch.zeros(2)})
    return exe.scope["w"]


@pytest.mark.parametrize("fusion", ["unfused", "sharded", "replicated"])
@pytest.mark.parametrize(("after", "spread"), [(True, 1.0), (False, 0.5**0.5)])
def test_gradient_noise_never_drives_the_replicas_apart(on_ranks, after, spread, fusion):
    first, second = on_ranks(2, spread_of_noise, after, fusion)
    assert_identical(first, second)
    assert first.std() == pytest.approx(spread, rel=0.05)


def compiled_with_noise():
    passes = P.Backward(), P.AllReduce(), Noise(), P.Lamb(0.02), *FUSIONS["replicated"]
    results = []
    for built in (forward().apply(*passes), program(merge=2, weight="count")):
        exe = sg.Executor(built, device="cpu", backend="compiled")
        train(exe, range(4))
        results.append(state(exe))
    reference = sg.Executor(built, device="cpu")
    train(reference, range(4))
    torch.testing.assert_close(results[1], state(reference), **CLOSE)
    return results


@pytest.mark.slow
def test_compiled_gloo_ranks_stay_alike_and_equal_the_reference(on_ranks):
    assert_identical(*on_ranks(2, compiled_with_noise))


class InTensorGroupsOfTwo(sg.Pass):
    def rewrite(self, draft):
        draft.body.axes["tensor"] = 2


def masks(passes, seed_by_rank):
    exported = sg.export(nn.Identity(), {"x": torch.ones(2, 64)}, fn=lambda _, x: F.dropout(x))
    exe, found = sg.Executor(exported.apply(*passes), device="cpu"), []
    for _ in range(2):
        torch.manual_seed(rank() if seed_by_rank else 0)
        found += [exe.run({"x": torch.ones(2, 64)})["output"].tolist() for _ in range(2)]
    assert found[0] != found[1] and found[:2] == found[2:]
    return str(found)


@pytest.mark.parametrize("seed_by_rank", [False, True])
def test_data_ranks_draw_different_masks_and_a_tensor_group_the_same(on_ranks, seed_by_rank):
    assert len(set(on_ranks(4, masks, (), seed_by_rank))) == 4
    a, b, c, d = on_ranks(4, masks, (InTensorGroupsOfTwo(),), seed_by_rank)
    assert a == b != c == d
