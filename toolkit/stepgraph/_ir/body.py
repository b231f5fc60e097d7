"""The data of a program: one graph for the whole training step, and the state around it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, IntEnum

from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from stepgraph._compat.graphs import set_arguments

from .builtin import bind
from .inference import Inference
from .nodes import Role, info, is_bind, operand, tensor_type
from .parallel.mesh import EXPERT
from .parallel.placement import OnRank
from .records import from_records, to_records
from .remarks import Remark
from .sizes import Dim, Size
from .state.initializers import FromCodes, Initializer, Missing
from .state.variables import FlatBuffer, Kind, Variable
from .types import TensorType


class Table(str, Enum):
    """The ways in which values leave the graph. A `bind` node makes one entry."""

    OUTPUTS = "outputs"  # what `run` can fetch, by name
    RAW = "raw"  # each parameter's gradient as the backward leaves it, loss scale included
    GRADIENTS = "gradients"  # each parameter's gradient as it stands, for the next pass
    SIGNALS = "signals"  # single values that later passes look for; see below
    REACHED = "reached"  # whether parameters have a gradient in this run; see `Body.flag_places`
    CHECKS = "checks"  # flags that every run must find true, by what to say if it does not
    SIZES = "sizes"  # for a dynamic size, the flags that it counts; see counted_sizes.py
    WRITES = "writes"  # state assigned by every run
    UPDATES = "updates"  # state assigned by an update, unless it is skipped
    ALWAYS = "always"  # state assigned by an update, skipped or not


ASSIGNMENTS = (Table.WRITES, Table.UPDATES, Table.ALWAYS)
# The signals: the gradient that starts the backward, this gradient's weight in a mean, and the
# flag that turns the update off.
SEED, WEIGHT, SKIP = "seed", "weight", "skip"


class Phase(IntEnum):
    """Passes go in this order. A pass of phase ANY goes anywhere.

    Example:
        >>> P.AdamW.phase is sg.Phase.OPTIMIZER
        True
    """

    ANY = 0
    FORWARD = 1
    BACKWARD = 2
    GRADIENT = 3
    OPTIMIZER = 4
    LAST = 5


@dataclass(frozen=True)
class Applied:
    """One line of a program's history."""

    name: str
    text: str  # the pass with its options, as it is written in Python
    defining: bool
    phase: Phase
    provides: str = ""  # no two passes of a program provide the same thing
    note: str = ""
    remarks: tuple[Remark, ...] = ()  # on the layers that it fused or left

    def __str__(self) -> str:
        return f"{self.text}: {self.note}" if self.note else self.text


@dataclass(frozen=True)
class Budget:
    """The GPU memory that one rank may take. Lowering meets it, for the sizes of each run."""

    nbytes: int
    binding: bool = True  # whether a run that cannot meet it is refused


