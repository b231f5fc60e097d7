"""What ranks keep, send and write: counted, with DistributedDataParallel as the yardstick."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

import stepgraph as sg
from stepgraph import passes as P
from stepgraph._ir.nodes import Role, info
from stepgraph._ir.parallel import collectives
from stepgraph._lowering.schedule import Blocks, make_schedule
from stepgraph._ops.optim import flat
from stepgraph._runtime.checkpoints.reader import Reader
from tests.support.distributed import program, train

# How often a ring sends each byte of the whole tensor, in units of (ranks - 1) / ranks.
CALLS = [
    (dist, "all_reduce", 2),
    (dist, "broadcast", 1),
    (dist, "all_gather", 1),
    (collectives, "reduce_scatter_into", 1),
    (collectives, "all_gather_into", 1),
]


@contextlib.contextmanager
def counted():
    """Yields a list that gets the name, the ranks and the bytes sent of each collective."""
    sent = []

    def counting(name, real, rounds):
        def call(*args, **kwargs):
            ranks = dist.get_process_group_ranks(kwargs.get("group") or dist.group.WORLD)
            whole = max(a.nbytes for a in args if isinstance(a, torch.Tensor))
            whole *= len(ranks) if isinstance(args[0], list) else 1
            sent.append((name, tuple(ranks), whole * rounds * (len(ranks) - 1) / len(ranks)))
            return real(*args, **kwargs)

        return call

    with contextlib.ExitStack() as stack:
        for module, name, rounds in CALLS:
            wrapper = counting(name, getattr(module, name), rounds)
            stack.enter_context(mock.patch.object(module, name, wrapper))
        yield sent


def stack(layers, width):
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))


def executor(layers=4, width=250, amp=(), **options):
    feed = {"x": torch.ones(2, width)}
    exported = sg.export(stack(layers, width), feed, fn=lambda m, x: m(x).float().square().mean())
    passes = *amp, P.Backward(), P.AllReduce(), P.ClipByGlobalNorm(1.0), P.Lamb(0.01)
    return sg.Executor(exported.apply(*passes, P.FuseOptimizer(**options)), device="cpu"), feed


def sent_in_a_run(**options):
    exe, feed = executor(**options)
    with counted() as sent:
        exe.run(feed)
    return sent, exe.program.op_counts()["reduce_scatter"]


def total(sent):
    return sum(size for _, _, size in sent)


def against_ddp():
    ddp = DistributedDataParallel(stack(4, 250))
    ddp.register_comm_hook(None, allreduce_hook)  # the default reduction, made from Python
    loss = ddp(torch.ones(2, 250)).square().mean()
    with counted() as theirs:
        loss.backward()
    ours = [sent_in_a_run(bucket_mb=0.25, amp=amp)[0] for amp in ((), (P.Amp("bf16"),))]
    return [total(each) / total(theirs) for each in ours]


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 4])
def test_bytes_sent_are_within_one_percent_of_ddps(on_ranks, ranks):
    fp32, bf16 = on_ranks(ranks, against_ddp)[0]
    print(f"FIGURE bytes sent / DDP's on {ranks} ranks: fp32 {fp32:.4f}, bf16 {bf16:.4f}")
    assert 1 <= fp32 <= 1.01 and 0.75 <= bf16 <= 0.76


def between_groups():
    sent, _ = sent_in_a_run(group_size=2)
    return {(name, ranks): size for name, ranks, size in sent if size > 10_000}


def test_only_shards_travel_between_groups(on_ranks):
    weights = 4 * 251 * 250 * 4
    expected = {
        ("reduce_scatter_into", (2, 3)): weights / 2,
        ("all_reduce", (1, 3)): weights / 2,
        ("all_gather_into", (2, 3)): weights / 2,
    }
    assert on_ranks(4, between_groups)[3] == pytest.approx(expected, rel=0.01)


def collectives_and_buckets():
    shapes = [(2, 1.0), (12, 1.0), (12, 0.01)]
    runs = (sent_in_a_run(layers=layers, width=32, bucket_mb=mb) for layers, mb in shapes)
    return [(len(sent), buckets) for sent, buckets in runs]


def test_collectives_follow_the_buckets_and_not_the_tensors(on_ranks):
    counts = on_ranks(3, collectives_and_buckets)[0]
    # Two for each bucket and one for the norm. Only in the first does a tensor span ranks.
    assert counts == [(2 + 1 + 1, 1), (2 + 1, 1), (10 + 1, 5)]


def sent_by_run():
    exe, counts = sg.Executor(program(merge=3), device="cpu"), []
    for step in range(6):
        with counted() as sent:
            train(exe, [step])
        counts.append(len(sent))
    return counts


def test_only_updating_runs_communicate(on_ranks):
    assert [count > 0 for count in on_ranks(2, sent_by_run)[0]] == [False, False, True] * 2


def kept_written_and_read(folder):
    exe, feed = executor(amp=(P.Amp("bf16"),))
    exe.run(feed)
    tensors = [t for t in exe._storage.tensors.values() if t.dtype == torch.float32]
    optimizer = sum(
        {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values()
    )
    with counted() as sent:
        exe.save(folder)
    with mock.patch.object(Reader, "_chunk", autospec=True, side_effect=Reader._chunk) as reads:
        exe.load(folder)
    read = sum(c.args[2].count * c.args[1].variable.type.dtype.itemsize for c in reads.mock_calls)
    written = sum(path.stat().st_size for path in folder.glob(f"*rank{exe.data_rank}-*"))
    return optimizer, written, read, sent


@pytest.mark.quick(2)
@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
def test_each_rank_keeps_writes_and_reads_only_its_share(on_ranks, tmp_path, ranks):
    share = 4 * 251 * 250 * 12 / ranks  # a master and two moments
    results = on_ranks(ranks, kept_written_and_read, tmp_path)
    print(f"FIGURE bytes kept, written, read on {ranks} ranks: {results[0][:3]}")
    for *sizes, sent_while_saving in results:
        assert sizes == pytest.approx([share] * 3, rel=0.02)
        assert not sent_while_saving


@pytest.mark.parametrize(
    "options", [{}, {"precision": "fp16", "merge": 2, "weight": "count"}], ids=["plain", "merged"]
)
def test_each_reduction_starts_as_soon_as_its_bucket_is_ready(options):
    body = program(**options)._body
    nodes = make_schedule(body, Blocks.BOTH, ["loss"], overlap=True).nodes
    backward = [i for i, node in enumerate(nodes) if info(node).role is Role.BACKWARD]
    packs = [node for node in nodes if node.target is flat.pack]
    starts = [i for i, node in enumerate(nodes) if node.target is flat.reduce_scatter]
    assert len(starts) == len(packs) > 1 and starts[0] < backward[-1]
    assert body.buffers[packs[0].args[1]].members[0].startswith("last.")
    for pack, start in zip(packs, starts, strict=True):
        ready = max(map(nodes.index, pack.args[0]))
        assert not [i for i in backward if ready < i < start]
