"""Private parts of torch are used only in `_compat`, where each has its test."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PRIVATE = re.compile(r"\btorch(\.\w+)*\._(?!_)|\._(schema|cdata|version)\b|mock\.patch")


def test_no_other_module_reaches_into_torch():
    sources = (path for part in ("toolkit", "passes") for path in (ROOT / part).rglob("*.py"))
    found = [
        f"{path.relative_to(ROOT)}: {line.strip()}"
        for path in sources
        if "_compat" not in path.parts
        for line in path.read_text("utf-8").splitlines()
        if PRIVATE.search(line) and "torch.ops." not in line
    ]
    assert not found
