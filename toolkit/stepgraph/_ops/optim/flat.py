"""Gradient work on whole buckets: what FuseOptimizer puts before the fused update."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from stepgraph._compat.process_groups import scaled_sum
from stepgraph._ir.builtin import squared_norm
from stepgraph._ir.context import Context
from stepgraph._ir.dispatch import STAND_IN_FOR
from stepgraph._ir.op import op
from stepgraph._ir.parallel import collectives
from stepgraph._ir.parallel.mesh import DATA, replica_axis
from stepgraph._ir.state.variables import flatten, unflatten
from stepgraph._ir.types import TensorType, at_least_fp32

from .bucket import Bucket, scaled
from .segments import FLOATS, table_for, why_no_kernel

# Writes or adds what this rank has of `bucket * factor`, cut along an axis, into a flat tensor.
Gather = Callable[[Context, Tensor, Bucket, str | None, Tensor | None, bool], None]


def _packed_type(gradients: Sequence[TensorType], buffer: str) -> TensorType:
    count = sum(gradient.numel() for gradient in gradients)
    return TensorType(at_least_fp32(gradients[0].dtype), (count,))


def _first(first: Any, *args: Any, **kwargs: Any) -> Any:
    return first


@op(direct=True, infer=_packed_type)
def pack(context: Context, gradients: Sequence[Tensor], buffer: str) -> Bucket:
    """The gradients of the members of `buffer`, as one flat tensor."""
    pairs = zip(gradients, context.members(buffer), strict=True)
    # The view fails for any other length: kernels trust it.
    return Bucket(buffer, [flatten(g, each.order).view(each.type.numel()) for g, each in pairs])


@op(direct=True, infer=_first)
def as_bucket(context: Context, flat: Tensor, buffer: str, factor: Tensor | None = None) -> Bucket:
    """A flat buffer of merged gradients, times `factor`, as a bucket."""
    return Bucket(buffer, flat, context.buffers[buffer].shard_axis, factor)


@op(direct=True, infer=_first, overlaps=True)
def reduce_scatter(
    context: Context,
    bucket: Bucket,
    factor: Tensor | None,
    axis: str,
    mean: bool,
    shard: str | None,
) -> Bucket:
    """Start summing `bucket * factor` along `axis`, leaving each rank its shard along `shard`.

    The sum is in fp32 whatever the gradients' dtype, so it equals the unfused all-reduce. If
    `shard` is a group within `axis`, only the shards travel between the groups.
    """
    return _reduce_scatter(context, bucket, factor, axis, mean, shard, _gather_plain)


def _reduce_scatter(
    context: Context,
    bucket: Bucket,
    factor: Tensor | None,
    axis: str,
    mean: bool,
    shard: str | None,
    gather: Gather,
) -> Bucket:
    mesh, dtype = context.mesh, context.buffers[bucket.buffer].dtype
    factor = bucket.times(factor)
    if mean and mesh.size(DATA) > 1:
        share = torch.full((), 1 / mesh.size(DATA), dtype=dtype, device=context.device)
        factor = share if factor is None else factor * share
    if mesh.size(DATA) == 1 and mesh.size(axis) == 1:
        return dataclasses.replace(bucket, factor=factor)
    layout = context.layout(bucket.buffer, shard)
    late = scales_in_transfer(context, bucket.buffer, shard)
    if late and isinstance(bucket.data, Tensor):
        flat = bucket.data
    else:
        flat = torch.empty(layout.size, dtype=dtype, device=context.device)
        gather(context, flat, bucket, bucket.axis, None if late else factor, False)
    if mesh.size(axis) == 1:  # it stays here, but all buckets must owe the update one factor
        return Bucket(bucket.buffer, flat, shard)
    if shard is None or mesh.size(shard) == 1:
        work = dist.all_reduce(flat, group=collectives.process_group(mesh, axis), async_op=True)
        return Bucket(bucket.buffer, flat, shard, finish=work.wait)
    own, group = flat.new_empty(layout.shard_size), collectives.process_group(mesh, shard)
    total = scaled_sum(factor.to(dtype)) if late and factor is not None else dist.ReduceOp.SUM
    work = collectives.reduce_scatter_into(own, flat, total, group=group, async_op=True)
    wait = work.wait
    if mesh.size(shard) < mesh.size(axis):
        wait = _then_all_reduce(work, own, collectives.process_group(mesh, replica_axis(shard)))
    # Another stream reads the gradients and the factor, so they must last until the wait.
    return Bucket(bucket.buffer, own, shard, finish=lambda: (wait(), flat, total))


def scales_in_transfer(context: Context, buffer: str, shard: str | None) -> bool:
    """Whether NCCL applies the factor, so that gradients which lie as a bucket need no copy.

    All ranks must ask for the same reduction, so this does not depend on how theirs lie.
    """
    mesh, layout = context.mesh, context.layout(buffer, shard)
    on_gpu = (STAND_IN_FOR.get() or context.device.type) == "cuda"
    if not on_gpu or mesh.size(shard) == 1 or sum(layout.counts) < layout.size:
        return False
    group = collectives.GROUPS.get(mesh.groups[str(shard)])  # imagined ranks have none
    return group is None or "cuda:gloo" not in dist.get_backend_config(group)


def _then_all_reduce(first: Any, own: Tensor, group: dist.ProcessGroup) -> Callable[[], object]:
    """Sum the shard across the groups once `first` has summed it within. Returns how to wait."""
    if own.is_cuda and "cuda:nccl" in dist.get_backend_config(group):
        # On a stream of its own, so that the backward does not wait for the first transfer.
        with torch.cuda.stream(_relay_stream(own.device)):
            first.wait()
            return dist.all_reduce(own, group=group, async_op=True).wait

    def finish() -> None:  # gloo waits on the host, so the second transfer starts when it is needed
        first.wait()
        dist.all_reduce(own, group=group)

    return finish


@functools.cache
def _relay_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@op(direct=True, infer=_first)
def flat_accumulate(
    context: Context, total: Tensor, bucket: Bucket, factor: Tensor | None
) -> Tensor:
    """total += bucket * factor"""
    _gather_plain(context, total, bucket, bucket.axis, bucket.times(factor), True)
    return total


@op(direct=True, infer=_first)
def flat_clear(total: Tensor, after: Tensor) -> Tensor:
    """total = 0, once `after` has been computed."""
    return total.zero_()


@op(direct=True, infer=lambda buckets, factor: TensorType(buckets[0].dtype, ()))
def flat_norm(context: Context, buckets: Sequence[Bucket], factor: Tensor | None) -> Tensor:
    """The L2 norm of all the buckets times `factor`, over whichever ranks hold parts of them."""
    return _norm(context, buckets, factor, _squares_plain)


def _norm(
    context: Context, buckets: Sequence[Bucket], factor: Tensor | None, of: Callable[..., Tensor]
) -> Tensor:
    dtype = context.buffers[buckets[0].buffer].dtype
    sums: dict[tuple[str | None, str | None], Tensor] = {}
    for bucket in buckets:
        squares = of(context, bucket, bucket.times(factor))
        axes = (bucket.axis, context.members(bucket.buffer)[0].split_axis)
        sums[axes] = sums[axes] + squares if axes in sums else squares
    for axes in sums:
        for axis in axes:
            sums[axes] = collectives.all_reduce(sums[axes], context.mesh, axis)
    return torch.stack(list(sums.values())).sum().sqrt().to(dtype)


@op(direct=True, infer=lambda flat, buffer, index, shape: TensorType(flat.dtype, tuple(shape)))
def member(context: Context, flat: Tensor, buffer: str, index: int, shape: Sequence[int]) -> Tensor:
    """A copy of one member of a buffer that every rank holds whole."""
    layout = context.layout(buffer, None)
    stored = flat[layout.offsets[index] :][: layout.counts[index]]
    view = unflatten(stored, context.members(buffer)[index])
    return view.clone(memory_format=torch.contiguous_format)


@op()
def from_first_rank(context: Context, x: Tensor, axis: str) -> Tensor:
    return collectives.broadcast(x, context.mesh, axis)


def flat_shard(context: Context, bucket: Bucket, axis: str | None) -> Tensor:
    """A tensor that holds this rank's shard of the bucket, less its pending factor."""
    if isinstance(bucket.data, Tensor):
        return bucket.data
    size = context.layout(bucket.buffer, axis).shard_size
    flat = torch.empty(size, dtype=context.buffers[bucket.buffer].dtype, device=context.device)
    has_kernel = flat.is_cuda and not _unsupported(context, bucket)
    (_gather_cuda if has_kernel else _gather_plain)(context, flat, bucket, axis, None, False)
    return flat


