from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from numbers import Real
from typing import Any

from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from stepgraph.ir import (
    EXPERT,
    Draft,
    Kind,
    Op,
    Role,
    Shard,
    StepgraphError,
    ancestors,
    arguments,
    descendants,
    info,
    is_computation,
    listing,
    op_name,
)
from stepgraph.ops import orthogonalize
from stepgraph.passes._calls import explaining_calls
from stepgraph.passes._options import (
    Patterns,
    check_choice,
    check_count,
    check_flags,
    check_names,
    check_number,
    refuse,
    select_parameters,
    store,
)

from .optimizer import Optimizer
from .optimizers import AdamW

_RATE_FACTORS = {
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
    "spectral_unclamped": lambda rows, columns: math.sqrt(rows / columns),
}
_SHARED = {"params", "lr_scale", "weight_decay"}  # the keys of a group that also reach `rest`
_PRODUCTS = ("addmm", "baddbmm", "bmm", "einsum", "linear", "matmul", "mm")


@explaining_calls
@dataclass(frozen=True)
class Muon(Optimizer):
    """`torch.optim.Muon`: step along the momentum of each matrix, made nearly orthogonal.

    With the momentum `NAME@m`::

        m = momentum * m + (1 - momentum) * g
        u = momentum * m + (1 - momentum) * g if nesterov else m
        p = p - lr * (weight_decay * p + factor * orthogonalize(u))

    It also takes the options of every `sg.Optimizer`. See Jordan et al., "Muon: An optimizer for
    hidden layers in neural networks", https://kellerjordan.github.io/posts/muon/.

    Args:
        momentum: How much of the last step's direction stays.
        nesterov: Look one step ahead along the momentum.
        adjust_lr: How the factor follows the shape: "original", "match_rms_adamw" or
            "spectral_unclamped".
        params: Patterns of the matrices, or stacks of experts' matrices, to train so. By default
            those of the hidden layers, which leaves out embeddings and the last layer.
        rest: The optimizer of the other parameters; by default AdamW at the same rate. Its rate
            follows `@lr` in proportion. `no_decay` covers its parameters too, and so do the
            `lr_scale` and `weight_decay` of `groups`, after its own groups.
        ns_coefficients: The polynomial of the Newton-Schulz iteration.
        ns_steps: How often that is applied.
        eps: Keeps the norm by which the iteration first divides above 0.

    Example:
        >>> step = forward.apply(P.Backward(), P.Muon(0.02, rest=P.AdamW(3e-4)))
    """

    _: KW_ONLY
    momentum: float = 0.95
    nesterov: bool = True
    weight_decay: float = 0.1
    adjust_lr: str = "original"
    params: Patterns | None = None
    rest: Optimizer | None = None
    ns_coefficients: tuple[float, float, float] = (3.4445, -4.7750, 2.0315)
    ns_steps: int = 5
    eps: float = 1e-7

    state = ("m",)

    def __post_init__(self) -> None:
        check_number(self, "momentum", below=1)
        check_flags(self, "nesterov")
        check_choice(self, "adjust_lr", _RATE_FACTORS)
        check_count(self, "ns_steps")
        check_number(self, "eps", positive=True)
        if self.ns_steps >= 100:
            refuse(self, "ns_steps", self.ns_steps, "fewer than 100")
        given = self.ns_coefficients if isinstance(self.ns_coefficients, Sequence) else ()
        if len(given) != 3 or not all(isinstance(x, Real) and math.isfinite(x) for x in given):
            refuse(self, "ns_coefficients", self.ns_coefficients, "three numbers")
        store(self, "ns_coefficients", tuple(map(float, given)))
        if self.params is not None:
            check_names(self, "params")
        if not isinstance(self.rest, Optimizer | None) or isinstance(self.rest, Muon):
            refuse(self, "rest", self.rest, "another optimizer, such as AdamW(3e-4)")
        super().__post_init__()
        if self.rest and self.rest.lr and not self.lr:
            refuse(self, "lr", self.lr, "a rate above 0, since that of rest is a multiple of it")

    def update(
        self,
        parameter: Tensor,
        gradient: Tensor,
        m: Tensor,
        lr: Tensor,
        momentum: float,
        nesterov: bool,
        weight_decay: float,
        adjust_lr: str,
        ns_coefficients: Sequence[float],
        ns_steps: int,
        eps: float,
    ) -> tuple[Tensor, Tensor]:
        m = m + (1 - momentum) * (gradient - m)
        ahead = gradient + momentum * (m - gradient) if nesterov else m
        direction = orthogonalize(ahead.bfloat16(), ns_coefficients, ns_steps, eps)
        rate = lr * _RATE_FACTORS[adjust_lr](*parameter.shape[-2:])
        return parameter * (1 - lr * weight_decay) - rate * direction.to(parameter.dtype), m

    def options_for(self, draft: Draft, name: str) -> Mapping[str, Any]:
        """No schedule can change these."""
        return {"ns_coefficients": self.ns_coefficients, "eps": self.eps}

    def add_updates(
        self, draft: Draft, parameters: Iterable[str], *, lr_scale: float = 1.0, prefix: str = ""
    ) -> None:
        if self.params is None:
            chosen = _hidden_matrices(draft)
        else:
            chosen = select_parameters(draft.body, self.params, "params")
        trained = list(parameters)
        matrices = [name for name in trained if name in chosen]
        _check_matrices(draft, matrices)
        super().add_updates(draft, matrices, lr_scale=lr_scale, prefix=prefix)
        others = [name for name in trained if name not in chosen]
        rest = self._rest(draft, set(matrices), set(others))
        ratio = lr_scale * (rest.lr / self.lr if self.lr else 1.0)
        rest.add_updates(draft, others, lr_scale=ratio, prefix=f"{prefix}rest.")
        draft.note(f"{len(matrices)} matrices; {type(rest).__name__} has {len(others)} parameters")

    def _rest(self, draft: Draft, matrices: set[str], others: set[str]) -> Optimizer:
        """With `no_decay`, and with what `groups` say that any optimizer can take."""
        rest = self.rest or AdamW(self.lr, scheduled=self.scheduled)
        own = [group for group in self.groups if group.keys() - _SHARED]
        sides = (own, others, matrices, "rest"), (rest.groups, matrices, others, "Muon")
        for groups, theirs, ours, other in sides:
            for patterns in (group["params"] for group in groups):
                chosen = select_parameters(draft.body, patterns, "groups")
                if chosen & theirs and not chosen & ours:
                    raise StepgraphError(
                        f"The group {listing(patterns)} has only parameters that {other} trains.",
                        f"move it to the groups of {other}, or change params=",
                    )
        shared = [{key: group[key] for key in group.keys() & _SHARED} for group in self.groups]
        no_decay = (*rest.no_decay, *self.no_decay)
        return replace(rest, no_decay=no_decay, groups=(*rest.groups, *shared))


