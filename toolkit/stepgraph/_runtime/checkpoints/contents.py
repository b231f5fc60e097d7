"""Which of a program's variables a checkpoint keeps."""

from __future__ import annotations

from stepgraph._ir.body import Body
from stepgraph._ir.state.variables import Kind, Variable


def kept(body: Body, *, mid_merge: bool) -> dict[str, Variable]:
    """Copies follow from their sources, and so does a merge window that has not begun."""
    return {
        name: variable
        for name, variable in body.variables.items()
        if variable.kind not in (Kind.CONSTANT, Kind.COPY)
        and (mid_merge or not belongs_to_window(variable))
    }


def frozen(body: Body) -> set[str]:
    """The model's tensors that no run changes. Without an optimizer, those that none would."""
    changing, trains = body.assigned(), body.trains()
    return {
        name
        for name, variable in body.variables.items()
        if variable.kind in (Kind.PARAMETER, Kind.BUFFER)
        and name not in changing
        and (trains or not variable.trainable)
    }


def belongs_to_window(variable: Variable) -> bool:
    """A partial sum, or the value that a skipped window goes back to."""
    return variable.kind is Kind.WINDOW or variable.name == f"{variable.source}@kept"


def optional(body: Body) -> set[str]:
    """Reports, and buffers that neither a state_dict nor a run changes: passes may remove them."""
    assigned = body.assigned()
    return {
        name
        for name, variable in body.variables.items()
        if variable.kind is Kind.REPORT
        or (variable.kind is Kind.BUFFER and not variable.keys and name not in assigned)
    }
