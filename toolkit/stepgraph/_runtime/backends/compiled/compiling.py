"""Code for one kind of run: from the disk cache, or lowered and compiled."""

from __future__ import annotations

import logging
import pickle
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from stepgraph._compat import inductor
from stepgraph._ir.body import Body
from stepgraph._ir.context import Context
from stepgraph._ir.nodes import value_type
from stepgraph._ir.op import Op, is_foreign
from stepgraph._ir.printer import program_text
from stepgraph._ir.progress import progress
from stepgraph._ir.sizes import Size
from stepgraph._ir.types import TensorType
from stepgraph._lowering.memory.budget import check_budget
from stepgraph._lowering.pipeline import expand, run_passes
from stepgraph._lowering.registry import LOWERED_PASSES, skipped_passes
from stepgraph._lowering.schedule import Schedule
from stepgraph._rewrite.passes import collecting_once

from . import disk_cache, triton_kernels
from .executable import Executable, NotStorable, compile_lowered

_log = logging.getLogger("stepgraph")


@collecting_once()
def executable_for(
    body: Body,
    schedule: Schedule,
    state: Mapping[str, Tensor],
    symbols: Sequence[str],
    context: Context,
) -> Executable:
    """For the context's sizes, and for other values of the `symbols` too where it can be."""
    types = (value_type(node) for node in schedule.nodes)
    fp16 = any(isinstance(t, TensorType) and t.dtype == torch.float16 for t in types)
    settings = inductor.options(fp16=fp16, in_order=body.budget is not None)
    skip, key = skipped_passes(), None
    if disk_cache.folder() and _is_all_our_code(schedule):
        fixed = {name: size for name, size in context.dims.items() if name not in symbols}
        targets = [str(node.target) for node in schedule.nodes]
        run = program_text(body, comments=False), schedule.blocks, list(schedule.fetches), targets
        layout = context.mesh, body.buffers
        key = disk_cache.key_of(context.device, settings, run, fixed, symbols, layout, sorted(skip))
    # Symbolic code may hold only for some sizes; then other sizes need a further entry.
    while key and (stored := disk_cache.load(key)) and not fits(stored[0], context.dims):
        key = disk_cache.next_key(key)
    if key and stored:
        try:
            return pickle.loads(stored[1])
        except Exception as error:
            _log.warning("Cached code did not load (%s), and is being rebuilt.", error)

    with progress("compiling: lowering the step") as update:
        lowered = run_passes(expand(body, schedule, state, context, symbols), skip)
        check_budget(lowered)
    with triton_kernels.compiling(lowered):
        executable = compile_lowered(lowered, settings, update)
    if key:
        with suppress(NotStorable):
            disk_cache.store(key, (executable.assumptions, pickle.dumps(executable)))
    return executable


def fits(assumptions: Sequence[Size], dims: Mapping[str, int]) -> bool:
    return all(assumption.evaluate(dims) for assumption in assumptions)


def _is_all_our_code(schedule: Schedule) -> bool:
    """No key shows an edit to another library's op, or to a user's op, kernel or pass."""
    targets = {node.target for node in schedule.nodes}
    ops = [target for target in targets if isinstance(target, Op)]
    code: list[Any] = [*LOWERED_PASSES.values(), *(each.definition for each in ops)]
    code += [found.function for each in ops for found in each.implementations]
    ours = (getattr(each, "__module__", "").startswith("stepgraph.") for each in code)
    return all(ours) and not any(map(is_foreign, targets))
