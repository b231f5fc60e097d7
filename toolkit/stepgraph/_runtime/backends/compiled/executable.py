"""A lowered graph with its segments compiled: calls of their code, and the ops between."""

from __future__ import annotations

import hashlib
import itertools
import operator
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate, map_arg
from torch.multiprocessing.reductions import StorageWeakRef

from stepgraph._compat import inductor
from stepgraph._compat.tracing import graph_of
from stepgraph._ir.context import Context
from stepgraph._ir.nodes import Info, info, value_type
from stepgraph._ir.op import Op
from stepgraph._ir.records import from_records, to_records
from stepgraph._ir.sizes import Dim, Size, evaluate
from stepgraph._lowering.fakes import Fakes
from stepgraph._lowering.graph import LoweredGraph
from stepgraph._lowering.interpreter import GraphInterpreter
from stepgraph._lowering.segments import Segment, input_type, is_free, segments_of
from stepgraph._lowering.values import boundary, is_tensor, stretch, strided_type, written_by

from .capture import uncapturable_reason

_ALIGNMENT = 16  # bytes; Inductor copies an input that lacks it, if its example had it
# Tuning compiles each kernel two to six times, so a segment must write this share of a run's bytes.
_TUNED_SHARE = 0.02


class NotStorable(Exception):
    """Inductor cannot serialize some of the code."""


@dataclass(eq=False)
class Code:
    """A kind of segment. It takes the symbolic sizes, and then tensors with these strides."""

    compiled: inductor.Compiled
    strides: list[tuple[Dim, ...]]

    __name__ = "segment"
    _dims = None  # of the latest call

    def __call__(self, arguments: list[Any], dims: Mapping[str, int]) -> Sequence[Tensor]:
        if dims != self._dims:  # a run calls it once for each repetition of a block
            self._wanted = [tuple(evaluate(n, dims) for n in strides) for strides in self.strides]
            self._dims = dict(dims)
        for place, strides in enumerate(self._wanted, len(arguments) - len(self.strides)):
            if arguments[place].stride() != strides:
                arguments[place] = _with_strides(arguments[place], strides)
        return self.compiled(arguments)

    def __getstate__(self) -> tuple[bytes, Any]:
        if (data := self.compiled.serialize()) is None:
            raise NotStorable
        return data, self.strides

    def __setstate__(self, state: tuple[bytes, Any]) -> None:
        self.compiled, self.strides = inductor.Compiled.deserialize(state[0]), state[1]


