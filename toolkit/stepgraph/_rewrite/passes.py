"""What a pass is, the order in which passes may go, and how one is run."""

from __future__ import annotations

import dataclasses
import gc
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, ClassVar

import torch

from stepgraph._ir.body import Applied, Body, Phase, Table
from stepgraph._ir.errors import StepgraphError, listing
from stepgraph._ir.nodes import tensor_type
from stepgraph._ir.state.variables import LOSS_SCALE
from stepgraph._ir.verifier import Snapshot, check_same_interface, verified

from .draft import Draft
from .finalize_update import finalize_update, keep_overflows

NOTHING_TO_DO = "nothing to do"


class Pass:
    """A rewrite of a program. Subclass it as a frozen dataclass whose fields are the options.

    Attributes:
        defining: By default a pass is *optimizing*: it promises the same results, and `compare`
            holds it to that. A defining pass changes what is computed, and is applied to the
            baseline too.
        phase: Where in a pipeline it may stand; by default anywhere.
        provides: What it gives a program, which only one pass may. The built-in passes provide "a
            loss", "casts", "gradients", "a loss scale", "a merge", "a reduction" and "an
            optimizer", among others.
        requires: What must come before it: names of passes, or what passes provide.
        precedes: Likewise, what must not come before it.

    Example:
        >>> @dataclasses.dataclass(frozen=True)
        ... class UseRelu(sg.Pass):
        ...     defining = True
        ...     def rewrite(self, draft):
        ...         draft.apply_rule("gelu", lambda draft, node: draft.emit(F.relu, node.args[0]))
        >>> forward.apply(UseRelu()).op_counts()["relu"]
        1
    """

    defining: ClassVar[bool] = False
    phase: ClassVar[Phase] = Phase.ANY
    provides: ClassVar[str] = ""
    requires: ClassVar[tuple[str, ...]] = ()
    precedes: ClassVar[tuple[str, ...]] = ()

    def rewrite(self, draft: Draft) -> None:
        """Edit `draft`, a private copy of the program."""
        raise StepgraphError("It does not say what to do.", "define rewrite(self, draft) in it")

    def _record(self) -> Applied:
        options: list[str] = []
        instance: Any = self
        for field in dataclasses.fields(instance) if dataclasses.is_dataclass(instance) else ():
            value = getattr(self, field.name)
            if field.default is dataclasses.MISSING and not field.kw_only:
                options.append(repr(value))
            elif repr(value) != repr(field.default):
                options.append(f"{field.name}={value!r}")
        name = type(self).__name__
        text = f"{name}({', '.join(options)})"
        return Applied(name, text, self.defining, self.phase, self.provides)


def check_pipeline(history: Sequence[Applied], passes: Sequence[Any]) -> None:
    """Refuse a wrong order before any work is done, and say what to move."""
    for given in passes:
        if not isinstance(given, Pass):
            if isinstance(given, type) and issubclass(given, Pass):
                cause = f"apply takes passes, but got {given.__name__}, the class itself."
                raise StepgraphError(cause, f"write {given.__name__}()")
            cause = f"apply takes passes, but got {type(given).__name__}."
            raise StepgraphError(cause, "write apply(*passes) for a list")
        if not isinstance(given.phase, Phase):
            cause = f"{type(given).__name__} has the phase {given.phase!r}."
            raise StepgraphError(cause, f"use one of sg.Phase: {listing(p.name for p in Phase)}")
        for option in ("requires", "precedes"):
            if isinstance(name := getattr(given, option), str):
                cause = f"{type(given).__name__}.{option} is one string."
                raise StepgraphError(cause, f"write {option} = ({name!r},)")
    pipeline = [*history, *(given._record() for given in passes)]
    new = dict(enumerate(passes, len(history)))
    for position, given in new.items():
        later = pipeline[position]
        for earlier in pipeline[:position]:
            if later.provides and later.provides == earlier.provides:
                cause = f"provides {later.provides}, which {earlier.name} already does."
                raise _failure(pipeline, position, cause, "keep only one of the two")
        for at, earlier in enumerate(pipeline[:position]):
            awaited = _unmet(new[at], pipeline[:at]) if at in new else []
            if (
                _has_earlier_phase(later, earlier)
                or _is_among(earlier, given.precedes)
                or _is_among(later, awaited)
            ):
                fix = f"move {later.name} before {earlier.name}"
                raise _failure(pipeline, position, f"cannot come after {earlier.name}.", fix)
    for position, given in new.items():
        for wanted in _unmet(given, pipeline[:position]):
            cause = f"needs {wanted}, but no earlier pass provides that."
            raise _failure(pipeline, position, cause, f"insert {_provider(wanted)} before it")


