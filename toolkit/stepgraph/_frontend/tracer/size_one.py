"""Checks that a trace also holds where a dynamic size is 1.

torch assumes that a symbolic size is at least 2, so `if len(x) == 1` silently takes one branch. The
model is therefore traced again at size 1, and the two graphs are compared.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping

from stepgraph._ir.errors import StepgraphError
from stepgraph._ir.sizes import Size

from .dimensions import Dimensions
from .fakes import Fakes
from .fingerprints import Fingerprints
from .tracing import Trace, Tracer

# At these sizes an expression such as `seq - 1` or `seq // 2` can be 1.
_SMALL = (1, 2, 3)


def conditions_down_to_one(tracer: Tracer, trace: Trace, dimensions: Dimensions) -> list[Size]:
    """What the sizes must satisfy for `trace` to be what the model does."""
    dims, conditions = dimensions.dims, list(dimensions.conditions)

    def holds_at(small: Mapping[str, int]) -> bool:
        sizes, fakes = {**dims, **small}, Fakes()
        feeds = {f: fakes.tensor(t.dtype, t._at(sizes)) for f, t in dimensions.feed_types().items()}
        try:
            again = Fingerprints(tracer.trace(fakes, feeds))
            return Fingerprints(trace, dimensions.values(sizes)).difference(again) is None
        except (StepgraphError, ZeroDivisionError):  # the model itself cannot take that size
            return False

    allowed = []
    for name, size in itertools.product(dims, _SMALL):
        broken = [c for c in conditions if c.names == {name} and not satisfied(c, {name: size})]
        is_special = size == 1 or any(c.text.endswith("!= 1") for c in broken)
        if is_special and holds_at({name: size}):
            allowed += [name] if size == 1 else []
            needless = Size(f"{name} - {size - 1} != 1")
            conditions = [
                Size(f"{name} == {size} or {c}") if c in broken else c
                for c in conditions
                if c != needless
            ]
    conditions += [Size(f"{name} >= 2") for name in dims if name not in allowed]
    if len(allowed) > 1 and not holds_at(dict.fromkeys(allowed, 1)):
        conditions.append(Size(f"{'*'.join(allowed)} >= 2"))
    return conditions


def satisfied(condition: Size, sizes: Mapping[str, int]) -> bool:
    try:
        return bool(condition.evaluate(sizes))
    except StepgraphError:  # it divides by zero
        return False
