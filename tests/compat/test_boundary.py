"""Private parts of torch are used only in `_compat`, where each has its test."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
SOURCES = {
    path.relative_to(ROOT): path.read_text("utf-8")
    for part in ("toolkit", "passes")
    for path in (ROOT / part).rglob("*.py")
    if "_compat" not in path.parts
}
OF_TORCH = re.compile(
    r"torch(?!\.ops\.)(?:\.\w+)*\.(?:_[^_]|experimental)\w*|from torch.* import .*\b_\w+"
    r"|\._(?:schema|cdata|version)\b|mock\.patch"
)
# The names of ATen's ops are kept for good.
USED = re.compile(r'(?<!aten)(?<=[\w)\]])\.(_[^\W_]\w*)|attr\([\w.]+, "(_[^\W_]\w*)"')
DEFINED = re.compile(r"(?:def |self\.|\n *)(_\w+)")
OF_PYTHON = {"_asdict", "_exit", "_fields", "_getframe", "_make", "_replace"}


def test_no_other_module_imports_a_private_part_of_torch():
    assert not [(path, use) for path, text in SOURCES.items() for use in OF_TORCH.findall(text)]


def test_every_private_attribute_that_is_used_is_our_own():
    """`integrations` uses those of the trainers that it joins, and is tested against them."""
    ours = {
        *OF_PYTHON,
        "_compat",
        "_cuda",
        *(part for path in SOURCES for part in path.with_suffix("").parts),
    }
    ours |= {name for text in SOURCES.values() for name in DEFINED.findall(text)}
    found = [
        (path, name)
        for path, text in SOURCES.items()
        if "integrations" not in path.parts
        for name in map("".join, USED.findall(text))
        if name not in ours
    ]
    assert not found
