"""Decides what each initializer and Constant node is: a parameter, a buffer or a constant."""

from __future__ import annotations

import fnmatch
import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from stepgraph._ir.errors import StepgraphError, listing, suggest
from stepgraph._ir.state.variables import Kind, Variable
from stepgraph._ir.types import TensorType
from stepgraph._onnx.types import BUFFER, CONSTANT, FROZEN, ONNX_CODES, ROLES, TRAINED, from_proto

from .feeds import read_by
from .values import Builder, Value

# Inputs that are statistics or settings, though they are stored as weights are.
_STATISTICS = {"BatchNormalization": (3, 4)}
_SETTINGS = {
    "Resize": (1, 2), "Upsample": (1,), "OneHot": (1, 2), "Clip": (1, 2), "Pad": (2,), "Pow": (1,),
    "Range": (0, 1, 2), "Dropout": (1,), "QuantizeLinear": (1,), "DequantizeLinear": (1,),
    "NegativeLogLikelihoodLoss": (2,), "SoftmaxCrossEntropyLoss": (2,), "RotaryEmbedding": (1, 2),
    "Attention": (3,),
}  # fmt: skip
# What PyTorch's exporters and ours call the literals of a model's code, which were never weights.
_LITERAL = re.compile(r"@constant.*|.*Constant(_\d+)?_output_0|val_\d+")
_OLD_PYTORCH_LITERAL = re.compile(r"\d+|onnx::(?!MatMul|Conv|LSTM|GRU|RNN)\w+")
_DYNAMO = "pkg.torch.export.graph_signature.InputSpec."  # starts its keys in the metadata
_LAYERS = ("MatMul", "Gemm", "Conv", "ConvTranspose", "PRelu", "BatchNormalization")
_FLOAT_CODES = {code for dtype, code in ONNX_CODES.items() if dtype.is_floating_point}
_MASK_VALUE = 1e4  # exporters' masks hold -1e4, -1e9 or less; no trained weight is that large


class Weights:
    def __init__(self, model: Any, trainable: Sequence[str] | None, tie: bool | None) -> None:
        graph = model.graph
        if graph.sparse_initializer:
            raise NotImplementedError("its sparse initializers")
        self._tensors = {proto.name: _tensor(proto, graph) for proto in graph.initializer}
        self.nodes = [
            n for n in graph.node if not (self._takes_constant(n) or self._takes_alias(n))
        ]
        roles = self._guessed_roles(model) | _stated_roles(model)
        floats = [name for name, tensor in self._tensors.items() if tensor.is_floating_point()]
        usual = {name for name in floats if roles.get(name) == TRAINED}
        self._trained = usual if trainable is None else _select(floats, trainable)
        self._parameters = self._trained | usual | {n for n in roles if roles[n] == FROZEN}
        self._buffers = {name for name in roles if roles[name] == BUFFER}
        self._transposes = {} if tie is False else self._find_transposes()
        self._tied = self._transposes if tie else {}

    def declare(self, g: Builder) -> dict[str, Value]:
        values, body = {}, g.draft.body
        for name, tensor in self._tensors.items():
            if name in self._tied:
                continue
            if name not in self._parameters and name not in self._buffers:
                values[name] = g.constant(tensor)
                continue
            kind = Kind.PARAMETER if name in self._parameters else Kind.BUFFER
            trains = name in self._trained
            body.variables[name] = Variable(name, TensorType.of(tensor), kind, trains, (name,))
            body.values[name] = tensor
            values[name] = g.value_of(g.draft.placeholder(name))
            values[name].initial = tensor
        return values | {name: values[first].permute(1, 0) for name, first in self._tied.items()}

    def doubts_of_sharing(self) -> list[str]:
        """Exporters split tied weights and merge equal ones. Neither shows until training."""
        doubts = []
        if pairs := [f"{a!r} and {b!r}" for b, a in self._transposes.items() if not self._tied]:
            doubts.append(
                f"{listing(pairs)} are exact transposes, as exported ties become. Pass tie=True "
                "(stepgraph export --tie) to train them as one, or tie=False to keep them apart."
            )
        readers = Counter(n for node in self.nodes if node.op_type != "Shape" for n in node.input)
        shared = [n for n in self._tensors if n in self._trained and readers[n] > 1]
        if merged := [repr(name) for name in shared if _is_uniform(self._tensors[name])]:
            doubts.append(
                f"several nodes read {listing(merged)}, which may be separate weights that the "
                "exporter merged because they were equal. They train as one. To keep them apart, "
                "use torch.onnx.export(..., optimize=False)."
            )
        return doubts

    def _guessed_roles(self, model: Any) -> dict[str, str]:
        trained = {
            n for n, x in self._tensors.items() if x.is_floating_point() and _looks_trained(n, x)
        }
        fixed = self._inputs(_SETTINGS) | self._literals(model)
        return dict.fromkeys(trained - fixed, TRAINED) | dict.fromkeys(
            self._inputs(_STATISTICS), BUFFER
        )

    def _literals(self, model: Any) -> set[str]:
        """Some converters keep their weights in Constant nodes, and all keep literals there."""
        nodes, literals = model.graph.node, {n for n in self._tensors if n.startswith("@constant")}
        products = {name for node in nodes if node.op_type in _LAYERS for name in node.output}
        of_layers = {
            name
            for node in nodes
            if node.op_type in _LAYERS or (node.op_type == "Add" and products & {*node.input})
            for name in node.input
        }
        for node in nodes:
            if not node.output or (name := node.output[0]) not in self._tensors:
                continue
            if node.op_type == "Constant":
                is_named_so = _LITERAL.fullmatch(name) or (
                    model.producer_name == "pytorch" and _OLD_PYTORCH_LITERAL.fullmatch(name)
                )
                if is_named_so or (self._tensors[name].numel() == 1 and name not in of_layers):
                    literals.add(name)
            elif literals.intersection(node.input):  # an alias
                literals.add(name)
        return literals

    def _takes_constant(self, node: Any) -> bool:
        if (node.op_type, len(node.output), len(node.attribute)) != ("Constant", 1, 1):
            return False
        (attribute,) = node.attribute
        if attribute.name == "value_floats":
            tensor = torch.tensor(list(attribute.floats), dtype=torch.float32)
        elif attribute.name == "value" and attribute.t.data_type in _FLOAT_CODES:
            tensor = from_proto(attribute.t)
        else:
            return False
        self._tensors[node.output[0]] = tensor
        return True

    def _takes_alias(self, node: Any) -> bool:
        """TorchScript's exporter stores equal weights once, with an Identity for each other one."""
        alias = node.op_type == "Identity" and len(node.input) == len(node.output) == 1
        if alias and node.input[0] in self._tensors:
            self._tensors[node.output[0]] = self._tensors[node.input[0]].clone()
            return True
        return False

    def _inputs(self, positions: Mapping[str, tuple[int, ...]]) -> set[str]:
        return {
            name
            for node in self.nodes
            for position, name in enumerate(node.input)
            if position in positions.get(node.op_type, ())
        }

    def _find_transposes(self) -> dict[str, str]:
        """The later of each such pair of trained matrices, and the earlier."""
        found, earlier = {}, dict[Any, list[str]]()
        for name, tensor in self._tensors.items():
            if name not in self._trained or tensor.dim() != 2 or _is_uniform(tensor):
                continue
            corner = (tensor.dtype, tensor[0, 0].item(), tensor[-1, -1].item())
            others = earlier.setdefault(corner, [])
            twins = [other for other in others if torch.equal(self._tensors[other].T, tensor)]
            if twins and not torch.equal(tensor, tensor.T):
                found[name] = twins[0]
            else:
                others.append(name)
        return found


