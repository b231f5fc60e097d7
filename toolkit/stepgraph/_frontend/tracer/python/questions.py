"""What the model is told when it asks where and how it runs.

The truth comes first. If the model then does what no program can, export tries again with the
answer that models expect of a tracer, and the check against the real model must vouch for it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from types import FrameType
from typing import Any

import torch
from torch import nn

from stepgraph._frontend.tracer.fakes import CPU

from .places import is_a
from .source import current_line, is_own, is_users

CheckKey = tuple[str, int]  # a place in the model's code, and which visit to it within a call
_PASSES_ON = ("compiling", "exporting")
DEVICE_QUESTIONS: dict[str, Callable[[torch.device], Any]] = {
    "is_cuda": lambda device: device.type == "cuda",
    "is_cpu": lambda device: device.type == "cpu",
    "get_device": lambda device: -1 if device.index is None else device.index,
}


class Question(Enum):
    """In the order in which they get their second answers."""

    # May an attention with dropout stay one op? At first, yes.
    DRAWS_INSIDE = "draws inside"
    # May the turns of a loop over experts share one size? At first, yes.
    TURNS = "turns"
    # Has this expert any tokens? At first, yes; and then the example says.
    IDLE = "idle"
    # Is a slice with a constant bound, as in x[:, -3:], shorter where the tensor is? At first, yes.
    SLICE = "slice"
    # Does the state that the model branches on stay as it is? At first, yes.
    STATE = "state"
    # Which device is this tensor on? At first the model's, and then the CPU.
    DEVICE = "device"
    # Is this being compiled? The user's own code hears no, unless it then leaves torch's ops.
    COMPILING = "compiling"
    # Libraries hear yes at first: they then leave out their shortcuts that depend on data.
    # They hear no if that leaves out a guard.
    LIBRARY_COMPILING = "library compiling"


@dataclass(frozen=True)
class Answers:
    device: torch.device
    example: Mapping[str, torch.Tensor]
    changed: frozenset[Question] = frozenset()  # those that get their second answer
    asked: dict[Question, str] = field(default_factory=dict)  # with the first line that did
    decided: dict[CheckKey, bool] = field(default_factory=dict)  # the questions about data
    waived: set[CheckKey] = field(default_factory=set)  # those whose answer does not matter
    timed: dict[tuple[str, int], bool] = field(default_factory=dict)  # those about the clock
    lost_times: list[str] = field(default_factory=list)  # the lines at which a time gets away
    later: float = 0  # the seconds by which the clocks are put forward
    idle: str = ""  # see idle_experts.py
    idle_turns: tuple[int, ...] = (0, 1)  # whether that is for a loop's even turns, and its odd

    def changing(self, *questions: Question) -> Answers | None:
        """With the second answer to the first of these that was asked, if there is one."""
        found = [q for q in questions if q in self.asked and q not in self.changed][:1]
        changed = self.changed.union(found)
        return Answers(self.device, self.example, changed, {**self.asked}) if found else None

    def is_first(self, question: Question) -> bool:
        """Whether the question gets its first answer."""
        if question not in self.asked:
            self.asked[question] = current_line()
        return question not in self.changed

    def device_for(self, asker: FrameType) -> torch.device:
        """torch's own layers hear "CPU": what they do on a GPU only picks a kernel."""
        is_told = self.device != CPU and is_users(asker.f_code.co_filename)
        return self.device if is_told and self.is_first(Question.DEVICE) else CPU

    def is_compiling(self, asker: FrameType) -> bool:
        file, client = asker.f_code.co_filename, asker
        # A library's `is_torchdynamo_compiling()` asks for its caller, maybe through a decorator.
        if asker.f_code.co_name.endswith(_PASSES_ON):
            while client.f_back and client.f_code.co_name.endswith((*_PASSES_ON, "wrapper")):
                client = client.f_back
        if is_own(file) or is_own(client.f_code.co_filename):
            return not self.is_first(Question.COMPILING)
        return self.is_first(Question.LIBRARY_COMPILING) if is_users(file) else True

    def is_fake(self, asker: FrameType) -> bool:
        """The same question. But transformers asks it only before shortcuts, which must stay out:
        one that the example does not take would pass for a guard, and fail an unpadded batch."""
        while asker.f_back and asker.f_code.co_name in ("is_fake_tensor", "is_tracing"):
            asker = asker.f_back
        is_shortcut = str(asker.f_globals.get("__name__")).partition(".")[0] == "transformers"
        return is_shortcut or self.is_compiling(asker)


def is_autocast_enabled(asker: FrameType) -> bool:
    """It is off. But a helper that holds no tensor, and asks only to choose an autocast region,
    hears yes: Amp must see where the model would turn autocast off."""
    chooses = is_users(asker.f_code.co_filename) and "autocast" in asker.f_code.co_names
    return chooses and not any(is_a(x, torch.Tensor | nn.Module) for x in asker.f_locals.values())
