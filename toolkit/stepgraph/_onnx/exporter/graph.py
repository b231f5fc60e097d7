"""An ONNX graph under construction, and its way into a ModelProto."""

from __future__ import annotations

import ast
import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from stepgraph._ir.sizes import Dim, Size
from stepgraph._ir.types import TensorType
from stepgraph._onnx.types import ONNX_CODES, raw_bytes, require

OPSET, IR_VERSION = 20, 10
_SIZES = "@size"  # starts the names of the nodes that spell out a Size
_TESTS = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN", "IsInf")
_INTEGERS = ("Shape", "ArgMax", "ArgMin")
_RANDOM = ("RandomUniformLike", "RandomNormalLike")
_POSITIONS = (*_INTEGERS, "MaxPool", "TopK")  # their integer results lie within a shape
_OPTIONAL_OUTPUTS = ("LayerNormalization", "MaxPool")


@dataclass(frozen=True, eq=False)
class Term:
    """A value in the graph. Only the arguments of a rule are sure to know their shape."""

    g: Graph
    name: str
    dtype: torch.dtype
    shape: tuple[Dim, ...] = ()

    @property
    def rank(self) -> int:
        return len(self.shape)

    def to(self, dtype: torch.dtype) -> Term:
        if dtype == self.dtype:
            return self
        name = self.g("Cast", self, to=ONNX_CODES[dtype]).name
        return Term(self.g, name, dtype, self.shape)

    def __add__(self, other: Any) -> Term:
        return self.g("Add", self, other)

    def __sub__(self, other: Any) -> Term:
        return self.g("Sub", self, other)

    def __mul__(self, other: Any) -> Term:
        return self.g("Mul", self, other)

    def __truediv__(self, other: Any) -> Term:
        return self.g("Div", self, other)


@dataclass
class _Node:
    operator: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]


