"""Fine-tune the pretrained SmolLM2 with LoRA through TRL. One line differs from the stock script.

python samples/finetune_smollm2.py            writes the adapter to out/smollm2
python samples/finetune_smollm2.py --compare  also runs the stock trainer, and compares the losses
"""

from __future__ import annotations

import argparse
import inspect
import math
import statistics
import sys
import textwrap

import torch
from datasets import Dataset
from peft import LoraConfig, PeftModel
from transformers import AutoModelForCausalLM, set_seed
from trl import SFTConfig, SFTTrainer

from stepgraph.integrations.transformers import attach

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ON_GPU = torch.cuda.is_available()
TOLERANCE = 0.03 if ON_GPU else 0.001  # of a step's loss; the GPU trains in bf16


def questions() -> Dataset:
    """What the functions of a few modules do, in the words of their docstrings."""
    rows = [
        {
            "prompt": [{"role": "user", "content": f"What does {module.__name__}.{name} do?"}],
            "completion": [{"role": "assistant", "content": text.split("\n\n")[0]}],
        }
        for module in (math, statistics, textwrap, inspect)
        for name, function in inspect.getmembers(module, inspect.isroutine)
        if not name.startswith("_") and (text := inspect.getdoc(function))
    ]
    return Dataset.from_list(rows)


def train(options: argparse.Namespace, *, stock: bool) -> SFTTrainer:
    set_seed(0)
    config = SFTConfig(
        options.out,
        max_steps=options.steps,
        per_device_train_batch_size=options.batch_size,
        learning_rate=5e-4,
        bf16=ON_GPU,
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
    )
    trainer = SFTTrainer(
        AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32),
        config,
        train_dataset=questions(),
        peft_config=LoraConfig(r=8, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"),
    )
    if not stock:
        attach(trainer)  # the one line
    trainer.train()
    return trainer


def losses(trainer: SFTTrainer) -> list[float]:
    return [line["loss"] for line in trainer.state.log_history if "loss" in line]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--out", default="out/smollm2")
    parser.add_argument("--compare", action="store_true")
    options = parser.parse_args()

    trainer = train(options, stock=False)
    trainer.save_model()
    base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    loaded = PeftModel.from_pretrained(base, options.out)
    torch.testing.assert_close(loaded.state_dict(), trainer.model.state_dict(), check_device=False)
    print(f"peft loads the trained adapter from {options.out}")
    if not options.compare:
        return 0
    pairs = zip(losses(trainer), losses(train(options, stock=True)), strict=True)
    worst = max(abs(ours / theirs - 1) for ours, theirs in pairs)
    print(f"{'OK' if worst <= TOLERANCE else 'FAILED'}: the losses differ by at most {worst:.1e}")
    return int(worst > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
