"""The base class of optimizers: all that a pass needs beside its update rule."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import torch
from torch.fx import Node

from stepgraph.ir import (
    LEARNING_RATE,
    Draft,
    Kind,
    Op,
    Pass,
    Phase,
    StepgraphError,
    TensorType,
    Variable,
    annotate,
    listing,
    suggest,
    tensor_type,
)
from stepgraph.passes._options import (
    Patterns,
    check_flags,
    check_names,
    check_number,
    matching_patterns,
    names,
    number,
    refuse,
    select_parameters,
    store,
)

from .own_counts import Own, own_counts

aten = torch.ops.aten
AN_OPTIMIZER = "an optimizer"
Groups = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Optimizer(Pass):
    """The base class of optimizers. Subclass it as a frozen dataclass, with `state` and `update`.

    `update` takes those of these that it names: `parameter`, `gradient`, each of its state (or all
    as the list `moments`), the rate `lr`, the count `step` of earlier updates, and its own fields.
    It returns the new parameter, and then the new state. It is traced once for each parameter.

    Args:
        lr: The first value of `@lr`, which a schedule may assign between runs.
        weight_decay: The decay, for a rule that uses it.
        no_decay: Patterns of parameters whose `weight_decay` is 0. One of them must match.
        groups: Mappings with the patterns `params`, and for those an `lr_scale` or other values of
            the options. The first group that matches a parameter wins, and `no_decay` over it.
        scheduled: Make the rule's other numbers state too, such as `@weight_decay`.

    Example:
        >>> @dataclasses.dataclass(frozen=True)
        ... class SignSgd(sg.Optimizer):
        ...     def update(self, parameter, gradient, lr):
        ...         return parameter - lr * gradient.sign()
        >>> step = forward.apply(*P.training(SignSgd(1e-3), precision="fp32"))
    """

    lr: float
    _: KW_ONLY
    weight_decay: float = 0.0
    no_decay: Patterns = ()
    groups: Groups = ()
    scheduled: bool = False

    defining: ClassVar[bool] = True
    phase: ClassVar[Phase] = Phase.OPTIMIZER
    requires: ClassVar[tuple[str, ...]] = ("gradients",)
    provides: ClassVar[str] = AN_OPTIMIZER

    update: ClassVar[Callable[..., Any]]

    @property
    def state(self) -> Sequence[str]:
        """With ("m",), each parameter NAME has `NAME@m`, shaped like it and at first zero."""
        return ()

    def moment_names(self) -> Sequence[str]:
        """`state`, unless a subclass has an option of that name."""
        return self.state

    def __post_init__(self) -> None:
        check_number(self, "lr")
        check_number(self, "weight_decay")
        check_names(self, "no_decay")
        check_flags(self, "scheduled")
        if isinstance(self.groups, Mapping | str) or not isinstance(self.groups, Sequence):
            refuse(self, "groups", self.groups, "a list of dicts")
        store(self, "groups", tuple(map(self._checked_group, self.groups)))

    def options_for(self, draft: Draft, name: str) -> Mapping[str, Any]:
        """More arguments of `update`, for one parameter. `self` has the values of its group."""
        return {}

    def rewrite(self, draft: Draft) -> None:
        if (rate := draft.body.variables.get(LEARNING_RATE)) and rate.fill != self.lr:
            raise StepgraphError(
                f"It has lr={self.lr}, but an earlier pass starts the one @lr as {rate.fill}.",
                "give both the same rate, and scale it in that pass or with a group's lr_scale",
            )
        draft.learning_rate(self.lr)
        self.add_updates(draft, draft.gradients)

    def add_updates(
        self, draft: Draft, parameters: Iterable[str], *, lr_scale: float = 1.0, prefix: str = ""
    ) -> None:
        """Update these parameters, at `lr_scale` times `@lr`. An optimizer that leaves some to
        another overrides this; `prefix` keeps the names of their scheduled settings apart."""
        undecayed, group_of = self._undecayed(draft), dict[str, int]()
        for index, group in reversed(list(enumerate(self.groups))):  # the first that matches wins
            chosen = select_parameters(draft.body, group["params"], "groups")
            group_of |= dict.fromkeys(chosen, index)
        found: dict[tuple[int | None, bool], tuple[Optimizer, dict[str, Any]]] = {}
        counts = own_counts(draft, parameters := list(parameters))
        for name in parameters:
            place, decays = key = group_of.get(name), name not in undecayed
            if key not in found:
                group = {} if place is None else self.groups[place]
                own = _variant(self, {**group} if decays else {**group, "weight_decay": 0.0})
                settings = _settings(own) | {"lr_scale": lr_scale * group.get("lr_scale", 1.0)}
                if self.scheduled:
                    start = f"@{prefix}" if place is None else f"@{prefix}group{place}."
                    fixed = {*own.options_for(draft, name), *([] if decays else ["weight_decay"])}
                    live = (key for key in settings if key not in fixed)
                    settings |= {k: _as_state(draft, start + k, settings[k]) for k in live}
                found[key] = own, settings
            _add_update(draft, name, *found[key], counts.get(name))

    def _undecayed(self, draft: Draft) -> set[str]:
        # One customary list serves many models, so only a list that matches nothing is a mistake.
        useful = matching_patterns(draft.body, self.no_decay) or self.no_decay
        if idle := [pattern for pattern in self.no_decay if pattern not in useful]:
            draft.note(f"in no_decay, {listing(map(repr, idle))} matches no parameter")
        return select_parameters(draft.body, useful, "no_decay")

    def _checked_group(self, group: Any) -> dict[str, Any]:
        options = sorted(_settings(self))
        keys = set(group) if isinstance(group, Mapping) else set()
        if "params" not in keys or keys - {"params", "lr_scale", *options}:
            others = listing(map(repr, ["lr_scale", *options]), most=20)
            refuse(self, "groups", [group], f"dicts with 'params' (patterns) and any of {others}")
        own = _variant(self, group)
        checked = {key: getattr(own, key) for key in options if key in keys}
        if "lr_scale" in keys:
            checked["lr_scale"] = number(self, "groups' lr_scale", group["lr_scale"])
        params = names(self, "groups' params", group["params"])
        return {"params": params, **dict(sorted(checked.items()))}


def _parameters(optimizer: Optimizer) -> Mapping[str, inspect.Parameter]:
    if not callable(update := getattr(optimizer, "update", None)):
        cause = f"{type(optimizer).__name__} has no update rule."
        raise StepgraphError(cause, "define update(self, parameter, gradient, lr) in it")
    return (update.signature if isinstance(update, Op) else inspect.signature(update)).parameters


def _settings(optimizer: Optimizer) -> dict[str, Any]:
    """The fields that its rule takes."""
    taken = _parameters(optimizer).keys() - {"lr"}
    fields = (field.name for field in dataclasses.fields(optimizer) if field.name in taken)
    return {name: getattr(optimizer, name) for name in fields}


def _variant(optimizer: Optimizer, group: Mapping[str, Any]) -> Optimizer:
    """The optimizer with a group's values, which it checks as it does its own."""
    changes = {key: value for key, value in group.items() if key not in ("params", "lr_scale")}
    return dataclasses.replace(optimizer, groups=(), **changes)


