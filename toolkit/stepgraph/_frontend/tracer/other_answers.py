"""Traces the model with other answers to its questions, to learn which of them matter."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections import Counter
from collections.abc import Callable, Collection

from stepgraph._ir.errors import StepgraphError

from .fingerprints import Fingerprints
from .ops.idle_experts import ALL_SKIPPED, NOTHING_PUT_BACK
from .python import clocks
from .python.questions import Answers, CheckKey, Question
from .python.source import LeavesTorch, refusal
from .recording import facts
from .tracing import ModelFailed, Trace

_MOST_QUESTIONS = 4  # each costs a trace, and so does each combination of the needless ones
_LONG_LOOP = 12  # turns
_MOST_TIMES = 32  # traces, for all the paths that the clock can choose


def waive(trace: Trace, answers: Answers, retrace: Callable[[Answers], Trace]) -> None:
    """Drops the check of a question whose answer changes nothing, as in `if nan: print(...)`.

    Where the other answer makes the model raise, its message becomes the check's.
    """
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


def check_skips(trace: Trace, answers: Answers, retrace: Callable[[Answers], Trace]) -> None:
    """Skipping an expert must only leave out putting back its rows; see idle_experts.py."""

    def summary(idle: str, turns: tuple[int, ...]) -> object:
        decided = {**answers.decided}
        other = retrace(dataclasses.replace(answers, idle=idle, idle_turns=turns, decided=decided))
        digests = Fingerprints(other).summary().items()
        return {key: digest for key, digest in digests if isinstance(key, str)}, other.skips

    def holds(*turns: int) -> bool:
        try:
            skipped = summary(ALL_SKIPPED, turns)
        except ModelFailed:
            return len(turns) > 1 and holds(0) and holds(1)
        return skipped == summary(NOTHING_PUT_BACK, turns)

    try:
        if not trace.skips or holds(0, 1):
            return
    except StepgraphError:
        pass
    raise refusal(
        "does something else for an expert without tokens than to add nothing",
        "run every expert, also on no rows, and put its answers back with index_add_",
        next(iter(trace.skips)),
    )


def refuse_clocks(trace: Trace, answers: Answers, retrace: Callable[[Answers], Trace]) -> None:
    """No run can check the clock, so every path that it can choose must give the same program."""
    paths = [(list(answers.timed.items()), 0)]  # each with the number of answers that were forced
    for asked, forced in paths:
        for position, (question, answer) in enumerate(asked[forced:], forced):
            timed = dict([*asked[:position], (question, not answer)])
            with contextlib.suppress(StepgraphError):
                other = dataclasses.replace(answers, timed=timed, decided={**answers.decided})
                if len(paths) < _MOST_TIMES and retrace(other).digest == trace.digest:
                    paths.append((list(timed.items()), position + 1))
                    continue
            raise refusal(clocks.READS_CLOCK, clocks.CLOCK_FIX, question[0])
    for later in clocks.LATER if answers.lost_times else ():
        with contextlib.suppress(StepgraphError):
            other = dataclasses.replace(
                answers, timed={**answers.timed}, decided={**answers.decided}
            )
            if retrace(dataclasses.replace(other, later=later)).digest == trace.digest:
                continue
        raise refusal(clocks.READS_CLOCK, clocks.CLOCK_FIX, answers.lost_times[0])


def prefers_eager(trace: Trace, answers: Answers, retrace: Callable[[Answers], Trace]) -> bool:
    """Whether a library, told that it is compiled, has left out a question about data; or has
    spelled out as a long loop an op that some compilers lack.

    A shortcut that the example takes does not count, if the other answer gives the same program.
    """
    eager = answers.changing(Question.LIBRARY_COMPILING)
    if eager is None:
        return False
    try:
        other = retrace(eager)
    except StepgraphError as error:
        if isinstance(error, LeavesTorch | ModelFailed):  # for a kernel: the check vouches for that
            return False
        raise StepgraphError(
            f"{error.cause}\nA library leaves that out when it is compiled, which may matter on "
            "other batches than the example.",
            f"{error.fix}; or pass check=False, to take the library's compiled branch",
        ) from None
    if len(other.checks) <= len((trace.likeliest or trace).checks) + len(answers.waived):
        return len(other.nodes) < len(trace.nodes) and bool(_loops(trace) - _loops(other))
    flipped = {key: answer == (key in answers.decided) for key, answer in eager.decided.items()}
    with contextlib.suppress(StepgraphError):
        general = retrace(dataclasses.replace(eager, decided=flipped))
        compiled = Fingerprints(retrace(answers)).summary()
        return not compiled.items() <= Fingerprints(general).summary().items()
    return True


def _loops(trace: Trace) -> set[str]:
    """The lines that call one op many times for one module."""
    calls = Counter((facts(n).info.source, facts(n).info.module, n.target) for n in trace.nodes)
    return {line for (line, *_), count in calls.items() if count >= _LONG_LOOP}
