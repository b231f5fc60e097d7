import json
import os
import re
import shlex
import subprocess
import sys
import types
from dataclasses import dataclass

import pytest
import safetensors.torch
import torch

import stepgraph as sg
from stepgraph import passes as P
from stepgraph._cli import recipes, terminal
from stepgraph._ir.progress import progress
from stepgraph._serialization import container
from tests.serialization.program_files import Forger, Tiny, node, tiny_forward, tiny_training

COMMANDS = ["export", "opt", "show", "compare", "train", "passes"]


@pytest.mark.parametrize("words", ["--help", "--version", "train --help", "opt --pases x"])
def test_help_does_not_import_torch(words):
    command = [sys.executable, "-X", "importtime", "-m", "stepgraph", *words.split()]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == (2 if "--pases" in words else 0)
    assert "| stepgraph._cli" in done.stderr
    assert not re.search(r"\| +(torch|numpy)\b", done.stderr)
    assert ("--passes" in done.stderr) == ("--pases" in words)


def test_every_command_has_examples_whose_options_and_passes_exist(shell):
    for command in COMMANDS:
        text = shell(f"{command} --help").stdout
        examples = re.findall(rf"(?m)^ +stepgraph {command}\b.*", text)
        assert examples
        for words in map(shlex.split, examples):
            assert all(word in text.partition("Options:")[2] for word in words if word[0] == "-")
            if "--passes" in words:
                assert recipes.parse(words[words.index("--passes") + 1], "help")


def test_version_names_the_kernels(shell, monkeypatch):
    monkeypatch.setitem(
        sys.modules, "stepgraph._cuda", types.SimpleNamespace(ARCHITECTURES="80;90")
    )
    assert re.search(
        rf"stepgraph {sg.__version__}(?s:.*)built for 80;90", shell("--version").stdout
    )
    monkeypatch.setitem(sys.modules, "stepgraph._cuda", None)
    assert "not built" in shell("--version").stdout


def test_passes_lists_all_with_their_options(shell):
    text = shell("passes").stdout
    assert all(f"  {name}(" in text for name in P.__all__)
    assert text.index("  Amp(") < text.index("  Backward(") < text.index("  FuseOptimizer(")
    assert "always_adapt=True" in shell("passes Lamb").stdout
    shell.refuses("passes lamb", "did you mean 'Lamb'")


def test_opt_writes_what_python_would(shell):
    result = shell("opt model.sgp --passes 'Backward()' --passes 'Sgd(0.5)' -o model.sgp")
    tiny_forward().apply(P.Backward(), P.Sgd(0.5)).save("expected.sgp")
    assert (shell.folder / "model.sgp").read_bytes() == (shell.folder / "expected.sgp").read_bytes()
    assert "Sgd(0.5)" in result.stdout


def test_opt_takes_the_weights_of_a_state_dict(shell):
    state = {name: tensor + 1 for name, tensor in Tiny().state_dict().items()}
    safetensors.torch.save_file(state, "weights.safetensors")
    shell("opt train.sgp --state weights.safetensors -o out.sgp")
    torch.testing.assert_close(sg.Executor(sg.load("out.sgp"), device="cpu").state_dict(), state)
    assert "differ in first.weight" in shell("show out.sgp --diff train.sgp").stdout

    del state["norm.bias"]
    safetensors.torch.save_file(state, "weights.safetensors")
    shell.refuses("opt train.sgp --state weights.safetensors -o out.sgp", "lacks norm.bias")


def test_show(shell):
    assert str(tiny_training()) in shell("show train.sgp").stdout
    assert "28 in 4 parameters" in shell("show train.sgp --summary").stdout
    diff = shell("show train.sgp --diff model.sgp").stdout
    assert "--- model.sgp\n+++ train.sgp" in diff
    assert re.search(r"(?m)^\+ .*distributed_fused_adam\(", diff)
    assert "distributed_fused_adam 0 -> 1" in diff
    assert "the same" in shell("show model.sgp --diff model.sgp").stdout


def test_show_lowered(shell):
    text = shell("show train.sgp --lowered --device cpu --ranks 2").stdout
    assert str(sg.lower(tiny_training(), device="cpu", ranks=2)) in text
    assert "# AssignEarly: " in text
    assert re.search(r"saved +[\d,]+ bytes", shell("show train.sgp --lowered --summary").stdout)
    assert "at the peak" in shell("show train.sgp --memory --ranks 2").stdout
    shell.refuses("show train.sgp --ranks 2", "add --lowered")
    shell.refuses("show train.sgp --lowered --diff model.sgp", "one of them")


@dataclass(frozen=True)
class Wrong(sg.Pass):
    def rewrite(self, draft):
        for found in draft.step.find_nodes(op="call_function", target=torch.ops.aten.tanh.default):
            found.target = torch.ops.aten.sigmoid.default


def test_compare_gives_its_verdict_as_the_exit_status(shell):
    assert "OK" in shell("compare train.sgp --data data.npz --batch-size 8 --device cpu").stdout
    tiny_forward().apply(Wrong()).save("wrong.sgp")
    report = json.loads(shell("compare wrong.sgp --json --device cpu", status=1).stdout)
    assert (report["ok"], report["culprit"]) == (False, "Wrong")


