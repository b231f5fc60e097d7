"""Run by torchrun: each trainer on two ranks, beside the stock one under DDP."""

import sys
from pathlib import Path

import torch
import transformers
import trl
from torch import nn

from stepgraph.integrations.lightning import StepgraphStrategy
from tests.integrations.test_lightning import Classifier, fit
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


class Normed(Classifier):
    def __init__(self):
        super().__init__()
        self.net.first = nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8))


class Whole(Normed):
    """Each rank takes both ranks' rows. Stock DDP has no SyncBatchNorm on a CPU."""

    def training_step(self, batch, batch_idx):
        return super().training_step([self.all_gather(x).flatten(0, 1) for x in batch], batch_idx)


settings = {"devices": 2, "accumulate_grad_batches": 2, "gradient_clip_val": 0.3}
ours, stock = (fit(s, Normed, **settings) for s in (StepgraphStrategy(check=False), "ddp"))
assert_close(ours[1], stock[1])

synced, _ = fit(StepgraphStrategy(check=False), Normed, sync_batchnorm=True, **settings)
assert_close(synced.model.state_dict(), fit("ddp", Whole, **settings)[1][1])
assert not isinstance(synced.model.net.first[1], nn.SyncBatchNorm)
