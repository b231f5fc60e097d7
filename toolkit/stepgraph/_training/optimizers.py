"""`torch.optim` optimizers as a pass, and their settings and state as the program's."""

from __future__ import annotations

import functools
import inspect
import itertools
import operator
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, optim

from stepgraph import passes as P
from stepgraph._compat.hooks import finish_step, has_pre_step_hooks
from stepgraph._compat.writes import version
from stepgraph._ir.errors import StepgraphError, a_kind
from stepgraph._ir.state.given_values import check_range
from stepgraph._ir.state.variables import LEARNING_RATE, OWN_COUNTS, UPDATE_COUNT
from stepgraph._rewrite.draft import Draft
from stepgraph._rewrite.passes import Pass
from stepgraph.passes._optimizers.optimizer import Optimizer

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
class Several(Optimizer):
    """Each of `parts` updates the parameters of its groups."""

    parts: tuple[Optimizer, ...] = ()

    def add_updates(self, draft: Draft, parameters: Iterable[str], **_: Any) -> None:
        trained = list(parameters)
        for index, part in enumerate(self.parts):
            own = {name for group in part.groups for name in group["params"]}
            part.add_updates(draft, filter(own.__contains__, trained), prefix=_prefix(index))


def _prefix(part: int) -> str:
    return f"optimizer{part}." if part else ""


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
    {"adjust_lr_fn": "adjust_lr"}
    | {x: x for x in ("nesterov", "ns_coefficients", "ns_steps", "eps")},
    {},
)


def _family_of(optimizer: Any) -> _Family:
    for family in (f for f in (_ADAM, _SGD, _MUON) if isinstance(optimizer, f.stock)):
        if inspect.unwrap(type(optimizer).step) is inspect.unwrap(family.stock.step):
            return family
    raise StepgraphError(
        f"TrainStep cannot do the update of {a_kind(optimizer)}.",
        "use Adam, AdamW, SGD or Muon of torch.optim; or write it as an sg.Optimizer, and "
        "run that with sg.Executor",
    )


class StockOptimizers:
    """One, or several for different parameters. Their groups are numbered one after another."""

    def __init__(self, given: Any) -> None:
        self.optimizers = list(given) if isinstance(given, list | tuple) and given else [given]
        self._families = dict(
            zip(self.optimizers, list(map(_family_of, self.optimizers)), strict=True)
        )
        self._flags = {o: operator.itemgetter(*f.flags, *f.only) for o, f in self._families.items()}
        self.check()

    def check(self) -> None:
        for optimizer, family in self._families.items():
            name = type(optimizer).__name__
            if has_pre_step_hooks(optimizer):
                cause = f"The {name} has a step pre-hook, but no Python runs before the update."
                raise StepgraphError(cause, "remove it, and change the gradients in a pass")
            for group, (key, default) in itertools.product(
                optimizer.param_groups, family.only.items()
            ):
                if group[key] != default:
                    cause = f"TrainStep cannot honour {key}={group[key]!r} of {name}."
                    raise StepgraphError(cause, f"leave it at {default!r}")
        held = sum(len({p for g in o.param_groups for p in g["params"]}) for o in self.optimizers)
        if held > len(self.owners()):
            raise StepgraphError("Two optimizers have the same parameter.", "give each to only one")

    @property
    def groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    @property
    def device(self) -> torch.device:
        return next(p.device for group in self.groups for p in group["params"])

    def owners(self) -> dict[Tensor, Any]:
        return {p: o for o in self.optimizers for g in o.param_groups for p in g["params"]}

    def moments(self, tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor, str, str]]:
        """Each parameter with its name, for our name and torch's of each moment it may have."""
        owners = self.owners()
        for name, x in ((name, x) for name, x in tensors.items() if x in owners):
            yield from ((name, x, *names) for names in self._families[owners[x]].moments.items())

    def structure(self) -> tuple[Any, ...]:
        """All that a program fixes."""
        return any(map(has_pre_step_hooks, self.optimizers)), *[
            (flags(g), bool(g.get("momentum")), *map(id, g["params"]))
            for optimizer, flags in self._flags.items()
            for g in optimizer.param_groups
        ]

    def members(self, tensors: Mapping[str, Tensor]) -> dict[int, list[str]]:
        """The names that each group trains, by its index. A group without any is left out."""
        names = {id(x): name for name, x in tensors.items() if x.requires_grad}
        found = ([names[id(p)] for p in g["params"] if id(p) in names] for g in self.groups)
        return {index: own for index, own in enumerate(found) if own}

    def cohorts(self, tensors: Mapping[str, Tensor]) -> dict[int, list[str]]:
        """These parameters by their count of updates, the highest first."""
        states = ChainMap(*(dict(optimizer.state) for optimizer in self.optimizers))
        found: dict[int, list[str]] = {}
        for name, x in tensors.items():
            found.setdefault(int((states.get(x) or {}).get("step", 0)), []).append(name)
        return dict(sorted(found.items(), reverse=True))

    def as_pass(self, members: Mapping[int, list[str]], cohorts: Cohorts) -> Pass:
        rate, parts = self._rate(), list[Optimizer]()
        for family, indices in self._parts(members):
            groups = []
            for index in indices:
                group = self.groups[index]
                own = {key: _floats(group[key]) for key in family.numbers}
                own |= {ours: group[key] for key, ours in family.flags.items()}
                own |= {"adjust_lr": own["adjust_lr"] or "original"} if family is _MUON else {}
                scale = float(group["lr"]) / rate if rate else 1.0
                groups.append({"params": members[index], "lr_scale": scale, **own})
            if family is _ADAM:
                parts.append(TorchAdam(rate, groups=groups, scheduled=True, later=cohorts[1:]))
            elif family is _SGD:
                parts.append(P.Sgd(rate, groups=groups, scheduled=True))
            else:
                matrices = [name for index in indices for name in members[index]]
                parts.append(P.Muon(rate, groups=groups, scheduled=True, params=matrices))
        return parts[0] if len(parts) == 1 else Several(rate, tuple(parts))

    def settings(self, indices: Iterable[int]) -> dict[str, float]:
        """The program's scheduled state, for these groups."""
        groups, found = self.groups, {LEARNING_RATE: (rate := self._rate())}
        for part, (family, own) in enumerate(self._parts(indices)):
            for place, index in enumerate(own):
                group, prefix = groups[index], f"@{_prefix(part)}group{place}."
                found[f"{prefix}lr_scale"] = float(group["lr"]) / rate if rate else 1.0
                for key in family.numbers:
                    if key == "betas":
                        found[f"{prefix}betas.0"], found[f"{prefix}betas.1"] = map(
                            float, group[key]
                        )
                    else:
                        found[prefix + key] = float(group[key])
        return found

    def finish_step(self) -> None:
        for optimizer in self.optimizers:
            finish_step(optimizer)

    def _parts(self, indices: Iterable[int]) -> list[tuple[_Family, list[int]]]:
        """These groups, by their optimizer."""
        owners = [optimizer for optimizer in self.optimizers for _ in optimizer.param_groups]
        runs = itertools.groupby(indices, owners.__getitem__)
        return [(self._families[optimizer], list(own)) for optimizer, own in runs]

    def _rate(self) -> float:
        return max([float(group["lr"]) for group in self.groups])


