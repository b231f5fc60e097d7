"""Each public name has its arguments and an example in its docstring, and the examples run."""

import doctest
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import stepgraph as sg
from stepgraph.integrations.lightning import StepgraphStrategy
from stepgraph.integrations.transformers import attach

ROOT = Path(__file__).parents[1]
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (sg, sg.passes, sg.nn, sg.testing)
    for name in module.__all__
    if not inspect.ismodule(getattr(module, name))
} | {"attach": attach, "StepgraphStrategy": StepgraphStrategy}
# Users get these from stepgraph, or only subclass them.
NOT_CALLED = (
    *(sg.Draft, sg.Lowered, sg.MemoryEstimate, sg.Pass, sg.Phase, sg.Profile, sg.Program),
    sg.Report,
)


def arguments(value):
    names = set() if value in NOT_CALLED else set(inspect.signature(value).parameters)
    if inspect.isclass(value) and sg.Optimizer in value.__mro__[1:]:
        names -= arguments(sg.Optimizer)
    return names


def test_each_public_name_has_its_arguments_and_an_example():
    for name, value in PUBLIC.items():
        text = inspect.getdoc(value)
        section = re.search(r"(?ms)^Args:\n(.*?)^$", text)
        described = re.findall(r"(?m)^    \**(\w+): ", section[1] if section else "")
        assert set(described) == arguments(value), name
        assert "\nExample:\n    >>> " in text, name


@pytest.fixture(scope="module")
def preamble():
    page, names = (ROOT / "docs/reference/api.md").read_text("utf-8"), {"__name__": "example"}
    exec(re.search(r"(?ms)^```python\n(.*?)^```$", page)[1], names)
    return names


@pytest.mark.quick(6)
@pytest.mark.parametrize("name", PUBLIC)
def test_the_example_runs(name, preamble, as_a_reader):
    text = inspect.getdoc(PUBLIC[name])
    example = doctest.DocTestParser().get_doctest(text, dict(preamble), name, None, None)
    assert not doctest.DocTestRunner().run(example).failed


@pytest.mark.slow
def test_the_site_builds_without_a_warning(tmp_path):
    pytest.importorskip("sphinx", reason="it needs the extra `docs`")
    done = subprocess.run(
        [sys.executable, "-m", "sphinx", "--fail-on-warning", ROOT / "docs", tmp_path],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    index = (tmp_path / "genindex.html").read_text("utf-8")
    assert [name for name in PUBLIC if f">{name.split('.')[-1]}" not in index] == []
