"""The ```python blocks of these pages run, in order, as one script a page."""

import re
import runpy
from pathlib import Path

import pytest
import torch

DOCS = Path(__file__).parents[1] / "docs"
PAGES = ["../README.md", "comparing.md", "onnx.md", "optimizing.md", "writing-a-pass.md"]


def as_script(page):
    """The blocks on the lines that they have in the page, so that a traceback points there."""
    parts = re.split(r"(?ms)(?<=^```python\n)(.*?)(?=^```$)", page)
    return "".join(part if i % 2 else "\n" * part.count("\n") for i, part in enumerate(parts))


@pytest.mark.parametrize("name", PAGES)
def test_the_examples_run(name, tmp_path, monkeypatch):
    script = as_script((DOCS / name).read_text(encoding="utf-8"))
    assert script.strip()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # no compiling for examples
    (path := tmp_path / f"{Path(name).stem}.py").write_text(script, encoding="utf-8")
    runpy.run_path(str(path), run_name="__main__")


def test_the_page_on_passes_shows_the_sample_as_it_is():
    sample = (DOCS.parent / "samples" / "lion.py").read_text(encoding="utf-8")
    assert sample[sample.index("@dataclass") :] in (DOCS / "writing-a-pass.md").read_text("utf-8")
