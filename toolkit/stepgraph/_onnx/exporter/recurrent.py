"""Recurrent layers as ONNX's, which take any length. torch would unroll them for the example's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from .graph import Graph, Term
from .operators import nan_flags, nan_where
from .pointwise import RULES, Rule


def _layer(operator: str, order: Sequence[int], **attributes: Any) -> Rule:
    """`order` lists ONNX's gates, by their places in torch."""

    def stacked(g: Graph, sides: Sequence[Term]) -> Term:
        def reordered(weight: Term) -> Term:
            size = weight.shape[0] // len(order)  # type: ignore[operator]
            gates = (g("Slice", weight, [i * size], [(i + 1) * size], [0]) for i in order)
            return g("Unsqueeze", g("Concat", *gates, axis=0), [0])

        return g("Concat", *map(reordered, sides), axis=0)

    def run(g: Graph, out: Any, x: Term, state: Any, weights: Sequence[Term], *how: Any) -> Any:
        has_biases, layers, dropout, trains, bidirectional, batch_first = how
        sides, each = 1 + bidirectional, 4 if has_biases else 2
        if (dropout and trains) or len(weights) != layers * sides * each:  # or it has projections
            return NotImplemented
        states = [state] if isinstance(state, Term) else state
        settings = {
            key: value * sides if key == "activations" else value
            for key, value in attributes.items()
        }
        settings |= {"hidden_size": states[0].shape[2]}
        settings |= {"direction": "bidirectional" if bidirectional else "forward"}
        x, finals = g("Transpose", x, perm=[1, 0, 2]) if batch_first else x, []
        for layer in range(layers):
            own = weights[layer * sides * each :][: sides * each]
            w, r, *biases = (stacked(g, own[part::each]) for part in range(each))
            bias = g("Concat", *biases, axis=1) if biases else None
            first = [g("Slice", s, [layer * sides], [(layer + 1) * sides], [0]) for s in states]
            operands = (x, w, r, bias, None, *first)
            y, *last = g.several(operator, [None] * len(out), *operands, **settings)
            by_step, in_all = _nans_seen(g, x, [w, r, *biases], first, sides)
            y, last = nan_where(g, by_step, y), [nan_where(g, in_all, final) for final in last]
            x = g("Reshape", g("Transpose", y, perm=[0, 2, 1, 3]), [0, 0, -1])
            finals.append(last)
        x = g("Transpose", x, perm=[1, 0, 2]) if batch_first else x
        return [x, *(g("Concat", *parts, axis=0) for parts in zip(*finals, strict=True))]

    return run


def _nans_seen(
    g: Graph, x: Term, weights: Sequence[Term], states: Sequence[Term], sides: int
) -> tuple[Term, Term]:
    """How many NaNs each direction has met: by `[step, side, row, 1]`, and by `[side, row, 1]`.

    In torch one spreads to the whole state and stays. ONNX Runtime's gates clip it away.
    """
    by_step = g("ReduceSum", nan_flags(g, x), [2])
    start = g("Sum", *(g("ReduceSum", nan_flags(g, state), [2]) for state in states))
    for weight in weights:
        start += g("ReduceSum", g("Reshape", nan_flags(g, weight), [sides, 1, -1]), [2])
    steps = g.term(0, torch.int64)
    so_far = (g("CumSum", by_step, steps, reverse=side) for side in range(sides))
    by_side = g("Concat", *(g("Unsqueeze", counts, [1]) for counts in so_far), axis=1)
    return by_side + start, g("ReduceSum", by_step, [0]) + start


RULES["lstm.input"] = _layer("LSTM", (0, 3, 1, 2))
RULES["gru.input"] = _layer("GRU", (1, 0, 2), linear_before_reset=1)
RULES["rnn_tanh.input"] = _layer("RNN", (0,))
RULES["rnn_relu.input"] = _layer("RNN", (0,), activations=["Relu"])
