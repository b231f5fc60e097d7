"""What a node can call: an ATen overload, `getitem`, or one of our own ops."""

from __future__ import annotations

import importlib
import inspect
import operator
from collections.abc import Callable, Collection, Iterable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate
from torch.overrides import handle_torch_function, has_torch_function

from stepgraph._compat import overloads
from stepgraph._compat.overloads import OpOverload

from .context import Context
from .dispatch import KERNEL, KERNEL_DTYPES, Implementation, apply, choose, parameters_of
from .errors import StepgraphError, a_kind, suggest
from .parallel.sharding import ShardingRule

OPS: dict[str, Op] = {}

_F = TypeVar("_F", bound=Callable[..., Any])


class Indices(NamedTuple):
    """The elements of `argument` must be from 0 and below a size, or equal the argument `ignored`.

    `into` is the argument that is that size, or whose dimension `dim`, given or named, has it.
    """

    argument: str
    into: str
    dim: int | str = 0
    ignored: str | None = None
    gives_nan: bool = False  # its kernels make NaN of a bad one, which then needs only reporting


class Draws(NamedTuple):
    """From one seed, the op's definition draws the numbers that the ATen op named `like` does."""

    like: str
    shape: str | None = None  # the argument that is their shape, if it draws for no input
    replayed: bool = False  # it draws nothing, and applies the mask that it is given


