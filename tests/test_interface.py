"""Programs written against a release keep working: a line of the list may only be added."""

import dataclasses
import enum
import inspect
from pathlib import Path

import stepgraph as sg

PINNED = Path(__file__).parent / "data" / "interface.txt"
UNPINNED = ("sg.ir", "sg.ops")  # they follow the representation, and are not pinned


def call_form(name, function):
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return f"{name}{inspect.Signature(bare)}"


def describe(name, value):
    if name in UNPINNED:
        yield name
    elif inspect.ismodule(value):
        for member in value.__all__:
            yield from describe(f"{name}.{member}", getattr(value, member))
    elif not inspect.isclass(value):
        yield call_form(name, value) if inspect.isfunction(value) else name
    elif issubclass(value, enum.Enum):
        yield from (f"{name}.{member.name}" for member in value)
    elif issubclass(value, sg.Pass) and value is not sg.Pass:
        yield call_form(name, value)
    else:
        # Users get these from stepgraph, and do not make them.
        yield (
            name
            if value in (sg.Program, sg.Draft, sg.Report, sg.Profile, sg.Lowered, sg.MemoryEstimate)
            else call_form(name, value.__init__)
        )
        fields = (
            [f.name for f in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
        )
        for member in sorted({*vars(value), *fields, *(dir(value) if value is sg.Draft else ())}):
            if not member.startswith("_"):
                yield from describe(f"{name}.{member}", getattr(value, member, None))


def interface():
    return sorted(describe("sg", sg))


def test_the_public_names_and_signatures_are_those_pinned():
    assert interface() == PINNED.read_text("utf-8").splitlines()
