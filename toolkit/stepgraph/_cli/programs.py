"""Programs as the command line names them: .sgp and .onnx files, and Python functions."""

from __future__ import annotations

import importlib.util
import inspect
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

import stepgraph as sg
from stepgraph._ir.errors import StepgraphError, listing, suggest
from stepgraph._ir.nodes import is_float, tensor_type
from stepgraph._ir.progress import progress
from stepgraph._ir.state.variables import Kind
from stepgraph._rewrite.passes import Pass
from stepgraph._rewrite.program import Program
from stepgraph._runtime.checkpoints.digests import digest
from stepgraph._runtime.checkpoints.loading import check_frozen
from stepgraph._runtime.checkpoints.manifest import read_manifest
from stepgraph._runtime.checkpoints.reader import read_checkpoint
from stepgraph._serialization.files import check_writable, first_bytes

from . import terminal
from .data import read_arrays
from .terminal import say

# How far a whole model drifts in each format: ten to twenty of its roundings.
_TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 5e-2}


def _is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def read(path: Path) -> Program:
    with progress(f"reading {path}"):
        return sg.from_onnx(path) if _is_onnx(path) else sg.load(path)


def check_destination(path: Path) -> None:
    """The suffix picks the format, and keeps a slip from overwriting a script or the data."""
    if path.suffix.lower() not in (".sgp", ".onnx"):
        raise StepgraphError(
            f"The format to write {path} in is unclear.", "end it in .sgp or .onnx"
        )
    check_writable(path)


def write(program: Program, path: Path) -> None:
    with progress(f"writing {path}"):
        sg.to_onnx(program, path) if _is_onnx(path) else program.save(path)
    say(f"wrote {path}: {program.op_counts().total()} ops, {path.stat().st_size:,} bytes")


def export(
    source: str, trainable: Sequence[str] | None, tie: bool | None, example: Path | None
) -> Program:
    if _is_onnx(Path(source)):
        feed = read_arrays(example) if example else None
        return sg.from_onnx(source, trainable=trainable, tie=tie, example=feed)
    file, _, function = source.rpartition(":")
    if not (file.endswith(".py") and function):
        fix = f"write {source}:FUNCTION" if source.endswith(".py") else "name one of the two"
        raise StepgraphError(f"{source} is neither FILE.onnx nor FILE.py:FUNCTION.", fix)
    if trainable or tie is not None or example:
        cause = "--trainable, --tie and --example are for ONNX files."
        raise StepgraphError(cause, "say that in the function, with requires_grad or sg.export")
    first_bytes(Path(file), 1)
    try:
        program = _call(Path(file), function)
    except StepgraphError:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [f", line {f.lineno}," for f in frames if Path(f.filename) == Path(file).absolute()]
        cause = f"{file}{own[-1] if own else ''} raised {type(error).__name__}: {error}"
        raise StepgraphError(cause, f"call {function}() from Python for the traceback") from None
    if not isinstance(program, Program):
        cause = f"{source} returned a {type(program).__name__}, not a Program."
        raise StepgraphError(cause, "return sg.export(model, inputs)")
    return program


def _call(file: Path, name: str) -> Any:
    """This runs the user's own script, as asked: the one place where the command runs any code."""
    module_name = file.stem if file.stem not in sys.modules else f"_exported_{file.stem}"
    spec = importlib.util.spec_from_file_location(module_name, file.absolute())
    assert spec and spec.loader
    module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(file.absolute().parent))  # as `python file.py` does
    spec.loader.exec_module(module)
    if not callable(function := getattr(module, name, None)):
        known = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        raise StepgraphError(f"{file} has no function {name!r}.", suggest(name, known))
    return function()


def with_weights(program: Program, path: Path) -> Program:
    """The program with the parameters and buffers of a checkpoint, or of a saved state_dict."""
    if not path.exists():
        raise StepgraphError(f"There is no checkpoint {path}.", "check the path")
    if any(path.glob("*.safetensors")) and not any(path.glob("state-*.safetensors")):
        return program.with_state(path)  # as save_pretrained writes it
    tensors = read_checkpoint(path) if path.is_dir() else read_arrays(path)
    if path.is_dir():
        tensors |= _left_out(program, path)
    state, missing = dict[str, torch.Tensor](), list[str]()
    for name, variable in program._baseline.variables.items():
        if variable.kind in (Kind.PARAMETER, Kind.BUFFER):
            found = {key: tensors[key] for key in (name, *variable.keys) if key in tensors}
            state |= found
            missing += [name] if variable.keys and not found else []
    if missing or not state:
        cause = f"{path} lacks {listing(missing or ['all weights of the program'])}."
        raise StepgraphError(cause, "name a checkpoint of this model")
    if unused := [key for key in tensors if key not in state and "@" not in key]:
        terminal.note(f"warning: the program has no use for {listing(unused)} in {path}")
    return program.with_state(state)


def _left_out(program: Program, folder: Path) -> dict[str, torch.Tensor]:
    """The program's own values of what a checkpoint has only digests of, which they must match."""
    body, frozen = program._baseline, read_manifest(folder).frozen
    found = {name: body.initial_value(name) for name in frozen}
    own = {name: value for name, value in found.items() if value is not None}
    saved = {name: frozen[name].digest for name in own}
    check_frozen(folder, saved, {n: digest(body.variables[n], x) for n, x in own.items()})
    return own


def apply(program: Program, passes: Sequence[Pass], show_diffs: bool) -> Program:
    result = program.apply(*passes, show="diff" if show_diffs else None)
    if passes and not show_diffs:
        say("\n".join(result.history[len(program.history) :]))
    return result


def precision_gap(a: Program, b: Program) -> float | None:
    """The tolerance of the coarsest format that only one of the two computes in."""
    used = [{tensor_type(n).dtype for n in p._body.graph.nodes if is_float(n)} for p in (a, b)]
    return max((_TOLERANCES[d] for d in (used[0] ^ used[1]) & _TOLERANCES.keys()), default=None)
