"""Importing this checks torch's release: stepgraph uses private parts of it, which change."""

from __future__ import annotations

import warnings

import torch

from stepgraph._ir.errors import StepgraphError

OLDEST, NEWEST = (2, 11), (2, 14)  # as in pyproject.toml


def check(version: str) -> None:
    release = tuple(map(int, version.split(".")[:2]))
    cause = "stepgraph supports torch {}.{} to {}.{}, but this is {}.".format(
        *OLDEST, *NEWEST, version
    )
    fix = "pip install 'torch>={}.{},<{}.{}'".format(*OLDEST, NEWEST[0], NEWEST[1] + 1)
    if release < OLDEST:
        raise StepgraphError(cause, fix)
    if release > NEWEST:
        warnings.warn(f"{cause} If anything fails: {fix}", RuntimeWarning, stacklevel=1)


check(torch.__version__)
