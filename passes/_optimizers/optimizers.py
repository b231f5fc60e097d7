"""The optimizer passes. Each adds one update op for each parameter that has a gradient."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

from stepgraph.ir import (
    LEARNING_RATE,
    Draft,
    Op,
    Pass,
    Phase,
    Shard,
    StepgraphError,
    annotate,
    listing,
)
from stepgraph.ops import adam, lamb, sgd
from stepgraph.passes._calls import explaining_calls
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

Groups = Sequence[Mapping[str, Any]]


class _Optimizer(Pass):
    """What the optimizers share: the learning rate, the decay, and the groups that vary them."""

    lr: float
    weight_decay: float
    no_decay: Patterns
    groups: Groups

    defining: ClassVar[bool] = True
    phase: ClassVar[Phase] = Phase.OPTIMIZER
    requires: ClassVar[tuple[str, ...]] = ("gradients",)
    provides: ClassVar[str] = "an optimizer"
    _op: ClassVar[Op]

    def __post_init__(self) -> None:
        check_number(self, "lr")
        check_number(self, "weight_decay")
        check_names(self, "no_decay")
        if isinstance(self.groups, Mapping | str) or not isinstance(self.groups, Sequence):
            refuse(self, "groups", self.groups, "a list of dicts")
        store(self, "groups", tuple(map(self._checked_group, self.groups)))

    def _checked_group(self, group: Any) -> dict[str, Any]:
        keys = set(group) if isinstance(group, Mapping) else set()
        if "params" not in keys or keys - {"params", "lr_scale", "weight_decay"}:
            wanted = (
                "dicts with 'params' (patterns) and, if they differ, 'lr_scale' and 'weight_decay'"
            )
            refuse(self, "groups", [group], wanted)
        settings = {
            key: number(self, f"groups' {key}", group[key]) for key in sorted(keys - {"params"})
        }
        return {"params": names(self, "groups' params", group["params"]), **settings}

    def _check_adam_options(self) -> None:
        betas = getattr(self, "betas", None)
        if not isinstance(betas, Sequence) or len(betas) != 2:
            refuse(self, "betas", betas, "two numbers, such as (0.9, 0.999)")
        store(self, "betas", tuple(number(self, "betas", beta, below=1) for beta in betas))
        check_number(self, "eps", positive=True)

    def _moments(self) -> tuple[str, ...]:
        return ("m", "v")

    def _settings(self, draft: Draft, name: str, weight_decay: float) -> dict[str, Any]:
        """The op's keywords, other than the decay and the rate."""
        raise NotImplementedError

    def rewrite(self, draft: Draft) -> None:
        gradients = draft.gradients
        # One customary list serves many models, so only a list that matches nothing is a mistake.
        useful = matching_patterns(draft.body, self.no_decay) or self.no_decay
        undecayed = select_parameters(draft.body, useful, "no_decay")
        if idle := [pattern for pattern in self.no_decay if pattern not in useful]:
            draft.note(f"in no_decay, {listing(map(repr, idle))} matches no parameter")
        group_of: dict[str, Mapping[str, Any]] = {}
        for group in reversed(self.groups):  # the first that matches wins
            group_of |= dict.fromkeys(
                select_parameters(draft.body, group["params"], "groups"), group
            )
        if (rate := draft.body.variables.get(LEARNING_RATE)) and rate.fill != self.lr:
            raise StepgraphError(
                f"It has lr={self.lr}, but an earlier pass starts the one @lr as {rate.fill}.",
                "give both the same rate, and scale it in that pass or with a group's lr_scale",
            )
        lr, step = draft.learning_rate(self.lr), draft.updates_applied
        for name, gradient in gradients.items():
            group = group_of.get(name, {})
            decay = 0.0 if name in undecayed else group.get("weight_decay", self.weight_decay)
            settings = self._settings(draft, name, decay) | {"weight_decay": decay}
            if "lr_scale" in group:
                settings["lr_scale"] = group["lr_scale"]
            state = [f"{name}@{moment}" for moment in self._moments()]
            moments = [draft.add_state(moment, 0.0, like=name) for moment in state]
            new = draft.emit_many(
                self._op, gradient, draft.read(name), moments, lr, step, **settings
            )
            for target, value in zip((name, *state), new, strict=True):
                draft.assign(target, annotate(value, name=target))


@explaining_calls
@dataclass(frozen=True)
class Lamb(_Optimizer):
    """LAMB: Adam's direction plus decay, scaled for each tensor by |parameter| / |update|.

    Without `always_adapt`, tensors whose decay is 0 are not scaled. Without `master_norm`,
    |parameter| is that of the half-precision copy, where there is one.
    """

    lr: float
    _: KW_ONLY
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-6
    weight_decay: float = 0.01
    no_decay: Patterns = ()
    groups: Groups = ()
    always_adapt: bool = True
    master_norm: bool = True

    _op: ClassVar[Op] = lamb

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_adam_options()
        check_flags(self, "always_adapt", "master_norm")

    def _settings(self, draft: Draft, name: str, weight_decay: float) -> dict[str, Any]:
        settings: dict[str, Any] = {"betas": self.betas, "eps": self.eps}
        if not (self.always_adapt or weight_decay):
            settings["adapt"] = False
        if not self.master_norm and (copy := draft.half_copy(name)):
            settings["norm_dtype"] = copy.type.dtype
        if axis := draft.variable(name).placements.axis_of(Shard):
            settings["axis"] = axis
        return settings


@explaining_calls
@dataclass(frozen=True)
class Adam(_Optimizer):
    """torch.optim.Adam: the decay is added to the gradient, after any clip."""

    lr: float
    _: KW_ONLY
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    no_decay: Patterns = ()
    groups: Groups = ()

    _op: ClassVar[Op] = adam
    _decoupled: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_adam_options()

    def _settings(self, draft: Draft, name: str, weight_decay: float) -> dict[str, Any]:
        return {"betas": self.betas, "eps": self.eps, "decoupled": self._decoupled}


@explaining_calls
@dataclass(frozen=True)
class AdamW(Adam):
    """torch.optim.AdamW: the decay acts on the weights directly."""

    _: KW_ONLY
    weight_decay: float = 0.01

    _decoupled: ClassVar[bool] = True


@explaining_calls
@dataclass(frozen=True)
class Sgd(_Optimizer):
    """torch.optim.SGD. The momentum, if any, is the state `NAME@m`."""

    lr: float
    _: KW_ONLY
    momentum: float = 0.0
    nesterov: bool = False
    weight_decay: float = 0.0
    no_decay: Patterns = ()
    groups: Groups = ()

    _op: ClassVar[Op] = sgd

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number(self, "momentum")
        check_flags(self, "nesterov")
        if self.nesterov and not self.momentum:
            refuse(self, "nesterov", True, "a momentum above 0 with it")

    def _moments(self) -> tuple[str, ...]:
        return ("m",) if self.momentum else ()

    def _settings(self, draft: Draft, name: str, weight_decay: float) -> dict[str, Any]:
        return {"momentum": self.momentum, "nesterov": self.nesterov}
