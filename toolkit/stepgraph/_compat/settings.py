"""The settings by which torch chooses, while an op is traced, what that op comes to."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import attention
from torch.utils import deterministic

_ATTENTION_KERNELS = ("flash", "mem_efficient", "cudnn", "math")


def tracing_settings() -> list[Any]:
    backends: Any = torch.backends
    cuda, cudnn, mkldnn = backends.cuda, backends.cudnn, backends.mkldnn
    precisions = cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn
    return [
        torch.__version__,
        torch.get_default_dtype(),
        torch.get_deterministic_debug_mode(),
        deterministic.fill_uninitialized_memory,  # type: ignore[attr-defined]
        [getattr(cuda, f"{kind}_sdp_enabled")() for kind in _ATTENTION_KERNELS],  # the CPU's too
        torch._C._get_sdp_priority_order(),
        attention.current_flash_attention_impl(),
        cuda.fp16_bf16_reduction_math_sdp_allowed(),
        cuda.matmul.allow_fp16_accumulation,
        [part.fp32_precision for part in precisions],
        (cudnn.enabled, cudnn.deterministic, cudnn.benchmark, mkldnn.enabled, mkldnn.deterministic),
    ]
