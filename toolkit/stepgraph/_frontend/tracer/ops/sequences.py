"""Sequences of several lengths: packed ones, and CTC. The lengths never reach the host.

A packed sequence's data is the selection `x[mask]`, where the mask says which steps each row has.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from stepgraph._compat.dispatch import by_name
from stepgraph._compat.recording import example_of
from stepgraph._frontend.tracer.branches import require
from stepgraph._frontend.tracer.fakes import spelling
from stepgraph._frontend.tracer.python.source import refusal
from stepgraph._ops.ctc import ctc_losses

if TYPE_CHECKING:
    from stepgraph._frontend.tracer.recorder import Recorder

_SHUT = -1e4  # shuts a gate exactly, and fits fp16
_MASK = "steps_of_rows"  # the attribute of `batch_sizes` that holds the mask, [time, batch]


def pack(recorder: Recorder, op: Any, x: Tensor, lengths: Tensor, batch_first: bool) -> Any:
    x = x.transpose(0, 1) if batch_first else x
    is_valid = (lengths > 0) & (lengths <= x.shape[0]) & (lengths == lengths.cummin(0).values)
    require(recorder, is_valid.all(), "the lengths must be above 0, fit, and be sorted if enforced")
    mask = torch.arange(x.shape[0]).unsqueeze(1) < lengths
    # A selection is traced with two rows or more, which one step does not have.
    batch_sizes = mask.sum(1) if spelling(x.shape[0]) == 1 else mask.sum(1)[mask[:, 0]]
    vars(batch_sizes)[_MASK] = mask
    return x[mask], batch_sizes


def _padded(data: Tensor, batch_sizes: Tensor, padding: float = 0) -> tuple[Tensor, Tensor]:
    if (mask := vars(batch_sizes).get(_MASK)) is None:
        raise refusal(
            "gets a sequence that was packed outside it, whose number of rows is not a size",
            "feed the padded sequence and its lengths, and call pack_padded_sequence in the model",
        )
    blank = torch.full((*mask.shape, *data.shape[1:]), padding, dtype=data.dtype)
    return blank.index_put((mask,), data), mask


def unpack(recorder: Recorder, *args: Any) -> Any:
    """It is called before torch parses its arguments, which would fix the length."""
    data, batch_sizes, batch_first, padding, length = args
    x, mask = _padded(data, batch_sizes, padding)
    if not recorder.selections.involves(length):
        x = F.pad(x, (*[0, 0] * (x.dim() - 1), 0, length - x.shape[0]), value=padding)
    elif example_of(length) == example_of(x.shape[0]):
        require(recorder, mask[-1, 0], "no row has the full length, as in the example one had; "
                "give pad_packed_sequence a total_length")  # fmt: skip
    else:
        x = x[mask[:, 0]]
    return x.transpose(0, 1) if batch_first else x, mask.sum(0)


def recurrent(forward: Callable[..., Any], layer: nn.RNNBase, input: Any, hx: Any = None) -> Any:
    """On a packed sequence, each layer runs once in each direction, on the padded rows."""
    if not isinstance(input, PackedSequence):
        return forward(layer, input, hx)
    x, mask = _padded(input.data, input.batch_sizes)
    steps, lengths, rows = torch.arange(x.shape[0]).unsqueeze(1), mask.sum(0), x.shape[1]
    backwards, each = torch.where(mask, lengths - 1 - steps, steps), torch.arange(rows)
    widths = [layer.proj_size or layer.hidden_size, layer.hidden_size][: 1 + (layer.mode == "LSTM")]
    if hx is None:
        starts = [x.new_zeros(len(layer.all_weights), rows, width) for width in widths]
    else:
        starts = [_in_order(h, input.sorted_indices) for h in (hx if widths[1:] else [hx])]
    ends, sides = [], list[Tensor]()
    for index, weights in enumerate(layer.all_weights):
        start = [h[index : index + 1] for h in starts]
        y, *cell = _run(layer, x[backwards, each] if sides else x, mask, start, weights)
        ends.append([y[lengths - 1, each].unsqueeze(0), *cell])
        sides.append(y[backwards, each] if sides else y)
        if len(sides) == 1 + layer.bidirectional:
            drops = layer.training and index + 1 < len(layer.all_weights)
            x, sides = F.dropout(torch.cat(sides, 2), layer.dropout, drops), []
    last = [_in_order(torch.cat(end), input.unsorted_indices) for end in zip(*ends, strict=True)]
    return input._replace(data=x[mask]), tuple(last) if widths[1:] else last[0]


def _in_order(state: Tensor, order: Tensor | None) -> Tensor:
    return state if order is None else state.index_select(1, order)


def _run(layer: nn.RNNBase, x: Tensor, mask: Tensor, start: list[Tensor], weights: Any) -> Any:
    """The outputs, and an LSTM's last cell.

    One more input marks the padding. There it shuts all gates but that which keeps the cell.
    """
    gate = torch.arange(weights[0].shape[0]) // layer.hidden_size
    marks = torch.where(gate == 1, -_SHUT, _SHUT).to(weights[0].dtype).unsqueeze(1)
    x = torch.cat([x, (~mask).unsqueeze(2).to(x.dtype)], 2)
    weights = [torch.cat([weights[0], marks], 1), *weights[1:]]
    options = layer.bias, 1, 0.0, layer.training, False, False
    y, _, *cell = getattr(torch, layer.mode.lower())(
        x, start if start[1:] else start[0], weights, *options
    )
    return y, *cell


def ctc_loss(recorder: Recorder, op: Any, *args: Any, **kwargs: Any) -> Tensor:
    log_probs, targets, *sizes, blank, reduction, zero_infinity = by_name(op, args, kwargs).values()
    is_batch = log_probs.dim() == 3
    log_probs = log_probs if is_batch else log_probs.unsqueeze(1)
    (time, batch, classes), targets = log_probs.shape, targets.long()
    frames, lengths = (_per_row(each, batch) for each in sizes)
    if targets.dim() == 1:  # end to end. One label more than there are frames is as bad as any more
        places, total = torch.arange(time + 1), recorder.selections.real(targets.shape[0])
        fits, starts = lengths.sum() == total, lengths.cumsum(0) - lengths
        is_label = places < lengths.unsqueeze(1)
        targets = targets[torch.where(is_label & fits, starts.unsqueeze(1) + places, 0)]
    else:
        fits = lengths <= targets.shape[1]
        is_label = torch.arange(targets.shape[1]) < lengths.unsqueeze(1)
    fits = (fits & (lengths >= 0) & (frames >= 0) & (frames <= time)).all()
    require(recorder, fits, "the lengths do not fit the frames or the targets")
    are_classes = (~is_label | ((targets >= 0) & (targets < classes))).all()
    require(recorder, are_classes, "a target is not one of the classes")
    operands = log_probs, targets, frames, is_label.sum(1), blank, zero_infinity
    losses: Tensor = recorder.record(ctc_losses, operands, {})
    if reduction == 0:
        return losses if is_batch else losses.squeeze(0)
    return (losses / lengths.clamp(min=1)).mean() if reduction == 1 else losses.sum()


def _per_row(lengths: Any, batch: Any) -> Tensor:
    if isinstance(lengths, Tensor):
        return lengths.reshape(batch).long()
    return torch.stack([torch.full((), length) for length in lengths]).reshape(batch)


RULES = {"_pack_padded_sequence": pack, "ctc_loss": ctc_loss}
