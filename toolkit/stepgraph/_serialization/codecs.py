"""Small two-way translations between Python values and JSON, which compose into a schema.

Reading accepts exactly the form that writing gives, and builds only the classes that it was given.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from stepgraph._ir.errors import suggest


class Invalid(Exception):
    """A value that the format cannot hold. `where` grows as the error leaves each level."""

    def __init__(self, what: str, fix: str = "") -> None:
        super().__init__(what)
        self.what, self.fix = what, fix
        self.where: list[str | int] = []

    def __str__(self) -> str:
        place = "/".join(shown(key).strip("'") for key in reversed(self.where))
        return f"{self.what} (at {place})" if place else self.what


def shown(value: Any) -> str:
    """A value from a file, short and harmless enough for a message."""
    nested = type(value) in (list, dict)
    text = f"a {type(value).__name__}" if nested else repr(value)
    return text if len(text) <= 80 else text[:77] + "..."


def expected(wanted: str, value: Any) -> NoReturn:
    raise Invalid(f"{shown(value)} is not {wanted}")


def within(key: str | int, function: Callable[[Any], Any], value: Any) -> Any:
    try:
        return function(value)
    except Invalid as error:
        error.where.append(key)
        raise


@dataclass(frozen=True)
class Codec:
    write: Callable[[Any], Any]
    read: Callable[[Any], Any]


def plain(wanted: str, accepts: Callable[[Any], object]) -> Codec:
    """A value that JSON holds as it is."""

    def check(value: Any) -> Any:
        return value if accepts(value) else expected(wanted, value)

    return Codec(check, check)


def integer(least: int = 0, most: int = 2**63 - 1) -> Codec:
    return plain(f"an integer from {least}", lambda x: type(x) is int and least <= x <= most)


# Text ends up on terminals, which obey control characters.
_UNPRINTABLE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
TEXT = plain("printable text", lambda x: type(x) is str and not _UNPRINTABLE.search(x))
IDENTIFIER = plain("an identifier", lambda x: type(x) is str and x.isidentifier())
FLAG = plain("true or false", lambda x: type(x) is bool)


def choice(what: str, values: Mapping[str, Any]) -> Codec:
    """One of a fixed set, stored by name."""
    names = {value: name for name, value in values.items()}

    def read(name: Any) -> Any:
        if TEXT.read(name) not in values:
            raise Invalid(f"the {what} {shown(name)} is unknown", suggest(name, values))
        return values[name]

    return Codec(lambda x: names.get(x) or expected(f"a {what} that files can hold", x), read)


def optional(item: Codec) -> Codec:
    return Codec(
        lambda x: None if x is None else item.write(x),
        lambda x: None if x is None else item.read(x),
    )


def sequence(item: Codec, most: int) -> Codec:
    """A tuple, stored as a list."""

    def each(function: Callable[[Any], Any], values: Any) -> list[Any]:
        if not isinstance(values, list | tuple):
            expected("a list", values)
        if len(values) > most:
            raise Invalid(f"there are {len(values)} entries, and the limit is {most}")
        return [within(index, function, value) for index, value in enumerate(values)]

    return Codec(lambda x: each(item.write, x), lambda x: tuple(each(item.read, x)))


def mapping(key: Codec, item: Codec) -> Codec:
    """A dict, in order."""

    def each(function: Callable[[Any], Any], values: Any) -> dict[str, Any]:
        if not isinstance(values, dict):
            expected("an object", values)
        return {key.read(name): within(name, function, value) for name, value in values.items()}

    return Codec(lambda x: each(item.write, x), lambda x: each(item.read, x))


def one_of(**kinds: tuple[type, Codec]) -> Codec:
    """An instance of one of several classes, stored as an object whose one key says which."""
    tags = {cls: tag for tag, (cls, _) in kinds.items()}

    def write(instance: Any) -> dict[str, Any]:
        tag = tags.get(type(instance)) or expected("something that files can hold", instance)
        return {tag: kinds[tag][1].write(instance)}

    def read(stored: Any) -> Any:
        if not (isinstance(stored, dict) and len(stored) == 1 and stored.keys() <= kinds.keys()):
            expected(f"an object with one of the keys {', '.join(kinds)}", stored)
        ((tag, fields),) = stored.items()
        return within(tag, kinds[tag][1].read, fields)

    return Codec(write, read)


RECORDS: dict[type, dict[str, Codec]] = {}


def record(cls: type, /, **codecs: Codec) -> Codec:
    """A dataclass. Fields at their defaults are left out, so the defaults belong to the format.

    A field that the class has gained, and the schema has not, stops a write that would lose it.
    """
    RECORDS[cls] = codecs
    fields = dataclasses.fields(cls)
    defaults = {f.name: d for f in fields if (d := _default(f)) is not dataclasses.MISSING}

    def write(instance: Any) -> dict[str, Any]:
        if type(instance) is not cls:
            expected(f"a {cls.__name__}", instance)
        given = {field.name: getattr(instance, field.name) for field in fields}
        given = {n: x for n, x in given.items() if n not in defaults or x != defaults[n]}
        if unknown := given.keys() - codecs.keys():
            raise Invalid(f"the format has no place for {cls.__name__}.{min(unknown)}")
        return {n: within(n, codec.write, given[n]) for n, codec in codecs.items() if n in given}

    def read(stored: Any) -> Any:
        if not isinstance(stored, dict):
            expected("an object", stored)
        if unknown := stored.keys() - codecs.keys():
            fix = "upgrade stepgraph, if a newer one wrote the file"
            raise Invalid(f"the field {shown(min(unknown))} is unknown", fix)
        if missing := codecs.keys() - stored.keys() - defaults.keys():
            raise Invalid(f"the field {min(missing)!r} is missing")
        return cls(**{name: within(name, codecs[name].read, x) for name, x in stored.items()})

    return Codec(write, read)


def _default(field: dataclasses.Field[Any]) -> Any:
    return (
        field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    )