def _squares_plain(context: Context, bucket: Bucket, factor: Tensor | None) -> Tensor:
    spans, dtype = bucket.spans(context, bucket.axis), context.buffers[bucket.buffer].dtype
    zero = torch.zeros((), dtype=torch.float64, device=context.device)
    return sum((squared_norm(scaled(span, factor, dtype)) for span in spans), zero)


def _gather_plain(
    context: Context, flat: Tensor, bucket: Bucket, axis: str | None, factor: Any, add: bool
) -> None:
    pieces = context.pieces(bucket.buffer, axis)
    for span, piece in zip(bucket.spans(context, axis), pieces, strict=True):
        target = flat[piece.offset : piece.offset + piece.count]
        (target.add_ if add else target.copy_)(scaled(span, factor, flat.dtype))


def _squares_cuda(context: Context, bucket: Bucket, factor: Tensor | None) -> Tensor:
    spans, key = bucket.spans(context, bucket.axis), ("norm", bucket.buffer, bucket.axis)
    return table_for(context, key, spans, lambda: [{}] * len(spans)).squared_norm(factor).sum()


def _gather_cuda(
    context: Context, flat: Tensor, bucket: Bucket, axis: str | None, factor: Any, add: bool
) -> None:
    spans, pieces = bucket.spans(context, axis), context.pieces(bucket.buffer, axis)
    key = ("gather", bucket.buffer, axis)
    table = table_for(context, key, spans, lambda: ({"offset": p.offset} for p in pieces))
    table.gather(flat, factor, add=add)


def _unsupported(context: Context, bucket: Bucket) -> str:
    return why_no_kernel(context, bucket.buffer)


@reduce_scatter.implementation(unsupported=_unsupported, dtypes=FLOATS)
def _reduce_scatter_cuda(
    context: Context, bucket: Bucket, factor: Any, axis: str, mean: bool, shard: str | None
) -> Bucket:
    return _reduce_scatter(context, bucket, factor, axis, mean, shard, _gather_cuda)


@flat_accumulate.implementation(unsupported=_unsupported, dtypes=FLOATS)
def _accumulate_cuda(context: Context, total: Tensor, bucket: Bucket, factor: Any) -> Tensor:
    _gather_cuda(context, total, bucket, bucket.axis, bucket.times(factor), True)
    return total


@flat_norm.implementation(
    unsupported=lambda context, buckets: why_no_kernel(context, *(b.buffer for b in buckets)),
    dtypes=FLOATS,
)
def _norm_cuda(context: Context, buckets: Sequence[Bucket], factor: Tensor | None) -> Tensor:
    return _norm(context, buckets, factor, _squares_cuda)
