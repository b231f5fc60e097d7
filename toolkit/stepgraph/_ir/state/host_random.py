"""The state of Python's and NumPy's global random generators."""

from __future__ import annotations

import random
from typing import Any

import numpy


def random_state() -> tuple[Any, ...]:
    kind, keys, *rest = numpy.random.get_state()
    return random.getstate(), (kind, tuple(keys), *rest)


def set_random_state(state: tuple[Any, ...]) -> None:
    random.setstate(state[0])
    numpy.random.set_state(state[1])
