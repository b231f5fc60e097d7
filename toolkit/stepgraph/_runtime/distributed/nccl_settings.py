"""What NCCL must find in the environment. It reads that once, so `import stepgraph` imports this.

A rank has a communicator for each mesh axis, and their collectives overlap. They can deadlock
unless every GPU starts them in one order, which NCCL_LAUNCH_ORDER_IMPLICIT makes the host's.
"""

from __future__ import annotations

import os
import sys

LAUNCH_ORDER = "NCCL_LAUNCH_ORDER_IMPLICIT"

_distributed = sys.modules.get("torch.distributed")
# A process group that is already there may have made its first collective.
MAY_BE_LATE = LAUNCH_ORDER not in os.environ and bool(
    _distributed and _distributed.is_initialized()
)
os.environ.setdefault(LAUNCH_ORDER, "1")
