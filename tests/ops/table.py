"""All samples: the calls in each op's `samples.py`, and the programs in `*/programs.py` here."""

import importlib
from pathlib import Path

from stepgraph._ir.op import OPS
from stepgraph._ops.samples import sample_sets

BUILT_IN = [op for op in OPS.values() if not op.library]
SAMPLED = [op for op in BUILT_IN if sample_sets(op)]
PROGRAMS, GPU_PROGRAMS = {}, {}
for path in sorted(Path(__file__).parent.glob("*/programs.py")):
    module = importlib.import_module(f"tests.ops.{path.parent.name}.programs")
    PROGRAMS |= module.PROGRAMS
    GPU_PROGRAMS |= getattr(module, "GPU_PROGRAMS", {})
