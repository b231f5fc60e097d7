"""The dispatch mode that turns each op of the model into functional nodes."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from stepgraph._compat.calls import unheard
from stepgraph._compat.dispatch import TorchDispatchMode, takes
from stepgraph._compat.overloads import OpOverload
from stepgraph._compat.recording import (
    NEEDS_DATA,
    is_fake,
    pass_for_parameter,
    without_function_modes,
)
from stepgraph._ir.builtin import cast
from stepgraph._ir.errors import StepgraphError
from stepgraph._ir.nodes import reads_only_type
from stepgraph._ir.op import is_foreign, op_name
from stepgraph._ir.state.variables import Kind

from .branches import Drawn
from .constants import known_answer
from .fakes import CPU, Fakes, Result, map_tensors, tensors_in
from .memory import Memory, Value, View
from .ops import rules
from .ops.selections import Selections
from .python.questions import Answers, CheckKey
from .python.source import current_line, refusal
from .recording import Recording, carries_gradient, facts, has_gradients, is_leaf
from .state import Held, check_dense

aten = torch.ops.aten
_PLACEMENT = ("device", "pin_memory", "layout", "non_blocking")
# A module, "given" or "returned", the value, and the counts of those of its sizes that are data.
Crossing = tuple[str, str, Node | None, dict[int, Node | None]]


class Recorder(TorchDispatchMode):
    def __init__(self, fakes: Fakes, state: Sequence[Held], answers: Answers) -> None:
        super().__init__()
        self.fakes, self.recording, self.answers = fakes, Recording(fakes), answers
        self.memory = Memory(self.recording)
        self.held = {id(held.tensor): held for held in state}
        self.inputs: dict[Node, Held] = {}  # the placeholders that read real tensors
        self.state: dict[Held, Value] = {}
        self.refused: StepgraphError | None = None  # kept, in case the model catches it
        self.assigned_at: dict[str, str] = {}  # the latest line to set each attribute
        self.asked_at: dict[Held, str] = {}  # the first line to read each into Python
        # What each module was given and what it returned, in order.
        self.boundaries: list[Crossing] = []
        self.no_gradient: dict[Node, StepgraphError] = {}  # if one reaches these, that is raised
        self.checks: dict[CheckKey, tuple[Node, str]] = {}  # flags that must hold, and what to say
        self.draws: dict[CheckKey, Drawn] = {}  # the questions that only chance answers
        self.flipped: Collection[CheckKey] = ()  # those that get their less likely answer
        self.first = 0  # of the current call's nodes
        self.selections = Selections(self)
        self._visits = Counter[str]()
        self.named_devices: set[torch.device] = set()
        self._values: dict[int, Value] = {}
        self._alive: list[Tensor] = []  # so that no id is used twice

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.prim.device.default:
            return CPU
        with self.working():
            if rules.rule_for(op) is rules.custom_op:  # which runs the user's code
                return self._dispatch(op, args, kwargs or {})
            return unheard(self._dispatch, op, args, kwargs or {})

    @contextmanager
    def working(self) -> Iterator[None]:
        """Around our own handling of tensors, while the model waits."""
        try:
            with without_function_modes():
                yield
        except StepgraphError as error:
            self.refused = self.refused or error
            raise

    def start_call(self) -> None:
        self.boundaries, self.checks, self.draws, self.no_gradient = [], {}, {}, {}
        self.first = len(self.recording.nodes)
        self._visits.clear()
        self.selections.forget()

    def next_check(self, place: str) -> CheckKey:
        self._visits[place] += 1
        return place, self._visits[place]

    def bind(self, tensor: Tensor, value: Value) -> Tensor:
        self._values[id(tensor)] = value
        self._alive.append(tensor)
        return tensor

    def fresh(self, result: Result, node: Node, requires_grad: bool = False) -> Tensor:
        """A tensor for the model, with memory of its own, that stands for `node`."""
        tensor = self.fakes.standing_for(result)
        tensor.requires_grad = requires_grad and has_gradients(result.dtype)
        return self.bind(tensor, Value(tensor, node))

    def value(self, tensor: Tensor) -> Value:
        if id(tensor) not in self._values:
            self._adopt(tensor)
        return self._values[id(tensor)]

    def read(self, tensor: Tensor) -> Node:
        value = self.value(tensor)
        node = self.memory.read(value)
        if value.tensor.requires_grad and not value.required_grad and not value.base.writes:
            node = value.node = self.recording.leaf(node)
        value.required_grad = value.tensor.requires_grad
        held = self.inputs.get(node)
        if held and held.trainable and not value.tensor.requires_grad:  # frozen for a while
            return self.recording.detached(node)
        return node

    def write(self, target: Tensor, new: Tensor) -> Tensor:
        tracked, value = torch.is_grad_enabled(), self.value(target)
        if new.dtype != target.dtype:
            new = self.record(cast, (new, target.dtype), {})
        if tracked and new.requires_grad and not value.tensor.requires_grad:
            value.tensor.requires_grad = True
        self.memory.write(value, self.read(new), tracked)
        return target

    def hold(self, held: Held) -> Value:
        """Make a real tensor an input of the graph, from here on."""
        earlier = self.state.get(held)
        fake = earlier.tensor if earlier else self.fakes.like(held.tensor)
        fake.requires_grad = held.trainable
        for key, mark in vars(held.tensor).items():  # such as `weight.no_decay = True`
            vars(fake).setdefault(key, mark)
        if held.kind is Kind.PARAMETER:
            pass_for_parameter(fake)
        node = self.recording.input(held.name, fake, flows=held.trainable)
        self.inputs[node], self.state[held] = held, Value(fake, node)
        self.bind(held.tensor, self.state[held])
        self.bind(fake, self.state[held])
        return self.state[held]

    def record(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Add a functional op as it is, and return tensors that stand for its results."""
        kwargs = {name: x for name, x in kwargs.items() if name not in _PLACEMENT}
        given = [self.value(tensor).tensor for tensor in tensors_in((args, kwargs))]
        try:
            if (rewritten := self.selections.record(op, args, kwargs)) is not NotImplemented:
                return rewritten
            results = self.fakes.run(op, args, kwargs)
        except NEEDS_DATA:
            return known_answer(self, op, args, kwargs)
        parts = results if isinstance(results, list | tuple) else [results]
        if not any(isinstance(part, Result) for part in parts):
            return results  # a question about dtypes or sizes
        if isinstance(results, Result) and results.is_argument and op is not cast:
            return tensors_in((args, kwargs))[results.shares or 0]
        if not given and takes(op, "dtype"):  # the default dtype may be another when it runs
            kwargs["dtype"] = parts[0].dtype
        # A cast that changes nothing returns its argument, gradient and all, even under no_grad.
        tracked = torch.is_grad_enabled() or (op is cast and results.is_argument)
        read = self._read_in_its_layout if is_foreign(op) else self.read
        node_args, node_kwargs = map_tensors(read, (args, kwargs))
        node = self.recording.add(op, node_args, node_kwargs, results, tracked)
        needs_grad = tracked and any(x.requires_grad for x in given) and not reads_only_type(op)

        def tensor(result: Result | None, index: int | None) -> Tensor | None:
            if result is None:
                return None
            own = node if index is None else self.recording.item(node, index)
            made = self.fresh(result, own, needs_grad)
            if result.shares is not None:
                value = Value(made, own, self.value(given[result.shares]))
                if len(given) == 1 and isinstance(args[0], Tensor) and not node_kwargs:
                    value.view = View(op, tuple(node_args[1:]), index, tracked)
                else:
                    value.base.locked = f"that {op_name(op)} has returned a view of"
                self.bind(made, value)
            return made

        if isinstance(results, Result):
            return tensor(results, None)
        return type(results)(tensor(result, index) for index, result in enumerate(results))

    def alias(self, tensor: Tensor, **view: Any) -> Tensor:
        """Another tensor with the same contents and memory, for which no op is recorded."""
        parent, made = self.value(tensor), self.fakes.like(tensor)
        how = dataclasses.replace(View(aten.alias.default), **view)
        made.requires_grad = how.tracked and parent.tensor.requires_grad
        node = self.read(tensor) if how.tracked else self.recording.detached(self.read(tensor))
        return self.bind(made, Value(made, node, parent, how))

    def is_leaf(self, tensor: Tensor) -> bool:
        """What autograd, which is off meanwhile, would say."""
        if not tensor.requires_grad or isinstance(tensor, torch.nn.Parameter):
            return True
        node = self.value(tensor).node
        return node.op == "placeholder" or is_leaf(node) or not carries_gradient(node)

    def name(self, tensor: Tensor, name: str) -> None:
        """Call the tensor's node `name` in the program's text, unless it has a name."""
        value = self._values.get(id(tensor))
        if value and not (about := facts(value.node)).info.name:
            about.info = dataclasses.replace(about.info, name=name)

    def note_boundary(self, path: str, side: str, tensor: Tensor | None) -> None:
        value = self._values.get(id(tensor))
        is_current = value and value.writes == value.base.writes
        counts = self.selections.counts_along(tensor.shape) if tensor is not None else {}
        self.boundaries.append((path, side, value.node if value and is_current else None, counts))

    def _read_in_its_layout(self, tensor: Tensor) -> Node:
        """Passes change layouts, but another library's kernel may count on the one it got."""
        node, op = self.read(tensor), aten.contiguous.default
        others = [{"memory_format": torch.channels_last}] if tensor.dim() == 4 else []
        for layout in ({}, *others):
            same = self.fakes.run(op, (tensor,), layout)
            if same.is_argument:
                result = Result(same.dtype, same.shape, same.strides)
                return self.recording.add(op, (node,), layout, result, torch.is_grad_enabled())
        return node

    def _dispatch(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        rule = rules.rule_for(op)
        if rule is not None:
            with self:
                result = rule(self, op, *args, **kwargs)
            if result is not NotImplemented:
                return result
        for tensor in tensors_in((args, kwargs)):
            self._check_trained(tensor)
        if any(isinstance(x, torch.Generator) for x in (*args, *kwargs.values())):
            raise refusal(
                "draws from a generator of its own",
                "leave generator= out: a program draws from torch's default generator",
            )
        return self.record(op, args, kwargs)

    def _check_trained(self, tensor: Tensor) -> None:
        if is_fake(tensor) or not (tensor.requires_grad and torch.is_grad_enabled()):
            return
        self.value(tensor)
        held = self.held[id(tensor)]
        if held.kind is not Kind.PARAMETER:
            raise refusal(
                f"uses {held.name if held.places else 'a tensor'}, which requires a gradient but "
                "is not one of its parameters, so nothing would train it",
                "freeze it, or make it part of the model; an nn.ModuleDict can hold several",
            )

    def _adopt(self, tensor: Tensor) -> None:
        if is_fake(tensor):
            raise refusal(
                "uses a tensor that is left over from another trace, in a cache outside the model",
                "keep cached tensors in buffers, or compute them on every call",
            )
        check_dense(tensor, "A tensor that the model uses")
        held = self.held.setdefault(id(tensor), Held(tensor, Kind.CONSTANT, ["a constant"]))
        held.used_at = held.used_at or current_line()
        value = self.hold(held)
        if not held.places:
            value.locked = "that is not part of the model, so a program could not keep the write"
            value.remedy = "make it a buffer of the model, or write into a clone of it"
