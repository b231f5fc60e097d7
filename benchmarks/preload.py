"""Imported once by the server that the contestants are forked from, which saves each 15 seconds."""

import importlib
import sys

import stepgraph as sg

# transformers would import it, and it starts CUDA, after which no process can be forked.
sys.modules["torchao"] = None  # type: ignore[assignment]
for name in sg.__all__:
    getattr(sg, name)
for name in "benchmarks.contestants", "transformers.modeling_utils", "torchvision":
    importlib.import_module(name)
del sys.modules["torchao"]
