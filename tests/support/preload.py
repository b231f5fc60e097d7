"""Imported once by the fork server, from which the tests' other processes start in milliseconds."""

import importlib
import os

from tests.support.ranks import RANK_ENVIRONMENT

os.environ.update(RANK_ENVIRONMENT)  # torch reads some of it as it is imported
for module in (
    "torch._dynamo",
    "stepgraph.passes",
    "stepgraph.testing",
    "stepgraph._frontend.export",
):
    importlib.import_module(module)