class Graph:
    """`g("Add", x, 1)` adds a node, or finds its twin. Numbers take their neighbours' dtype."""

    def __init__(self, *, flags_bad_indices: bool = False, is_given_draws: bool = False) -> None:
        self.draws: dict[str, str] = {}  # if they are given: the distribution of each such input
        self._is_given_draws = is_given_draws
        self.metadata: dict[str, str] = {}
        self.opset = OPSET
        self.bad_indices: list[Term] = []  # if they are flagged: a count for each lookup
        self._flags_bad_indices = flags_bad_indices
        self._arbitrary: set[str] = set()  # the values that a feed or a weight can make anything
        self.label = "@"  # starts the names of new nodes
        self.inputs: dict[str, TensorType] = {}
        self.initializers: dict[str, Tensor] = {}
        self.nodes: list[_Node] = []
        self.makers: dict[str, _Node] = {}  # by the name of their first output
        self._outputs: dict[str, TensorType] = {}
        self._known: dict[Any, Any] = {}

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> Term:
        return self.several(operator, [None], *inputs, **attributes)[0]

    def several(
        self, operator: str, dtypes: Sequence[Any], *inputs: Any, **attributes: Any
    ) -> list[Term]:
        """A node with an output for each of `dtypes`; None stands for the usual one."""
        data = inputs[1:] if operator == "Where" else inputs
        like = next(x.dtype for x in data if isinstance(x, Term))
        names = ["" if x is None else self.term(x, like).name for x in inputs]
        like = torch.bool if operator in _TESTS else torch.int64 if operator in _INTEGERS else like
        key = (operator, *names, repr(attributes), len(self.nodes) if operator in _RANDOM else 0)
        if key not in self._known:
            first = f"{self.label}/{operator}_{len(self.nodes)}"
            outputs = [f"{first}.{i}" if i else first for i in range(len(dtypes))]
            self.nodes.append(_Node(operator, names, outputs, attributes))
            self.makers[first] = self.nodes[-1]
            sources = names[:1] if operator.startswith("Gather") else names
            if self._arbitrary.intersection(sources):
                self._arbitrary.update(outputs[:-1] if operator in _POSITIONS else outputs)
            self._known[key] = [
                Term(self, n, t or like) for n, t in zip(outputs, dtypes, strict=True)
            ]
        terms: list[Term] = self._known[key]
        return terms

    def input(self, name: str, type: TensorType, default: Tensor | None = None) -> Term:
        self.inputs[name] = type
        self._arbitrary.add(name)
        if default is not None:
            self.initializers[name] = default
        return Term(self, name, type.dtype, type.shape)

    def draw(self, distribution: str, shape: Sequence[Dim]) -> Term:
        """Standard "Uniform" or "Normal" numbers, in fp32."""
        if self._is_given_draws:
            self.draws[name := f"@draw/{len(self.draws)}"] = distribution
            return self.input(name, TensorType(torch.float32, tuple(shape)))
        zero = self.term(0, torch.float32)
        return self(
            f"Random{distribution}Like", self("Expand", zero, list(shape)) if shape else zero
        )

    def weight(self, name: str, value: Tensor) -> Term:
        self.initializers[name] = value
        self._arbitrary.add(name)
        return Term(self, name, value.dtype, tuple(value.shape))

    def output(self, name: str, term: Term, type: TensorType) -> None:
        self._outputs[name] = type
        if term.name != name:
            self.nodes.append(_Node("Identity", [term.name], [name], {}))

    def constant(self, values: Any, dtype: torch.dtype) -> Term:
        """Numbers, or a tensor. As a Constant node, no importer takes it for a weight."""
        key = (dtype, id(values) if isinstance(values, Tensor) else repr(values))
        if key not in self._known:
            name = f"@constant/{len(self.nodes)}"
            self.nodes.append(_Node("Constant", [], [name], {"value": (values, dtype)}))
            self._known[key] = Term(self, name, dtype, tuple(getattr(values, "shape", ())))
        term: Term = self._known[key]
        return term

    def term(self, value: Any, dtype: torch.dtype) -> Term:
        """A Term as it is, a list as int64 sizes, and a number or a Size as a scalar of `dtype`."""
        if isinstance(value, Term):
            return value
        if isinstance(value, Size):
            return self._sizes(lambda: self("Squeeze", self._size(value), [0]).to(dtype))
        if not isinstance(value, list | tuple):
            return self.constant(value, dtype)
        if not any(isinstance(size, Size) for size in value):
            return self.constant(list(value), torch.int64)
        return self._sizes(lambda: self("Concat", *map(self._size, value), axis=0))

    def within(self, index: Term, size: Dim) -> Term:
        """`index`, for a lookup that must fail as torch's does. ONNX would wrap a negative one."""
        if index.name not in self._arbitrary:
            return index
        negative = self("Less", index, 0)
        if not self._flags_bad_indices:
            return self("Where", negative, size, index)
        # The CUDA provider checks no bounds, and reads zeros instead.
        outside = self("Or", negative, self("GreaterOrEqual", index, size))
        self.bad_indices.append(self("ReduceSum", self("Reshape", outside.to(torch.float32), [-1])))
        return self("Where", outside, 0, index)

    def is_real(self, size: Size) -> bool:
        """Whether it comes to a float, as `seq / 2` does."""
        return self._sizes(lambda: self._size(size)).dtype.is_floating_point

    def _sizes(self, build: Any) -> Term:
        label, self.label = self.label, _SIZES
        term: Term = build()
        self.label = label
        return term

    def _size(self, size: Dim) -> Term:
        return self._evaluated(ast.parse(str(size), mode="eval").body)

    def _evaluated(self, tree: Any) -> Term:
        """A size as a vector of one element, with Python's arithmetic."""
        match tree:
            case ast.Constant(value=number):
                return self.constant(
                    [number], torch.float64 if isinstance(number, float) else torch.int64
                )
            case ast.Name(id=name):
                found = (
                    self("Shape", Term(self, feed, type.dtype), start=axis, end=axis + 1)
                    for feed, type in self.inputs.items()
                    for axis, size in enumerate(type.shape)
                    if size == Size(name)
                )
                return next(found)
            case ast.UnaryOp(op, operand):
                return self._operation(type(op).__name__, [operand])
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return self._operation(type(op).__name__, [left, right])
            case ast.BoolOp(op, [first, *rest]):
                others = rest[0] if len(rest) == 1 else ast.BoolOp(op, rest)
                return self._operation(type(op).__name__, [first, others])
        return self._operation(tree.func.id, tree.args)

    def _operation(self, name: str, operands: Sequence[Any]) -> Term:
        terms = [self._evaluated(operand) for operand in operands]
        real = name in ("Div", "float", "sqrt") or any(t.dtype == torch.float64 for t in terms)
        a, *rest = terms = [term.to(torch.float64) for term in terms] if real else terms
        if name in ("int", "float"):
            return a.to(torch.int64) if name == "int" else a
        if name in ("ceil", "floor", "round"):
            return self(name.title(), a).to(torch.int64) if real else a
        if name == "FloorDiv":
            return self("Floor", a / rest[0]) if real else (a - self("Mod", *terms)) / rest[0]
        if name == "NotEq":
            return self("Not", self("Equal", *terms))
        return self(_SIZE_OPERATORS.get(name, name[0].upper() + name[1:]), *terms)

    def nodes_on_sizes(self) -> set[str]:
        """The names of the nodes whose results follow from the sizes of the feeds alone."""
        data = {*self.inputs, *self.initializers}
        for node in self.nodes:
            reads = node.operator != "Shape" and data.intersection(node.inputs)
            if reads or node.operator in _RANDOM:
                data.update(node.outputs)
        return {node.outputs[0] for node in self.nodes} - data

    def prune(self) -> None:
        """Drop what no output needs, and store weights in the dtype in which they are read."""
        live, kept = set(self._outputs), []
        for node in reversed(self.nodes):
            if live.intersection(node.outputs):
                if node.operator in _OPTIONAL_OUTPUTS and live.isdisjoint(node.outputs[1:]):
                    node = dataclasses.replace(node, outputs=node.outputs[:1])
                live.update(node.inputs)
                kept.append(node)
        self.nodes = kept[::-1]
        self.initializers = {
            n: t for n, t in self.initializers.items() if n in live or n in self.inputs
        }
        self._fold_casts()

    def _fold_casts(self) -> None:
        readers: dict[str, list[_Node]] = {}
        for node in self.nodes:
            for name in node.inputs:
                readers.setdefault(name, []).append(node)
        dtypes, renamed = {code: dtype for dtype, code in ONNX_CODES.items()}, {}
        for name, tensor in self.initializers.items():
            nodes = readers.get(name, [])
            if (
                name in self.inputs
                or name in self._outputs
                or [n.operator for n in nodes] != ["Cast"]
            ):
                continue
            dtype = dtypes[nodes[0].attributes["to"]]
            if dtype.is_floating_point and dtype.itemsize < tensor.dtype.itemsize:
                self.initializers[name], renamed[nodes[0].outputs[0]] = tensor.to(dtype), name
        self.nodes = [node for node in self.nodes if node.outputs[0] not in renamed]
        for node in self.nodes:
            node.inputs = [renamed.get(name, name) for name in node.inputs]

    def model(self, stored: Mapping[str, Any] | None = None) -> Any:
        """The ModelProto. `stored` says which initializers lie in a data file, and where."""
        onnx = require("onnx")
        model = onnx.ModelProto(ir_version=IR_VERSION, producer_name="stepgraph")
        graph, used = model.graph, {type.dtype for type in self.inputs.values()}
        graph.name = "step"
        onnx.helper.set_model_props(model, self.metadata)
        for name, tensor in self.initializers.items():
            proto = graph.initializer.add(
                name=name, dims=tensor.shape, data_type=ONNX_CODES[tensor.dtype]
            )
            used.add(tensor.dtype)
            if stored and name in stored:
                proto.data_location = onnx.TensorProto.EXTERNAL
                for key, value in stored[name].items():
                    proto.external_data.add(key=key, value=str(value))
            else:
                proto.raw_data = raw_bytes(tensor)
        for node in self.nodes:
            attributes = node.attributes
            if node.operator == "Constant":
                tensor = _as_tensor(*attributes["value"])
                fields = {"dims": tensor.shape, "data_type": ONNX_CODES[tensor.dtype]}
                attributes = {"value": onnx.TensorProto(**fields, raw_data=raw_bytes(tensor))}
            if attributes.get("to") == ONNX_CODES[torch.bfloat16]:
                used.add(torch.bfloat16)
            names = (node.inputs, node.outputs, node.outputs[0])
            graph.node.append(onnx.helper.make_node(node.operator, *names, **attributes))
        for entries, types in ((graph.input, self.inputs), (graph.output, self._outputs)):
            for name, type in types.items():
                shape = [size.text if isinstance(size, Size) else size for size in type.shape]
                entries.append(
                    onnx.helper.make_tensor_value_info(name, ONNX_CODES[type.dtype], shape)
                )
        # Many operators, Conv among them, take bfloat16 only from opset 22 on.
        model.opset_import.add(version=max(self.opset, 22 if torch.bfloat16 in used else 0))
        return model


_SIZE_OPERATORS = {
    "Mult": "Mul", "USub": "Neg", "Eq": "Equal", "Lt": "Less", "LtE": "LessOrEqual",
    "Gt": "Greater", "GtE": "GreaterOrEqual",
}  # fmt: skip


def _as_tensor(values: Any, dtype: torch.dtype) -> Tensor:
    if isinstance(values, Tensor):
        return values
    floats = any(isinstance(x, float) for x in (values if isinstance(values, list) else [values]))
    exact = torch.float64 if floats else torch.int64
    return torch.tensor(values, dtype=exact, device="cpu").to(dtype)
