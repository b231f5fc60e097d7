import pickle

import pytest
import torch

from stepgraph._ir.parallel.mesh import DATA, EXPERT, TENSOR, Mesh
from stepgraph._ir.parallel.placement import FlatShard, Partial, Placements, Shard


@pytest.mark.parametrize(("length", "block", "ranks"), [(12, 2, 3), (12, 6, 2), (7, 2, 4)])
def test_a_shard_deals_out_blocks_and_joins_them_again(length, block, ranks):
    whole, shard = torch.arange(1, length + 1).expand(2, length), Shard(1, block, length)
    parts = torch.stack([shard.part(whole, rank, ranks) for rank in range(ranks)])
    for rank, part in enumerate(parts):
        own = [index + 1 for index in range(length) if index // block % ranks == rank]
        assert part[0].tolist() == own + [0] * (parts.shape[2] - len(own))
    assert torch.equal(shard.whole(parts), whole)


def test_placements_are_values():
    cut = Placements({TENSOR: Shard(0, 4)})
    both = cut | {DATA: FlatShard()}
    assert str(both) == "tensor=shard(0) data=flat_shard" and len(cut) == 1
    assert both.only(Shard) == cut and len({both, pickle.loads(pickle.dumps(both))}) == 1
    assert (both.axis_of(Partial, FlatShard), both.find(Partial)) == (DATA, None)


def test_peers_along_several_axes():
    mesh = Mesh({TENSOR: 2, EXPERT: 2}, world_size=8, world_rank=5)
    assert (mesh.peers(), mesh.peers(EXPERT)) == ([5], [5, 7])
    assert mesh.peers(TENSOR, EXPERT) == [4, 5, 6, 7]