def _as_state(draft: Draft, name: str, value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(_as_state(draft, f"{name}.{i}", each) for i, each in enumerate(value))
    if not isinstance(value, float):
        return value
    if name not in draft.body.variables:
        draft.declare(Variable(name, TensorType(torch.float64, ()), Kind.STATE, fill=value))
    return draft.read(name)


def _add_update(
    draft: Draft, name: str, optimizer: Optimizer, settings: dict[str, Any], count: Own | None
) -> None:
    wanted, title = _parameters(optimizer), f"{type(optimizer).__name__}.update"
    if optimizer.weight_decay and "weight_decay" not in wanted:
        cause = f"It has weight_decay={optimizer.weight_decay}, which {title} does not take."
        raise StepgraphError(cause, "name weight_decay among the arguments of update")
    state = {
        key: draft.add_state(f"{name}@{key}", 0.0, like=name) for key in optimizer.moment_names()
    }
    own, gradient = draft.read(name), draft.gradients[name]
    is_complex = tensor_type(own).dtype.is_complex
    if is_complex:  # as in torch, a rule gets pairs of real numbers
        own, gradient = (draft.emit(_as_pairs, x) for x in (own, gradient))
        state = {key: draft.emit(_as_pairs, x) for key, x in state.items()}
    offered = {
        "parameter": own,
        "gradient": gradient,
        "moments": list(state.values()),
        "lr": draft.read(LEARNING_RATE),
        "step": draft.updates_applied,
        **state,
        **settings,
        **optimizer.options_for(draft, name),
    }
    if count:
        offered["step"] = count.step
    if "lr_scale" not in wanted and settings["lr_scale"] != 1:
        offered["lr"] = draft.emit(aten.mul.Tensor, offered["lr"], settings["lr_scale"])
    args, kwargs = list[Any](), dict[str, Any]()
    for key, parameter in wanted.items():
        if key not in offered and parameter.default is parameter.empty:
            cause = f"{title} takes {key!r}, which is neither a tensor of its own nor a field."
            raise StepgraphError(cause, suggest(key, offered))
        value = offered.get(key, parameter.default)
        if parameter.kind is not parameter.KEYWORD_ONLY:
            args.append(value)
        elif value != parameter.default:
            kwargs[key] = value
    new = _results(draft, optimizer.update, args, kwargs)
    if len(new) != 1 + len(state):
        cause = f"{title} returns {len(new)} tensors, for a parameter and {len(state)} of state."
        raise StepgraphError(cause, f"return {', '.join(['parameter', *state])}")
    taken = {value for value in offered.values() if isinstance(value, Node)}
    for target, value in zip((name, *(f"{name}@{key}" for key in state)), new, strict=True):
        own = draft.emit(aten.clone.default, value) if value in taken else value
        own = draft.emit(_from_pairs, own) if is_complex else own
        taken.add(own)
        if count:  # as torch's optimizers pass over a parameter whose gradient is None
            own = annotate(own, name=target)
            own = draft.emit(aten.where.self, count.reached, own, draft.read(target))
        draft.assign(target, annotate(own, name=target))


def _as_pairs(x: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(x.clone())  # a gradient may only be marked as a conjugate


def _from_pairs(pairs: torch.Tensor) -> torch.Tensor:
    return torch.complex(*pairs.unbind(-1))


def _results(draft: Draft, rule: Any, args: list[Any], kwargs: dict[str, Any]) -> list[Node]:
    def update(*args: Any, **kwargs: Any) -> Any:
        found = rule(*args, **kwargs)
        return found if isinstance(found, tuple | list) else (found,)

    return draft.emit_many(rule if isinstance(rule, Op) else update, *args, **kwargs)