def _with_strides(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    actual = zip(tensor.shape, tensor.stride(), strides, strict=True)
    if all(size <= 1 or have == want for size, have, want in actual):
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


@dataclass(frozen=True, eq=False)
class Piece:
    """Consecutive calls that are one CUDA graph, or that run between two."""

    nodes: list[Node]
    is_captured: bool
    writes: bool  # whether it assigns state
    taken: list[Node]  # the feeds and uncaptured values that it is the first graph to read
    given: list[Node]  # those of its values that are fetched, or that uncaptured calls read
    dying: list[Node]  # the earlier values that nothing reads after it


class Executable(GraphInterpreter):
    first_dims: Mapping[str, int]  # of the run for which this process compiled or loaded it

    def __init__(
        self,
        graph: Graph,
        assumptions: list[Size],
        kernels: dict[str, str],
        uncapturable_reason: str,
        uncaptured_dims: frozenset[str],
    ) -> None:
        super().__init__(graph)
        self._graph = graph
        self.assumptions = assumptions  # it is valid for the sizes that meet all of these
        self.kernels = kernels  # what the traced ops chose
        self.uncapturable_reason = uncapturable_reason  # why it cannot be a CUDA graph, if known
        self.uncaptured_dims = uncaptured_dims  # its CUDA graphs serve any values of these
        self.pieces = self._pieces()
        self.read_outside = [n for n in self._inputs if _is_outside(n) or _is_read_outside(n)]

    def _pieces(self) -> list[Piece]:
        pieces, seen = [], set[Node]()
        for is_outside, group in itertools.groupby(self._nodes[:-1], _is_outside):
            own = dict.fromkeys(group)
            read = dict.fromkeys(x for node in own for x in node.all_input_nodes if x not in own)
            taken = [] if is_outside else [x for x in read if _is_outside(x) and x not in seen]
            seen.update(taken)
            given, writes = list(filter(_is_read_outside, own)), any(n.meta["writes"] for n in own)
            dying = [x for node in own for x in self._dying[node] if x not in own]
            pieces.append(Piece(list(own), not is_outside, writes, taken, given, dying))
        return pieces

    def run(self, inputs: Mapping[str, Tensor], context: Context) -> list[Tensor]:
        return self.owned(super().run(inputs, context), inputs, self._inputs)

    def owned(
        self, fetched: list[Tensor], inputs: Mapping[str, Tensor], read: Iterable[Node]
    ) -> list[Tensor]:
        """Inductor may compute a result in the memory of the state that is assigned its value."""
        borrowed = {StorageWeakRef(x.untyped_storage()) for x in self.bound(inputs, read).values()}
        return [
            x.clone() if StorageWeakRef(x.untyped_storage()) in borrowed else x for x in fetched
        ]

    def call(self, node: Node, args: list[Any], kwargs: Any, context: Context) -> Any:
        if isinstance(node.target, Code):
            return node.target(args, context.dims)
        return super().call(node, args, kwargs, context)

    def __reduce__(self) -> tuple[Any, ...]:
        return _loaded, (
            to_records(self._graph),
            self.assumptions,
            self.kernels,
            self.uncapturable_reason,
            self.uncaptured_dims,
        )


def _is_outside(node: Node) -> bool:
    """Whether its value is new in each run, and made by no CUDA graph. So is a feed's."""
    return bool(node.meta.get("uncaptured"))


def _is_read_outside(node: Node) -> bool:
    return any(user.op == "output" or _is_outside(user) for user in node.users)


def _loaded(records: Any, *rest: Any) -> Executable:
    return Executable(from_records(records), *rest)


def compile_lowered(
    lowered: LoweredGraph, settings: Mapping[str, Any], update: Callable[..., None]
) -> Executable:
    """Equal segments are compiled once. `update` is told of the progress."""
    kinds: dict[Hashable, list[Segment]] = {}
    for segment in segments_of(lowered):
        if segment.is_compiled:
            kinds.setdefault(segment.key, []).append(segment)
    compiled: dict[Node, tuple[Segment, Code]] = {}  # by the last of the segment's nodes
    least_tuned = _TUNED_SHARE * lowered.written_bytes(lowered.nodes)
    for done, alike in enumerate(kinds.values()):
        update(description="compiling segments", completed=done, total=len(kinds))
        generated = (node for node in alike[0].own if inductor.is_generated(node.target))
        is_minor = len(alike) * lowered.written_bytes(generated) < least_tuned
        code = _compiled(alike, lowered.fakes, {**settings, **inductor.tuning(not is_minor)})
        compiled |= {segment.nodes[-1]: (segment, code) for segment in alike}
    calls, reason = _outline(lowered, compiled), uncapturable_reason(lowered.graph)
    assumptions, kernels = lowered.fakes.assumptions(), lowered.context.kernels
    return Executable(calls, assumptions, kernels, reason, lowered.uncaptured_dims)


def _outline(lowered: LoweredGraph, compiled: Mapping[Node, tuple[Segment, Code]]) -> Graph:
    graph, copies, views = Graph(), dict[Node, Node](), dict[Node, Node]()
    inside = {node for segment, _ in compiled.values() for node in segment.own}
    outside = False  # whether the latest call is

    def enter(node: Node) -> None:
        """Each piece makes its own views, so that only whole tensors are copied between them."""
        nonlocal outside
        if outside != _is_outside(node):
            outside = not outside
            views.clear()

    def made(call: Node, value: Node, *ops: Node) -> Node:
        is_feed = value.op == "placeholder" and info(value).name in lowered.feeds
        call.meta = {
            "info": Info(name=info(value).name),
            "uncaptured": is_feed if value.op == "placeholder" else outside,
            "writes": any(map(_assigns, ops)),
        }
        if outside and is_tensor(value):
            call.meta["type"] = value_type(value)
        if value.op == "get_attr":
            call.meta["constant"] = value.meta["constant"]
        return call

    def copy(node: Node) -> Node:
        """Views are made only when a call here needs them."""
        known = views if is_free(node) else copies
        if node not in known:
            args, kwargs = map_arg((node.args, node.kwargs), copy)
            call = graph.create_node(node.op, node.target, args, kwargs, node.name)
            known[node] = made(call, node, node)
        return known[node]

    for node in lowered.nodes[:-1]:
        if node in compiled:
            enter(node)
            segment, code = compiled[node]
            sizes: list[Any] = list(map(Size, lowered.fakes.symbols))
            call = graph.call_function(code, (*sizes, *map(copy, segment.inputs)))
            made(call, node, *segment.own)
            for index, output in enumerate(segment.outputs):
                copies[output] = made(graph.call_function(operator.getitem, (call, index)), output)
        elif node.op == "placeholder":
            copy(node)
        elif not (node in inside or is_free(node) or node.target is boundary):
            enter(node)
            copy(node)
    fetched = {}
    for node in sorted(lowered.fetched, key=_is_outside):
        enter(node) if _is_outside(node) else None
        fetched[node] = copy(node)
    graph.output([fetched[node] for node in lowered.fetched])
    return graph


def _assigns(node: Node) -> bool:
    return isinstance(node.target, Op) or any(x.op == "placeholder" for x in written_by(node))


def _compiled(alike: Sequence[Segment], fakes: Fakes, settings: Mapping[str, Any]) -> Code:
    segment, examples = alike[0], list[Any](fakes.symbols.values())
    for given in zip(*(each.inputs for each in alike), strict=True):
        offset = int(any(map(_is_misaligned, given)))
        examples.append(fakes.tensor(replace(input_type(given[0]), offset=offset)))
    results = [value_type(node) for node in segment.nodes if not inductor.is_generated(node.target)]
    tag = hashlib.sha256(repr((fakes.assumptions(), results)).encode()).hexdigest()
    module = _module(segment, fakes)
    compiled = inductor.compile_graph(module, examples, fakes.world.mode, settings, tag)
    return Code(compiled, [strided_type(node).strides for node in segment.inputs])


def _is_misaligned(node: Node) -> bool:
    start: Any = node.args[1] if node.target is stretch else 0
    return bool(start * strided_type(node).dtype.itemsize % _ALIGNMENT)


def _module(segment: Segment, fakes: Fakes) -> GraphModule:
    """The segment as Inductor takes it, with nodes for the sizes that are literals to us."""
    graph, constants, symbols = Graph(), dict[str, Any](), fakes.symbols
    sizes = [graph.placeholder(f"size{index}") for index in range(len(symbols))]
    copies: dict[Any, Any] = {
        n: graph.placeholder(f"input{i}") for i, n in enumerate(segment.inputs)
    }

    def argument(given: Any) -> Any:
        if isinstance(given, Size) and given not in copies:

            def size(*values: Any) -> Any:
                return given.evaluate(dict(zip(symbols, values, strict=True)))

            arithmetic = graph_of(size, fakes.world.mode, list(symbols.values()))
            inputs = dict(zip(arithmetic.find_nodes(op="placeholder"), sizes, strict=True))
            copies[given] = graph.graph_copy(arithmetic, inputs)
        return copies[given] if isinstance(given, Size | Node) else given

    for node in segment.nodes:
        args, kwargs = map_aggregate((node.args, node.kwargs), argument)
        if node.op == "get_attr":
            constants[name := f"constant{len(constants)}"] = node.meta["constant"]
            copies[node] = graph.create_node("get_attr", name)
        elif node.target is stretch:
            flat, start, shape = list[Any](args)
            end = start + strided_type(node).numel()
            part = graph.call_function(torch.ops.aten.slice.Tensor, (flat, 0, start, end))
            copies[node] = graph.call_function(torch.ops.aten.view.default, (part, shape))
        else:
            copies[node] = graph.call_function(node.target, args, kwargs)  # type: ignore[arg-type]
    graph.output(tuple(copies[node] for node in segment.outputs))
    return GraphModule(constants, graph)
