"""Which sites mean the same value in two programs."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable

from stepgraph._ir.body import Body

# The verifier numbers a pass's new nodes DEFINING:COUNT, or DEFINING+PASSES:COUNT if it optimizes.
_MADE_BY_A_PASS = re.compile(r"(\d+)(\+\d+)?:\d+")


def shared_sites(one: Body, other: Body) -> Callable[[str], bool]:
    """Once the histories part, a pass sees two graphs, and numbers its nodes otherwise."""
    both = zip(one.history, other.history, strict=False)
    common = itertools.takewhile(lambda pair: pair[0].text == pair[1].text, both)
    defining = sum(applied.defining for applied, _ in common)

    def is_shared(site: str) -> bool:
        made = _MADE_BY_A_PASS.match(site)
        return not made or (not made[2] and int(made[1]) <= defining)

    return is_shared