def _stated_roles(model: Any) -> dict[str, Any]:
    """What the exporter recorded, where that is ours or PyTorch's dynamo one."""
    roles = {}
    for value in (*model.graph.value_info, *model.graph.input):
        said = {entry.key.removeprefix(_DYNAMO): entry.value for entry in value.metadata_props}
        if said.get("kind") in ("BUFFER", "CONSTANT_TENSOR"):
            roles[value.name] = BUFFER if said.get("persistent") == "True" else CONSTANT
    text = next((entry.value for entry in model.metadata_props if entry.key == ROLES), "{}")
    try:
        return roles | dict(json.loads(text).items())
    except (AttributeError, RecursionError, ValueError):
        raise ValueError(f"its metadata {ROLES!r}, which is no JSON object") from None


def _tensor(proto: Any, graph: Any) -> Tensor:
    try:
        return from_proto(proto)
    except (NotImplementedError, ValueError, TypeError) as error:
        where = f"the initializer {proto.name!r}{read_by(graph, proto.name)}"
        kind = NotImplementedError if isinstance(error, NotImplementedError) else ValueError
        raise kind(f"{where}: {error}") from None


def _looks_trained(name: str, tensor: Tensor) -> bool:
    """Exporters store literals, attention masks and rotary frequencies as they store weights."""
    is_literal = not tensor.dim() or (tensor.numel() == 1 and re.fullmatch(r"val_\d+", name))
    if is_literal or not tensor.numel() or tensor.min() <= -_MASK_VALUE:
        return False
    return not _is_rotary(tensor.squeeze())


def _is_rotary(vector: Tensor) -> bool:
    """Whether it falls from 1 as 1, r, r*r and so on do. Some models rescale the later ones."""
    if vector.dim() != 1 or len(vector) < 3 or vector[0] != 1 or vector[-1] <= 0:
        return False
    return bool((vector.diff() < 0).all() and abs(vector[1] ** 2 / vector[2] - 1) < 1e-2)


def _is_uniform(tensor: Tensor) -> bool:
    return not tensor.numel() or bool(tensor.min() == tensor.max())


def _select(names: list[str], patterns: Sequence[str]) -> set[str]:
    patterns = [patterns] if isinstance(patterns, str) else patterns
    if not isinstance(patterns, Sequence) or not all(isinstance(p, str) for p in patterns):
        cause = f"trainable must be patterns of initializer names, not {patterns!r}."
        raise StepgraphError(cause, "pass a list such as ['encoder.*']")
    chosen = set()
    for pattern in patterns:
        found = [name for name in names if name == pattern or fnmatch.fnmatchcase(name, pattern)]
        if not found:
            cause = f"trainable has {pattern!r}, which matches no floating-point initializer."
            raise StepgraphError(cause, suggest(pattern, names))
        chosen.update(found)
    return chosen
