import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from stepgraph._ir.state.variables import ALIGNMENT, FlatLayout, Kind, Variable, flatten, unflatten
from stepgraph._ir.types import TensorType

quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)


@quick
@given(st.lists(st.integers(0, 300), max_size=8), st.integers(1, 5))
def test_shards_hold_every_element_once_and_aligned(counts, ranks):
    layout, covered = FlatLayout(counts, ranks, ranks), [0] * len(counts)
    for rank in range(ranks):
        end = 0
        for piece in layout.pieces(rank):
            assert piece.start == covered[piece.member]
            assert piece.offset % ALIGNMENT == 0
            assert end <= piece.offset < piece.offset + piece.count <= layout.shard_size
            in_buffer = layout.offsets[piece.member] + piece.start
            assert layout.shard(rank).start + piece.offset == in_buffer
            covered[piece.member] += piece.count
            end = piece.offset + piece.count
    assert covered == counts
    assert FlatLayout(counts, 1, ranks).size == layout.size


@quick
@given(st.permutations(range(3)))
def test_a_stored_order_changes_the_strides_and_not_the_values(order):
    tensor = torch.arange(24.0).view(2, 3, 4)
    variable = Variable("w", TensorType.of(tensor), Kind.PARAMETER, order=tuple(order))
    stored = unflatten(flatten(tensor, order), variable)
    assert torch.equal(stored, tensor)
    assert stored.permute(*order).is_contiguous()
