"""The fused optimizers on the GPU: the launches of their kernels, and the collectives between."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from stepgraph._ir import dispatch
from stepgraph._ir.context import Context
from stepgraph._ir.parallel.collectives import all_reduce
from stepgraph._ir.parallel.mesh import WORLD
from stepgraph._ir.state.encodings import Packed
from stepgraph._ops.kernels import DTYPE_CODES, address, extension, stream

from .fused import FUSED
from .rules import Group, Rule, Settings
from .segments import FLOATS, table_for, why_no_kernel
from .shards import Update


def _register(rule: Rule) -> None:
    def unsupported(context: Context, buffers: Sequence[str]) -> str:
        return why_no_kernel(context, *buffers)

    @FUSED[rule].implementation(unsupported=unsupported, dtypes=FLOATS)
    def run(
        context: Context,
        gradients: Any,
        masters: Any,
        moments: Any,
        copies: Any,
        lr: Tensor,
        step: Tensor,
        pending: Tensor | None,
        max_norm: float | None,
        buffers: Any,
        shard: Any,
        groups: Any,
        group_of: Any,
        settings: Tensor | None,
        options: Any,
    ) -> tuple[Tensor, ...]:
        state = gradients, masters, moments, copies, lr, step, pending, max_norm
        update = Update(context, rule, *state, buffers, shard, groups, group_of, settings, options)
        return update.finish(*_apply(update))


for _rule in FUSED:
    _register(_rule)


def _apply(update: Update) -> tuple[Tensor, Tensor]:
    """Update this rank's shards. Returns the gradient norm, and whether the update was skipped."""
    context, rule, native = update.context, update.rule, extension()
    device, on = context.device, stream(context.device)
    key = ("update", *update.buffers)
    if key not in context.scratch:
        spanning = sorted(update.spanning()) if rule.adapts else []
        group_of = torch.tensor(update.group_of, device=device)
        context.scratch[key] = spanning, _fixed_settings(update), group_of
    spanning, fixed, group_of = context.scratch[key]
    settings = fixed if update.settings is None else update.settings.contiguous()
    if update.step.dim():  # to the kernels, each parameter is then a group
        settings = settings.index_select(0, group_of)
    table = table_for(context, key, update.gradient_spans(), lambda: _fields(update, spanning))

    partials = all_reduce(table.squared_norm(update.factor), context.mesh, WORLD)
    norm = torch.empty((), dtype=torch.float32, device=device)
    skipped = torch.empty((), dtype=torch.bool, device=device)
    shared = torch.empty((len(spanning), 2), dtype=torch.float64, device=device)
    options = native.Options(
        rule=getattr(native.Rule, dispatch.apply(rule.kernel, update.options)),
        nesterov=update.options.get("nesterov", False),
        max_norm=update.max_norm or 0.0,
        own_steps=bool(update.step.dim()),
    )
    steps = update.step.contiguous()
    inputs = map(address, (settings, partials, update.factor, update.lr, steps))
    results = map(address, (norm, skipped, shared))
    torch.autograd.graph.increment_version(update.masters)  # tells the state guard of the write
    native.update(table.native, options, *inputs, *results, len(spanning), on)
    if rule.adapts:
        whole = all_reduce(shared, context.mesh, WORLD) if spanning else None
        native.finish_lamb(table.native, address(whole), on)
    return norm, skipped


def _fixed_settings(update: Update) -> Tensor | None:
    if update.settings is not None:
        return None
    rows = [Settings.of(given) for given in update.arguments]
    return torch.tensor(rows, dtype=torch.float64, device=update.context.device)


def _fields(update: Update, spanning: list[int]) -> Iterator[dict[str, Any]]:
    rows = {tensor: row for row, tensor in enumerate(spanning)}
    for segment in update.segments():
        group, copy = Group(*update.groups[segment.group]), segment.copy
        places: dict[str, Any] = {}
        for name, moment in zip("mv", segment.moments, strict=False):
            planes = moment.planes if isinstance(moment, Packed) else (moment,)
            places |= zip((name, f"{name}_exponents"), map(address, planes), strict=False)
        master = segment.master
        yield places | {
            "master": address(master.planes[1] if isinstance(master, Packed) else master),
            "split": isinstance(master, Packed),
            "width": getattr(extension().Width, update.width),
            "first": segment.start,
            "copy": address(copy),
            "copy_type": 0 if copy is None else DTYPE_CODES[copy.dtype],
            "norm_type": DTYPE_CODES[group.norm_dtype or torch.float32],
            "group": segment.tensor if update.step.dim() else segment.group,
            "adapt": group.adapt and update.rule.adapts,
            "counted": segment.counted,
            "shared_row": rows.get(segment.tensor, -1),
        }
