"""Tells whether two traces compute the same, without running either."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Collection, Hashable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch.fx import Node

from stepgraph._compat.dispatch import by_name
from stepgraph._compat.overloads import OpOverload
from stepgraph._ir.builtin import cast
from stepgraph._ir.op import is_random, op_name
from stepgraph._ir.ordering import ancestors
from stepgraph._ir.symbolic import SYMBOLIC

from .fakes import Result, spelling
from .recording import facts, gradient_targets, result_of
from .state import Held

if TYPE_CHECKING:
    from .tracing import Trace

# These keep the elements and their order if they keep their number. At size 1, torch and models
# leave out or add many of them. What `detach` does shows in which inputs get a gradient.
_RESHAPES = frozenset(
    ["alias", "reshape", "squeeze", "unsqueeze", "expand", "slice", "clone", "contiguous", "detach"]
)
# These align their arguments from the last dimension, so leading sizes of 1 do not matter.
_BROADCASTING = frozenset(
    ["linear", "mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "binary_cross_entropy",
     "binary_cross_entropy_with_logits", "native_dropout", cast.name]
)  # fmt: skip

_OF_ALL = (torch.ops.aten.mean.default, torch.ops.aten.sum.default)
_ATTENTION = torch.ops.aten.scaled_dot_product_attention.default


class Fingerprints:
    """A digest of each node's computation, with the symbols in its sizes replaced by `sizes`.

    The placeholders in `stale` are inputs of an earlier call, and so equal nothing. The nodes
    in `values` are known by these, however they were computed.
    """

    def __init__(
        self,
        trace: Trace,
        sizes: Mapping[Any, int] | None = None,
        stale: Collection[Node] = (),
        values: Mapping[Node, torch.Tensor] | None = None,
    ) -> None:
        self._trace, self._sizes = trace, sizes or {}
        self._numbers: dict[Any, Any] = {}
        self._digests: dict[Node, bytes] = {}
        self._differentiated = trace.differentiated()
        draws = 0
        for node in sorted(ancestors(trace.results().values()), key=lambda n: facts(n).position):
            if node.op == "placeholder":
                held = trace.state.get(node)
                what: object = (node in stale, identity(held) if held else node.target)
            elif values and node in values:
                what = _digest_of(values[node])
            elif values is not None and node.target is _ATTENTION:
                draws += is_random(node)
                what = (self._attention(node, values), is_random(node) and draws)
            elif source := self._only_reshapes(node):
                self._digests[node] = self._digests[source]
                continue
            else:
                draws += is_random(node)
                # An einsum's path depends on the sizes, and only orders its products.
                options = [item for item in node.kwargs.items() if item[0] != "path"]
                arguments = [
                    self._spelled(argument, _aligns(node, position))
                    for position, argument in enumerate((*self._arguments(node), *options))
                ]
                if node.target in _OF_ALL:
                    arguments[0] = arguments[0][0]  # the shape does not matter
                given = gradient_targets(node) if node in self._differentiated else []
                gradients = list(dict.fromkeys(self._digests[n] for n in given))
                if isinstance(parts := facts(node).result, list):  # a split may give fewer
                    arguments.append(len(parts))
                what = (str(node.target), arguments, gradients, is_random(node) and draws)
            self._digests[node] = hashlib.blake2b(repr(what).encode(), digest_size=16).digest()

    def difference(self, other: Fingerprints) -> Node | None:
        """The first op that only one of the traces has; None if they give the same results."""
        if self._results() == other._results():
            return None
        for one, two in ((other, self), (self, other)):
            known = set(two._digests.values())
            for node, digest in one._digests.items():
                if digest not in known and node.op != "placeholder":
                    return node
        return next(iter(other._trace.outputs.values()))

    def summary(self) -> dict[object, str]:
        """Equal for another trace of the same results, even one by another Tracer."""
        return {
            f"@{key.name}" if isinstance(key, Held) else key: repr(x)
            for key, x in self._results().items()
        }

    def _results(self) -> dict[object, Any]:
        results = self._trace.results().items()
        return {name: (self._spelled(node, True), facts(node).flows) for name, node in results}

    def _arguments(self, node: Node) -> tuple[Any, ...]:
        """A slice's bounds are counted from the start, where its tensor's size is known."""
        if node.target is not torch.ops.aten.slice.Tensor:
            return node.args
        x, dim, *bounds = by_name(node.target, node.args, dict(node.kwargs)).values()
        size, bounds = self._shape(x)[dim], [b if b is None else self._number(b) for b in bounds]
        if not all(isinstance(number, int | None) for number in (size, *bounds)):
            return node.args
        return x, dim, *slice(*bounds).indices(size)

    def _attention(self, node: Node, values: Mapping[Node, torch.Tensor]) -> object:
        """The same whether a causal mask and shared key heads are spelled out or asked for."""
        given = by_name(node.target, node.args, dict(node.kwargs))
        mask = values.get(given["attn_mask"])
        is_whole = mask is not None and 1 not in [1, *self._shape(given["attn_mask"])][-2:]
        is_flags = mask is not None and mask.dtype == torch.bool
        if mask is not None and is_whole and is_flags and mask.equal(torch.ones_like(mask).tril()):
            given |= {"attn_mask": None, "is_causal": True}
        del given["enable_gqa"]
        heads = [self._unrepeated(given.pop(name)) for name in ("key", "value")]
        flows = [n in self._differentiated for n in node.all_input_nodes if n not in values]
        return heads, self._spelled(list(given.values()), False), flows

    def _unrepeated(self, heads: Node) -> object:
        """Looks through [b, h, 1, s, d], expanded and reshaped to [b, h * copies, s, d]."""
        shape, source = self._shape(heads), self._only_reshapes(heads)
        if source and op_name(source.target) == "expand" and len(self._shape(source)) == 5:
            (single,) = source.all_input_nodes
            few = self._shape(single)
            if len(few) == 5 and few.pop(2) == 1 and [few[0], *few[2:]] == [shape[0], *shape[2:]]:
                return self._digests[single], few
        return self._digests[heads], shape

    def _only_reshapes(self, node: Node) -> Node | None:
        """The input whose elements it has, if that is all."""
        name, inputs = op_name(node.target), node.all_input_nodes
        if name == "cat":  # as when a cache starts empty
            inputs = [part for part in inputs if self._shape(part) != [0]]
        if name == "mul" and len(inputs) == 1 and self._is_one(node.args[1]):  # as count * batch
            return inputs[0] if result_of(node).dtype == result_of(inputs[0]).dtype else None
        if not (name in _RESHAPES or (name == "cat" and len(inputs) == 1)):
            return None
        is_whole = math.prod(self._shape(node)) == math.prod(self._shape(inputs[0]))
        return inputs[0] if is_whole else None

    def _is_one(self, factor: Any) -> bool:
        return isinstance(factor, int | torch.SymInt) and self._number(factor) == 1

    def _shape(self, node: Node) -> list[Any]:
        is_tensor = isinstance(facts(node).result, Result)
        return [self._number(size) for size in result_of(node).shape] if is_tensor else []

    def _number(self, size: Any) -> Any:
        expression = spelling(size)
        if self._trace.bounds and not isinstance(expression, int):
            expression = expression.xreplace(self._trace.bounds)
            expression = int(expression) if expression.is_Integer else expression
        if isinstance(expression, int):
            return expression
        if expression not in self._numbers and not self._sizes:
            self._numbers[expression] = expression.expand()  # b*(n + 2) is b*n + 2*b
        elif expression not in self._numbers:
            kind = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}[type(size)]
            self._numbers[expression] = kind(expression.subs(self._sizes))
        return self._numbers[expression]

    def _spelled(self, argument: Any, aligned: bool) -> Any:
        if isinstance(argument, Node):
            shape = self._shape(argument)
            while aligned and shape[:1] == [1]:
                del shape[0]
            return self._digests[argument], shape
        if isinstance(argument, list | tuple):
            return [self._spelled(item, aligned) for item in argument]
        number = self._number(argument) if isinstance(argument, SYMBOLIC) else argument
        return f"{number:.12g}" if isinstance(number, float) else number


def _aligns(node: Node, position: int) -> bool:
    op = node.target
    if op is torch.ops.aten.index_put.default:
        return position == 2
    if not isinstance(op, OpOverload):
        return op is cast
    return torch.Tag.pointwise in op.tags or op.__name__.split(".")[0] in _BROADCASTING


def identity(held: Held) -> Hashable:
    """The model's tensors are known by name, and other constants by what they hold."""
    if held.places:
        return held.name
    if held.digest is None:
        held.digest = _digest_of(held.snapshot())
    return held.digest


def _digest_of(x: torch.Tensor) -> Hashable:
    dense = x.resolve_conj().contiguous()
    data = dense.as_strided([x.numel()], [1]).view(torch.uint8).numpy()
    return x.dtype, tuple(x.shape), hashlib.blake2b(data.data).digest()
