"""Imported once by the fork server, from which the tests' other processes start in milliseconds."""

import importlib
import os
import warnings
from pathlib import Path

import torch

from tests.support.ranks import RANK_ENVIRONMENT

os.environ.update(RANK_ENVIRONMENT)  # torch's compiler reads some of it as it is imported
for category in (DeprecationWarning, FutureWarning):  # as pyproject.toml has it for the tests
    warnings.filterwarnings("error", category=category, module="stepgraph")
importlib.import_module("torch._dynamo")
sg = importlib.import_module("stepgraph")
for name in sg.__all__:
    getattr(sg, name)

# A process that has touched a GPU, or has run a backward, cannot fork.
if not torch.cuda.device_count():
    torch.set_num_threads(1)
    sg.load(Path(__file__).parents[1] / "data" / "version1.sgp")  # the first inference is slow
