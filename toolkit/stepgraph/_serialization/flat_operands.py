"""Checks that the fused optimizer's ops get the memory that their kernels take for granted.

The kernels work on raw addresses, with lengths from the flat buffers' declarations. So we follow
each flat buffer, and each bucket of gradients, through the graph: only these ops may touch one,
and what one call is given must be laid out alike.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from stepgraph._ir.body import ASSIGNMENTS, Body, table_of
from stepgraph._ir.nodes import describe, info, is_item, item_index, operand, value_type
from stepgraph._ir.op import Op
from stepgraph._ir.parallel.mesh import DATA, Mesh
from stepgraph._ir.types import HALF_DTYPES, TensorType
from stepgraph._ops.optim.fused import FUSED
from stepgraph._ops.optim.rules import Rule, Settings, arguments_by_group
from stepgraph._ops.optim.shards import state_of
from stepgraph._ops.optim.small_state import state_encodings

from .codecs import Invalid
from .validation import is_shard_axis, require

_WIDE = (torch.float32, torch.float64)


@dataclass(frozen=True)
class _Laid:
    """Elements in the layout of `buffer`: all of them, or this rank's shard along `axis`."""

    buffer: str
    dtype: torch.dtype
    counts: tuple[int, ...]
    whole: bool
    axis: str | None
    encoding: str | None = None

    @property
    def layout(self) -> tuple[tuple[int, ...], bool]:
        return self.counts, self.whole


class _Flat(_Laid):
    """The state's own buffer."""


class _Bucket(_Laid):
    """Gradients."""


def check_flat_operands(body: Body) -> None:
    """`body` is verified, so its nodes have types."""
    rules, known = Rules(body), dict[Node, Any]()
    for node in body.graph.nodes:
        if node.op == "placeholder" and info(node).name in body.buffers:
            known[node] = rules.flat(info(node).name)
        elif is_item(node) and isinstance(results := known.get(operand(node)), tuple):
            if isinstance(result := results[item_index(node)], _Laid):
                known[node] = result
        elif table_of(node) in ASSIGNMENTS and node.args[2] in body.buffers:
            same = known.get(operand(node)) == rules.flat(str(node.args[2]))
            require(same, f"the flat buffer {node.args[2]!r} is assigned something else")
        elif isinstance(node.target, Op) and node.target.direct:
            rule = rules.of(node.target)
            args, kwargs = map_arg((node.args, node.kwargs), lambda n: known.get(n, value_type(n)))
            try:
                result = rule(*args, **kwargs)
            except (Invalid, TypeError, ValueError, LookupError) as error:
                raise Invalid(f"{describe(node)} has unsound operands: {error}") from None
            if result is not None:
                known[node] = result
        elif any(argument in known for argument in node.all_input_nodes):
            raise Invalid(f"{describe(node)} reads a flat buffer, which only fused ops may")


