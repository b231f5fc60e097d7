"""Reads an ONNX file and its external data, or says what is wrong with them."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError, Message

from stepgraph._ir.errors import StepgraphError, listing, suggest

from .walk import MOST_NODES, OLDEST_OPSET, has_rule, opset_of

_LARGEST_FILE = 2**31 - 1  # protobuf's limit; larger models keep their weights in external data


def read_model(path: Path) -> Any:
    try:
        if not path.is_file():
            cause = f"{path} is not a file." if path.exists() else f"{path} does not exist."
            raise StepgraphError(cause, "give the path of an .onnx file")
        size = path.stat().st_size
        model = onnx.ModelProto.FromString(path.read_bytes() if size <= _LARGEST_FILE else b"")
    except OSError as error:
        cause = f"{path} cannot be read: {error.strerror}."
        raise StepgraphError(cause, "check the path and its permissions") from None
    except (DecodeError, UnicodeDecodeError):
        model = onnx.ModelProto()
    if not (model.ir_version and model.graph.output and model.opset_import):
        what = "is not an ONNX model, or is cut short" if size else "is empty"
        raise StepgraphError(f"{path} {what}.", "export or download it again")
    if len(model.graph.node) > MOST_NODES:
        cause = f"{path} has {len(model.graph.node)} nodes, and the limit is {MOST_NODES}."
        raise StepgraphError(cause, "import the model in parts")
    tensors = list(_tensors(model, path))
    _check_operators(model, path)
    for tensor in tensors:
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            _load_external(tensor, path)
    return model


def _check_operators(model: Any, path: Path) -> None:
    """Name all the missing operators at once, before any work is done."""
    opset, installed = opset_of(model, OLDEST_OPSET), onnx.defs.onnx_opset_version()
    if opset > installed:
        cause = f"{path} uses opset {opset}, and the installed onnx package ends at {installed}."
        raise StepgraphError(cause, "pip install --upgrade onnx")
    local = {(function.domain, function.name) for function in model.functions}
    nodes = [node for node in model.graph.node if (node.domain, node.op_type) not in local]
    missing = {f"{n.domain}.{n.op_type}".lstrip(".") for n in nodes if not has_rule(n, opset)}
    if missing and opset < OLDEST_OPSET:
        used = listing(sorted(missing))
        raise StepgraphError(
            f"{path} uses opset {opset} ({used}), and stepgraph reads {OLDEST_OPSET} and later.",
            "upgrade the file with onnx.version_converter",
        )
    if missing:
        raise StepgraphError(
            f"{path} uses operators that stepgraph cannot import: {listing(sorted(missing), 20)}.",
            _remedy(missing),
        )


def _remedy(missing: set[str]) -> str:
    standard = [schema.name for schema in onnx.defs.get_all_schemas()]
    for name in sorted(missing.difference(standard)):
        if (nearest := suggest(name, standard, "")) and "." not in name:
            return nearest
    return "export the model without them, or from PyTorch with sg.export"


def _tensors(message: Any, path: Path) -> Iterator[Any]:
    """Every tensor in the model, in subgraphs and functions too. Checks the names on the way."""
    if isinstance(message, onnx.TensorProto):
        yield message
    for field in message.DESCRIPTOR.fields:
        if field.type not in (field.TYPE_MESSAGE, field.TYPE_STRING):
            continue
        value = getattr(message, field.name)
        if isinstance(value, Message) and not message.HasField(field.name):
            continue
        for part in [value] if isinstance(value, Message | str | bytes) else value:
            if isinstance(part, bytes):  # protobuf hands back what is not UTF-8 as it is
                raise StepgraphError(f"{path} has names that are not text.", "export it again")
            if isinstance(part, Message):
                yield from _tensors(part, path)


def _load_external(tensor: Any, model: Path) -> None:
    location = next((str(e.value) for e in tensor.external_data if e.key == "location"), "")
    where = f"{model} keeps {tensor.name!r} in {location!r}"
    try:
        folder = model.parent.resolve()
        if not (folder / location).resolve().is_relative_to(folder):
            raise StepgraphError(
                f"{where}, which lies outside the model's folder.",
                "put the data beside the model as a plain file; with huggingface_hub, download "
                "with local_dir=",
            )
        if not (folder / location).is_file():
            raise StepgraphError(f"{where}, which is missing.", "put that file beside the model")
        onnx.external_data_helper.load_external_data_for_tensor(tensor, str(folder))
    except (OSError, ValueError, TypeError, RuntimeError, onnx.checker.ValidationError) as error:
        cause = f"{where}, which cannot be read: {error}"
        raise StepgraphError(cause, "put the whole data beside the model as a plain file") from None
    tensor.data_location = onnx.TensorProto.DEFAULT
    del tensor.external_data[:]
