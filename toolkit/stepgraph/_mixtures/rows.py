"""How each op that works row by row is rebuilt in a mixture's common form."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from stepgraph._ops.experts import expert_linear
from stepgraph.ir import (
    Context,
    Op,
    ShardingRule,
    Size,
    TensorType,
    arguments,
    call_op,
    describe,
    info,
    is_float,
    is_item,
    is_random,
    item_index,
    literals,
    operand,
    reachable,
    tensor_type,
    value_type,
)

from .plans import Key, Plan, Step, same_as, unknown
from .values import (
    RESHAPES,
    Peers,
    Unrecognized,
    beneath,
    dims_of,
    form_of,
    name_of,
    operands_of,
    shape_of,
)

aten = torch.ops.aten
_POINTWISE = ("cast", "gelu", "silu", "leaky_relu", "softplus", "log_sigmoid", "hardtanh", "elu",
              "hardswish", "mish", "where", "masked_fill", "detach", "dropout", "rsub",
              "zeros_like", "ones_like", "full_like")  # fmt: skip
_ALONG_WIDTH = ("split", "split_with_sizes", "slice", "softmax", "log_softmax", "glu", "sum",
                "mean", "amax", "var", "std", "linalg_vector_norm")  # fmt: skip
# The names of the input, the weight and the bias.
_LINEAR = {
    "linear": ("input", "weight", "bias"),
    "addmm": ("mat1", "mat2", "self"),
    "mm": ("self", "mat2", ""),
    "matmul": ("self", "other", ""),
}
MATMULS = (*_LINEAR, "bmm")


class Rows(Plan):
    """Subclasses know one way to arrange the rows."""

    def _step(self, key: Key) -> Step:
        first, name = key.nodes[0], name_of(key.nodes[0])
        if len({(form_of(n), info(n).full_precision) for n in key.nodes}) > 1:
            other = next(node for node in key.nodes[::-1] if node is not first)
            raise Unrecognized(f"{describe(first)} is unlike {describe(other)} or those between")
        step = None
        if is_item(first):
            item = functools.partial(self._item, item_index(first))
            step = Step([key.operand()], item, lambda rest: rest)
        elif name in RESHAPES and self.width(first) == self.width(operand(first)):
            step = same_as(key.operand())
        elif name in _POINTWISE or torch.Tag.pointwise in getattr(first.target, "tags", ()):
            step = self._pointwise(key)
        elif name == "expand":
            step = self._expand(key)
        elif name == "cat":
            step = self._cat(key)
        elif name and operands_of(first) and self.is_matrix(operands_of(first)[name == "addmm"]):
            step = self._on_matrix(key, name)
        if step is None:
            raise Unrecognized(f"{describe(first)} does not work row by row")
        return step

    def _item(self, index: int, parts: Node) -> Node:
        return self.emit(operator.getitem, parts, index)

    def _vector(self, peers: Peers) -> Callable[[], Node]:
        """An operand that is the same for all of an expert's rows."""
        first = peers[0]
        if self.values.are_same(peers):
            return lambda: self.values.reshaped(first, shape_of(first)[-1:])
        if not is_float(first):
            raise Unrecognized(f"{describe(first)} differs between experts, and is not a float")
        return lambda: self.look_up(self.stacked(peers))

    def broadcast(self, key: Key, result: Node) -> Key | Callable[[], Node]:
        whole, own = shape_of(result), shape_of(key.nodes[0])
        rows = whole[:-1] if self.is_matrix(result) else whole
        leading = own[: max(len(own) - len(whole) + len(rows), 0)]
        if self.values.are_equal(leading, rows):
            return key
        if all(size == 1 for size in leading):
            return self._vector(key.nodes)
        spread = Key(key.nodes, f"{key.order} spread over {whole}")
        self.steps[spread] = self.spread(key, result)
        return spread

    def _pointwise(self, key: Key) -> Step:
        first = key.nodes[0]
        result = operand(first) if name_of(first) == "dropout" else first
        if not isinstance(value_type(result), TensorType) or self.width(result) is None:
            raise Unrecognized(f"{describe(first)} does not work row by row")
        columns = [key.operand(index) for index in range(len(operands_of(first)))]
        found = [self.broadcast(column, result) for column in columns]
        draws = is_random(first)

        def call(function: Callable[..., Any], operands: Sequence[Any]) -> Any:
            given = iter(operands)
            args, kwargs = map_arg((first.args, first.kwargs), lambda _: next(given))
            return function(first.target, *args, **kwargs)

        def build(*rows: Node) -> Node:
            given = iter(map(self.each, rows) if draws else rows)
            operands = [next(given) if isinstance(each, Key) else each() for each in found]
            for at in _singular(first):
                if isinstance(source := found[at], Key) and self._follows_experts(source):
                    operands[at] = self._nonzero(operands[at])
            made: Node = _with_bias(self, first, operands) or call(self.emit, operands)
            return made

        def rest(*rests: Any) -> Any:
            if name_of(first) in ("mul", "dropout") and 0 in rests:
                return 0
            is_sized = any(isinstance(x, Size) for x in literals(first))
            if draws or is_sized or None in rests or len(rests) < len(found):
                return None
            dtypes = (tensor_type(node).dtype for node in operands_of(first))
            numbers = [torch.tensor(x).to(dtype) for x, dtype in zip(rests, dtypes, strict=True)]
            return call(_evaluated, numbers)

        return Step([each for each in found if isinstance(each, Key)], build, rest)

    def _follows_experts(self, key: Key) -> bool:
        walk: Any = reachable
        return any(self.steps[x].multiplies for x in walk([key], lambda x: self.steps[x].needs))

    def _nonzero(self, x: Node) -> Node:
        """With ones for a dropped choice's zeros, whose NaN would reach the router's gradient."""
        ones = self.emit(aten.ones.default, [self.experts, 1], dtype=torch.float32)
        is_kept = self.emit(aten.ne.Scalar, self.look_up(ones), 0)
        return self.emit(aten.where.ScalarOther, is_kept, x, 1)

    def _expand(self, key: Key) -> Step | None:
        first = key.nodes[0]
        source = self.broadcast(key.operand(), first) if self.is_matrix(first) else None
        if not isinstance(source, Key):
            return None
        if (width := shape_of(first)[-1]) == shape_of(operand(first))[-1]:
            return same_as(source)
        return Step([source], lambda x: self.emit(aten.expand.default, x, [-1, -1, width]))

    def _cat(self, key: Key) -> Step | None:
        first, last = key.nodes[0], len(shape_of(key.nodes[0])) - 1
        if not self.is_matrix(first) or arguments(first)["dim"] not in (-1, last):
            return None
        parts = [key.operand(index) for index in range(len(operands_of(first)))]
        return Step(parts, lambda *x: self.emit(aten.cat.default, list(map(self.each, x)), 2))

    def _on_matrix(self, key: Key, name: str) -> Step | None:
        first = key.nodes[0]
        given, x = arguments(first), key.operand()
        if name in _LINEAR:
            return self._linear(key, name)
        if name in ("layer_norm", "rms_norm") and len(given["normalized_shape"]) == 1:
            return self._norm(key)
        if name in _ALONG_WIDTH and given.get("keepdim", True):
            if dims_of(first) != [len(shape_of(operand(first))) - 1]:
                return None
            given["dim"] = -1 if isinstance(given["dim"], int) else [-1]
        elif not (isinstance(op := first.target, Op) and _takes_any_rows(op)):
            return None
        others = (key.operand(index).nodes for index in range(1, len(operands_of(first))))
        if not all(map(self.values.are_same, others)):
            return None
        values, positional = list(given.values()), len(first.args)
        target: Any = first.target

        def build(rows: Node) -> Node:
            named = {n: given[n] for n in list(given)[positional:] if n in {*first.kwargs, "dim"}}
            return self.emit(target, rows, *values[1:positional], **named)

        keeps = name.startswith(("split", "slice"))
        return Step([x], build, (lambda rest: rest) if keeps else unknown)

    def _linear(self, key: Key, name: str) -> Step | None:
        first, (of_x, of_weight, of_bias) = key.nodes[0], _LINEAR[name]
        given, weights = arguments(first), key.argument(of_weight).nodes
        if len(shape_of(weights[0])) != 2 or not given.get("alpha", 1) == given.get("beta", 1) == 1:
            return None
        biases = key.argument(of_bias).nodes if given.get(of_bias) else ()
        if biases and shape_of(biases[0]) != shape_of(first)[-1:]:
            return None
        x, order = key.argument(of_x), [0, 2, 1] if name == "linear" else [0, 1, 2]

        def common(rows: Node) -> Node:
            weight = weights[0] if name == "linear" else self.emit(aten.t.default, weights[0])
            return self.emit(aten.linear.default, rows, weight, *biases[:1])

        def build(rows: Node) -> Node:
            table = self.values.permuted(self.stacked(weights), order)
            bias = self.stacked(biases) if biases else None
            return self.emit(expert_linear, rows, self.choices, table, bias)

        if all(self.values.are_same(each) for each in (weights, biases) if each):
            return Step([x], common, lambda rest: 0 if rest == 0 and not biases else None)
        return Step([x], build, multiplies=True)

    def _norm(self, key: Key) -> Step:
        given, norm = arguments(key.nodes[0]), getattr(aten, name_of(key.nodes[0])).default
        affine = {
            n: self._vector(key.argument(n).nodes) for n in ("weight", "bias") if given.get(n)
        }

        def build(rows: Node) -> Node:
            y = self.emit(norm, rows, given["normalized_shape"], eps=given["eps"])
            for name, vector in affine.items():
                y = self.emit(aten.mul.Tensor if name == "weight" else aten.add.Tensor, y, vector())
            return y

        return Step([key.operand()], build)


