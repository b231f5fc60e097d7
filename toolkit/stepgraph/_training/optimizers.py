"""A `torch.optim` optimizer as a pass, and its settings and state as the program's."""

from __future__ import annotations

import functools
import inspect
import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, optim

from stepgraph import passes as P
from stepgraph._compat.hooks import has_pre_step_hooks
from stepgraph._compat.writes import version
from stepgraph._ir.errors import StepgraphError, a_kind
from stepgraph._ir.state.given_values import check_range
from stepgraph._ir.state.variables import LEARNING_RATE, UPDATE_COUNT
from stepgraph._rewrite.draft import Draft
from stepgraph._rewrite.passes import Pass

Cohorts = Sequence[Sequence[str]]  # the parameters that have had equally many updates


def counter_name(cohort: int) -> str:
    return f"{UPDATE_COUNT}{cohort or ''}"


@dataclass(frozen=True)
class TorchAdam(P.Adam):
    """Adam and AdamW as torch has them, where each parameter counts its own updates."""

    decoupled: bool = False
    later: Cohorts = field(default=(), kw_only=True)  # all but those that `@step` counts for

    def options_for(self, draft: Draft, name: str) -> Mapping[str, Any]:
        cohorts = (index for index, names in enumerate(self.later, 1) if name in names)
        if not (cohort := next(cohorts, 0)):
            return {}
        if (counter := counter_name(cohort)) not in draft.body.variables:
            count = draft.add_state(counter, torch.tensor(0))
            draft.assign(counter, draft.emit(torch.ops.aten.add.Tensor, count, 1))
        return {"step": draft.placeholder(counter)}


@dataclass(frozen=True)
class _Family:
    stock: type[optim.Optimizer]
    moments: Mapping[str, str]  # torch's name for each of ours
    numbers: tuple[str, ...]  # the options that may change between runs, beside the rate
    flags: Mapping[str, str]  # our name for each option that the program fixes
    only: Mapping[str, Any]  # the options that must keep their default


_PLAIN = {"maximize": False, "differentiable": False}
_ADAM = _Family(
    optim.Adam,
    {"m": "exp_avg", "v": "exp_avg_sq"},
    ("weight_decay", "betas", "eps"),
    {"decoupled_weight_decay": "decoupled"},
    {"amsgrad": False, **_PLAIN},
)
_SGD = _Family(
    optim.SGD,
    {"m": "momentum_buffer"},
    ("weight_decay", "momentum"),
    {"nesterov": "nesterov"},
    {"dampening": 0, **_PLAIN},
)
_MUON = _Family(
    optim.Muon,
    {"m": "momentum_buffer"},
    ("weight_decay", "momentum"),
    {"nesterov": "nesterov", "adjust_lr_fn": "adjust_lr"},
    {"ns_coefficients": (3.4445, -4.775, 2.0315), "ns_steps": 5, "eps": 1e-7},
)


class StockOptimizer:
    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer
        families = (f for f in (_ADAM, _SGD, _MUON) if isinstance(optimizer, f.stock))
        family = next(families, None)
        if not family or inspect.unwrap(type(optimizer).step) is not inspect.unwrap(
            family.stock.step
        ):
            raise StepgraphError(
                f"TrainStep cannot do the update of {a_kind(optimizer)}.",
                "use Adam, AdamW, SGD or Muon of torch.optim; or write it as a P.Optimizer, and "
                "run that with sg.Executor",
            )
        self.family = family
        self._flags = operator.itemgetter(*family.flags, *family.only)
        self.check()

    def check(self) -> None:
        name = type(self.optimizer).__name__
        if has_pre_step_hooks(self.optimizer):
            cause = (
                f"The {name} has a step pre-hook, but no Python runs between backward and update."
            )
            raise StepgraphError(cause, "remove it, and change the gradients in a pass")
        for group, (key, default) in itertools.product(self.groups, self.family.only.items()):
            if group[key] != default:
                cause = f"TrainStep cannot honour {key}={group[key]!r} of {name}."
                raise StepgraphError(cause, f"leave it at {default!r}")

    @property
    def groups(self) -> list[dict[str, Any]]:
        return self.optimizer.param_groups

    @property
    def device(self) -> torch.device:
        return next(p.device for group in self.groups for p in group["params"])

    def structure(self) -> tuple[Any, ...]:
        """All that a program fixes."""
        return has_pre_step_hooks(self.optimizer), *[
            (self._flags(g), bool(g.get("momentum")), *map(id, g["params"])) for g in self.groups
        ]

    def members(self, tensors: Mapping[str, Tensor]) -> dict[int, list[str]]:
        """The names that each group trains, by its index. A group without any is left out."""
        names = {id(x): name for name, x in tensors.items() if x.requires_grad}
        found = ([names[id(p)] for p in g["params"] if id(p) in names] for g in self.groups)
        return {index: own for index, own in enumerate(found) if own}

    def cohorts(self, tensors: Mapping[str, Tensor]) -> dict[int, list[str]]:
        """These parameters by their count of updates, the highest first."""
        states = (self.optimizer.state.get(x) or {} for x in tensors.values())
        found: dict[int, list[str]] = {}
        for name, state in zip(tensors, states, strict=True):
            found.setdefault(int(state.get("step", 0)), []).append(name)
        return dict(sorted(found.items(), reverse=True))

    def as_pass(self, members: Mapping[int, list[str]], cohorts: Cohorts) -> Pass:
        rate, groups = self._rate(), []
        for index, names in members.items():
            group = self.groups[index]
            own = {key: _floats(group[key]) for key in self.family.numbers}
            own |= {ours: group[key] for key, ours in self.family.flags.items()}
            own |= {"adjust_lr": own["adjust_lr"] or "original"} if self.family is _MUON else {}
            scale = float(group["lr"]) / rate if rate else 1.0
            groups.append({"params": names, "lr_scale": scale, **own})
        if self.family is _ADAM:
            return TorchAdam(rate, groups=groups, scheduled=True, later=cohorts[1:])
        if self.family is _SGD:
            return P.Sgd(rate, groups=groups, scheduled=True)
        matrices = [name for names in members.values() for name in names]
        return P.Muon(rate, groups=groups, scheduled=True, params=matrices)

    def settings(self, indices: Iterable[int]) -> dict[str, float]:
        """The program's scheduled state, for these groups."""
        found = {LEARNING_RATE: (rate := self._rate())}
        for place, index in enumerate(indices):
            group, prefix = self.groups[index], f"@group{place}."
            found[f"{prefix}lr_scale"] = float(group["lr"]) / rate if rate else 1.0
            for key in self.family.numbers:
                if key == "betas":
                    found[f"{prefix}betas.0"], found[f"{prefix}betas.1"] = map(float, group[key])
                else:
                    found[prefix + key] = float(group[key])
        return found

    def _rate(self) -> float:
        return max([float(group["lr"]) for group in self.groups])


