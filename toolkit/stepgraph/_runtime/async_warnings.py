"""Warns when one of a program's alarm flags is set, without ever waiting for the device."""

from __future__ import annotations

import warnings
from collections.abc import Mapping

import torch
from torch import Tensor

_RUNS_BETWEEN_LOOKS = 8


class Alarms:
    def __init__(self, messages: Mapping[str, str], state: Mapping[str, Tensor]) -> None:
        self._messages = list(messages.values())
        self._flags = [state[name] for name in messages]
        self._ringing = [False] * len(messages)
        self._runs = 0
        self._on_its_way: tuple[Tensor, torch.cuda.Event] | None = None

    def poll(self) -> None:
        if self._on_its_way and self._on_its_way[1].query():
            flags, self._on_its_way = self._on_its_way[0], None
            self._warn(flags)
        self._runs += 1
        if not self._flags or self._on_its_way:
            return
        if not self._flags[0].is_cuda:
            self._warn(torch.stack(self._flags))
        elif self._runs % _RUNS_BETWEEN_LOOKS == 0:
            self._on_its_way = (
                torch.stack(self._flags).to("cpu", non_blocking=True),
                torch.cuda.Event(),
            )
            self._on_its_way[1].record()

    def _warn(self, flags: Tensor) -> None:
        were_ringing, self._ringing = self._ringing, flags.tolist()
        for message, before, now in zip(self._messages, were_ringing, self._ringing, strict=True):
            if now and not before:
                warnings.warn(message, RuntimeWarning, stacklevel=4)
