"""Our own ops, a folder for each family.

A folder's `__init__.py` holds the definitions, in plain torch, with their traits. Its other modules
hold the implementations, the patterns that produce the ops, and their sample inputs. Each of them
registers itself, so importing this package imports them all, which a loaded program relies on.
"""

import importlib
import pkgutil

from stepgraph._compat import (
    torch_release as torch_release,  # first: it refuses an unsupported torch
)

# Only tests need `samples.py`. Triton exists only on some systems, so an implementation imports
# its `triton_*.py` when it first runs.
for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    if not _module.name.rpartition(".")[2].startswith(("samples", "triton_")):
        importlib.import_module(_module.name)
