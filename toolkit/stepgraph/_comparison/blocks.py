"""The reference back end as a comparison runs it, in as little memory as it can.

State may be stored in a narrower dtype than the program's, and is widened where it is read. A
large forward keeps only what passes between its blocks, and each block runs again for its backward.
Results are shown as soon as they exist, and then dropped.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.multiprocessing.reductions import StorageWeakRef

from stepgraph._ir.context import Context
from stepgraph._ir.nodes import (
    Role,
    info,
    is_computation,
    is_item,
    is_view,
    operand,
    tensor_type,
    value_inputs,
    value_type,
)
from stepgraph._ir.op import Op, is_foreign, is_random
from stepgraph._ir.ordering import descendants, inputs_first, reachable
from stepgraph._ir.sizes import Dims
from stepgraph._ir.types import TensorType
from stepgraph._lowering.memory.chains import Chain
from stepgraph._lowering.schedule import Schedule, Write
from stepgraph._runtime.backends import InterpretingBackend, Prepared
from stepgraph._runtime.interpreter import Interpreter, blame_the_data
from stepgraph._runtime.randomness import derived_seed, generator_of, seeded
from stepgraph._runtime.storage import Storage

from .piecewise import HeadsInTurn, is_large_update, may_attend, updated_in_chunks

MOST_BLOCK_BYTES = 2**30  # a forward whose values take no more is one block

Watcher = Callable[[Node, Any], None]
_Step = Node | Write | str  # an op, an assignment, or the name of a fetch


@dataclass
class Manner:
    watcher: Watcher | None  # is given every value
    assigns: bool
    # It is given each fetch by name, and each new value of state that is not assigned.
    show: Callable[[str | Write, Tensor], None] | None = None
    given: dict[str, Tensor] = field(default_factory=dict)  # further feeds, which a run uses up
    doubts_indices: bool = False


class BlockBackend(InterpretingBackend):
    name = "reference"

    def __init__(self, storage: Storage, manner: Manner) -> None:
        super().__init__(storage)
        self._manner = manner

    def prepare(
        self, schedule: Schedule, state: Mapping[str, Tensor], context: Context
    ) -> Prepared:
        held = {node: state[name] for node, name in schedule.inputs.items() if name in state}
        return _BlockInterpreter(schedule, held, context.dims, self._manner).run


class _Values(dict[Node, Any]):
    def __init__(self, stored: dict[Node, Tensor], buffers: Collection[str]) -> None:
        self.stored, self._buffers = stored, buffers  # those are written in place

    def as_stored(self, node: Node) -> Tensor:
        value: Tensor = self.stored[node] if node in self.stored else self[node]
        return value

    def __missing__(self, node: Node) -> Tensor:
        stored = self.stored[node]
        is_widened = stored.is_floating_point() and info(node).name not in self._buffers
        return stored.to(tensor_type(node).dtype) if is_widened else stored


class _BlockInterpreter(Interpreter):
    """Seeds each random op by its site, so that two forms of a program draw the same numbers."""

    def __init__(
        self, schedule: Schedule, state: Mapping[Node, Tensor], dims: Dims, manner: Manner
    ) -> None:
        super().__init__(schedule)
        self._manner, nodes = manner, schedule.nodes
        self._seeds: dict[Node, int] = {}
        if not manner.assigns and schedule.skipped:  # or every new value would wait for the flag
            scheduled = set(nodes)
            step = (node for node in nodes if info(node).role in (Role.FORWARD, Role.BACKWARD))
            first = *schedule.fetches.values(), schedule.skipped
            nodes = inputs_first(
                [*step, *filter(scheduled.__contains__, first), *nodes],
                lambda node: [n for n in node.all_input_nodes if n in scheduled],
            )
        self._steps = self._with_results(self._with_replays(nodes, state, dims))
        place = {step: index for index, step in enumerate(self._steps)}
        # Of an op's runs, the last before its backward keeps a tape, and is watched.
        self._taped = {
            step: index
            for index, step in enumerate(self._steps)
            if not (step in self._grads and place[self._grads[step]] < index)
        }
        self._dying: list[list[Node]] = []
        live: set[Node] = set()
        for each in reversed(self._steps):
            made, read = {each} if isinstance(each, Node) else set(), self._inputs_of(each)
            self._dying.append([node for node in (*made, *read) if node not in live])
            live -= made
            live.update(read)
        self._dying.reverse()

    def run(self, inputs: Mapping[str, Tensor], context: Context) -> dict[str, Tensor]:
        schedule, manner, tapes = self.schedule, self._manner, dict[Node, Any]()
        borrowed = {StorageWeakRef(tensor.untyped_storage()) for tensor in inputs.values()}
        stored = schedule.inputs.items()
        given = {n: inputs[k] if k in inputs else manner.given.pop(k) for n, k in stored}
        values = _Values(given, context.buffers)
        assigned: list[tuple[Write, Tensor]] = []
        self._seeds.clear()
        assert manner.show

        def owned(value: Tensor) -> Tensor:
            return value.clone() if StorageWeakRef(value.untyped_storage()) in borrowed else value

        for index, step in enumerate(self._steps):
            if isinstance(step, str):
                manner.show(step, owned(values[schedule.fetches[step]]))
            elif isinstance(step, Node):
                values[step] = self._value(step, values, tapes, context, self._taped[step] == index)
            elif not manner.assigns:
                manner.show(step, self._new_value(step, values, inputs[step.name]))
            else:
                assigned.append((step, owned(self._new_value(step, values, inputs[step.name]))))
            for dead in self._dying[index]:
                (values if dead in values else values.stored).pop(dead, None)
        for write, value in assigned:
            inputs[write.name].copy_(value)
        return {}

    def call(self, node: Node, value_of: Callable[[Node], Any], context: Context) -> Any:
        if self._manner.doubts_indices and _may_index(node):
            # On a GPU, a failed check of an index would end all of this process's work there.
            on_host = dataclasses.replace(
                context, device=torch.device("cpu"), kernels={}, scratch={}
            )
            super().call(node, lambda n: value_of(n).detach().cpu(), on_host)
        if not is_random(node):
            with HeadsInTurn() if may_attend(node) else nullcontext():
                return super().call(node, value_of, context)

        def afresh(argument: Node) -> Tensor:
            # Draws follow the input's strides and alignment, which a harmless pass may change.
            value: Tensor = value_of(argument)
            return value.clone(memory_format=torch.contiguous_format)

        seed = derived_seed(generator_of(context.device).initial_seed(), info(node).site)
        with seeded(context.device, self._seeds.setdefault(node, seed)):
            return super().call(node, afresh, context)

    def _value(
        self, node: Node, values: _Values, tapes: dict[Node, Any], context: Context, taped: bool
    ) -> Any:
        try:
            if not taped:
                return self.call(node, values.__getitem__, context)
            if is_large_update(node):
                return updated_in_chunks(node, values.as_stored, context)
            value = self.evaluate(node, values, tapes, context)
        except (IndexError, ValueError, RuntimeError) as error:
            blame_the_data(node, error)
            raise
        if self._manner.watcher:
            self._manner.watcher(node, value)
        return value

    def _new_value(self, write: Write, values: _Values, old: Tensor) -> Tensor:
        value: Tensor = values[write.value]
        if not (write.guarded and self.schedule.skipped):
            return value
        otherwise = values[write.otherwise] if write.otherwise else old
        return torch.where(values[self.schedule.skipped], otherwise, value)

    def _inputs_of(self, step: _Step) -> list[Node]:
        if isinstance(step, str):
            return [self.schedule.fetches[step]]
        if isinstance(step, Node):
            return value_inputs(step)
        read = step.value, step.otherwise, self.schedule.skipped if step.guarded else None
        return list(filter(None, read))

    def _with_results(self, nodes: Sequence[Node]) -> list[_Step]:
        """Each fetch and each assignment just after the last value that it needs."""
        first = {node: index for index, node in reversed(list(enumerate(nodes)))}
        places: list[tuple[float, _Step]] = list(enumerate(nodes))
        for step in list[_Step]([*self.schedule.fetches, *self.schedule.writes]):
            places.append((max(first.get(n, -1) for n in self._inputs_of(step)) + 0.5, step))
        return [step for _, step in sorted(places, key=lambda place: place[0])]

    def _with_replays(
        self, nodes: Sequence[Node], state: Mapping[Node, Tensor], dims: Dims
    ) -> list[Node]:
        """Each block but the last comes again before its backward, and only then keeps tapes."""
        forward = [node for node in nodes if info(node).role is Role.FORWARD]
        # What comes of the state alone, such as a cast weight, can be made again by any block.
        fixed = {node for node in forward if _can_replay(node)}
        fixed -= descendants(self.schedule.inputs.keys() - state)
        narrow = {node for node, x in state.items() if x.dtype != tensor_type(node).dtype}

        def held(node: Node) -> int:
            made = [] if is_view(node) or is_item(node) else [node]
            return sum(
                _nbytes(n, dims) for n in (*made, *narrow.intersection(node.all_input_nodes))
            )

        chain = Chain(
            forward,
            held=held,
            passed=lambda node: 0 if node in fixed else _nbytes(node, dims),
            sources=value_inputs,
        )
        if chain.total <= MOST_BLOCK_BYTES or not self._grads:
            return list(nodes)
        halvings = range(math.ceil(math.log2(chain.total / MOST_BLOCK_BYTES)) + 1)
        choices = ((*chain.blocks(most), most) for most in (chain.total / 2**n for n in halvings))
        blocks, *_ = min(choices, key=lambda choice: choice[1] + choice[2])
        position, replays = {node: i for i, node in enumerate(nodes)}, dict[Node, list[Node]]()
        for block in blocks[:-1]:
            own = set(filter(_can_replay, block))
            if taped := own & self._grads.keys():
                again = reachable(taped, functools.partial(_inputs_among, own | fixed))
                start = min((self._grads[node] for node in taped), key=position.__getitem__)
                replays[start] = sorted(again, key=position.__getitem__)
        return [each for node in nodes for each in (*replays.get(node, ()), node)]


def _inputs_among(nodes: set[Node], node: Node) -> set[Node]:
    return nodes.intersection(value_inputs(node))


def _nbytes(node: Node, dims: Dims) -> int:
    found = value_type(node)
    types = (
        t for t in (found if isinstance(found, tuple) else [found]) if isinstance(t, TensorType)
    )
    return sum(math.prod(type.shape_at(dims)) * type.dtype.itemsize for type in types)


def _can_replay(node: Node) -> bool:
    """An op that talks to other ranks would have to run again on all, whatever their sizes."""
    op = operand(node).target if is_item(node) else node.target
    return not (is_foreign(op) or (isinstance(op, Op) and (op.direct or op.takes_context)))


def _may_index(node: Node) -> bool:
    if not is_computation(node) or info(node).role is not Role.FORWARD:
        return False
    return any(tensor_type(n).dtype in (torch.int32, torch.int64) for n in node.all_input_nodes)
