"""TRL's trainers, attached and stock, agree in their losses, metrics and weights."""

import peft
import pytest
import tokenizers
import transformers

import stepgraph as sg
from stepgraph.integrations.transformers import attach
from tests.support.trainers import ARGUMENTS, VOCABULARY, llama, tokens, train_both

trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")


def tokenizer():
    words = {str(n): n for n in range(VOCABULARY)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "3"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="0", eos_token="1", bos_token="2"
    )


def texts(*columns, rows=6):
    def text():
        return "".join(f" {n} " for n in tokens(2, 6))

    return datasets.Dataset.from_list([{name: text() for name in columns} for _ in range(rows)])


def lora():
    return peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"], task_type="CAUSAL_LM")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "adapter"),
    [
        ({"completion_only_loss": True, "eval_strategy": "epoch"}, True),
        ({"packing": True, "max_length": 16}, False),
        pytest.param(
            {"padding_free": True, "max_length": None, "loss_type": "dft"},
            True,
            marks=pytest.mark.slow,
        ),
        pytest.param({"label_smoothing_factor": 0.1}, False, marks=pytest.mark.slow),
    ],
    ids=["completions", "packed", "padding-free", "smoothed"],
)
def test_sft(tmp_path, arguments, adapter):
    data = texts("prompt", "completion")

    def make(model, name):
        transformers.set_seed(0)
        args = trl.SFTConfig(str(tmp_path / name), **ARGUMENTS | arguments)
        return trl.SFTTrainer(
            model, args, None, data, data, tokenizer(), peft_config=lora() if adapter else None
        )

    ours, _ = train_both(make, llama())
    assert "mean_token_accuracy" in ours.state.log_history[0]
    assert len(ours.stepgraph._built) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "adapter", [True, pytest.param(False, marks=pytest.mark.slow)], ids=["lora", "reference-model"]
)
def test_dpo(tmp_path, adapter):
    data, reference = texts("prompt", "chosen", "rejected"), llama().state_dict()

    def make(model, name):
        transformers.set_seed(0)
        args = trl.DPOConfig(str(tmp_path / name), **ARGUMENTS, use_weighting=not adapter)
        (frozen := llama()).load_state_dict(reference)
        more = {"peft_config": lora()} if adapter else {"ref_model": frozen}
        return trl.DPOTrainer(
            model, args=args, train_dataset=data, processing_class=tokenizer(), **more
        )

    ours, _ = train_both(make, llama())
    assert "rewards/margins" in ours.state.log_history[0]
    assert len(ours.stepgraph._traces) == 1


def test_a_loss_whose_sizes_depend_on_data_is_refused(tmp_path):
    args = trl.DPOConfig(str(tmp_path), **ARGUMENTS, loss_type=["sigmoid", "sft"])
    data = texts("prompt", "chosen", "rejected")
    trainer = trl.DPOTrainer(
        llama(), llama(), args, train_dataset=data, processing_class=tokenizer()
    )
    with pytest.raises(sg.StepgraphError, match="loss_type='sft'"):
        attach(trainer)
