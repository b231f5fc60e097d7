"""The private, editable copy of a program that a pass rewrites."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from stepgraph._ir.body import ASSIGNMENTS, SKIP, Body, Table
from stepgraph._ir.builtin import any_nonfinite, bind, cast
from stepgraph._ir.errors import StepgraphError, suggest
from stepgraph._ir.nodes import (
    Info,
    Role,
    annotate,
    info,
    is_bind,
    is_float,
    operand,
    tensor_type,
    value_type,
)
from stepgraph._ir.op import is_op, op_name
from stepgraph._ir.ordering import ancestors, inputs_first, reachable
from stepgraph._ir.types import HALF_DTYPES, TensorType, dtype_name
from stepgraph._ir.variables import (
    GRAD_NORM,
    LEARNING_RATE,
    UPDATE_COUNT,
    Kind,
    Seat,
    Variable,
    gradient_name,
)

from .functions import trace


class _Entries(MutableMapping[str, Node]):
    """One Table, backed by its bind nodes, so that it follows any edit of the graph."""

    def __init__(self, draft: Draft, table: Table) -> None:
        self._draft, self._table = draft, table
        self._binds = draft._body.binds(table)

    def __getitem__(self, name: str) -> Node:
        return operand(self._binds[name])

    def __setitem__(self, name: str, node: Node) -> None:
        if not isinstance(node, Node):
            raise StepgraphError(
                f"{self._table.value}[{name!r}] must be a node, not {type(node).__name__}.",
                "make the value with draft.emit",
            )
        if name in self._binds:
            self._binds[name].update_arg(0, node)
        else:
            self._binds[name] = self._draft.step.call_function(
                bind, (node, self._table.value, name)
            )

    def __delitem__(self, name: str) -> None:
        self._draft.step.erase_node(self._binds.pop(name))

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._binds))

    def __len__(self) -> int:
        return len(self._binds)


def _is_fresh(node: Node) -> bool:
    """Whether the running pass made it: the verifier gives every node a site."""
    return not node.meta.get("info", Info()).site


class Draft:
    """A program while a pass rewrites it.

    Edit `step` with torch.fx, or use the methods here, which also infer types as they go. Nodes
    may be put anywhere: when the pass returns, they are sorted so that inputs come first, and the
    result is verified.
    """

    def __init__(self, body: Body, *, take_graph: bool = False) -> None:
        self._body = body.around(body.graph) if take_graph else body.copy()
        self._tables = {table: _Entries(self, table) for table in Table}
        self._placeholders = self._body.placeholders()
        self._notes: list[str] = []
        self._template: Info | None = None
        self._unplaced: set[Node] = set()  # emitted with no word of where they belong
        self._copies: dict[str, list[str]] = {}
        for variable in self._body.variables.values():
            if variable.kind is Kind.COPY and variable.source:
                self._copies.setdefault(variable.source, []).append(variable.name)

    @property
    def step(self) -> Graph:
        """The whole training step: forward, backward and update."""
        return self._body.graph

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
    def parameters(self) -> Mapping[str, TensorType]:
        """The type of each of the model's parameters, trained or not."""
        return {name: variable.type for name, variable in self._body.parameters().items()}

    @property
    def skipped(self) -> Node:
        """Whether this update is skipped, because a final gradient is not finite on some rank."""
        signals = self._tables[Table.SIGNALS]
        if SKIP not in signals:
            with self._emitting(Info(Role.UPDATE)):
                signals[SKIP] = self.emit(any_nonfinite, *self._norm_arguments())
        return signals[SKIP]

    @property
    def updates_applied(self) -> Node:
        """`@step`: how many updates were applied before this one."""
        if UPDATE_COUNT not in self._body.variables:
            self.add_state(UPDATE_COUNT, torch.tensor(0))
        return self._placeholder(UPDATE_COUNT)

    def learning_rate(self, initial: float) -> Node:
        """`@lr`, which users can assign between runs. It starts as the first pass's `initial`."""
        if LEARNING_RATE not in self._body.variables:
            scalar = TensorType(torch.float64, ())
            self._declare(Variable(LEARNING_RATE, scalar, Kind.STATE, fill=initial))
        elif (start := self._variable(LEARNING_RATE).fill) != initial:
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
        return self._split(found)

    @contextmanager
    def before(self, node: Node) -> Iterator[None]:
        """Emit just before `node`, in its block, with its module and source line."""
        template = dataclasses.replace(node.meta.get("info", Info()), name="", site="")
        with self.step.inserting_before(node), self._emitting(template):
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
                pending.meta["type"] = self._body.inference.type_of(pending)
        found: TensorType = node.meta["type"]
        return found

    def add_state(
        self, name: str, initial: torch.Tensor | float | None = None, *, like: str | None = None
    ) -> Node:
        """Declare state that checkpoints keep, and return its value. The name must contain `@`.

        `add_state("w@m", 0.0, like="w")` is shaped like `w` and filled with zeros;
        `add_state("w@average", like="w")` starts as a copy of `w`;
        `add_state("@count", torch.tensor(0))` starts as that tensor.
        """
        if isinstance(initial, torch.Tensor) and like is None:
            self._declare(Variable(name, TensorType._of(initial), Kind.STATE))
            self._body.values[name] = initial.detach().to("cpu", copy=True)
        elif like is not None and not isinstance(initial, torch.Tensor):
            source = like if initial is None else None
            self._declare(
                self._shaped_like(like, name, Kind.STATE, source=source, fill=initial or 0)
            )
        else:
            raise StepgraphError(
                f"The state {name!r} needs exactly one thing to take its shape from.",
                "pass a tensor, or like= with the name of a parameter",
            )
        return self._placeholder(name)

    def read(self, name: str) -> Node:
        """The value of a feed or of state: what was last assigned to it, if anything was."""
        for table in reversed(ASSIGNMENTS):
            if name in self._tables[table]:
                return self._tables[table][name]
        return self._placeholder(name)

    def assign(self, name: str, value: Node) -> None:
        """Store `value` when the run ends. In the update, it is stored unless that is skipped.

        A float is rounded to the state's dtype.
        """
        role = self._template.role if self._template else None
        in_update = role is Role.UPDATE or (role is None and bool(self._tables[Table.RAW]))
        dtype = self._variable(name).type.dtype if name in self._body.variables else None
        if isinstance(value, Node) and self.type_of(value) and is_float(value):
            value = self._cast(value, dtype) if dtype and dtype.is_floating_point else value
        self._assign(Table.UPDATES if in_update else Table.WRITES, name, value)

    def prune(self) -> None:
        """Remove the ops whose results nothing needs."""
        live = ancestors(node for node in self.step.nodes if is_bind(node))
        for node in reversed(inputs_first(self.step.nodes)):
            if node not in live and node.op != "placeholder":
                self.step.erase_node(node)

    def note(self, text: str) -> None:
        """Say in the program's history what the pass did."""
        self._notes.append(text)

    # What follows serves the built-in passes, which also reach into `_body` and `_tables`.

    @contextmanager
    def _emitting(self, template: Info) -> Iterator[None]:
        previous, self._template = self._template, template
        try:
            yield
        finally:
            self._template = previous

    def _call(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Node | list[Node]:
        if not callable(op):
            raise StepgraphError(
                f"{op!r} is neither an op nor a function.",
                "pass an ATen op, such as torch.ops.aten.mul, or a function of tensors",
            )
        if not is_op(op):
            return trace(self, op, args, kwargs)
        node = self.step.call_function(op, *map_aggregate((args, kwargs), self._as_node))
        for argument in node.all_input_nodes:
            self.type_of(argument)
        role = Role.UPDATE if self._tables[Table.RAW] else Role.FORWARD
        node.meta.update(info=self._template or Info(role), type=self._body.inference.type_of(node))
        if not self._template:
            self._unplaced.add(node)
        return node

    def _split(self, node: Node) -> list[Node]:
        results = value_type(node)
        assert isinstance(results, tuple)
        return [self.emit(operator.getitem, node, index) for index in range(len(results))]

    def _as_node(self, argument: Any) -> Any:
        """A tensor becomes a constant, with the value that it has now."""
        if not isinstance(argument, torch.Tensor):
            return argument
        with torch.inference_mode(False):
            return self._constant(argument.detach().to("cpu", copy=True))

    def _variable(self, name: str) -> Variable:
        if name not in self._body.variables:
            raise StepgraphError(
                f"The program has no state named {name!r}.", suggest(name, self._body.variables)
            )
        return self._body.variables[name]

    def _change(self, name: str, **changes: Any) -> None:
        for each in self._body.with_guests([name]):
            self._body.variables[each] = dataclasses.replace(self._variable(each), **changes)
        if name in self._placeholders:
            self._placeholders[name].meta["type"] = self._body.variables[name].type

    def _shaped_like(self, model: str, name: str, kind: Kind, **fields: Any) -> Variable:
        like = self._variable(model)
        if like.seat:
            if like.is_guest or model not in name:
                raise StepgraphError(
                    f"{name!r} cannot be kept for every expert, as state like {model!r} must be.",
                    f"make it like {like.host!r}, with a name that contains that one",
                )
            fields["seat"] = Seat(tuple(name.replace(model, n, 1) for n in like.seat.names), 0)
        return Variable(name, like.type, kind, split=like.split, order=like.order, **fields)

    def _declare(self, variable: Variable) -> None:
        if "@" not in variable.name or self._body.input_type(variable.name):
            raise StepgraphError(
                f"New state cannot be named {variable.name!r}.",
                "choose a name that is not in use and contains '@', such as 'weight@average'",
            )
        self._body.variables[variable.name] = variable
        if variable.seat and not variable.is_guest:
            names = variable.seat.names
            sources = self._body.with_guests([variable.source] if variable.source else [])
            for rank, name in enumerate(names[1:], 1):
                source, seat = sources[rank] if sources else None, Seat(names, rank)
                self._declare(dataclasses.replace(variable, name=name, source=source, seat=seat))

    def _constant(self, value: torch.Tensor) -> Node:
        """A placeholder that always reads `value`."""
        taken = self._body.variables
        name = next(n for i in range(len(taken) + 1) if (n := f"@constant{i}") not in taken)
        self._declare(Variable(name, TensorType._of(value), Kind.CONSTANT))
        self._body.values[name] = value
        return self._placeholder(name)

    def _add_feed(self, name: str, type: TensorType) -> Node:
        self._body.feeds[name] = type
        return self._placeholder(name)

    def _placeholder(self, name: str) -> Node:
        if name not in self._placeholders or self._placeholders[name]._erased:
            type = self._body.input_type(name) or self._variable(name).type
            node = self._placeholders[name] = self.step.placeholder(name)
            node.meta.update(info=Info(name=name, site=name), type=type)
        return self._placeholders[name]

    def _assign(self, table: Table, name: str, value: Node) -> None:
        if name not in self._body.buffers and self._variable(name).kind is Kind.CONSTANT:
            raise StepgraphError(f"{name!r} is a constant.", "declare state with draft.add_state")
        self._tables[table][name] = value
        for copy in self._copies.get(name, ()):
            dtype = self._variable(copy).type.dtype
            with self._emitting(Info(Role.GRADIENT if table is Table.WRITES else Role.UPDATE)):
                self._tables[table][copy] = self.emit(cast, value, dtype)

    def _cast(self, node: Node, dtype: torch.dtype) -> Node:
        return node if tensor_type(node).dtype == dtype else self.emit(cast, node, dtype)

    def _copy_in(self, name: str, dtype: torch.dtype) -> Node:
        """A variable that holds `name` in `dtype`, and is kept up to date."""
        copy = f"{name}@{dtype_name(dtype)}"
        if copy not in self._body.variables:
            variable = self._shaped_like(name, copy, Kind.COPY, source=name)
            self._declare(dataclasses.replace(variable, type=variable.type._with(dtype)))
            self._copies.setdefault(name, []).append(copy)
            for table in ASSIGNMENTS:
                if name in self._tables[table]:
                    self._assign(table, name, self._tables[table][name])
        return self._placeholder(copy)

    def _half_copy(self, name: str) -> Variable | None:
        copies = (self._variable(copy) for copy in self._copies.get(name, ()))
        return next((copy for copy in copies if copy.type.dtype in HALF_DTYPES), None)

    def _norm_arguments(self) -> tuple[Any, ...]:
        """The arguments of `global_norm` and `any_nonfinite` for the current gradients."""
        axes = [self._variable(name).split_axis for name in self.gradients]
        nodes = list(self.gradients.values())
        return (nodes, axes) if any(axes) else (nodes,)

    def _report_norm(self, norm: Node) -> None:
        """Offer `norm` as `@grad_norm`, unless an earlier pass has measured the gradients."""
        if GRAD_NORM not in self._body.variables:
            self._declare(Variable(GRAD_NORM, tensor_type(norm), Kind.REPORT))
            self._assign(Table.ALWAYS, GRAD_NORM, norm)

    def _set_gradient(self, name: str, node: Node) -> None:
        self._tables[Table.GRADIENTS][name] = annotate(node, name=gradient_name(name))
