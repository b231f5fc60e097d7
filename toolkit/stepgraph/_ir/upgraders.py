"""Upgraders, which let an op change while the program files that call it stay readable.

To change what an op's arguments mean, raise its `version` and say, beside its definition, what a
call of the previous version becomes:

    @upgrader("scale", version=1)
    def _scale_1(emit, x, divisor):             # the signature that version 1 had
        return emit(scale, x, factor=1 / divisor)

`emit` adds a call and returns its value, which is opaque, as the tensor arguments are. A call of
the op itself is of the next version, so an upgrader is written once and never changed; a call of
any other op is of that op's current version. An op that is renamed or removed keeps its upgrader.

A `grad` names one forward node and its inputs. So where that node is differentiated, the upgrader
must return one call that takes the same tensors. A new argument with a default needs none of this.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

Upgrader = Callable[..., Any]
UPGRADERS: dict[tuple[str, int], Upgrader] = {}


def upgrader(name: str, *, version: int) -> Callable[[Upgrader], Upgrader]:
    """Decorator: say what a stored call of an op's earlier version becomes when a file loads.

    The function gets `emit` and the stored arguments, and returns the call of the next version.

    Args:
        name: The op's name, with its library.
        version: The version that the function upgrades from.

    Example:
        >>> @sg.op("example", version=2)
        ... def shifted(x, *, by):
        ...     return x + by
        >>> @sg.upgrader("example.shifted", version=1)
        ... def _(emit, x, amount):
        ...     return emit(shifted, x, by=amount)
    """

    def register(function: Upgrader) -> Upgrader:
        UPGRADERS[name, version] = function
        return function

    return register