def _singular(node: Node) -> list[int]:
    """The operand at whose zeros the op or its derivative is not finite, if there is one."""
    name, count = name_of(node), len(operands_of(node))
    if name == "div":
        return [count - 1] if isinstance(node.args[1], Node) else []
    is_root = name == "pow" and not (isinstance(power := node.args[1], int | float) and power >= 1)
    return [0] if is_root or name in ("reciprocal", "sqrt", "rsqrt", "log", "log2") else []


def _takes_any_rows(op: Op) -> bool:
    """By its sharding rule: the first argument alone has the results' leading dimensions."""
    rule = op.sharding and ShardingRule.parse(op.sharding)
    if not rule or op.dropout or list(rule.results[:-1]) not in ([], ["..."]):
        return False
    with_rows = [name for name, term in rule.arguments.items() if "..." in term]
    return with_rows == list(op.signature.parameters)[:1]


def _evaluated(target: Any, *args: Any, **kwargs: Any) -> Any:
    return call_op(target, args, kwargs, Context(torch.device("cpu"))).item()


def _with_bias(rows: Rows, add: Node, operands: list[Node]) -> Node | None:
    """A matmul plus a vector of each expert's, as one layer."""
    if name_of(add) != "add" or len(operands) != 2 or arguments(add)["alpha"] != 1:
        return None
    if any(node.target is not expert_linear or node.args[3] for node in operands):
        return None
    for layer, vector in (operands, operands[::-1]):
        is_looked_up = name_of(beneath(operand(vector))) == "ones_like"
        is_column = shape_of(operand(vector))[2] == 1
        if is_looked_up and is_column and tensor_type(layer) == tensor_type(vector):
            bias = rows.values.reshaped(operand(vector, 2), [rows.experts, shape_of(layer)[2]])
            return rows.emit(expert_linear, *layer.args[:3], bias)
    return None
