"""Checks that a trace also holds where a dynamic size is 1.

torch assumes that a symbolic size is at least 2, so `if len(x) == 1` silently takes one branch. The
model is therefore traced again at size 1, and the two graphs are compared.
"""

from __future__ import annotations

from collections.abc import Mapping

from stepgraph._ir.errors import StepgraphError
from stepgraph._ir.sizes import Size

from .dimensions import Dimensions
from .fakes import Fakes
from .fingerprints import Fingerprints
from .tracing import Trace, Tracer


def conditions_down_to_one(tracer: Tracer, trace: Trace, dimensions: Dimensions) -> list[Size]:
    """What the sizes must satisfy for `trace` to be what the model does."""
    dims, conditions = dimensions.dims, dimensions.conditions

    def holds_at_one(*names: str) -> bool:
        sizes = dims | dict.fromkeys(names, 1)
        fakes = Fakes()
        feeds = {f: fakes.tensor(t.dtype, t._at(sizes)) for f, t in dimensions.feed_types().items()}
        try:
            small = Fingerprints(tracer.trace(fakes, feeds))
            return Fingerprints(trace, dimensions.values(sizes)).difference(small) is None
        except (StepgraphError, ZeroDivisionError):  # the model itself cannot take that size
            return False

    allowed = [name for name in dims if holds_at_one(name)]
    for name in allowed:
        conditions = [
            Size(f"{name} == 1 or ({c})")
            if c.names == {name} and not satisfied(c, {name: 1})
            else c
            for c in conditions
        ]
    conditions = conditions + [Size(f"{name} >= 2") for name in dims if name not in allowed]
    if len(allowed) > 1 and not holds_at_one(*allowed):
        conditions.append(Size(f"{'*'.join(allowed)} >= 2"))
    return conditions


def satisfied(condition: Size, sizes: Mapping[str, int]) -> bool:
    try:
        return bool(condition.evaluate(sizes))
    except ZeroDivisionError:
        return False