def _check_matrices(draft: Draft, names: list[str]) -> None:
    if not names:
        raise StepgraphError("It has no matrix to train.", "name some with params=")
    if wrong := [name for name in names if not _is_matrix(draft, name)]:
        cause = f"It takes matrices and stacks of them, which {listing(wrong)} are not."
        raise StepgraphError(cause, "narrow the patterns in params=")
    cuts = {name: draft.variable(name).placements.find(Shard) for name in names}
    stacks = {name for name in names if len(draft.variable(name).type.shape) == 3}
    if split := [name for name, cut in cuts.items() if cut and (cut.dim or name not in stacks)]:
        by = "ExpertParallel" if draft.variable(split[0]).split_axis == EXPERT else "TensorParallel"
        cause = f"It needs whole matrices, but {by} has cut {listing(split)}."
        raise StepgraphError(cause, "leave them out of params=, or whole with skip=")


def _is_matrix(draft: Draft, name: str) -> bool:
    shape = draft.variable(name).type.shape
    return len(shape) in (2, 3) and 0 not in shape


def _factors(product: Node) -> list[Any]:
    """Its arguments but for what is added, which for a stack of experts is a matrix too."""
    given = arguments(product)
    added = {"self"} if op_name(product.target) in ("addmm", "baddbmm") else set()
    return [value for key, value in given.items() if "bias" not in key and key not in added]


def _hidden_matrices(draft: Draft) -> set[str]:
    """The weights of products that another such product follows, unless an embedding reads them."""
    body = draft.body
    fed = descendants(node for name, node in body.placeholders().items() if name in body.feeds)

    def matrices_in(argument: object) -> set[str]:
        nodes: list[Node] = []
        map_arg(argument, nodes.append)  # type: ignore[type-var]
        sources = ancestors(node for node in nodes if node not in fed)
        state = (body.variables.get(info(n).name) for n in sources if n.op == "placeholder")
        found = (v.source if v.kind is Kind.COPY else v.name for v in state if v)
        return {name for name in found if name and name in draft.parameters}

    layers: dict[Node, list[set[str]]] = {}  # a fused op has its layers' weights in their order
    tables: set[str] = set()
    for node in draft.step.nodes:
        if is_computation(node) and info(node).role is Role.FORWARD:
            name = op_name(node.target)
            is_product = name in _PRODUCTS or (isinstance(node.target, Op) and node.target.flops)
            if "embedding" in name:  # that of positions may read no feed
                tables |= matrices_in(node.args)
            elif is_product and node in fed:
                given = map(matrices_in, _factors(node))
                weights = [{n for n in found if _is_matrix(draft, n)} for found in given]
                layers |= {node: list(filter(None, weights))} if any(weights) else {}
    inner = ancestors(source for node in layers for source in node.all_input_nodes)
    heads = [weights[-1] for node, weights in layers.items() if node not in inner]
    every = [found for weights in layers.values() for found in weights]
    return set().union(*every) - tables.union(*heads)
