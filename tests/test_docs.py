"""The manual's examples run, and its links and paths lead somewhere."""

import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from stepgraph._cli import recipes
from stepgraph._cli.app import app

ROOT = Path(__file__).parents[1]
MANUAL = sorted((ROOT / "docs").rglob("*.md"))
PAGES = {p.name: p for p in (*sorted(ROOT.glob("*.md")), *MANUAL)}
COMMAND_LINE = "command-line.md"  # its Python blocks are recipes
COSTLY = ("fine-tuning.md", "tutorial.md")


def text_of(name):
    return PAGES[name].read_text("utf-8")


def blocks(name, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```$", text_of(name))


def as_script(page):
    """The blocks on the lines that they have in the page, so that a traceback points there."""
    parts = re.split(r"(?ms)(?<=^```python\n)(.*?)(?=^```$)", page)
    return "".join(part if i % 2 else "\n" * part.count("\n") for i, part in enumerate(parts))


def torchrun(*arguments):
    command = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1", *arguments]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stdout + done.stderr


def with_scripts():
    """torchrun's ranks each import torch anew, which is slow."""
    for name in (n for n in PAGES if blocks(n, "python") and n != COMMAND_LINE):
        has_ranks = blocks(name, "python")[0].startswith("# torchrun")
        yield pytest.param(name, marks=[pytest.mark.slow] * (has_ranks or name in COSTLY))


@pytest.mark.parametrize("name", list(with_scripts()))
def test_the_python_blocks_run_as_one_script(name, as_a_reader):
    """One that starts with a torchrun command, in a comment, is run so."""
    script, path = as_script(text_of(name)), Path(name).with_suffix(".py")
    path.write_text(script, "utf-8")
    if ranks := re.match(r"\s*# torchrun .*--nproc-per-node (\d+)", script):
        torchrun("--standalone", "--nproc-per-node", ranks[1], str(path))
    else:
        runpy.run_path(str(path), run_name="__main__")


@pytest.mark.slow
def test_the_command_lines_examples_run(as_a_reader, monkeypatch):
    assert all(recipes.parse(recipe, COMMAND_LINE) for recipe in blocks(COMMAND_LINE, "python"))
    shutil.copytree(ROOT / "samples" / "shell", "samples/shell")
    for line in "".join(blocks("offline.md", "sh")).splitlines():
        command, *arguments = shlex.split(line, comments=True)
        if command == "python":
            monkeypatch.setattr(sys, "argv", arguments)
            runpy.run_path(arguments[0], run_name="__main__")
        elif command == "torchrun":
            torchrun(*arguments)
        else:
            result = CliRunner().invoke(app, arguments, catch_exceptions=False)
            assert (command, result.exit_code) == ("stepgraph", 0), result.output
    assert Path("half.onnx").exists()


def test_the_page_on_optimizers_shows_the_sample_as_it_is():
    sample = (ROOT / "samples" / "lion.py").read_text("utf-8")
    assert sample[sample.index("@dataclass") :] in text_of("writing-an-optimizer.md")


def test_the_architecture_shows_what_is_printed(as_a_reader, capsys):
    exec("".join(blocks("architecture.md", "python")[:3]), {})
    printed = capsys.readouterr().out
    shown = "".join(blocks("architecture.md", "text")).splitlines()
    assert [line for line in shown if line not in printed and line != "  ..."] == []


def test_the_architecture_names_files_that_exist():
    sources = [*ROOT.glob("toolkit/**/*.py"), *ROOT.glob("passes/**/*.py"), *ROOT.glob("s*/*.py")]
    for path in re.findall(r"`(\w+/[\w/]*(?:\.py)?)`", text_of("architecture.md")):
        assert (ROOT / path).exists() or any(f"/{path}" in s.as_posix() for s in sources), path


def test_the_readme_lists_every_page():
    missing = [p.name for p in MANUAL if f"({p.relative_to(ROOT)})" not in text_of("README.md")]
    assert missing == ["index.md"]


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text("utf-8"))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("name", PAGES)
def test_links_and_paths_lead_somewhere(name):
    page, prose = PAGES[name], re.sub(r"(?ms)^```.*?^```$|`[^`\n]*`", "", text_of(name))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
    for path in re.findall(
        r"(?<![\w/])(?:tests|samples|benchmarks|csrc)/[\w/.*]*\w", text_of(name)
    ):
        assert list(ROOT.glob(path)), path
