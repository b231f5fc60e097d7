"""The one exception that users catch."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


class StepgraphError(Exception):
    """A mistake that the user can mend.

    Args:
        cause: What is wrong.
        fix: What to do about it.

    Example:
        >>> try:
        ...     forward.apply(P.Sgd(0.1))
        ... except sg.StepgraphError as error:
        ...     "Backward" in error.fix
        True
    """

    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(cause, fix)
        self.cause = cause
        self.fix = fix

    def __str__(self) -> str:
        return f"{self.cause}\n  fix: {self.fix}"


def listing(names: Iterable[object], most: int = 6) -> str:
    """`names` as a phrase, cut short if there are many."""
    texts = [str(name) for name in names]
    rest = f" and {len(texts) - most} more" if len(texts) > most else ""
    return (", ".join(texts[:most]) + rest) or "none"


def suggest(name: object, known: Iterable[str], otherwise: str | None = None) -> str:
    """The remedy for an unknown name: the nearest known one, so that `SGD` finds `Sgd`. If none is
    near, it is `otherwise`, by default the choices."""
    choices = list(known)
    same_letters = [choice for choice in choices if choice.lower() == str(name).lower()]
    if nearest := same_letters or difflib.get_close_matches(str(name), choices, n=1):
        return f"did you mean {nearest[0]!r}?"
    return f"choose from: {listing(choices)}" if otherwise is None else otherwise


def a_kind(value: object) -> str:
    """`a list`, or `an int`."""
    name = type(value).__name__
    return f"{'an' if name[0] in 'aeioAEIO' else 'a'} {name}"