@dataclass(frozen=True, eq=False)
class Op:
    """One of our ops. Its definition, in plain torch, is its meaning; autograd differentiates it.

    The other fields are its traits. A definition whose first parameter is called `context` is
    handed the run's Context. `check`, `flops` and the functions of an implementation get those
    arguments of the op that they name, and `context` if they name that.
    """

    definition: Callable[..., Any]
    _: KW_ONLY
    # Whose it is, if it is defined outside the package. It is then called `library.name`.
    library: str = ""
    # What Amp casts its floating-point arguments to; None leaves them as they come.
    precision: Literal["half", "full"] | None = None
    # Along which dimensions it works on parts, as in "x: ... d, bias: d -> ... d" (ShardingRule).
    sharding: str | None = None
    # Its cost: the operations in its forward's matrix products, from its arguments' shapes.
    flops: Callable[..., int] | None = None
    # Of its signature, which is part of the program file.
    version: int = 1
    # Raises ValueError for arguments that a kernel must not get. A program may come from a file.
    check: Callable[..., None] | None = None
    # Its labels or ids, which a kernel cannot refuse. They are checked on the device, beside it.
    indices: Indices | None = None
    # The argument that holds its dropout probability, if it draws a mask inside.
    dropout: str | None = None
    # Lets a comparison give it and another op the same mask.
    draws: Draws | None = None
    # What one rounding can flip: its gradient, as at a ReLU, or its value too, as in a top-k.
    discontinuous: Literal["gradient", "value"] | None = None
    # Its result is large and cheap, so the backward computes it again and nothing keeps it.
    transient: bool = False
    # Run as it is, between compiled segments, rather than traced: it launches a kernel on flat
    # buffers or talks to other ranks. Such an op needs `infer`, and has no gradient. It alone may
    # write into its arguments, and only into flat buffers, which it then returns.
    direct: bool = False
    # The result's type from the arguments' types, instead of running the definition on fakes.
    infer: Callable[..., Any] | None = None
    # It starts a transfer and returns at once, so it should run as early as it can.
    overlaps: bool = False

    # A direct op's work in plain torch, on one rank; see `on_members`.
    unfused: Callable[..., Any] | None = field(init=False, default=None)
    signature: inspect.Signature = field(init=False)
    takes_context: bool = field(init=False)
    implementations: list[Implementation] = field(init=False, default_factory=list)
    patterns: list[tuple[Any, Callable[..., Any]]] = field(init=False, default_factory=list)

    def __post_init__(self) -> None:
        parameters = list(inspect.signature(self.definition).parameters.values())
        takes_context = parameters[0].name == "context"
        object.__setattr__(self, "takes_context", takes_context)
        object.__setattr__(self, "signature", inspect.Signature(parameters[takes_context:]))
        object.__setattr__(self, "__name__", self.name)
        self.check_parameters(self.check, self.flops)
        self._check_names(
            "The trait indices", (n for n in self.indices or () if isinstance(n, str))
        )
        if self.sharding:
            self._check_names("The sharding rule", ShardingRule.parse(self.sharding).arguments)
        self._check_names("The trait dropout", filter(None, [self.dropout]))

    @property
    def name(self) -> str:
        return f"{self.library}.{self.definition.__name__}".lstrip(".")

    def implementation(
        self,
        name: str = KERNEL,
        *,
        unsupported: Callable[..., str | None] | None = None,
        slower: Callable[..., str | None] | None = None,
        device: str = "cuda",
        dtypes: Collection[torch.dtype] = KERNEL_DTYPES,
        priority: int = 0,
    ) -> Callable[[_F], _F]:
        """Decorator: register a differentiable function that computes the op, under `name`.

        It is offered the calls on `device` whose floats all have one of `dtypes`. `unsupported`
        returns why it cannot serve such a call, and `slower` why it would not pay to. The first
        implementation that gives no reason serves, those of a higher `priority` being asked first.
        If none does, the definition runs.
        """
        if not isinstance(name, str):
            cause = f"An implementation's name is a string, not {a_kind(name)}."
            raise StepgraphError(cause, "write the decorator with parentheses")
        if device not in ("cuda", "cpu"):
            cause = f"An implementation cannot be for the device {device!r}."
            raise StepgraphError(cause, "pass 'cuda' or 'cpu'")

        def register(function: _F) -> _F:
            self.check_parameters(function, unsupported, slower)
            added = Implementation(function, name, device, dtypes, unsupported, slower, priority)
            self.implementations.append(added)
            self.implementations.sort(key=lambda known: -known.priority)
            return function

        return register

    def pattern(self, pattern: Any) -> Callable[[_F], _F]:
        """Decorator: register a rule by which `FusePatterns` puts the op in a Pattern's place.

        It is called as `rule(draft, node, **parts)`; see `Draft.apply_rule`.
        """
        if not hasattr(pattern, "named"):
            cause = f"{self.name}.pattern takes a pattern, not {a_kind(pattern)}."
            raise StepgraphError(cause, "build one from sg.Pattern")

        def register(rule: _F) -> _F:
            self.patterns.append((pattern, rule))
            return rule

        return register

    def on_members(self, function: _F) -> _F:
        """Decorator: what a direct op computes if each flat buffer is the list of its members.

        It is called with the Context and the op's arguments. ONNX export needs it.
        """
        object.__setattr__(self, "unfused", function)
        return function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run the definition. In a model's code, an export records the op instead."""
        return call_whole(self, *args, **kwargs)

    def _define(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.check:
            given = args if self.takes_context else (None, *args)
            apply(self.check, self.bind(*given, **kwargs))
        return self.definition(*args, **kwargs)

    def run(self, context: Context, /, *args: Any, **kwargs: Any) -> Any:
        """Run the first implementation that serves the call, and record the choice."""
        if self.implementations and not context.definitions_only:
            call = self.bind(context, *args, **kwargs)
            if self.check:
                apply(self.check, call)
            choice = choose(self.implementations, call)
            choice.record(context, self.name)
            if choice.implementation:
                return apply(choice.implementation.function, call)
        return self._define(*(context, *args) if self.takes_context else args, **kwargs)

    def bind(self, context: Context | None, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        bound = self.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return {"context": context, **bound.arguments}

    def check_parameters(self, *functions: Callable[..., Any] | None) -> None:
        """Raise if one of them needs an argument that the op does not have."""
        for function in filter(None, functions):
            named = (p for p in parameters_of(function).values() if p.kind is not p.VAR_KEYWORD)
            needed = (p.name for p in named if p.default is p.empty)
            self._check_names(f"The function {op_name(function)}", needed)

    def _check_names(self, subject: str, names: Iterable[str]) -> None:
        for name in names:
            if name != "context" and name not in self.signature.parameters:
                cause = f"{subject} names {name!r}, which is not an argument of {self.name}."
                raise StepgraphError(cause, suggest(name, self.signature.parameters))

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Callable[[str, str], Op], tuple[str, str]]:
        return _registered, (self.definition.__module__, self.name)


def _registered(module: str, name: str) -> Op:
    home = importlib.import_module(module)  # a new process has yet to register it
    if isinstance(own := getattr(home, name, None), Op):  # one that only lowering adds, too
        return own
    if name not in OPS:
        raise StepgraphError(
            f"Importing {module} in a new process does not define the op {name}.",
            "define it at the top level of a module that can be imported, and not in the script",
        )
    return OPS[name]


def op(**properties: Any) -> Callable[[Callable[..., Any]], Op]:
    """Decorator: register a function as an op of that name."""

    def register(definition: Callable[..., Any]) -> Op:
        OPS[definition.__name__] = Op(definition, **properties)
        return OPS[definition.__name__]

    return register


def call_whole(target: Op, /, *args: Any, **kwargs: Any) -> Any:
    """What an export's torch function mode sees of a call of an op."""
    given: list[Any] = []
    map_aggregate((args, kwargs), given.append)
    tensors = [argument for argument in given if isinstance(argument, torch.Tensor)]
    if has_torch_function(tensors) and not target.takes_context:
        return handle_torch_function(call_whole, tensors, target, *args, **kwargs)
    return target._define(*args, **kwargs)


# The functional forms that export gives, under the names that users know.
_FAMILIAR_NAMES = {
    "native_dropout": "dropout",
    "cross_entropy_loss": "cross_entropy",
    "_native_batch_norm_legit": "batch_norm",
    "_native_batch_norm_legit_functional": "batch_norm",
    "_native_batch_norm_legit_no_training": "batch_norm",
}


def familiar_name(name: str) -> str:
    return _FAMILIAR_NAMES.get(name, name)


def op_name(target: Any) -> str:
    """The name in program text and in patterns: `add` for `aten.add.Tensor`."""
    if isinstance(target, OpOverload):
        return _overload_name(target)
    return str(getattr(target, "__name__", target))


def short_name(target: Any) -> str:
    """The name in `op_counts` and in Amp's lists, which never says a torch library."""
    if isinstance(target, Op):
        return target.name
    return familiar_name(op_name(target).rpartition(".")[2])


def _overload_name(target: OpOverload) -> str:
    name = target.overloadpacket.__name__
    if not is_foreign(target):
        return familiar_name(name)
    # Passes go by name, so another library's `gelu` must not be called that.
    return f"{target.namespace}.{name}" if is_known_name(name) else name


def is_known_name(name: str) -> bool:
    """Whether one of our ops or of ATen's is called that."""
    return name in (*OPS, "getitem", *_FAMILIAR_NAMES.values()) or hasattr(torch.ops.aten, name)


def is_foreign(target: Any) -> bool:
    """Whether it is another library's op, which may draw, or read its input's memory in order."""
    return isinstance(target, OpOverload) and target.namespace not in ("aten", "prims", "stepgraph")


def is_op(target: Any) -> bool:
    return isinstance(target, Op | OpOverload) or target is operator.getitem


def arguments(node: Node) -> dict[str, Any]:
    """A node's arguments by name, in order, defaults included."""
    target = node.target
    if isinstance(target, Op):
        bound = target.signature.bind(*node.args, **node.kwargs)
        bound.apply_defaults()
        return dict(bound.arguments)
    assert isinstance(target, OpOverload), target
    return {
        parameter.name: node.args[position]
        if position < len(node.args)
        else node.kwargs.get(parameter.name, parameter.default_value)
        for position, parameter in enumerate(overloads.parameters(target))
    }


def set_argument(node: Node, name: str, value: Any) -> None:
    """Change one argument, whether it was given by position, by keyword or not at all."""
    position = list(arguments(node)).index(name)
    if position < len(node.args):
        node.update_arg(position, value)
    else:
        node.update_kwarg(name, value)


def dropout_argument(node: Node) -> str | None:
    """The name of the argument that holds this node's dropout probability, if it has one."""
    if isinstance(node.target, Op):
        return node.target.dropout
    return _DROPOUT_ARGUMENTS.get(op_name(node.target)) if node.op == "call_function" else None


_DROPOUT_ARGUMENTS = {
    "dropout": "p",
    "scaled_dot_product_attention": "dropout_p",
    **dict.fromkeys(("lstm", "gru", "rnn_tanh", "rnn_relu"), "dropout"),
}


def is_random(node: Node) -> bool:
    """Whether running the node twice can give two results."""
    if name := dropout_argument(node):
        values = arguments(node)
        return bool(values[name]) and values.get("train") is not False
    target = node.target
    return isinstance(target, OpOverload) and torch.Tag.nondeterministic_seeded in target.tags


def is_repeatable(node: Node) -> bool:
    """Whether a pass may run the node more often, or less often, than the model does."""
    return not (is_random(node) or is_foreign(node.target))
