"""Replaces attributes of torch for a while. A patch of what is not there fails at once."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

ABSENT: Any = type("Absent", (), {"__repr__": lambda self: "unset"})()
_replaced: dict[int, Any] = {}  # what each patch hides, by its id


def unpatched(value: Any) -> Any:
    """What lay where `value` lies now, if it is a patch. That may be ABSENT."""
    return _replaced.get(id(value), value)


class Patches(ExitStack):
    """Undoes all of them on exit."""

    def __init__(self) -> None:
        super().__init__()
        self._thread = threading.get_ident()

    def in_own_thread(self) -> bool:
        return threading.get_ident() == self._thread

    def set(self, owner: Any, name: str, value: Any) -> None:
        getattr(owner, name)
        if name in vars(owner):
            self.callback(setattr, owner, name, vars(owner)[name])
        else:
            self.callback(delattr, owner, name)
        if callable(value) or isinstance(value, classmethod):
            self._note(value, vars(owner).get(name, ABSENT))
        setattr(owner, name, value)

    def shadow(self, namespace: dict[str, Any], name: str, value: Any) -> None:
        """Hide a builtin from the code that has these globals, unless they already do."""
        if name not in namespace:
            self._note(value, ABSENT)
            namespace[name] = value
            self.callback(namespace.pop, name, None)

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """In this thread, a call of the function `owner.name` becomes `wrapper(original, ...)`."""
        self.set(owner, name, self.wrapped(getattr(owner, name), wrapper))

    def wrapped(self, original: Any, wrapper: Callable[..., Any]) -> Callable[..., Any]:
        def patched(*args: Any, **kwargs: Any) -> Any:
            if not self.in_own_thread():
                return original(*args, **kwargs)
            return wrapper(original, *args, **kwargs)

        return patched

    def _note(self, value: Any, original: Any) -> None:
        if id(value) not in _replaced:
            _replaced[id(value)] = original
            self.callback(_replaced.pop, id(value))
