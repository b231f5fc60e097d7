"""Drops the check of a question whose answer changes nothing, as in `if nan: print(...)`."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Collection

from stepgraph._ir.errors import StepgraphError

from .python.questions import Answers, CheckKey
from .tracing import ModelFailed, Trace

_MOST_QUESTIONS = 4  # each costs a trace, and so does each combination of the needless ones


def waive(trace: Trace, answers: Answers, retrace: Callable[[Answers], Trace]) -> None:
    """Where the other answer makes the model raise, its message becomes the check's."""
    keys = [key for key in trace.checks if key in answers.decided]

    def is_same(flipped: Collection[CheckKey]) -> bool:
        decided = {key: answer != (key in flipped) for key, answer in answers.decided.items()}
        try:
            other = retrace(dataclasses.replace(answers, decided=decided, asked={**answers.asked}))
        except ModelFailed as failure:
            if len(flipped) == 1:
                (key,) = flipped
                said = f"{type(failure.__cause__).__name__}: {failure.__cause__}".splitlines()[0]
                trace.checks[key] = trace.checks[key][0], f"At {key[0]} the model raises {said}"
            return False
        except StepgraphError:
            return False
        return other.digest.keys() == trace.digest.keys() and all(
            name in flipped or other.digest[name] == digest for name, digest in trace.digest.items()
        )

    needless = [key for key in keys if is_same([key])] if len(keys) <= _MOST_QUESTIONS else []
    together = (itertools.combinations(needless, n) for n in range(2, len(needless) + 1))
    if all(map(is_same, itertools.chain(*together))):
        for key in needless:
            del trace.checks[key], trace.digest[key]
            answers.waived.add(key)