def _has_earlier_phase(later: Applied, earlier: Applied) -> bool:
    if later.phase is Phase.ANY:
        return later.defining and earlier.phase is Phase.LAST
    return later.phase < earlier.phase


def _is_among(applied: Applied, entries: Collection[str]) -> bool:
    return applied.name in entries or applied.provides in entries


def _unmet(given: Pass, earlier: Sequence[Applied]) -> list[str]:
    return [wanted for wanted in given.requires if not any(_is_among(a, [wanted]) for a in earlier)]


def _provider(wanted: str) -> str:
    """The first pass to have been defined that meets a requirement, as users write it."""
    classes = [Pass]
    for known in classes:
        if wanted in (known.__name__, known.provides) and not known.__name__.startswith("_"):
            return f"{known.__name__}()"
        classes += known.__subclasses__()
    return f"a pass that provides {wanted}"


def _failure(pipeline: Sequence[Applied], position: int, cause: str, fix: str) -> StepgraphError:
    names = ", ".join(applied.name for applied in pipeline)
    head = f"{pipeline[position].name} (pass {position + 1} of {len(pipeline)})"
    return StepgraphError(f"{head} {cause}\n  pipeline: {names}", fix)


@contextmanager
def collecting_once() -> Iterator[None]:
    """Hold back Python's collector. It would walk the growing graphs again and again, which is
    nearly half of the time for a deep model, and makes that time grow faster than the depth."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
    gc.collect(0)


@collecting_once()
def run_pass(body: Body, given: Pass, rest: Sequence[Pass] = (), *, spent: bool = False) -> Body:
    """`body` after one pass, verified. `rest` are the passes to come, for error messages.

    Nothing reads a `spent` body again, so its graph need not be copied.
    """
    applied, trained, before = given._record(), body.trains(), _declared(body)
    outputs = {name: tensor_type(node) for name, node in body.table(Table.OUTPUTS).items()}
    draft = Draft(body, take_graph=spent)
    snapshot, draft.body.history = Snapshot(draft.body), (*body.history, applied)
    gradients = dict(draft.table(Table.GRADIENTS))
    try:
        # The model may have been made, and exported, inside `with torch.device("meta")`.
        with torch.device("cpu") if torch.get_default_device().type == "meta" else nullcontext():
            given.rewrite(draft)
        if given.defining and trained and gradients != dict(draft.table(Table.GRADIENTS)):
            raise StepgraphError(
                "It changes the gradients after the optimizer has used them.",
                f"move {applied.name} before the optimizer",
            )
        if given.defining and LOSS_SCALE in body.variables:
            keep_overflows(draft, gradients)
        finalize_update(draft)
        result = verified(draft.body, in_place=True, since=snapshot)
        if not given.defining:
            check_same_interface(body.feeds, outputs, result)
    except StepgraphError as error:
        pipeline = [*draft.body.history, *(following._record() for following in rest)]
        providers = [p.name for p in pipeline[len(body.history) + 1 :] if p.provides == "gradients"]
        early = providers and error.fix.startswith("insert Backward")
        fix = f"move {providers[0]} before {applied.name}" if early else error.fix
        failure = _failure(pipeline, len(body.history), f"failed. {error.cause}", fix)
        raise failure from error.__cause__
    is_same = snapshot.has_same_calls(result) and _declared(result) == before
    notes = [NOTHING_TO_DO, *draft.notes] if is_same else draft.notes
    applied = dataclasses.replace(applied, note="; ".join(notes), remarks=tuple(draft.remarks))
    result.history = (*body.history, applied)
    # A pass may keep its draft, so a graph that a Program will hold is copied.
    return result if any(p.defining or not given.defining for p in rest) else result.copy()


def _declared(body: Body) -> list[Any]:
    values = {name: id(value) for name, value in body.values.items()}
    return [values, body.variables, body.buffers, body.every, body.axes, body.reduced, body.budget]
