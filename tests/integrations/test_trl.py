"""TRL's trainers, attached and stock, agree in their losses, metrics and weights."""

import peft
import pytest
import tokenizers
import transformers

from tests.support.trainers import (
    ARGUMENTS,
    ON_A_GPU,
    VOCABULARY,
    assert_replays_follow_the_stock_trainer,
    llama,
    tokens,
    train_both,
)

trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")


def tokenizer():
    words = {str(n): n for n in range(VOCABULARY)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "3"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="0", eos_token="1", bos_token="2"
    )


def texts(*columns, rows=6, longest=6):
    def text():
        return "".join(f" {n} " for n in tokens(2, longest))

    return datasets.Dataset.from_list([{name: text() for name in columns} for _ in range(rows)])


def lora():
    return peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"], task_type="CAUSAL_LM")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "adapter"),
    [
        ({"completion_only_loss": True, "eval_strategy": "epoch"}, True),
        ({"packing": True, "max_length": 16}, False),
        ({"padding_free": True, "max_length": None, "loss_type": "dft"}, True),
        ({"label_smoothing_factor": 0.1}, False),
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
def test_a_mixture_of_experts_with_its_balance_loss(tmp_path):
    data = texts("prompt", "completion")
    settings = llama().config.to_diff_dict() | {"num_local_experts": 4, "router_aux_loss_coef": 0.3}
    del settings["model_type"]

    def make(model, name):
        args = trl.SFTConfig(str(tmp_path / name), **ARGUMENTS)
        return trl.SFTTrainer(model, args, None, data, data, tokenizer())

    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(**settings))
    ours, _ = train_both(make, model, check=False)
    assert "aux_loss" in ours.state.log_history[0]
    assert "expert_mlp" in ours.stepgraph.program.op_counts()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "adapter"),
    [({"loss_type": ["sigmoid", "sft"]}, True), ({"use_weighting": True}, False)],
    ids=["lora", "reference-model"],
)
def test_dpo(tmp_path, arguments, adapter):
    data, reference = texts("prompt", "chosen", "rejected"), llama().state_dict()

    def make(model, name):
        transformers.set_seed(0)
        args = trl.DPOConfig(str(tmp_path / name), **ARGUMENTS | arguments)
        (frozen := llama()).load_state_dict(reference)
        more = {"peft_config": lora()} if adapter else {"ref_model": frozen}
        return trl.DPOTrainer(
            model, args=args, train_dataset=data, processing_class=tokenizer(), **more
        )

    ours, _ = train_both(make, llama())
    assert "rewards/margins" in ours.state.log_history[0]
    assert len(ours.stepgraph._traces) == 1


@pytest.mark.gpu
@pytest.mark.quick(2)
@pytest.mark.parametrize(
    ("kind", "arguments", "adapter"),
    [
        ("SFT", {"completion_only_loss": True}, True),
        ("DPO", {}, True),
        ("SFT", {"padding_free": True, "max_length": None}, False),
    ],
    ids=["completions", "dpo", "padding-free"],
)
def test_batches_of_changing_shapes_replay_graphs(tmp_path, kind, arguments, adapter):
    answers = ["completion"] if kind == "SFT" else ["chosen", "rejected"]
    data = texts("prompt", *answers, rows=80, longest=30)

    def make(model, name):
        transformers.set_seed(0)
        args = getattr(trl, f"{kind}Config")(str(tmp_path / name), **ON_A_GPU | arguments)
        more = {"processing_class": tokenizer(), "peft_config": lora() if adapter else None}
        return getattr(trl, f"{kind}Trainer")(model, args=args, train_dataset=data, **more)

    assert_replays_follow_the_stock_trainer(make)
