"""Rules for RNN, GRU and LSTM. ONNX orders the gates otherwise than torch does.

The forms that torch has become its ops, for any length. The others are unrolled for one length.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .table import RULES, Rule
from .values import Builder, Value

aten = torch.ops.aten
LONGEST_LOOP = 1024
_ACTIVATIONS = {"Sigmoid": aten.sigmoid, "Tanh": aten.tanh, "Relu": aten.relu}


@dataclass(frozen=True)
class _Cell:
    """One direction of a layer."""

    w: Value
    r: Value
    w_bias: Value
    r_bias: Value
    peepholes: Value | None
    activations: Sequence[str]
    clip: float | None
    linear_before_reset: int

    def gates(self, x: Value, axis: int = -1) -> list[Value]:
        size = self.r.shape[1]
        return [x.narrow(axis, start, start + size) for start in range(0, x.shape[axis], size)]

    def activate(self, which: int, x: Value, clips: bool = True) -> Value:
        if clips and self.clip is not None:
            x = x.g(aten.clamp.default, x, -self.clip, self.clip)
        return x.g(_ACTIVATIONS[self.activations[which]].default, x)

    def recurrent(self, h: Value) -> Value:
        return h.g(aten.linear.default, h, self.r, self.r_bias)


def _rnn_step(cell: _Cell, fed: Value, h: Value) -> list[Value]:
    return [cell.activate(0, fed + cell.recurrent(h))]


def _gru_step(cell: _Cell, fed: Value, h: Value) -> list[Value]:
    (x_z, x_r, x_n), (h_z, h_r, h_n) = cell.gates(fed), cell.gates(cell.recurrent(h))
    keep, reset = cell.activate(0, x_z + h_z), cell.activate(0, x_r + h_r)
    h_n = reset * h_n if cell.linear_before_reset else cell.gates(cell.recurrent(reset * h))[2]
    return [(-keep + 1) * cell.activate(1, x_n + h_n) + keep * h]


def _lstm_step(cell: _Cell, fed: Value, h: Value, c: Value) -> list[Value]:
    write, show, keep, new = cell.gates(fed + cell.recurrent(h))
    if peepholes := cell.peepholes and cell.gates(cell.peepholes):
        write, keep = write + peepholes[0] * c, keep + peepholes[2] * c
    c = cell.activate(0, keep) * c + cell.activate(0, write) * cell.activate(1, new)
    show = show + peepholes[1] * c if peepholes else show
    return [cell.activate(0, show) * cell.activate(2, c, clips=False), c]


@dataclass(frozen=True)
class _Kind:
    step: Callable[..., list[Value]]
    activations: tuple[str, ...]
    op: Any
    order: tuple[int, ...]  # torch's gates, by their places in ONNX


def _by_torch(kind: _Kind, cell: _Cell, x: Value, state: list[Value]) -> list[Value]:
    g, weights = x.g, []
    for weight in (cell.w, cell.r, cell.w_bias, cell.r_bias):
        gates = cell.gates(weight, 0)
        weights.append(g(aten.cat.default, [gates[place] for place in kind.order]))
    first = [g(aten.unsqueeze.default, part, 0) for part in state]
    # cuDNN keeps what the backward needs only if told that it trains.
    settings = (True, 1, 0.0, True, False, False)
    y, *last = g(kind.op, x, first if len(first) > 1 else first[0], weights, *settings)
    return [
        y.reshape(x.shape[0], *state[0].shape),
        *(part.reshape(*state[0].shape) for part in last),
    ]


def _unrolled(
    kind: _Kind, cell: _Cell, x: Value, state: list[Value], lengths: Any, backward: bool
) -> list[Value]:
    g, rows, count = x.g, [], x.g.fixed(x.shape[0])
    if count > LONGEST_LOOP:
        raise NotImplementedError(f"this form is unrolled, and has more than {LONGEST_LOOP} steps")
    fed = g(aten.linear.default, x, cell.w, cell.w_bias)
    for row in range(count):
        new = kind.step(cell, g(aten.select.int, fed, 0, row), *state)
        rows.append(new[0])
        if lengths:
            live = g(aten.gt.Scalar, lengths.along(0, 2), count - 1 - row if backward else row)
            rows[-1] = g(aten.where.ScalarOther, live, new[0], 0)
            new = [g(aten.where.self, live, *pair) for pair in zip(new, state, strict=True)]
        state = new
    return [g(aten.stack.default, rows), *state]


def _layer(kind: _Kind) -> Rule:
    def run(
        g: Builder,
        x: Value,
        w: Value,
        r: Value,
        *optional: Any,
        direction: str,
        hidden_size: int = 0,
        activations: Sequence[str] = (),
        clip: float | None = None,
        layout: int = 0,
        linear_before_reset: int = 0,
    ) -> list[Value]:
        if unknown := set(activations) - _ACTIVATIONS.keys():
            raise NotImplementedError(f"its activation is {min(unknown)}")
        bias, lengths, *initial, peepholes = (*optional, *[None] * 5)[:5]
        x = x.permute(1, 0, 2) if layout else x
        count, rows, results = len(kind.activations), w.shape[1], []
        bias = bias or g.full([w.shape[0], 2 * rows], 0, x.dtype)
        zeros = g.full([x.shape[1], r.shape[2]], 0, x.dtype)
        for side in range(w.shape[0]):
            own: list[Any] = [
                part and g(aten.select.int, part, 0, side) for part in (w, r, bias, peepholes)
            ]
            biases = own[2].narrow(0, 0, rows), own[2].narrow(0, rows, 2 * rows)
            names = tuple(activations[side * count : (side + 1) * count]) or kind.activations
            cell = _Cell(own[0], own[1], *biases, own[3], names, clip, linear_before_reset)
            given = initial if kind.step is _lstm_step else initial[:1]
            state = [g(aten.select.int, part, layout, side) if part else zeros for part in given]
            backward = direction == "reverse" or side == 1
            ordered = g(aten.flip.default, x, [0]) if backward else x
            unusual = lengths or peepholes or clip is not None or names != kind.activations
            if unusual or (kind.step is _gru_step and not linear_before_reset):
                y, *last = _unrolled(kind, cell, ordered, state, lengths, backward)
            else:
                y, *last = _by_torch(kind, cell, ordered, state)
            results.append([g(aten.flip.default, y, [0]) if backward else y, *last])
        ys, *lasts = map(list, zip(*results, strict=True))
        y = g(aten.stack.default, ys, 1)
        final = [g(aten.stack.default, last, layout) for last in lasts]
        return [y.permute(2, 0, 1, 3) if layout else y, *final]

    return run


RULES.update(
    RNN=_layer(_Kind(_rnn_step, ("Tanh",), aten.rnn_tanh.input, (0,))),
    GRU=_layer(_Kind(_gru_step, ("Sigmoid", "Tanh"), aten.gru.input, (1, 0, 2))),
    LSTM=_layer(_Kind(_lstm_step, ("Sigmoid", "Tanh", "Tanh"), aten.lstm.input, (0, 2, 3, 1))),
)