def _floats(value: Any) -> Any:
    return tuple(map(float, value)) if isinstance(value, tuple | list) else float(value)


class SharedState:
    """Makes the tensors in `optimizer.state` those of an executor's storage."""

    def __init__(
        self,
        source: StockOptimizer,
        state: Mapping[str, Tensor],
        members: Mapping[int, list[str]],
        cohorts: Cohorts,
    ) -> None:
        self._source, self._state, self._groups = source, state, list(members)
        counted = ([name for name in names if f"{name}@v" in state] for names in cohorts)
        self._cohorts = {counter_name(i): names for i, names in enumerate(counted) if names}
        zeros = functools.partial(torch.zeros, dtype=torch.float32, device=source.device)
        self._counts = {counter: zeros(len(names)) for counter, names in self._cohorts.items()}
        self._settings: dict[str, float] = {}
        self._seen: list[Any] = [None]
        self._owners: dict[str, Tensor] = {}
        self._moments: list[Tensor] = []
        self._addresses: list[int] = []
        self._versions: list[int] = []

    def accepts(self, tensors: Mapping[str, Tensor]) -> bool:
        """Whether the parameters that share a counter have had equally many updates."""
        parts = ({name: tensors[name] for name in names} for names in self._cohorts.values())
        return self.holds(tensors) or all(len(self._source.cohorts(part)) == 1 for part in parts)

    def holds(self, tensors: Mapping[str, Tensor]) -> bool:
        """Whether it is still linked, and to these parameters."""
        return all(tensors[name] is x for name, x in self._owners.items()) and self.is_intact()

    def is_intact(self) -> bool:
        now = self._entries()
        return (
            len(now) == len(self._seen)
            and all(map(operator.is_, now, self._seen))
            and list(map(Tensor.data_ptr, self._moments)) == self._addresses
            and list(map(version, self._counts.values())) == self._versions
        )

    def link(self, tensors: Mapping[str, Tensor]) -> None:
        """Take the optimizer's values, and give it our memory for them."""
        states, self._moments = self._source.optimizer.state, []
        for (name, x), (ours, key) in itertools.product(
            tensors.items(), self._source.family.moments.items()
        ):
            if (view := self._state.get(f"{name}@{ours}")) is not None:
                old = states[x].get(key)
                if old is not None and old.shape != view.shape:
                    cause = f"The optimizer's {key} of {name!r} has shape {list(old.shape)}."
                    raise StepgraphError(cause, "load the state of an optimizer of this model")
                if old is None or not (old.device == view.device and old.is_set_to(view)):
                    view.zero_() if old is None else view.copy_(old)
                    states[x][key] = view.data
                self._moments.append(states[x][key])
                self._owners[name] = x
        for counter, names in self._cohorts.items():
            self._state[counter].fill_(int(states[tensors[names[0]]].get("step", 0)))
            for name, count in zip(names, self._counts[counter], strict=True):
                states[tensors[name]]["step"] = count
        self._addresses = list(map(Tensor.data_ptr, self._moments))
        self._seen, self._settings = self._entries(), {}
        self._copy_counts()

    def before_update(self) -> None:
        settings = self._source.settings(self._groups)
        if settings != self._settings:
            new = {
                n: x for n, x in settings.items() if x != self._settings.get(n) and n in self._state
            }
            for name, value in new.items():
                check_range(name, value)
            for name, value in new.items():
                self._state[name].fill_(value)
            self._settings = settings

    def after_update(self) -> None:
        self._copy_counts()

    def _copy_counts(self) -> None:
        """On the device, since only that knows of a skipped update."""
        for counter, counts in self._counts.items():
            counts.copy_(self._state[counter])
        self._versions = list(map(version, self._counts.values()))

    def _entries(self) -> list[Any]:
        states = self._source.optimizer.state.values()
        return list(itertools.chain.from_iterable(map(dict.values, states)))