class Rules:
    """A method for each direct op. It takes the op's arguments, with types in place of tensors,
    and returns what the op does if that is a flat buffer or a bucket."""

    def __init__(self, body: Body) -> None:
        self._body = body
        self._updated: set[str] = set()

    def of(self, op: Op) -> Callable[..., Any]:
        if fused := next((rule for rule, own in FUSED.items() if own is op), None):
            return functools.partial(self._update, fused)
        if (rule := getattr(self, f"_op_{op.name}", None)) is None:
            raise Invalid(f"the format has no check of the operands of {op.name}")
        return rule

    def flat(self, name: str) -> _Flat:
        buffer = self._body.buffers[name]
        counts = tuple(self._body.variables[member].type.numel() for member in buffer.members)
        return _Flat(name, buffer.dtype, counts, buffer.whole, buffer.shard_axis, buffer.encoding)

    def _bucket(self, name: str, axis: str | None) -> _Bucket:
        flat = self.flat(name)
        require(flat.dtype in _WIDE, f"{name!r} is not in full precision")
        require(is_shard_axis(self._body, axis), f"{axis!r} cannot shard a buffer")
        return _Bucket(name, flat.dtype, flat.counts, flat.whole, axis)

    def _op_backward_reached(self, cotangent: Any) -> None:
        require(isinstance(cotangent, TensorType), "it is not given a tensor")

    def _op_pack(self, gradients: list[Any], buffer: str) -> _Bucket:
        bucket = self._bucket(buffer, None)
        for gradient, count in zip(gradients, bucket.counts, strict=True):
            _tensor(gradient, count, *_WIDE, *HALF_DTYPES)
        return bucket

    def _op_as_bucket(self, flat: Any, buffer: str, factor: Any = None) -> _Bucket:
        require(flat == self.flat(buffer), f"it is not given {buffer!r}")
        _laid(flat, _Flat)
        _factor(factor)
        return self._bucket(buffer, flat.axis)

    def _op_reduce_scatter(
        self, bucket: Any, factor: Any, axis: str, mean: bool, shard: str | None
    ) -> _Bucket:
        _laid(bucket, _Bucket, None)
        _factor(factor)
        _numbers(mean)
        # On an axis of one rank the bucket stays whole, so its shard must then be the whole too.
        within = axis in Mesh(self._body.axes).axes and (shard in (None, axis) or axis == DATA)
        require(within, f"{shard!r} does not lie within {axis!r}")
        return self._bucket(bucket.buffer, shard)

    def _op_flat_accumulate(self, total: Any, bucket: Any, factor: Any) -> Any:
        _laid(bucket, _Bucket)
        _laid(total, _Flat, bucket.axis, like=bucket)
        _factor(factor)
        return total

    def _op_flat_clear(self, total: Any, after: Any) -> Any:
        _laid(total, _Flat)
        return total

    def _op_flat_norm(self, buckets: list[Any], factor: Any) -> None:
        for bucket in buckets:
            _laid(bucket, _Bucket)
        _factor(factor)

    def _op_member(self, flat: Any, buffer: str, index: int, shape: list[int]) -> None:
        require(flat == self.flat(buffer) and flat.axis is None, f"it is not given all {buffer!r}")
        _laid(flat, _Flat)
        member = self._body.variables[self._body.buffers[buffer].members[index]]
        require(index >= 0 and tuple(shape) == member.type.shape, "the shape is not the member's")

    def _op_flat_update(
        self,
        gradient: Any,
        master: Any,
        moments: list[Any],
        copy: Any,
        factor: Any,
        skipped: Any,
        scalars: list[Any],
        *,
        steps: Any,
        results: list[str],
        buffer: str,
        shard: str | None,
        after: Any = (),
    ) -> tuple[Any, ...]:
        _factor(factor)
        _tensor(skipped, 1, torch.bool)
        shapes = (), (len(self.flat(buffer).counts),)
        fit = all(isinstance(x, TensorType) and x.shape in shapes for x in scalars)
        require(fit, "a scalar is no tensor, or does not have a value for each parameter")
        require(len(results) == 1 + len(moments), "the formula has other results than its state")
        self._check_state(buffer, shard, gradient, master, moments, copy)
        return tuple(state_of([master], [moments], [copy]))

    def _update(
        self,
        rule: Rule,
        gradients: list[Any],
        masters: list[Any],
        moments: list[list[Any]],
        copies: list[Any],
        lr: Any,
        step: Any,
        pending: Any,
        *,
        max_norm: float | None,
        buffers: list[str],
        shard: list[str | None],
        groups: list[list[Any]],
        group_of: list[int],
        settings: Any = None,
        after: Any = (),
        **options: Any,
    ) -> tuple[Any, ...]:
        _tensor(lr, 1, torch.float64)
        _tensor(step, len(group_of) if getattr(step, "shape", ()) else 1, torch.int64)
        _factor(pending)
        for row in zip(buffers, shard, gradients, masters, moments, copies, strict=True):
            require(len(row[4]) in rule.moments, f"it needs {rule.moments[-1]} moments")
            self._check_state(*row, state=options.get("state", "fp32"))
        unknown = options.keys() - rule.op.signature.parameters.keys()
        require(not unknown, f"it has no option {min(unknown, default='')!r}")
        _numbers(0 if max_norm is None else max_norm, *(options[flag] for flag in rule.flags))
        for given in arguments_by_group(options, groups, None):
            _numbers(given["adapt"], *(Settings.of(given) if settings is None else ()))
            require(given["norm_dtype"] in (None, *HALF_DTYPES), "a norm has no half dtype")
        if settings is not None:
            table = TensorType(torch.float64, (len(groups), len(Settings._fields)))
            require(settings == table, f"its settings are not {table}")
        require(len(group_of) == sum(len(m.counts) for m in masters), "a group is missing")
        known = all(type(index) is int and 0 <= index < len(groups) for index in group_of)
        require(known, "a group is unknown")
        return None, None, *state_of(masters, moments, copies)

    def _check_state(
        self,
        name: str,
        axis: str | None,
        gradient: Any,
        master: Any,
        moments: Any,
        copy: Any,
        *,
        state: str = "fp32",
    ) -> None:
        layout = self._bucket(name, axis)
        narrows = state != "fp32" and layout.dtype == torch.float32
        split, *encodings = state_encodings(state if narrows else "fp32", copy and copy.dtype)
        _laid(gradient, _Bucket, None, axis, like=layout)
        if isinstance(master, _Flat) and master.encoding:
            _laid(master, _Flat, axis, like=layout, encoding=split)
        else:
            _laid(master, _Flat, None, axis, like=layout)
        require(master.buffer == name, f"the masters are not {name!r}")
        for index, moment in enumerate(moments):
            _laid(moment, _Flat, axis, like=layout, encoding=encodings[index] if narrows else None)
        if copy is not None:
            _laid(copy, _Flat, None, master.axis)
            fits = copy.layout == layout.layout and copy.dtype in HALF_DTYPES
            require(fits, f"{copy.buffer!r} is no half-precision copy of {name!r}")
        for flat in state_of([master], [moments], [copy]):
            # The kernels' tables of addresses are made once for each buffer.
            require(flat.buffer not in self._updated, f"{flat.buffer!r} is updated twice")
            self._updated.add(flat.buffer)


def _laid(
    found: Any,
    kind: type[_Laid],
    *axes: str | None,
    like: _Laid | None = None,
    encoding: str | None = None,
) -> None:
    """`found` is of that kind, cut along one of `axes` if any are given, and laid out as `like`."""
    require(isinstance(found, kind), f"one is no {'flat buffer' if kind is _Flat else 'bucket'}")
    require(not axes or found.axis in axes, f"{found.buffer!r} is sharded in another way")
    require(found.encoding == encoding, f"{found.buffer!r} is encoded in another way")
    alike = like is None or (found.layout, found.dtype) == (like.layout, like.dtype)
    require(alike, f"{found.buffer!r} is laid out in another way")


def _tensor(found: Any, count: int, *dtypes: torch.dtype) -> None:
    fixed = isinstance(found, TensorType) and all(isinstance(dim, int) for dim in found.shape)
    fits = fixed and found.numel() == count and found.dtype in dtypes
    require(fits, f"{found} is not {count} elements of {dtypes[0]}")


def _numbers(*settings: Any) -> None:
    for setting in settings:
        require(isinstance(setting, int | float) and 0 <= setting < 2**63, "a setting is no number")


def _factor(found: Any) -> None:
    if found is not None:
        _tensor(found, 1, *_WIDE)
