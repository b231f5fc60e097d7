"""Checks whether a trace also holds at the smallest sizes.

torch assumes that a symbolic size is at least 2, so `if len(x) == 1` silently takes one branch. And
its shape rules ask whether `seq - 1` is 1, or whether a slice is contiguous, which rules out sizes
that no op minds. At such sizes the model is traced again, and the two graphs are compared.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping

from stepgraph._ir.errors import StepgraphError
from stepgraph._ir.sizes import Size

from .dimensions import Dimensions
from .fakes import Fakes
from .fingerprints import Fingerprints
from .python.questions import Answers
from .tracing import Trace, Tracer

Point = Mapping[str, int]  # sizes for some of the dimensions; the others are as in the example
_LARGEST_SMALL, _FEW = 128, 16  # sizes at which a derived one may be 1; and any other question
_MOST_TRACES = 3  # for each dimension beyond its size 1, and for their combinations


def trace_at(sizes: Point, tracer: Tracer, dimensions: Dimensions, answers: Answers) -> Trace:
    fakes, types = Fakes(), dimensions.feed_types()
    feeds = {feed: fakes.tensor(t.dtype, t.shape_at(sizes)) for feed, t in types.items()}
    return tracer.trace(fakes, feeds, answers)


def conditions_down_to_one(
    tracer: Tracer, trace: Trace, dimensions: Dimensions, answers: Answers
) -> list[Size]:
    """What the sizes must satisfy for `trace` to be what the model does."""
    dims, of_layouts = dimensions.dims, dimensions.of_layouts
    # Each condition, with the points at which it need not hold.
    exempt: dict[Size, list[Point]] = {condition: [] for condition in dimensions.conditions}

    def broken_at(point: Point) -> list[Size]:
        return [c for c in exempt if not _holds(c, exempt[c], {**dims, **point})]

    def admit(point: Point) -> bool:
        sizes = {**dims, **point}
        try:
            again = Fingerprints(trace_at(sizes, tracer, dimensions, answers))
            if Fingerprints(trace.likeliest or trace, dimensions.values(sizes)).difference(again):
                return False
        except (StepgraphError, ZeroDivisionError):  # the model itself cannot take that size
            return False
        for condition in broken_at(point):
            exempt[condition].append(point)
        return True

    def is_settled(condition: Size) -> bool:
        """One size at which it does not matter shows that it only asked how a tensor lies."""
        return condition in of_layouts and any(1 not in p.values() for p in exempt[condition])

    admitted: dict[str, list[int]] = {}
    needed: set[Size] = set()
    for name, example in dims.items():
        admitted[name], others = [], 0
        for size in range(min(example - 1, _LARGEST_SMALL), 1, -1):
            broken = [c for c in broken_at({name: size}) if not is_settled(c)]
            if not broken or needed.intersection(broken):
                continue
            is_other = not of_layouts.issuperset(broken)
            if is_other and (size > _FEW or (others := others + 1) > _MOST_TRACES):
                continue
            if admit({name: size}):
                admitted[name].append(size)
            else:
                needed.update(broken)
        admitted[name] += [1] if admit({name: 1}) else []
    for condition in exempt:  # one about a product, such as a map's pixels, needs all to be small
        if condition in of_layouts and len(condition.names) > 1:
            smaller = range(_LARGEST_SMALL, 0, -1)
            points = ({n: min(size, dims[n]) for n in sorted(condition.names)} for size in smaller)
            point = next((p for p in points if condition in broken_at(p)), None)
            if point and not is_settled(condition):
                admit(point)
    found = [Size(f"{name} >= 2") for name in dims if 1 not in admitted[name]]
    ones = [name for name in dims if 1 in admitted[name]]
    if len(ones) > 1 and not admit(dict.fromkeys(ones, 1)):
        found.append(Size(f"{'*'.join(ones)} >= 2"))
    special = {name: sizes for name, sizes in admitted.items() if sizes}
    corners = (dict(zip(special, c, strict=True)) for c in itertools.product(*special.values()))
    for corner in itertools.islice(corners, _MOST_TRACES if len(special) > 1 else 0):
        if broken_at(corner):
            admit(corner)

    def is_needless(condition: Size) -> bool:
        is_ops, points = condition in dimensions.of_ops, exempt[condition]
        if is_settled(condition):
            return True
        return bool(is_ops or points) and _always(condition, points, dims, found)

    return [_excepting(c, exempt[c]) for c in exempt if not is_needless(c)] + found


def satisfied(condition: Size, sizes: Mapping[str, int]) -> bool:
    try:
        return bool(condition.evaluate(sizes))
    except StepgraphError:  # it divides by zero
        return False


def _holds(condition: Size, exempt: list[Point], sizes: Point) -> bool:
    return satisfied(condition, sizes) or any(point.items() <= sizes.items() for point in exempt)


def _always(condition: Size, exempt: list[Point], dims: Point, given: list[Size]) -> bool:
    """Whether it rules nothing out. It must be simple enough that a few sizes tell."""
    names = sorted(condition.names.union(*exempt))
    probes = [
        (*range(1, 9 if names[1:] else 2**10), dims[name], dims[name] + 1, 2**40 + 1)
        for name in names
    ]
    points = ({**dims, **dict(zip(names, p, strict=True))} for p in itertools.product(*probes))
    possible = (sizes for sizes in points if all(satisfied(each, sizes) for each in given))
    return len(names) <= 3 and all(_holds(condition, exempt, sizes) for sizes in possible)


def _excepting(condition: Size, exempt: list[Point]) -> Size:
    points = (" and ".join(f"{name} == {size}" for name, size in p.items()) for p in exempt)
    return Size(" or ".join([*points, condition.text]))
