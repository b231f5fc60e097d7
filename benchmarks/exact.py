"""A decoder's loss and gradients from eager PyTorch in fp32, in little more memory than a step."""

from __future__ import annotations

from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint
from transformers.integrations import sdpa_attention

from .agreement import Sample
from .peers import Trainer
from .workloads import Batch, Workload


def exact_sample(workload: Workload, model: nn.Module, batch: Batch) -> Sample:
    """It leaves the model in fp32. Products round to TF32, which has three more bits than bf16."""

    def loss(**whole: Tensor) -> Any:
        """Row by row, so that only one row's logits are held."""
        counts = (whole["labels"][:, 1:] != -100).sum(1)
        rows = ({name: x[i : i + 1] for name, x in whole.items()} for i in range(len(counts)))
        losses = [checkpoint(workload.loss, model, **row, use_reentrant=False) for row in rows]
        return (torch.stack(losses) * counts).sum() / counts.sum()

    _widen(model)
    torch.set_float32_matmul_precision("high")
    # In fp32, torch would keep the whole matrix of scores for grouped heads.
    with mock.patch.object(sdpa_attention, "use_gqa_in_sdpa", return_value=False):
        return Trainer(replace(workload, precision="fp32"), model, loss).sample(batch)


class _Float(nn.Module):
    def forward(self, weight: Tensor) -> Tensor:
        return weight.float()


def _widen(model: nn.Module) -> None:
    """A frozen weight is widened only while it is used."""
    for module in list(model.modules()):
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter.requires_grad:
                parameter.data = parameter.data.float()
            else:
                parametrize.register_parametrization(module, name, _Float(), unsafe=True)
