"""The fused optimizers on the GPU: the launches of their kernels, and the collectives between."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from stepgraph._ir.collectives import all_reduce
from stepgraph._ir.mesh import WORLD
from stepgraph._ops.kernels import DTYPE_CODES, address, extension, stream

from .segments import table_for
from .shards import Update


def apply(update: Update) -> tuple[Tensor, Tensor]:
    """Update this rank's shards. Returns the gradient norm, and whether the update was skipped."""
    context, rule, native = update.context, update.rule, extension()
    device, on = context.device, stream(context.device)
    key = ("update", *update.buffers)
    if key not in context.scratch:
        context.scratch[key] = sorted(update.spanning()) if rule.name == "lamb" else []
    spanning = context.scratch[key]
    table = table_for(context, key, update.gradient_spans(), lambda: _fields(update, spanning))

    partials = all_reduce(table.squared_norm(update.factor), context.mesh, WORLD)
    norm = torch.empty((), dtype=torch.float32, device=device)
    skipped = torch.empty((), dtype=torch.bool, device=device)
    shared = torch.empty((len(spanning), 2), dtype=torch.float64, device=device)
    options = native.Options(
        rule=getattr(native.Rule, rule.name),
        beta1=rule.betas[0],
        beta2=rule.betas[1],
        eps=rule.eps,
        nesterov=rule.nesterov,
        max_norm=update.max_norm or 0.0,
    )
    inputs = map(address, (partials, update.factor, update.lr, update.step))
    results = map(address, (norm, skipped, shared))
    torch.autograd.graph.increment_version(update.masters)  # tells the journal of the write
    native.update(table.native, options, *inputs, *results, len(spanning), on)
    if rule.name == "lamb":
        whole = all_reduce(shared, context.mesh, WORLD) if spanning else None
        native.finish_lamb(table.native, address(whole), on)
    return norm, skipped


def _fields(update: Update, spanning: list[int]) -> Iterator[dict[str, Any]]:
    rows = {tensor: row for row, tensor in enumerate(spanning)}
    for segment in update.segments():
        group, copy = segment.group, segment.copy
        m, v = [*(span.address for span in segment.moments), 0, 0][:2]
        yield {
            "master": segment.master.address,
            "m": m,
            "v": v,
            "copy": copy.address if copy else 0,
            "copy_type": DTYPE_CODES[copy.base.dtype] if copy else 0,
            "norm_type": DTYPE_CODES[group.norm_dtype or torch.float32],
            "weight_decay": group.weight_decay,
            "lr_scale": group.lr_scale,
            "adapt": group.adapt and update.rule.name == "lamb",
            "counted": segment.counted,
            "shared_row": rows.get(segment.tensor, -1),
        }
