"""Checks of a pass's options when it is made, and selection by name when it is applied."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any, NoReturn

from stepgraph.ir import EXPERT, Body, Kind, StepgraphError, info, is_computation, listing, suggest

Patterns = Sequence[str]

# Options meet fp32 tensors, where numbers beyond these would become zero or inf.
_SMALLEST, _LARGEST = 1e-37, 1e38


def refuse(owner: object, option: str, value: Any, wanted: str) -> NoReturn:
    name = owner if isinstance(owner, str) else type(owner).__name__
    raise StepgraphError(f"{name} cannot take {option}={value!r}.", f"pass {wanted}")


def store(owner: object, option: str, value: Any) -> None:
    """Replace an option of a frozen pass by its plain, immutable form."""
    object.__setattr__(owner, option, value)


def number(
    owner: object, option: str, value: Any, *, positive: bool = False, below: float = _LARGEST
) -> float:
    valid = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (valid and (_SMALLEST if positive else 0) <= value < below):
        upper = f"below {below}" if below < _LARGEST else "within the range of fp32"
        refuse(owner, option, value, f"a number {'above' if positive else 'from'} 0 and {upper}")
    return float(value)


def check_number(owner: object, option: str, **bounds: Any) -> None:
    store(owner, option, number(owner, option, getattr(owner, option), **bounds))


def check_count(owner: object, option: str) -> None:
    value = getattr(owner, option)
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < 1:
        refuse(owner, option, value, "a whole number of at least 1")
    store(owner, option, int(value))


def check_flags(owner: object, *options: str) -> None:
    for option in options:
        if not isinstance(getattr(owner, option), bool):
            refuse(owner, option, getattr(owner, option), "True or False")


def check_choice(owner: object, option: str, choices: Iterable[str]) -> None:
    if getattr(owner, option) not in (choices := list(choices)):
        refuse(owner, option, getattr(owner, option), f"one of {listing(map(repr, choices))}")


def names(owner: object, option: str, value: Any) -> tuple[str, ...]:
    """A list of names or patterns. A lone string counts as a list of one."""
    found = [value] if isinstance(value, str) or not isinstance(value, Iterable) else list(value)
    if not all(isinstance(name, str) for name in found):
        refuse(owner, option, value, "a list of strings")
    return tuple(sorted(found) if isinstance(value, set | frozenset) else found)


def check_names(owner: object, *options: str) -> None:
    for option in options:
        store(owner, option, names(owner, option, getattr(owner, option)))


def matching_patterns(body: Body, patterns: Patterns) -> list[str]:
    """Those of the patterns that match some parameter."""
    return [pattern for pattern in patterns if _matching(_parameter_names(body), pattern)]


def select_parameters(body: Body, patterns: Patterns, option: str) -> set[str]:
    """The parameters that match a pattern under any of their names."""
    known = _parameter_names(body)
    chosen = {known[key] for key in _matches(known, patterns, option, "parameter")}
    _check_experts_alike(body, chosen.__contains__, option)
    return {body.variables[name].graph_name for name in chosen}


def select_modules(body: Body, patterns: Patterns, option: str) -> set[str]:
    """The paths of the modules that match a pattern, and of those inside them."""
    return set(outermost_modules(body, patterns, option))


def outermost_modules(body: Body, patterns: Patterns, option: str) -> dict[str, str]:
    """For each path that `select_modules` gives, the outermost matching module that holds it."""
    paths = {path for n in body.graph.nodes if is_computation(n) for path in info(n).modules}
    known = dict.fromkeys(parent for path in sorted(paths) for parent in enclosing_modules(path))
    chosen = _matches(known, patterns, option, "module")
    _check_experts_alike(body, lambda n: not chosen.isdisjoint(enclosing_modules(n)), option)
    holders = {path: [m for m in enclosing_modules(path) if m in chosen] for path in paths}
    return {path: found[0] for path, found in holders.items() if found}


def enclosing_modules(path: str) -> list[str]:
    """`a.b.c` gives `a`, `a.b` and `a.b.c`."""
    parts = path.split(".") if path else []
    return [".".join(parts[: end + 1]) for end in range(len(parts))]


def _check_experts_alike(body: Body, is_chosen: Callable[[str], bool], option: str) -> None:
    for name in body.parameters():
        names = body.logical_names([name])
        if len(set(map(is_chosen, names))) > 1:
            raise StepgraphError(
                f"{option} covers only some of {listing(names)}, which ExpertParallel joins.",
                "make the pattern cover all of them, or none",
            )


def check_no_experts(body: Body, what: str, fix: str) -> None:
    """Refuse what needs each rank's own gradient: an expert's is already summed over its group."""
    if EXPERT in body.axes:
        cause = f"{what} needs each rank's own gradients, which ExpertParallel does not keep apart."
        raise StepgraphError(cause, fix)


def check_not_quantized(owner: str, body: Body) -> None:
    """For the passes that give each rank other weights."""
    if any(variable.quantization for variable in body.variables.values()):
        raise StepgraphError(
            f"QuantizeFrozen cannot be combined with {owner}.",
            "to spread quantized weights over ranks, use ShardParameters",
        )


def _parameter_names(body: Body) -> dict[str, str]:
    parameters = (v for v in body.variables.values() if v.kind is Kind.PARAMETER)
    return {key: v.name for v in parameters for key in (v.name, *v.keys)}


def _matching(known: dict[str, Any], pattern: str) -> list[str]:
    return [pattern] if pattern in known else [n for n in known if fnmatchcase(n, pattern)]


def _matches(known: dict[str, Any], patterns: Patterns, option: str, what: str) -> set[str]:
    chosen: set[str] = set()
    for pattern in patterns:
        if not (found := _matching(known, pattern)):
            raise StepgraphError(
                f"The pattern {pattern!r} in {option} matches no {what}.", suggest(pattern, known)
            )
        chosen.update(found)
    return chosen
