"""What the model is told when it asks where and how it runs.

The truth comes first. If the model then does what no program can, export tries again with the
answer that models expect of a tracer, and the check against the real model must vouch for it.
"""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import torch

from stepgraph._compat.patches import Patches

from .fakes import CPU
from .source import current_line, is_own, is_users

_AM_I_COMPILED = ("is_compiling", "is_exporting")
_ORIGINALS = [getattr(torch.compiler, name) for name in _AM_I_COMPILED]
DEVICE_QUESTIONS: dict[str, Callable[[torch.device], Any]] = {
    "is_cuda": lambda device: device.type == "cuda",
    "is_cpu": lambda device: device.type == "cpu",
    "get_device": lambda device: -1 if device.index is None else device.index,
}


class Question(Enum):
    # Is a slice with a constant bound, as in x[:, -3:], shorter where the tensor is? At first, yes.
    SLICE = "slice"
    # Which device is this tensor on? At first the model's, and then the CPU.
    DEVICE = "device"
    # Is this being compiled? The user's own code hears no at first.
    COMPILING = "compiling"
    # Libraries hear yes at first: they then leave out their shortcuts that depend on data.
    LIBRARY_COMPILING = "library compiling"


@dataclass(frozen=True)
class Answers:
    device: torch.device
    changed: frozenset[Question] = frozenset()  # those that get their second answer
    asked: dict[Question, str] = field(default_factory=dict)  # with the first line that did

    def changing(self, *questions: Question) -> Answers | None:
        """With the second answer to the first of these that was asked, if there is one."""
        found = [q for q in questions if q in self.asked and q not in self.changed][:1]
        changed = self.changed.union(found)
        return dataclasses.replace(self, changed=changed, asked={**self.asked}) if found else None

    def is_first(self, question: Question) -> bool:
        """Whether the question gets its first answer."""
        if question not in self.asked:
            self.asked[question] = current_line()
        return question not in self.changed

    def device_for(self, file: str) -> torch.device:
        """torch's own layers hear "CPU": what they do on a GPU only picks a kernel."""
        is_told = self.device != CPU and is_users(file) and self.is_first(Question.DEVICE)
        return self.device if is_told else CPU

    def stand_ins(self) -> dict[int, Any]:
        """For the code that has written `from torch.compiler import is_compiling`."""
        return {id(f): Patches().wrapped(f, self._is_compiling) for f in _ORIGINALS}

    def patch(self, patches: Patches) -> None:
        for name in _AM_I_COMPILED:
            patches.wrap(torch.compiler, name, self._is_compiling)

    def _is_compiling(self, original: Any) -> bool:
        file = sys._getframe(2).f_code.co_filename
        if is_own(file):
            return not self.is_first(Question.COMPILING)
        return self.is_first(Question.LIBRARY_COMPILING) if is_users(file) else True
