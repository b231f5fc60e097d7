from __future__ import annotations

import math
from collections.abc import Iterable
from fractions import Fraction
from typing import Any, NoReturn, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stepgraph._ir.errors import StepgraphError
from stepgraph._ir.types import at_least_fp32
from stepgraph._ops.moe import AUX, RENORMALIZE, moe_combine, moe_dispatch, moe_route

_NOISES = ("none", "normal", "jitter")


class MoE(nn.Module):
    """A mixture of experts: a gate sends each token to its `k` best, and sums what they answer.

    Args:
        dim: The width of a token.
        experts: Modules that each map a matrix of tokens to a matrix with as many rows.
        k: The choices of each token. Ties go to the lower expert.
        capacity_factor: In training, an expert takes `floor(k * factor * tokens / experts)` tokens,
            rounded up to an even number. First choices come first, and the choices for which it has
            no room are dropped. None drops nothing.
        eval_capacity_factor: The same, in eval mode.
        min_capacity: The least capacity.
        renormalize: With "none", the weights of a token's choices are the gate's probabilities.
            "before" or "after" the drops, they are scaled to sum to 1.
        aux: The auxiliary loss is `experts * sum(mean probability * share of the choices)`, before
            the drops, and 1 when balanced. It counts "all" choices, or each token's "first".
        noise: On the logits, in training: "none"; "normal", of deviation `1 / experts**2`; or
            "jitter", a factor between 0.99 and 1.01.
        fp32_gate: Keep the gate's matmul in fp32 under Amp and autocast.

    Example:
        >>> layer = sg.nn.MoE(8, [nn.Linear(8, 8) for _ in range(4)], k=2)
        >>> y, aux = layer(batch["x"])
    """

    def __init__(
        self,
        dim: int,
        experts: Iterable[nn.Module],
        *,
        k: int = 2,
        capacity_factor: float | None = 1.25,
        eval_capacity_factor: float | None = 2.0,
        min_capacity: int = 4,
        renormalize: str = "none",
        aux: str = "all",
        noise: str = "none",
        fp32_gate: bool = True,
    ) -> None:
        super().__init__()
        modules = list(experts) if isinstance(experts, Iterable) else []
        if not modules or not all(isinstance(expert, nn.Module) for expert in modules):
            _refuse("experts", experts, "a list of modules")
        for name, count in (("dim", dim), ("k", k), ("min_capacity", min_capacity)):
            if type(count) is not int or count < 1:
                _refuse(name, count, "a positive integer")
        if k > len(modules):
            cause = f"MoE cannot send a token to k={k} of {len(modules)} experts."
            raise StepgraphError(cause, "lower k, or add experts")
        factors = {"capacity_factor": capacity_factor, "eval_capacity_factor": eval_capacity_factor}
        for name, factor in factors.items():
            is_number = isinstance(factor, int | float) and not isinstance(factor, bool)
            if factor is not None and not (is_number and 0 < factor < math.inf):
                _refuse(name, factor, "a positive number, or None to drop nothing")
        for name, value, choices in (
            ("renormalize", renormalize, RENORMALIZE),
            ("aux", aux, AUX),
            ("noise", noise, _NOISES),
            ("fp32_gate", fp32_gate, (True, False)),
        ):
            if value not in choices:
                _refuse(name, value, " or ".join(map(repr, choices)))
        self.gate = nn.Linear(dim, len(modules), bias=False)
        self.experts = nn.ModuleList(modules)
        self.dim, self.k, self.min_capacity = dim, k, min_capacity
        self.capacity_factor, self.eval_capacity_factor = capacity_factor, eval_capacity_factor
        self.renormalize, self.aux, self.noise, self.fp32_gate = renormalize, aux, noise, fp32_gate

    def capacity(self, tokens: int) -> int:
        """How many of so many tokens one expert takes, in the layer's current mode."""
        factor = self.capacity_factor if self.training else self.eval_capacity_factor
        if factor is None:
            return tokens
        # In integers, so that a size that is only known at run time gives the same answer.
        share = Fraction(factor).limit_denominator(10_000) * self.k / len(self.experts)
        slots = tokens * share.numerator // share.denominator
        return cast(int, torch.sym_max((slots + 1) // 2 * 2, self.min_capacity))

    def forward(self, x: Tensor, *, counts: bool = False) -> tuple[Tensor, ...]:
        """The output and the auxiliary loss, for tokens along the last dimension of `x`.

        With `counts`, also how many tokens chose each expert, and how many of those it dropped.
        """
        if not x.dim() or x.shape[-1] != self.dim or x.numel() == 0:
            cause = f"MoE takes tokens of width {self.dim}, but got the shape {list(x.shape)}."
            raise StepgraphError(cause, "give it at least one token, along the last dimension")
        tokens = x.reshape(-1, self.dim)
        capacity = self.capacity(tokens.shape[0])
        options = {"k": self.k, "renormalize": self.renormalize, "aux": self.aux}
        weights, rows, load, loss = moe_route(self._logits(tokens), capacity, **options)
        inputs = moe_dispatch(tokens, rows, load, capacity)
        y = moe_combine(self._answers(inputs), weights, rows, load)
        y = y.reshape(*x.shape[:-1], y.shape[-1])
        return (y, loss, load, (load - capacity).clamp_min(0)) if counts else (y, loss)

    def extra_repr(self) -> str:
        return f"k={self.k}, capacity_factor={self.capacity_factor}"

    def _logits(self, tokens: Tensor) -> Tensor:
        wide = at_least_fp32(tokens.dtype)
        if self.fp32_gate:
            with torch.autocast(tokens.device.type, enabled=False):
                logits = F.linear(tokens.to(wide), self.gate.weight.to(wide))
        else:
            logits = self.gate(tokens)
        if self.noise == "none" or not self.training:
            return logits
        logits = logits.float() if wide == torch.float32 else logits
        if self.noise == "normal":
            return logits + torch.randn_like(logits) / len(self.experts) ** 2
        return logits * (0.99 + 0.02 * torch.rand_like(logits))

    def _answers(self, inputs: Tensor) -> Tensor:
        answers = [expert(x) for expert, x in zip(self.experts, inputs.unbind(), strict=True)]
        for number, answer in enumerate(answers):
            is_matrix = isinstance(answer, Tensor) and answer.dim() == 2
            if not (is_matrix and answer.shape == (inputs.shape[1], answers[0].shape[1])):
                found = list(answer.shape) if isinstance(answer, Tensor) else type(answer).__name__
                raise StepgraphError(
                    f"Expert {number} answers {found} to tokens of shape {list(inputs.shape[1:])}.",
                    "make every expert return one row a token, all of one width",
                )
        return torch.stack(answers)


def _refuse(option: str, value: Any, wanted: str) -> NoReturn:
    raise StepgraphError(f"MoE's {option} cannot be {value!r}.", f"pass {wanted}")
