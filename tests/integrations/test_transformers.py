"""An attached Trainer beside the stock one."""

import copy
import subprocess
import sys

import pytest
import torch
import transformers
from transformers import Trainer, TrainerCallback, TrainingArguments
from transformers.integrations.neftune import neftune_post_forward_hook

import stepgraph as sg
from stepgraph.integrations.transformers import attach
from tests.support.loops import assert_close
from tests.support.trainers import (
    ARGUMENTS,
    ON_A_GPU,
    assert_replays_follow_the_stock_trainer,
    assert_same_run,
    llama,
    pad,
    tokens,
    train_both,
)


def maker(folder, kind=Trainer, rows=10, keywords=(), **arguments):
    data = [{"input_ids": (ids := tokens()), "labels": ids} for _ in range(rows)]

    def make(model, name):
        args = TrainingArguments(str(folder / name), **ARGUMENTS | arguments)
        return kind(model, args, pad, data, data[:2], **dict(keywords))

    return make


def test_logs_weights_and_checkpoints_are_the_stock_trainers(tmp_path):
    """With changing lengths, a short last window, evaluation and a second epoch."""
    saving = {"save_strategy": "steps", "save_steps": 2, "eval_strategy": "epoch"}
    make = maker(tmp_path, num_train_epochs=2, gradient_checkpointing=True, **saving)
    ours, stock = train_both(make, llama())
    assert ours.stepgraph.program.op_counts()["distributed_fused_adam"] == 1
    assert len(ours.stepgraph._built) == 1
    prompt = torch.tensor([[5, 6, 7]])
    assert_close(*(each.model.generate(prompt, max_new_tokens=4) for each in (ours, stock)))

    resumed = make(llama(), "resumed"), attach(make(llama(), "resumed"), check=False)
    for trainer, source in zip(resumed, ("ours", "stock"), strict=True):
        trainer.train(str(tmp_path / source / "checkpoint-2"))
        assert_close(trainer.model.state_dict(), stock.model.state_dict(), 1e-4)
    assert_same_run(*resumed)


@pytest.mark.slow
def test_a_subclass_with_a_loss_that_follows_the_step_count(tmp_path):
    class Annealed(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            outputs = model(**inputs, num_items_in_batch=num_items_in_batch)
            return outputs.loss + self.state.global_step / 10 * outputs.logits.square().mean()

    make = maker(tmp_path, Annealed, gradient_accumulation_steps=1, max_grad_norm=0, optim="sgd")
    ours, _ = train_both(make, llama(), check=False)
    assert len(ours.stepgraph._traces) == 2


@pytest.mark.slow
def test_seq2seq_with_label_smoothing(tmp_path):
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=32, dropout_rate=0, decoder_start_token_id=0, **sizes)
    data = [{"input_ids": tokens(), "labels": tokens(12, 16)} for _ in range(6)]

    def make(model, name):
        def collate(rows):
            batch = pad(rows)
            return batch | {"decoder_input_ids": model._shift_right(batch["labels"])}

        arguments = ARGUMENTS | {"label_smoothing_factor": 0.1}
        args = transformers.Seq2SeqTrainingArguments(str(tmp_path / name), **arguments)
        return transformers.Seq2SeqTrainer(model, args, collate, data)

    train_both(make, transformers.T5ForConditionalGeneration(config), check=False)


@pytest.mark.slow
def test_neftune_adds_the_stock_noise_with_one_program_for_all_lengths(tmp_path):
    class Compares(TrainerCallback):
        def on_step_end(self, *args, model, **kwargs):
            embedding, ids = model.get_input_embeddings(), torch.tensor([tokens()])
            torch.manual_seed(0)
            expected = neftune_post_forward_hook(embedding, None, embedding.weight[ids])
            torch.manual_seed(0)
            assert_close(embedding(ids), expected)

    make = maker(tmp_path, neftune_noise_alpha=5.0, keywords={"callbacks": [Compares()]})
    (ours := attach(make(llama(), "ours"))).train()
    assert len(ours.stepgraph._traces) == ours.stepgraph.program.op_counts()["uniform"] == 1
    assert not ours.model.get_input_embeddings()._forward_hooks


@pytest.mark.quick(0)
@pytest.mark.parametrize("precision", ["bf16", pytest.param("fp16", marks=pytest.mark.gpu)])
def test_mixed_precision(tmp_path, precision):
    arguments = {precision: True, "use_cpu": precision == "bf16", "learning_rate": 1e-3}
    make = maker(tmp_path, rows=8, eval_strategy="epoch", **arguments)
    ours, stock = train_both(make, llama(), tolerance=4e-3, check=False, backend="reference")
    assert ours.stepgraph.program.history[0].startswith(f"Amp('{precision}')")
    if precision == "fp16":
        assert ours.accelerator.scaler.state_dict() == stock.accelerator.scaler.state_dict()


@pytest.mark.gpu
def test_a_step_on_padded_batches_does_not_wait_for_the_one_before(tmp_path):
    class KeepsTheGpuBusy(TrainerCallback):
        busy, waited = None, ()

        def on_step_end(self, *args, **kwargs):
            self.waited += (self.busy and self.busy.query(),)
            torch.cuda._sleep(10**9)
            self.busy = torch.cuda.current_stream().record_event()

    rows = [{"input_ids": (ids := tokens(n, n + 1)), "labels": ids} for n in (40, 4)] * 6
    settings = {"gradient_accumulation_steps": 1, "logging_strategy": "no", "use_cpu": False}
    settings |= {"train_sampling_strategy": "sequential"}
    args = TrainingArguments(str(tmp_path), **ARGUMENTS | settings)
    trainer = Trainer(llama(), args, pad, rows, callbacks=[probe := KeepsTheGpuBusy()])
    attach(trainer, check=False).train()
    assert trainer.stepgraph.program.op_counts()["token_slots"]
    assert probe.waited[-3:] == (False,) * 3


@pytest.mark.gpu
def test_batches_of_changing_shapes_replay_graphs(tmp_path):
    data = [{"input_ids": (ids := tokens(3, 60)), "labels": ids} for _ in range(118)]
    settings = ON_A_GPU | {"per_device_train_batch_size": 4}

    def make(model, name):
        return Trainer(model, TrainingArguments(str(tmp_path / name), **settings), pad, data)

    assert_replays_follow_the_stock_trainer(make)


class OwnStep(Trainer):
    def training_step(self, *args, **kwargs):
        return super().training_step(*args, **kwargs)


class ReadsGradients(TrainerCallback):
    def on_pre_optimizer_step(self, *args, **kwargs):
        pass


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ({"optim": "adafactor"}, "Adafactor"),
        ({"auto_find_batch_size": True}, "auto_find_batch_size"),
        ({"kind": OwnStep}, "OwnStep's own training_step"),
        ({"keywords": {"callbacks": [ReadsGradients()]}}, "ReadsGradients.on_pre_optimizer_step"),
    ],
)
def test_what_cannot_work_is_refused_and_leaves_a_stock_trainer(tmp_path, given, named):
    trainer = maker(tmp_path, **given)(llama(), "refused")
    before = copy.copy(vars(trainer))
    with pytest.raises(sg.StepgraphError, match=named):
        attach(trainer)
    assert vars(trainer) == before


@pytest.mark.slow
def test_stepgraph_needs_none_of_these_libraries():
    code = (
        "import sys, stepgraph as sg, stepgraph.integrations; sg.TrainStep; "
        "assert not sys.modules.keys() & {'transformers', 'trl', 'lightning', 'accelerate'}"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
