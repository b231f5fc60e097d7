"""stepgraph: one static program for the whole training step, rewritten by passes and checked.

The public interface is `__all__` here and in `stepgraph.passes`, `stepgraph.nn` and
`stepgraph.testing`; passes are written with `stepgraph.ir` and `stepgraph.ops`. Anything whose
name starts with an underscore is private.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from ._runtime.distributed import nccl_settings as _nccl_settings  # noqa: F401

if TYPE_CHECKING:
    from . import ir as ir
    from . import nn as nn
    from . import ops as ops
    from . import passes as passes
    from . import testing as testing
    from ._comparison.compare import compare as compare
    from ._comparison.report import Report as Report
    from ._frontend.export import export as export
    from ._ir.body import Phase as Phase
    from ._ir.errors import StepgraphError as StepgraphError
    from ._ir.upgraders import upgrader as upgrader
    from ._onnx.from_onnx import from_onnx as from_onnx
    from ._onnx.to_onnx import to_onnx as to_onnx
    from ._ops.user_ops import op as op
    from ._rewrite.draft import Draft as Draft
    from ._rewrite.passes import Pass as Pass
    from ._rewrite.patterns import Pattern as Pattern
    from ._rewrite.program import Program as Program
    from ._runtime.executor import Executor as Executor
    from ._runtime.lowered import Lowered as Lowered
    from ._runtime.lowered import lower as lower
    from ._runtime.memory import MemoryEstimate as MemoryEstimate
    from ._runtime.memory import estimate_memory as estimate_memory
    from ._runtime.profiling import Profile as Profile
    from ._runtime.profiling import profile as profile
    from ._runtime.scope import Scope as Scope
    from ._serialization.program_file import load as load
    from ._training.train_step import TrainStep as TrainStep
    from .passes._optimizers.optimizer import Optimizer as Optimizer

__version__ = "0.2.0"

# Importing torch takes seconds, so each name is imported when it is first used.
_HOMES = {
    "Draft": "._rewrite.draft",
    "Executor": "._runtime.executor",
    "Lowered": "._runtime.lowered",
    "Optimizer": ".passes._optimizers.optimizer",
    "MemoryEstimate": "._runtime.memory",
    "Pass": "._rewrite.passes",
    "Pattern": "._rewrite.patterns",
    "Phase": "._ir.body",
    "Profile": "._runtime.profiling",
    "Program": "._rewrite.program",
    "Report": "._comparison.report",
    "Scope": "._runtime.scope",
    "StepgraphError": "._ir.errors",
    "TrainStep": "._training.train_step",
    "compare": "._comparison.compare",
    "estimate_memory": "._runtime.memory",
    "export": "._frontend.export",
    "from_onnx": "._onnx.from_onnx",
    "load": "._serialization.program_file",
    "lower": "._runtime.lowered",
    "op": "._ops.user_ops",
    "profile": "._runtime.profiling",
    "to_onnx": "._onnx.to_onnx",
    "upgrader": "._ir.upgraders",
}
_SUBMODULES = ("ir", "nn", "ops", "passes", "testing")
__all__ = [*_HOMES, *_SUBMODULES]  # noqa: PLE0604


def __getattr__(name: str) -> Any:
    if name in __all__ and name != "StepgraphError":
        importlib.import_module("._compat.torch_release", __name__)
    if name in _SUBMODULES:
        return importlib.import_module(f".{name}", __name__)
    if name in _HOMES:
        globals()[name] = getattr(importlib.import_module(_HOMES[name], __name__), name)
        return globals()[name]
    raise AttributeError(f"module 'stepgraph' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
