"""Packed sequences and the CTC loss, whose lengths stay tensors."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

import stepgraph as sg
from stepgraph import passes as P
from tests.support.eager import assert_runs_like_eager, eager_step

SIZES = {"x": ["batch", "time"]}
LAYERS = {
    "lstm": lambda: nn.LSTM(4, 5, batch_first=True, bidirectional=True),
    "projected": lambda: nn.LSTM(4, 5, 2, bidirectional=True, proj_size=3),
    "gru": lambda: nn.GRU(4, 5, 2, bias=False),
    "relu": lambda: nn.RNN(4, 5, nonlinearity="relu", bidirectional=True),
}


def sequences(time, *lengths):
    return {"x": torch.randn(len(lengths), time, 4), "lengths": torch.tensor(lengths)}


def through_a_layer(m, x, lengths):
    packed = pack_padded_sequence(x, lengths.cpu(), True, enforce_sorted=False)
    start = x[:, 0, :1].expand(2, -1, 5).contiguous() if isinstance(m, nn.GRU) else None
    packed, last = m(packed, start)
    y, lengths = pad_packed_sequence(packed, True, 0.5, total_length=x.shape[1])
    last = torch.cat(last, 2) if isinstance(last, tuple) else last
    loss = y.sin().sum() + last.square().sum() + packed.data.mean()
    return {"loss": loss, "y": y, "last": last, "lengths": lengths}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("layer", LAYERS)
def test_a_recurrent_layer_on_a_packed_sequence(layer):
    model, batches = LAYERS[layer](), [sequences(6, 2, 5, 3), sequences(4, 4, 1), sequences(1, 1)]
    program = sg.export(model, batches[0], fn=through_a_layer, dynamic=SIZES)
    assert_runs_like_eager(program, model, batches, through_a_layer)
    with pytest.raises(sg.StepgraphError, match="lengths must be above 0"):
        sg.Executor(program, device="cpu").run(sequences(4, 4, 0))


@pytest.mark.slow
@pytest.mark.parametrize("longest", [4, 6])
def test_unpacking_to_the_longest_row(longest):
    def fn(m, x, lengths):
        packed = pack_padded_sequence(x, lengths, True)
        y, _ = pad_packed_sequence(PackedSequence(m(packed.data), packed.batch_sizes), True)
        return y.mean(1).square().sum()

    model, batches = nn.Linear(4, 3), [sequences(6, longest, 2), sequences(6, 6, 3, 3)]
    program = sg.export(model, batches[0], fn=fn)
    assert_runs_like_eager(program, model, batches, fn)
    if longest == 6:
        with pytest.raises(sg.StepgraphError, match="total_length"):
            sg.Executor(program, device="cpu").run(sequences(6, 3, 2))


def texts(time, frames, letters):
    lengths, text = torch.tensor(letters), torch.randint(1, 3, (len(frames), max(letters)))
    text = text.where(torch.arange(max(letters)) < lengths[:, None], -100)
    return sequences(time, *frames) | {"text": text}


def padded(m, x, lengths, text, **options):
    log_probs = m(x).log_softmax(2).transpose(0, 1)
    return F.ctc_loss(log_probs, text, lengths, (text >= 0).sum(1), zero_infinity=True, **options)


def end_to_end(m, x, lengths, text):
    log_probs, letters = m(x).log_softmax(2).transpose(0, 1), (text >= 0).sum(1)
    return nn.CTCLoss(3, "sum", True)(log_probs, text[text >= 0], lengths, letters)


def one_row(m, x, lengths, text):
    return F.ctc_loss(m(x[0, :1]).log_softmax(1), text[0, :1], (1,), (1,), reduction="none")


@pytest.mark.slow
def test_ctc_loss_after_a_packed_lstm():
    def fn(m, x, lengths, text):
        packed, (_, cell) = m(pack_padded_sequence(x, lengths, True))
        y, _ = pad_packed_sequence(packed, True, total_length=5)
        return padded(nn.Identity(), y, lengths, text) + cell.sum()

    model, batches = nn.LSTM(4, 3), [texts(5, [5, 3], [2, 1]), texts(5, [4, 4, 1], [1, 2, 2])]
    program = sg.export(model, batches[0], fn=fn, check=False)
    assert_runs_like_eager(program, model, batches, fn)


@pytest.mark.slow
@pytest.mark.parametrize("fn", [padded, end_to_end, one_row])
def test_ctc_loss(fn):
    model = nn.Linear(4, 4)
    batches = [texts(9, [9, 7, 8], [4, 0, 2]), texts(3, [3, 2], [6, 1]), texts(1, [1], [1])]
    program = sg.export(model, batches[0], fn=fn, dynamic=SIZES | {"text": ["batch", "letters"]})
    assert_runs_like_eager(program, model, batches, fn)
    batches[0]["text"][0, 0] = 4
    with pytest.raises(sg.StepgraphError, match="not one of the classes"):
        sg.Executor(program, device="cpu").run(batches[0])


@pytest.mark.slow
@pytest.mark.parametrize("fn", [through_a_layer, padded, end_to_end])
def test_lengths_change_between_the_runs_of_one_graph(fn, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model = (LAYERS["lstm"]() if fn is through_a_layer else nn.Linear(4, 4)).to(device)
    batches = [texts(9, [9, 5 + n, 8], [4, n, 2]) for n in range(4)]
    for batch in batches if fn is through_a_layer else ():
        del batch["text"]
    forward = sg.export(model, batches[0], fn=fn)
    program = forward.apply(*P.training(P.Sgd(0.0), precision="fp32"))
    exe = sg.Executor(program, device=device, backend="lowered" if device == "cpu" else "compiled")
    for batch in batches:
        wanted = eager_step(model.cpu(), batch, fn)
        found = exe.run(batch, list(wanted))
        torch.testing.assert_close(found, wanted, check_device=False, atol=1e-4, rtol=1e-4)
