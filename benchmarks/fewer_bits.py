"""The peers' forms of fewer bits: torchao's float8, and a base that bitsandbytes holds in NF4."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from .workloads import Workload

_KEPT_BLOCKS = 6  # whose activations fill the rest of llama-8b-qlora's 12 GiB


def for_peer(workload: Workload, model: Any) -> nn.Module:
    """A quantized base fits its memory only if most blocks are computed twice."""
    if workload.nf4_within:
        model.gradient_checkpointing_enable({"use_reentrant": False, "preserve_rng_state": False})
        for block in model.get_base_model().model.layers[-_KEPT_BLOCKS:]:
            block.gradient_checkpointing = False
        return with_bitsandbytes(model)
    return _with_torchao(model) if workload.precision == "fp8" else model


def for_reference(workload: Workload, model: nn.Module) -> nn.Module:
    """Gives `model` the weights that a quantized base stands for, and returns it in the workload's
    precision."""
    if workload.nf4_within:
        from bitsandbytes.functional import dequantize_4bit, quantize_4bit

        for weight in (layer.base_layer.weight.data for layer in _adapted(model)):
            weight.copy_(dequantize_4bit(*quantize_4bit(weight, blocksize=64, quant_type="nf4")))
    return _with_torchao(model, narrow_too=True) if workload.precision == "fp8" else model


def _with_torchao(decoder: nn.Module, narrow_too: bool = False) -> nn.Module:
    """A copy that shares the parameters. torchao is faster if it leaves the narrow layers."""
    from torchao.float8 import _auto_filter_for_recipe, convert_to_float8_training

    pays = _auto_filter_for_recipe("tensorwise", filter_fqns=[])
    return convert_to_float8_training(
        copy.deepcopy(decoder, {id(parameter): parameter for parameter in decoder.parameters()}),
        module_filter_fn=lambda x, name: name != "lm_head" and (narrow_too or pays(x, name)),
    )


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
