"""Gradient work on whole buckets: what FuseOptimizer puts before the fused update."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from stepgraph._ir import collectives
from stepgraph._ir.builtin import squared_norm
from stepgraph._ir.context import Context
from stepgraph._ir.mesh import DATA, replica_axis
from stepgraph._ir.op import op
from stepgraph._ir.types import TensorType, at_least_fp32
from stepgraph._ir.variables import flatten, unflatten
from stepgraph._ops.kernels import use_kernel

from .bucket import Bucket, Span, scaled
from .segments import table_for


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
def as_bucket(context: Context, flat: Tensor, buffer: str) -> Bucket:
    """A flat buffer of merged gradients, as a bucket."""
    return Bucket(buffer, flat, context.buffers[buffer].shard_axis)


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
    mesh, dtype = context.mesh, context.buffers[bucket.buffer].dtype
    factor = bucket.times(factor)
    if mean and mesh.size(DATA) > 1:
        share = torch.full((), 1 / mesh.size(DATA), dtype=dtype, device=context.device)
        factor = share if factor is None else factor * share
    if mesh.size(DATA) == 1 and mesh.size(axis) == 1:
        return dataclasses.replace(bucket, factor=factor)
    layout = context.layout(bucket.buffer, shard)
    flat = torch.empty(layout.size, dtype=dtype, device=context.device)
    _gather(context, flat, bucket, factor, add=False)
    if mesh.size(axis) == 1:  # it stays here, but all buckets must owe the update one factor
        return Bucket(bucket.buffer, flat, shard)
    if shard is None or mesh.size(shard) == 1:
        work = dist.all_reduce(flat, group=collectives.process_group(mesh, axis), async_op=True)
        return Bucket(bucket.buffer, flat, shard, finish=work.wait)
    own, group = flat[layout.shard(mesh.rank(shard))], collectives.process_group(mesh, shard)
    work = collectives.reduce_scatter_into(own, flat, group=group, async_op=True)
    if mesh.size(shard) == mesh.size(axis):
        return Bucket(bucket.buffer, own, shard, finish=work.wait)
    across = collectives.process_group(mesh, replica_axis(shard))
    return Bucket(bucket.buffer, own, shard, finish=_then_all_reduce(work, own, across))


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
    _gather(context, total, bucket, bucket.times(factor), add=True)
    return total


@op(direct=True, infer=_first)
def flat_clear(total: Tensor, after: Tensor) -> Tensor:
    """total = 0, once `after` has been computed."""
    return total.zero_()


@op(direct=True, infer=lambda buckets, factor: TensorType(buckets[0].dtype, ()))
def flat_norm(context: Context, buckets: Sequence[Bucket], factor: Tensor | None) -> Tensor:
    """The L2 norm of all the buckets times `factor`, over whichever ranks hold parts of them."""
    dtype = context.buffers[buckets[0].buffer].dtype
    kernel = use_kernel(context, "flat_norm", dtype)
    sums: dict[tuple[str | None, str | None], Tensor] = {}
    for bucket in buckets:
        spans, total = bucket.spans(context, bucket.axis), bucket.times(factor)
        if kernel:
            key = ("norm", bucket.buffer, bucket.axis)
            table = table_for(context, key, spans, functools.partial(_no_fields, spans))
            squares = table.squared_norm(total).sum()
        else:
            zero = torch.zeros((), dtype=torch.float64, device=context.device)
            squares = sum((squared_norm(scaled(span, total, dtype)) for span in spans), zero)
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


def _no_fields(spans: Sequence[Span]) -> list[dict[str, Any]]:
    return [{}] * len(spans)


def _gather(
    context: Context, flat: Tensor, bucket: Bucket, factor: Tensor | None, *, add: bool
) -> None:
    """Write or add what this rank has of `bucket * factor` into `flat`, which is cut alike."""
    spans, pieces = bucket.spans(context, bucket.axis), context.pieces(bucket.buffer, bucket.axis)
    if use_kernel(context, "pack", flat.dtype):
        key = ("gather", bucket.buffer, bucket.axis)
        table = table_for(context, key, spans, lambda: ({"offset": p.offset} for p in pieces))
        table.gather(flat, factor, add=add)
        return
    for span, piece in zip(spans, pieces, strict=True):
        target = flat[piece.offset : piece.offset + piece.count]
        (target.add_ if add else target.copy_)(scaled(span, factor, flat.dtype))
