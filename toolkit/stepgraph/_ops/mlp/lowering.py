"""The MLPs' kernels in a lowered graph."""

from __future__ import annotations

import torch

from stepgraph._lowering.memory.kernels import optional_results

from . import hopper as hopper  # it defines the kernel's op

optional_results(torch.ops.stepgraph.linear_activation.default, {1: "keeps"})
