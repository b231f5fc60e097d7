"""The private, editable copy of a program that a pass rewrites."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from stepgraph._ir.body import ASSIGNMENTS, SKIP, Body, Table
from stepgraph._ir.builtin import any_nonfinite, cast, global_norm
from stepgraph._ir.errors import StepgraphError
from stepgraph._ir.nodes import (
    Info,
    Role,
    annotate,
    info,
    is_bind,
    is_float,
    tensor_type,
    value_type,
)
from stepgraph._ir.op import Op, is_op, op_name
from stepgraph._ir.ordering import ancestors, inputs_first, reachable
from stepgraph._ir.remarks import Remark
from stepgraph._ir.state.variables import GRAD_NORM, LEARNING_RATE, UPDATE_COUNT, Kind, Variable
from stepgraph._ir.types import TensorType, dtype_name

from .declarations import Declarations
from .functions import trace
from .rules import Outcome, Rule, drive
from .tables import Entries


def _is_fresh(node: Node) -> bool:
    """Whether the running pass made it: the verifier gives every node a site."""
    return not node.meta.get("info", Info()).site


class Draft(Declarations):
    """A program while a pass rewrites it.

    Edit `step` with torch.fx, or use the methods here, which also infer types as they go. Nodes
    may be put anywhere: when the pass returns, they are sorted so that inputs come first, and the
    result is verified.

    Example:
        >>> @dataclasses.dataclass(frozen=True)
        ... class ClampGradients(sg.Pass):
        ...     defining = True
        ...     def rewrite(self, draft):
        ...         for name, gradient in draft.gradients.items():
        ...             draft.gradients[name] = draft.emit(torch.clamp, gradient, -1.0, 1.0)
        >>> forward.apply(P.Backward(), ClampGradients()).op_counts()["clamp"]
        4
    """

    def __init__(self, body: Body, *, take_graph: bool = False) -> None:
        super().__init__(body.around(body.graph) if take_graph else body.copy())
        self._tables = {table: Entries(self.body, table) for table in Table}
        self.notes: list[str] = []
        self.remarks: list[Remark] = []
        self._emitted: list[Node] = []  # calls of our own ops, since the driver last looked
        self._template: Info | None = None
        self._unplaced: set[Node] = set()  # emitted with no word of where they belong

    @property
    def step(self) -> Graph:
        """The whole training step: forward, backward and update."""
        return self.body.graph

    @property
    def outputs(self) -> MutableMapping[str, Node]:
        """What `run` can fetch. A new entry's name must contain `@`, unless it is `loss`."""
        return self._tables[Table.OUTPUTS]

    @property
    def gradients(self) -> MutableMapping[str, Node]:
        """Each trained parameter's gradient as it stands. Assign to an entry to replace it."""
        if not self._tables[Table.GRADIENTS]:
            raise StepgraphError(
                "It needs gradients, but no earlier pass provides them.",
                "insert Backward() before it",
            )
        return self._tables[Table.GRADIENTS]

    @property
    def has_gradients(self) -> bool:
        """Whether the program has been differentiated, or is fed gradients."""
        return bool(self._tables[Table.RAW])

    def table(self, table: Table) -> MutableMapping[str, Node]:
        """One of the ways in which values leave the graph, such as `outputs` and `gradients`."""
        return self._tables[table]

    @property
    def parameters(self) -> Mapping[str, TensorType]:
        """The type of each of the model's parameters, trained or not."""
        return {name: variable.type for name, variable in self.body.parameters().items()}

    @property
    def skipped(self) -> Node:
        """Whether this update is skipped, because a final gradient is not finite on some rank."""
        signals = self._tables[Table.SIGNALS]
        if SKIP not in signals:
            with self.emitting(Role.UPDATE):
                signals[SKIP] = self.emit(any_nonfinite, *norm_arguments(self))
        return signals[SKIP]

    @property
    def updates_applied(self) -> Node:
        """`@step`: how many updates were applied before this one."""
        if UPDATE_COUNT not in self.body.variables:
            self.add_state(UPDATE_COUNT, torch.tensor(0))
        return self.placeholder(UPDATE_COUNT)

    def learning_rate(self, initial: float) -> Node:
        """`@lr`, which users can assign between runs. It starts as the first pass's `initial`."""
        if LEARNING_RATE not in self.body.variables:
            scalar = TensorType(torch.float64, ())
            self.declare(Variable(LEARNING_RATE, scalar, Kind.STATE, fill=initial))
        elif (start := self.variable(LEARNING_RATE).fill) != initial:
            self.note(f"@lr starts as {start}, from an earlier pass, and not as {initial}")
        return self.read(LEARNING_RATE)

    def emit(self, op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Node:
        """Add a call of `op` on nodes, tensors and literals, and return the node of its result.

        `op` is an ATen op, such as `aten.mul`, or any function of tensors, which is traced into
        such ops. They join the update if there are gradients, and the forward if not; but see
        `before` and `replace`.
        """
        found = self._call(op, args, kwargs)
        if isinstance(found, list):
            raise StepgraphError(f"{op_name(op)} has several results.", "use draft.emit_many")
        return found

    def emit_many(self, op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Node]:
        """Like `emit`, for an op or a function with several results: a node for each."""
        found = self._call(op, args, kwargs)
        if isinstance(found, list):
            return found
        if not isinstance(value_type(found), tuple):
            raise StepgraphError(f"{op_name(op)} has one result.", "use draft.emit")
        return self.results(found)

    def results(self, node: Node) -> list[Node]:
        """A new node for each result of an op that has several."""
        types = value_type(node)
        assert isinstance(types, tuple)
        return [self.emit(operator.getitem, node, index) for index in range(len(types))]

    def calls(self, op: Any) -> list[Node]:
        """The nodes that call `op`, in order."""
        return list(self.step.find_nodes(op="call_function", target=op))

    def apply_rule(
        self, root: Any, rule: Rule, *, reverse: bool = False, layer: str = ""
    ) -> Outcome:
        """Call `rule(draft, node, **parts)` for each node that matches `root`, in order.

        `root` is a Pattern, whose named parts the rule gets; an op or its name; several of those;
        or None for every op. The rule emits just before the node. It returns the node's
        replacement; or True if it has edited the graph itself; or None to leave the node, or a
        string that says why it does. What the rewrites leave unused is removed at the end.

        `program.explain()` shows those strings. If `layer` names the kind of layer that the rule
        fuses, such as "attention", it also shows each rewrite.
        """
        return drive(self, root, rule, reverse, layer)

    @contextmanager
    def emitting(self, about: Role | Info) -> Iterator[None]:
        """Emit into the part of the step that a Role names, or with all that an Info says."""
        previous, self._template = self._template, Info(about) if isinstance(about, Role) else about
        try:
            yield
        finally:
            self._template = previous

    @contextmanager
    def before(self, node: Node) -> Iterator[None]:
        """Emit just before `node`, in its block, with its module and source line."""
        template = dataclasses.replace(node.meta.get("info", Info()), name="", site="")
        with self.step.inserting_before(node), self.emitting(template):
            yield

    def replace(self, old: Node, new: Node) -> None:
        """Make everything that reads `old` read `new`, which may itself be computed from `old`.

        Ops just emitted for `new` take over `old`'s block, module and source line.
        """
        if not (isinstance(old, Node) and isinstance(new, Node)):
            cause = f"replace takes two nodes, not {type(old).__name__} and {type(new).__name__}."
            raise StepgraphError(cause, "make the new value with draft.emit")
        fresh = reachable(
            [new], lambda n: [i for i in n.all_input_nodes if _is_fresh(i) and i is not old]
        )
        old.replace_all_uses_with(new, lambda user: user not in fresh)
        if "info" not in old.meta:
            return
        for node in fresh & self._unplaced:
            node.meta["info"] = dataclasses.replace(info(old), name=info(node).name, site="")
        self._unplaced -= fresh
        if "info" not in new.meta:
            new.meta["info"] = dataclasses.replace(info(old), name="", site="")
        if not info(new).site and new.args:
            annotate(new, name=info(new).name or info(old).name, site=info(old).site)

    def type_of(self, node: Node) -> TensorType:
        """The dtype and shape of a node's value."""
        if "type" not in node.meta:  # made with torch.fx rather than with emit

            def untyped(of: Node) -> list[Node]:
                return [n for n in of.all_input_nodes if "type" not in n.meta]

            for pending in inputs_first([node], untyped):
                pending.meta["type"] = self.body.inference.type_of(pending)
        found: TensorType = node.meta["type"]
        return found

    def retype(self, node: Node) -> Node:
        """Infer the type of a node anew, after its op or its arguments were changed in place."""
        node.meta["type"] = self.body.inference.type_of(node)
        return node

    def add_state(
        self, name: str, initial: torch.Tensor | float | None = None, *, like: str | None = None
    ) -> Node:
        """Declare state that checkpoints keep, and return its value. The name must contain `@`.

        `add_state("w@m", 0.0, like="w")` is shaped like `w` and filled with zeros;
        `add_state("w@average", like="w")` starts as a copy of `w`;
        `add_state("@count", torch.tensor(0))` starts as that tensor.
        """
        if isinstance(initial, torch.Tensor) and like is None:
            self.declare(Variable(name, TensorType.of(initial), Kind.STATE))
            self.body.values[name] = initial.detach().to("cpu", copy=True)
        elif like is not None and not isinstance(initial, torch.Tensor):
            source = like if initial is None else None
            self.declare(
                self.variable_like(like, name, Kind.STATE, source=source, fill=initial or 0)
            )
        else:
            raise StepgraphError(
                f"The state {name!r} needs exactly one thing to take its shape from.",
                "pass a tensor, or like= with the name of a parameter",
            )
        return self.placeholder(name)

    def read(self, name: str) -> Node:
        """The value of a feed or of state: what was last assigned to it, if anything was."""
        for table in reversed(ASSIGNMENTS):
            if name in self._tables[table]:
                return self._tables[table][name]
        return self.placeholder(name)

    def assign(self, name: str, value: Node, *, table: Table | None = None) -> None:
        """Store `value` when the run ends. In the update, it is stored unless that is skipped.

        `table` says otherwise when it is stored: WRITES, UPDATES or ALWAYS. A float is rounded to
        the state's dtype.
        """
        if table is None:
            in_update = self._template.role is Role.UPDATE if self._template else self.has_gradients
            table = Table.UPDATES if in_update else Table.WRITES
        if name not in self.body.buffers:
            variable = self.variable(name)
            if variable.kind is Kind.CONSTANT:
                fix = "declare state with draft.add_state"
                raise StepgraphError(f"{name!r} is a constant.", fix)
            is_a_float = isinstance(value, Node) and self.type_of(value) and is_float(value)
            if is_a_float and variable.type.dtype.is_floating_point:
                value = self.cast(value, variable.type.dtype)
        self._tables[table][name] = value
        with self.emitting(Role.GRADIENT if table is Table.WRITES else Role.UPDATE):
            for copy in self.copies(name):
                self._tables[table][copy] = self.emit(cast, value, self.variable(copy).type.dtype)

    def check(self, condition: Node, message: str) -> None:
        """Make it an error with this message if a run finds any element of `condition` false.

        The condition is a value of the forward. Such a run's update is skipped. On a GPU nothing
        waits for the answer, and the error comes from one of the next calls.
        """
        checks, aten = self._tables[Table.CHECKS], torch.ops.aten
        with self.emitting(dataclasses.replace(info(condition), name="", site="")):
            holds = self.emit(aten.all.default, self.cast(condition, torch.bool))
            if message in checks:
                holds = self.emit(aten.logical_and.default, checks[message], holds)
        checks[message] = holds

    def prune(self) -> None:
        """Remove the ops whose results nothing needs."""
        live = ancestors(node for node in self.step.nodes if is_bind(node))
        for node in reversed(inputs_first(self.step.nodes)):
            if node not in live and node.op != "placeholder":
                self.step.erase_node(node)

    def note(self, text: str) -> None:
        """Say in the program's history what the pass did."""
        self.notes.append(text)

    def fused(self, nodes: Node | Sequence[Node], layer: str, op: Any) -> None:
        """Have `program.explain()` say that these nodes, a layer of this kind, became `op`."""
        self.remarks.append(Remark.on(nodes, layer, op=op if isinstance(op, str) else op_name(op)))

    def declined(self, nodes: Node | Sequence[Node], layer: str, reason: str) -> None:
        """Have `program.explain()` give the one condition that keeps this layer from fusing."""
        self.remarks.append(Remark.on(nodes, layer, reason=reason))

    def cast(self, node: Node, dtype: torch.dtype) -> Node:
        """`node` in `dtype`: the node itself if it has that already."""
        return node if self.type_of(node).dtype == dtype else self.emit(cast, node, dtype)

    def gradient_norm(self) -> Node:
        """The L2 norm of all the gradients as they stand, over all ranks that split a tensor.

        The first that a program measures is reported as `@grad_norm`.
        """
        norm = self.emit(global_norm, *norm_arguments(self))
        if GRAD_NORM not in self.body.variables:
            self.declare(Variable(GRAD_NORM, tensor_type(norm), Kind.REPORT))
            self.assign(GRAD_NORM, norm, table=Table.ALWAYS)
        return norm

    def copy_in(self, name: str, dtype: torch.dtype) -> Node:
        """A variable that holds `name` in `dtype`, and is refreshed whenever that is assigned."""
        copy = f"{name}@{dtype_name(dtype)}"
        if copy not in self.body.variables:
            variable = self.variable_like(name, copy, Kind.COPY, source=name)
            self.declare(dataclasses.replace(variable, type=variable.type.with_dtype(dtype)))
            self._copies.setdefault(name, []).append(copy)
            for table in ASSIGNMENTS:
                if name in self._tables[table]:
                    self.assign(name, self._tables[table][name], table=table)
        return self.placeholder(copy)

    def _call(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Node | list[Node]:
        if not callable(op):
            raise StepgraphError(
                f"{op!r} is neither an op nor a function.",
                "pass an ATen op, such as torch.ops.aten.mul, or a function of tensors",
            )
        if not is_op(op):
            return trace(self, op, args, kwargs)
        node = self.step.call_function(op, *map_aggregate((args, kwargs), self._as_node))
        if isinstance(op, Op) and op is not cast:
            self._emitted.append(node)
        for argument in node.all_input_nodes:
            self.type_of(argument)
        role = Role.UPDATE if self.has_gradients else Role.FORWARD
        node.meta["info"] = self._template or Info(role)
        if not self._template:
            self._unplaced.add(node)
        return self.retype(node)

    def _as_node(self, argument: Any) -> Any:
        return self.constant(argument) if isinstance(argument, torch.Tensor) else argument


def norm_arguments(draft: Draft) -> tuple[Any, ...]:
    """The arguments of `global_norm` and `any_nonfinite` for the current gradients."""
    axes = [draft.variable(name).split_axis for name in draft.gradients]
    nodes = list(draft.gradients.values())
    return (nodes, axes) if any(axes) else (nodes,)
