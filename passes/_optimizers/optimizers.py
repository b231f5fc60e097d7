"""The optimizers that have a kernel. The rule of each is one op, which says its formula."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from stepgraph.ir import Draft, Shard
from stepgraph.ops import adam, lamb, sgd
from stepgraph.passes._calls import explaining_calls
from stepgraph.passes._options import check_flags, check_number, number, refuse, store

from .optimizer import Optimizer


# As later bases, these two put their fields before Optimizer's, in the order that torch has.
@dataclass(frozen=True, kw_only=True)
class _Betas:
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8


@dataclass(frozen=True, kw_only=True)
class _Momentum:
    momentum: float = 0.0
    nesterov: bool = False


@dataclass(frozen=True)
class _TwoMoments(Optimizer, _Betas):
    state = ("m", "v")

    def __post_init__(self) -> None:
        if not isinstance(self.betas, Sequence) or len(self.betas) != 2:
            refuse(self, "betas", self.betas, "two numbers, such as (0.9, 0.999)")
        store(self, "betas", tuple(number(self, "betas", beta, below=1) for beta in self.betas))
        check_number(self, "eps", positive=True)
        super().__post_init__()


@explaining_calls
@dataclass(frozen=True)
class Lamb(_TwoMoments):
    """LAMB: Adam's direction plus decay, scaled for each tensor by |parameter| / |update|.

    Without `always_adapt`, tensors whose decay is 0 are not scaled. Without `master_norm`,
    |parameter| is that of the half-precision copy, where there is one.
    """

    _: KW_ONLY
    eps: float = 1e-6
    weight_decay: float = 0.01
    always_adapt: bool = True
    master_norm: bool = True

    update = lamb

    def __post_init__(self) -> None:
        check_flags(self, "always_adapt", "master_norm")
        super().__post_init__()

    def options_for(self, draft: Draft, name: str) -> Mapping[str, Any]:
        copy = draft.half_copy(name)
        return {
            "adapt": self.always_adapt or self.weight_decay > 0,
            "norm_dtype": copy.type.dtype if copy and not self.master_norm else None,
            "axis": draft.variable(name).placements.axis_of(Shard),
        }


@explaining_calls
@dataclass(frozen=True)
class Adam(_TwoMoments):
    """torch.optim.Adam: the decay is added to the gradient, after any clip."""

    update = adam

    def options_for(self, draft: Draft, name: str) -> Mapping[str, Any]:
        return {"decoupled": False}


@explaining_calls
@dataclass(frozen=True)
class AdamW(Adam):
    """torch.optim.AdamW: the decay acts on the weights directly."""

    _: KW_ONLY
    weight_decay: float = 0.01

    def options_for(self, draft: Draft, name: str) -> Mapping[str, Any]:
        return {"decoupled": True}


@explaining_calls
@dataclass(frozen=True)
class Sgd(Optimizer, _Momentum):
    """torch.optim.SGD. The momentum, if any, is the state `NAME@m`."""

    update = sgd

    @property
    def state(self) -> Sequence[str]:
        return ("m",) if self.momentum else ()

    def __post_init__(self) -> None:
        check_number(self, "momentum")
        check_flags(self, "nesterov")
        if self.nesterov and not self.momentum:
            refuse(self, "nesterov", True, "a momentum above 0 with it")
        super().__post_init__()