@dataclass
class Body:
    """Placeholders read feeds and state as they are when a run starts; the graph is functional.

    Nodes of Role.UPDATE form the update block, which runs once in `every` runs.
    """

    graph: Graph = field(default_factory=Graph)
    feeds: dict[str, TensorType] = field(default_factory=dict)
    variables: dict[str, Variable] = field(default_factory=dict)
    buffers: dict[str, FlatBuffer] = field(default_factory=dict)
    values: dict[str, Tensor] = field(default_factory=dict)  # whole, on the CPU, never written
    example: dict[str, Tensor] = field(default_factory=dict)  # likewise, for feeds that have one
    initializers: dict[str, Initializer] = field(default_factory=dict)  # in place of values
    dims: dict[str, int] = field(default_factory=dict)  # each dynamic size in the example
    conditions: tuple[Size, ...] = ()  # what the model assumes of those sizes
    axes: dict[str, int] = field(default_factory=dict)  # mesh axes that passes fixed
    loss: str | None = None  # the output that Backward differentiates
    every: int = 1
    reduced: bool = False  # the current gradients are the same on all data ranks
    budget: Budget | None = None
    history: tuple[Applied, ...] = ()
    checked: str = ""  # a sentence on how export held it against the model
    extra_state: dict[str, str] = field(default_factory=dict)  # state_dict key -> JSON
    # The site of what each module returns, or "" if nothing needs it. `act#2` is a second call.
    # `head[0]` is that of its first size, if data decides it.
    modules: dict[str, str] = field(default_factory=dict)

    def copy(self, order: Iterable[Node] | None = None) -> Body:
        """A body that shares only the tensors with this one. `order` picks and orders the nodes."""
        graph, copies = Graph(), dict[Node, Node]()
        for node in self.graph.nodes if order is None else order:
            # Not node_copy, which in torch 2.14 searches all arguments, nor Node's setters, which
            # index the node anew: with either, copying takes twice as long.
            made = copies[node] = graph.create_node(node.op, node.target, name=node.name)
            set_arguments(made, *map_arg((node.args, node.kwargs), copies.__getitem__))
            made.meta.update(node.meta)
        return self.around(graph)

    def around(self, graph: Graph) -> Body:
        """A body with this graph, and with tables of its own."""
        mappings = {name: dict(x) for name, x in vars(self).items() if isinstance(x, dict)}
        return dataclasses.replace(self, graph=graph, **mappings)  # type: ignore[arg-type]

    def __getstate__(self) -> dict[str, object]:
        # A Graph pickles as a linked list, which overflows the stack; send a flat one.
        return {**vars(self), "graph": to_records(self.graph)}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, graph=from_records(state["graph"]))  # type: ignore[arg-type]

    @property
    def inference(self) -> Inference:
        return Inference.of(self.dims, self.axes)

    def binds(self, table: Table) -> dict[str, Node]:
        found = self.graph.find_nodes(op="call_function", target=bind)
        return {str(node.args[2]): node for node in found if node.args[1] == table}

    def table(self, table: Table) -> dict[str, Node]:
        return {name: operand(node) for name, node in self.binds(table).items()}

    def size_limits(self) -> dict[str, Dim]:
        """For each size that is counted in the feeds' values, the one that suits all values."""
        return {name: tensor_type(node).shape[0] for name, node in self.table(Table.SIZES).items()}

    def padded_dims(self) -> set[str]:
        """The sizes of the batches whose padding is counted, if their length is dynamic."""
        rows = {str(feed.shape[0]) for feed in self.feeds.values() if feed.shape}
        names = (limit.names for limit in self.size_limits().values() if isinstance(limit, Size))
        return {name for each in names if each - rows for name in each}

    def placeholders(self) -> dict[str, Node]:
        return {info(node).name: node for node in self.graph.find_nodes(op="placeholder")}

    def input_type(self, name: str) -> TensorType | None:
        """The type that a placeholder of this name has. A flat buffer's leaves out its padding."""
        if name in self.buffers:
            buffer = self.buffers[name]
            count = sum(self.variables[member].type.numel() for member in buffer.members)
            return TensorType(buffer.dtype, (count,))
        return self.variables[name].type if name in self.variables else self.feeds.get(name)

    def initial_value(self, name: str) -> Tensor | None:
        """Whole, and made anew by an initializer. None if the program holds or names none."""
        initializer = self.initializers.get(name)
        if initializer is None or isinstance(initializer, Missing):
            return self.values.get(name)
        return initializer.read().to("cpu", self.variables[name].type.dtype)

    def initial_codes(self, name: str) -> FromCodes | None:
        """The initial value of a quantized parameter, as it is stored."""
        initializer, layout = self.initializers.get(name), self.variables[name].quantization
        if isinstance(initializer, FromCodes):
            return initializer
        value = self.initial_value(name) if layout else None
        return FromCodes(layout.quantize(value), layout) if layout and value is not None else None

    def missing(self) -> dict[str, Missing]:
        """The variables that must be given values before a run."""
        found = self.initializers.items()
        return {name: x for name, x in found if isinstance(x, Missing) and name in self.variables}

    def parameters(self) -> dict[str, Variable]:
        """Those that the graph can read, by the names that it knows them by."""
        found = (v for v in self.variables.values() if v.kind is Kind.PARAMETER)
        return {variable.name: variable for variable in found if variable.in_graph}

    def dealt_out(self) -> set[str]:
        """The experts' variables, of which each rank of a group holds its own."""
        return {name for name, v in self.variables.items() if v.split_axis == EXPERT}

    def logical_names(self, names: Iterable[str]) -> list[str]:
        """All that these names of the graph stand for, on one rank or another."""
        found = {
            n: n in self.variables and self.variables[n].placements.find(OnRank) for n in names
        }
        return [each for name, at in found.items() for each in (at.names if at else [name])]

    def flag_places(self) -> dict[str, int]:
        """The parameters that only some runs give a gradient. REACHED binds one vector of flags
        under all their names, and this says where in it each one's lies."""
        return {name: place for place, name in enumerate(sorted(self.binds(Table.REACHED)))}

    def homes(self) -> dict[str, FlatBuffer]:
        """The flat buffer of each variable that lives in one."""
        return {name: buffer for buffer in self.buffers.values() for name in buffer.members}

    def gathers_weights(self) -> bool:
        """Whether runs read what each data rank holds only a shard of, and so are collective."""
        sharded = (buffer for buffer in self.buffers.values() if buffer.shard_axis)
        return not self.placeholders().keys().isdisjoint(n for b in sharded for n in b.members)

    def assigned(self, tables: Iterable[Table] = ASSIGNMENTS) -> set[str]:
        """The variables that runs assign, directly or through their flat buffer."""
        names = {name for table in tables for name in self.binds(table)}
        packed = (self.buffers[name].members for name in names if name in self.buffers)
        return set(self.logical_names((names - self.buffers.keys()).union(*packed)))

    def model_outputs(self) -> dict[str, Node]:
        """The outputs other than gradients."""
        return {n: v for n, v in self.table(Table.OUTPUTS).items() if not n.endswith("@GRAD")}

    def default_fetch(self) -> list[str]:
        return [self.loss] if self.loss else list(self.model_outputs())

    def trains(self) -> bool:
        """Whether updates change parameters."""
        return not self.assigned((Table.UPDATES, Table.ALWAYS)).isdisjoint(self.parameters())


def in_update(node: Node) -> bool:
    return info(node).role is Role.UPDATE


def table_of(node: Node) -> Table | None:
    """The table that a bind node fills; None for other nodes."""
    return Table(node.args[1]) if is_bind(node) else None
