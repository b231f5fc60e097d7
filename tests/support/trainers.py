"""A Hugging Face trainer, stock and attached, on the same data."""

import copy
from unittest import mock

import pytest
import torch
import transformers

from stepgraph._runtime.backends.compiled.replay import Replay
from stepgraph.integrations.transformers import attach
from tests.support.loops import assert_close

VOCABULARY = 32
ARGUMENTS = {
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "num_train_epochs": 1,
    "learning_rate": 1e-2,
    "adam_epsilon": 1e-4,  # or the rounding of gradients near zero would decide whole updates
    "weight_decay": 0.1,
    "max_grad_norm": 0.5,
    "warmup_steps": 1,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": [],
    "disable_tqdm": True,
    "use_cpu": True,
    "bf16": False,
}

# Plain SGD, so that the change of the weights is a sum of the gradients.
ON_A_GPU = ARGUMENTS | {"use_cpu": False, "bf16": True, "optim": "sgd", "weight_decay": 0.0}


def llama(width=16, layers=1):
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=layers,
        num_attention_heads=2,
        initializer_range=0.8 / width**0.5,
        tie_word_embeddings=True,
        pad_token_id=0,
        bos_token_id=2,
        eos_token_id=1,
    )
    return transformers.LlamaForCausalLM(config)


def tokens(low=3, high=12):
    return torch.randint(3, VOCABULARY, (int(torch.randint(low, high, ())),)).tolist()


def pad(rows):
    def padded(key, value):
        parts = [torch.tensor(row[key]) for row in rows]
        return torch.nn.utils.rnn.pad_sequence(parts, batch_first=True, padding_value=value)

    ids = padded("input_ids", 0)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": padded("labels", -100)}


def train_both(make, model, tolerance=1e-4, **options):
    """`make(model, name)` gives a trainer. Returns both, once their logs and weights agree."""
    stock = make(copy.deepcopy(model), "stock")
    stock.train()
    ours = attach(make(model, "ours"), **options)
    ours.train()
    assert_same_run(ours, stock, tolerance)
    return ours, stock


def assert_same_run(ours, stock, tolerance=1e-4):
    for found, expected in zip(ours.state.log_history, stock.state.log_history, strict=True):
        assert found.keys() == expected.keys()
        for key in (key for key in expected if not key.endswith(("runtime", "per_second"))):
            wanted = pytest.approx(expected[key], rel=10 * tolerance, abs=tolerance)
            assert found[key] == wanted, (key, found, expected)
    assert_close(ours.model.state_dict(), stock.model.state_dict(), tolerance)


def assert_replays_follow_the_stock_trainer(make):
    """In bf16, with a model that is wide enough for the kernels."""
    model = llama(width=128, layers=2)
    stock, ours = make(copy.deepcopy(model), "stock"), attach(make(model, "ours"), check=False)
    start = _weights(stock)
    stock.train()
    with mock.patch.object(Replay, "run", autospec=True, side_effect=Replay.run) as replay:
        ours.train()
    for found, expected in zip(ours.state.log_history, stock.state.log_history, strict=True):
        assert found.keys() == expected.keys()
        for key in expected.keys() & {"loss", "grad_norm", "entropy", "logps/chosen", "num_tokens"}:
            assert found[key] == pytest.approx(expected[key], rel=0.03), (key, found, expected)
    error = (_weights(ours) - _weights(stock)).norm() / (_weights(stock) - start).norm()
    assert error < 0.05, error
    runs, graphs = len(ours.get_train_dataloader()), ours.stepgraph.executor._backend.graphs
    assert replay.call_count > 0.7 * runs > 2 * len(graphs._captured), graphs._uses


def _weights(trainer):
    return torch.cat([x.detach().float().cpu().flatten() for x in trainer.model.parameters()])
