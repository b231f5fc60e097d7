"""Which kernels serve a call of attention on a GPU. `benchmarks/attention.py` has the reasons.

The choice follows from the call alone, and never from a timing, so that every run makes the same.
The backwards of cuDNN and of flash attention add with atomics, and so are no candidates.
"""

from __future__ import annotations

import importlib.util
from typing import Any

import torch
from torch import Tensor

from stepgraph._ops.kernels import HOPPER_KERNEL, TRITON_KERNEL, gpu_properties, without_hopper

from . import fused_attention, packed_attention
from .call import MOST_MASK_TERMS, Call, unsupported_heads
from .cuda import attend
from .launch import MUCH_SHARED_MEMORY

CUDNN_FORWARD = "cuDNN forward with Triton backward"
_SHORTEST_FOR_CUDNN = 512


def _unsupported(call: Call) -> str:
    if call.mask is not None and call.mask.dtype != torch.bool:
        return "the mask is not boolean"
    if call.labels is not None and call.labels.shape[:2].numel() > MOST_MASK_TERMS:
        return f"the mask has more than {MOST_MASK_TERMS} terms"
    return unsupported_heads(call.parts(), call.dropout_p, call.scale)


def _unsupported_on_hopper(**arguments: Any) -> str:
    call = Call.of(**arguments)
    if call.softcap and call.bias is not None and call.bias.requires_grad:
        return "a trained bias follows a soft cap"
    return _unsupported(call) or without_hopper()


def _unsupported_by_triton(**arguments: Any) -> str:
    call, gpu = Call.of(**arguments), gpu_properties()
    if gpu.major < 8 or not importlib.util.find_spec("triton"):
        return "the Triton kernel needs Triton, and an Ampere GPU or a later one"
    wide = max(x.shape[-1] for x in call.parts()) > 128
    room = gpu.shared_memory_per_block_optin
    if wide and room < MUCH_SHARED_MEMORY:
        return "this GPU has too little shared memory for heads wider than 128"
    return _unsupported(call)


def _unsupported_by_cudnn(**arguments: Any) -> str:
    call = Call.of(**arguments)
    if reason := _unsupported_by_triton(**arguments):
        return reason
    if call.is_masked or call.changes_scores or call.dropout_p:
        return "cuDNN shares neither our masks nor our dropout"
    query, key, value = (x.shape for x in call.parts())
    if not all(isinstance(size, int) for size in (*query, *key)):
        return "cuDNN compiles anew for each size"
    fits = query[2] == key[2] > 1 and query[3] == value[3] and query[3] in (64, 128)
    return "" if fits and torch.backends.cudnn.is_available() else "cuDNN lacks this shape"


def _cudnn_is_slower(**arguments: Any) -> str:
    if gpu_properties().major not in (9, 10):
        return "cuDNN has no faster instructions than Triton on this GPU"
    is_short = Call.of(**arguments).parts()[0].shape[2] < _SHORTEST_FOR_CUDNN
    return "the rows are too short to pay for converting cuDNN's statistics" if is_short else ""


def _register(name: str, kernels: str, **reasons: Any) -> None:
    def run(**arguments: Any) -> Tensor:
        return attend(Call.of(**arguments), kernels)

    for op in fused_attention, packed_attention:
        op.implementation(name, **reasons)(run)


_register(HOPPER_KERNEL, "hopper", unsupported=_unsupported_on_hopper)
_register(CUDNN_FORWARD, "cudnn", unsupported=_unsupported_by_cudnn, slower=_cudnn_is_slower)
_register(TRITON_KERNEL, "triton", unsupported=_unsupported_by_triton)
