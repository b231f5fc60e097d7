"""The peers' forms of fewer bits: torchao's float8, and a base that bitsandbytes holds in NF4."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn


def with_torchao(decoder: nn.Module) -> nn.Module:
    """A copy that shares the parameters. As torchao advises, narrow layers and the head stay."""
    from torchao.float8 import _auto_filter_for_recipe, convert_to_float8_training

    shared = copy.deepcopy(
        decoder, {id(parameter): parameter for parameter in decoder.parameters()}
    )
    chooses = _auto_filter_for_recipe("tensorwise", filter_fqns=["lm_head"])
    return convert_to_float8_training(shared, module_filter_fn=chooses)


def _adapted(model: nn.Module) -> Iterator[Any]:
    """peft's layers."""
    return (module for module in list(model.modules()) if hasattr(module, "base_layer"))


def with_bitsandbytes(model: nn.Module) -> nn.Module:
    """The base of each layer that has an adapter becomes a Linear4bit."""
    import bitsandbytes

    for layer in _adapted(model):
        base = layer.base_layer
        options = {
            "compute_dtype": torch.bfloat16,
            "compress_statistics": False,
            "quant_type": "nf4",
        }
        narrow = bitsandbytes.nn.Linear4bit(
            base.in_features, base.out_features, base.bias is not None, device="meta", **options
        )
        narrow.weight = bitsandbytes.nn.Params4bit(
            base.weight.data, compress_statistics=False, quant_type="nf4", module=narrow
        )
        narrow.bias = base.bias
        layer.base_layer = narrow.to(base.weight.device)
    return model


def round_to_nf4(model: nn.Module) -> None:
    """Those weights keep their dtype, and take the values that bitsandbytes would give them."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    for weight in (layer.base_layer.weight.data for layer in _adapted(model)):
        weight.copy_(dequantize_4bit(*quantize_4bit(weight, blocksize=64, quant_type="nf4")))