def test_compare_against_another_precision(shell):
    shell("opt model.sgp --passes \"Amp('fp16')\" -o half.sgp")
    assert "--rtol 0.01" in shell("compare half.sgp --baseline model.sgp --device cpu").stderr
    shell("compare half.sgp --baseline model.sgp --rtol 1e-7 --device cpu", status=1)
    tiny_forward().apply(P.Amp("fp16"), Wrong()).save("wrong.sgp")
    shell("compare wrong.sgp --baseline model.sgp --device cpu", status=1)


def test_bad_program_files(shell, monkeypatch):
    whole = (shell.folder / "train.sgp").read_bytes()
    Forger(tiny_forward(), shell.folder).forged(
        lambda body: node(body, "aten.tanh.default").update(op="aten.tanhh.default")
    )
    with monkeypatch.context() as patch:
        patch.setattr(container, "current_version", lambda: 99)
        tiny_forward().save("newer.sgp")
    for name, content in {"empty": b"", "cut": whole[:-9], "text": b"not a program at all"}.items():
        (shell.folder / f"{name}.sgp").write_bytes(content)
    for name, words in [
        ("modle.sgp", "did you mean 'model.sgp'"),
        ("empty.sgp", "is empty"),
        ("cut.sgp", "cut short"),
        ("text.sgp", "not a stepgraph program"),
        ("data.npz", "zip archive"),
        ("newer.sgp", "format version 99"),
        ("forged.sgp", "did you mean 'tanh'"),
        (".", "a folder"),
    ]:
        for line in ("show {}", "opt {} -o model.sgp", "compare {}", "train {} --data data.npz"):
            shell.refuses(line.format(name), words)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("opt model.sgp --passes 'Backwards()' -o train.sgp", "did you mean 'Backward'"),
        ("opt model.sgp --passes 'Backward(freez=[])' -o train.sgp", "did you mean 'freeze'"),
        ("opt model.sgp --passes 'Sgd(1), Backward()' -o train.sgp", "move Backward before Sgd"),
        ("opt model.sgp --passes '' -o train.sgp", "names no pass"),
        ("opt model.sgp --recipe none.txt -o train.sgp", "no file none.txt"),
        ("opt model.sgp --recipe train.sgp -o train.sgp", "not text"),
        ("opt model.sgp --recipe r --passes 'Backward()' -o train.sgp", "keep one"),
        ("opt model.sgp --state none -o train.sgp", "no checkpoint none"),
        ("opt model.sgp --state . -o train.sgp", "no checkpoint in"),
        ("opt model.sgp -o data.npz", ".sgp or .onnx"),
        ("opt model.sgp -o none/out.sgp", "no folder"),
        ("compare train.sgp --backend refrence", "did you mean 'reference'"),
        ("compare train.sgp --batch-size 4", "--data"),
        ("train model.sgp --data data.npz", "does not train"),
        ("train train.sgp --data data.npz --checkpoint data.npz/run", "not a writable folder"),
        ("train train.sgp --data data.npz --device tpu", "'cpu' or 'cuda'"),
        ("export model.py -o model.sgp", "model.py:FUNCTION"),
        ("export none.py:build -o model.sgp", "no file none.py"),
    ],
)
def test_bad_arguments(shell, line, words):
    shell.refuses(line, words)


def test_export_calls_a_function_beside_its_modules(shell, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (shell.folder / "code").mkdir()
    (shell.folder / "code/cli_sibling.py").write_text(
        "from tests.serialization.program_files import *"
    )
    (shell.folder / "code/cli_model.py").write_text(
        "import cli_sibling\n"
        "def build(): return cli_sibling.tiny_forward()\n"
        "def module(): return cli_sibling.Tiny()\n"
        "def broken(): return 1 / 0\n"
    )
    shell("export code/cli_model.py:build -o out.sgp")
    assert (shell.folder / "out.sgp").read_bytes() == (shell.folder / "model.sgp").read_bytes()
    shell.refuses("export code/cli_model.py:biuld -o out.sgp", "did you mean 'build'")
    shell.refuses("export code/cli_model.py:module -o out.sgp", "returned a Tiny")
    shell.refuses("export code/cli_model.py:broken -o out.sgp", "line 4", "ZeroDivisionError")


def test_a_bug_does_not_pass_for_a_verdict(capsys):
    with pytest.raises(Exception) as stop, terminal.reporting_errors():
        raise AssertionError("a bug")
    assert stop.value.exit_code == 3
    assert "Traceback" in capsys.readouterr().err


@pytest.mark.skipif(not hasattr(os, "openpty"), reason="needs a pseudo-terminal")
def test_a_terminal_gets_a_bar_and_colors(monkeypatch):
    ours, theirs = os.openpty()
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    with open(theirs, "w", encoding="utf-8") as tty, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", tty)
        patch.setattr(sys, "stdout", tty)
        with progress("epoch [1]", 4, at_once=True) as update:
            update(completed=3)
        terminal.say("+added", terminal.DIFF)
        shown = ""
        while "added" not in shown:
            shown += os.read(ours, 4096).decode(errors="replace")
    os.close(ours)
    assert all(part in shown for part in ("epoch [1]", "3/4", "\x1b[32m+added"))
