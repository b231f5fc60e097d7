"""What a worker process runs. It imports the libraries once, and then serves many models."""

from __future__ import annotations

import faulthandler
import gc
import os
import signal
import warnings
from typing import Any

# None of these bears on a result. The names of kernels would keep equal ones apart in the cache.
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "TORCHINDUCTOR_UNIQUE_KERNEL_NAMES": "0",
    "TRITON_DISABLE_LINE_INFO": "1",
    "TRITON_STORE_BINARY_ONLY": "1",
    "STEPGRAPH_CACHE": "",
}


def start() -> None:
    os.environ.update(ENVIRONMENT)
    warnings.simplefilter("ignore")
    gc.disable()  # between models is often enough


def names() -> list[str]:
    from . import architectures

    return architectures.names()


def run(
    earlier: dict[str, Any], backends: dict[str, str], most_ops: int, seconds: int
) -> dict[str, Any]:
    """`seconds` are the processor's. If native code hangs, the process ends."""
    import torch._inductor.config

    from . import trial

    def stop(*_: object) -> None:
        raise trial.TooLong(f"it took more than {seconds} seconds")

    gc.collect()
    gc.freeze()  # or each collection walks all that the libraries have imported
    torch.cuda.empty_cache()
    torch._inductor.config.triton.autotune_pointwise = False  # any block size gives the same bits
    signal.signal(signal.SIGPROF, stop)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    faulthandler.dump_traceback_later(3 * seconds, exit=True)
    try:
        return trial.run(earlier, backends, most_ops)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        faulthandler.cancel_dump_traceback_later()
