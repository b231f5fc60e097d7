"""The collectives that a lowered program lists are those that its ranks really make."""

import math
import pickle
import re

import pytest
import torch

import stepgraph as sg
from samples.lion import Lion
from stepgraph import passes as P
from stepgraph._ops.parallel.replicas import bucket_of_first_rank
from tests.runtime.distributed.test_traffic import counted, stack

BYTES = {"f32": 4, "bf16": 2, "f64": 8}
FEED = {"x": torch.ones(2, 24)}


def second_run(program):
    exe = sg.Executor(program, device="cpu")
    exe.run(FEED)
    with counted() as sent:
        exe.run(FEED)
    return [(name.removesuffix("_into"), len(ranks), size) for name, ranks, size in sent]


@pytest.fixture(scope="module")
def forward():
    return sg.export(stack(3, 24), FEED, fn=lambda m, x: m(x).float().square().mean(), check=False)


@pytest.mark.quick(1)
@pytest.mark.parametrize(
    "passes",
    [
        [P.Backward(), P.AllReduce(), P.Sgd(0.1)],
        P.training(P.Lamb(0.1), precision="bf16", max_norm=1.0, merge_steps=2),
        [P.Backward(), P.AllReduce(), P.Adam(0.1), P.FuseOptimizer(shard=False, bucket_mb=0.003)],
        [P.Backward(), P.AllReduce(), P.ClipByGlobalNorm(1.0), Lion(0.1), P.FuseOptimizer()],
    ],
    ids=["unfused", "sharded", "buckets", "formula"],
)
def test_they_agree_in_kind_order_and_size(forward, passes, on_ranks):
    program = forward.apply(*passes)
    sent, lowered = on_ranks(2, second_run, program)[0], sg.lower(program, device="cpu", ranks=2)
    listed = [
        re.fullmatch(r"(\w+) of (.*) among (\d) ranks", c).groups() for c in lowered.collectives
    ]
    assert [(kind, int(ranks)) for kind, _, ranks in listed] == [call[:2] for call in sent]
    for (kind, what, _), (*_, size) in zip(listed, sent, strict=True):
        if typed := re.fullmatch(r"(\w+)\[(.*)\]", what):
            whole = BYTES[typed[1]] * math.prod(map(int, filter(None, typed[2].split(","))))
            assert size == whole * (1 if kind == "all_reduce" else 0.5)
    assert all(f"# {c}\n" in str(lowered) for c in lowered.collectives if "the norm" in c)


def test_a_tensor_group_shows_its_broadcast_and_can_store_it(forward):
    passes = P.training(P.Sgd(0.1), precision="fp32")
    lowered = sg.lower(forward.apply(P.TensorParallel(2), *passes), device="cpu")
    assert any(collective.startswith("broadcast of f32[") for collective in lowered.collectives)
    assert pickle.loads(pickle.dumps(bucket_of_first_rank)) is bucket_of_first_rank