def _floats(value: Any) -> Any:
    return tuple(map(float, value)) if isinstance(value, tuple | list) else float(value)


class SharedState:
    """Makes the tensors in `optimizer.state` those of an executor's storage."""

    def __init__(
        self,
        source: StockOptimizers,
        state: Mapping[str, Tensor],
        members: Mapping[int, list[str]],
        cohorts: Cohorts,
        places: Mapping[str, int],
    ) -> None:
        """`places` are for the parameters that count their own updates, outside the cohorts."""
        self._source, self._state, self._groups = source, state, list(members)
        counted = ([name for name in names if f"{name}@v" in state] for names in cohorts)
        self._cohorts = {counter_name(i): names for i, names in enumerate(counted) if names}
        self._places = {name: place for name, place in places.items() if f"{name}@v" in state}
        sizes = {counter: len(names) for counter, names in self._cohorts.items()}
        sizes |= {OWN_COUNTS: len(places)} if self._places else {}
        zeros = functools.partial(torch.zeros, dtype=torch.float32, device=source.device)
        self._counts = {counter: zeros(size) for counter, size in sizes.items()}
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
        owners, self._moments = self._source.owners(), []
        for name, x, ours, key in self._source.moments(tensors):
            states = owners[x].state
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

        def take_count(name: str, view: Tensor) -> int:
            entries = owners[tensors[name]].state[tensors[name]]
            count, entries["step"] = int(entries.get("step", 0)), view
            return count

        for counter, names in self._cohorts.items():
            counts = list(map(take_count, names, self._counts[counter]))
            self._state[counter].fill_(counts[0])
        if self._places:
            views, counts = self._counts[OWN_COUNTS], [0] * len(self._counts[OWN_COUNTS])
            for name, place in self._places.items():
                counts[place] = take_count(name, views[place])
            self._state[OWN_COUNTS].copy_(torch.tensor(counts))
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
        states = itertools.chain.from_iterable(o.state.values() for o in self._source.optimizers)
        return list(itertools.chain.from_iterable(map(dict.values, states)))
