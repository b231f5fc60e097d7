"""Run by torchrun: each trainer on two ranks, beside the stock one under DDP."""

import sys
from pathlib import Path

import torch
import transformers
import trl

from stepgraph.integrations.lightning import StepgraphStrategy
from tests.integrations.test_lightning import fit
from tests.integrations.test_trl import texts, tokenizer
from tests.support.loops import assert_close
from tests.support.trainers import ARGUMENTS, llama, train_both

torch.manual_seed(0)
data = texts("prompt", "completion", rows=13)


def make(model, name):
    transformers.set_seed(0)
    changes = {"logging_steps": 2, "save_strategy": "epoch", "ddp_backend": "gloo"}
    args = trl.SFTConfig(str(Path(sys.argv[1], name)), **ARGUMENTS | changes)
    return trl.SFTTrainer(model, args, None, data, data, tokenizer())


ours, _ = train_both(make, llama(), check=False)
assert ours.stepgraph.executor.data_size == 2

settings = {"devices": 2, "accumulate_grad_batches": 2, "gradient_clip_val": 0.3}
assert_close(fit(StepgraphStrategy(check=False), **settings)[1], fit("ddp", **settings)[1])
