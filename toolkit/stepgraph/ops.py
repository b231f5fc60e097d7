"""stepgraph's own ops, for passes to emit and to match. All others are `torch.ops.aten`'s."""

# ruff: noqa: F401

from stepgraph._ir.builtin import any_nonfinite, cast, global_norm, grad
from stepgraph._mixtures.buffers import regroup_buffers
from stepgraph._mixtures.regions import expert_ops, on_expert_ranks
from stepgraph._mixtures.regroup import regroup
from stepgraph._mixtures.values import form_of, operands_of
from stepgraph._ops.attention import fused_attention, packed_attention
from stepgraph._ops.attention.call import FORBIDDING, MOST_MASK_TERMS, unsupported_heads
from stepgraph._ops.batch_norm import fused_batch_norm, pool_fits_kernel
from stepgraph._ops.cross_entropy import linear_cross_entropy, linear_token_losses, reduce_losses
from stepgraph._ops.custom_gradient import custom_gradient
from stepgraph._ops.dropout import dropout_mask
from stepgraph._ops.experts import expert_linear, expert_mlp, grouped_matmul, sum_choices
from stepgraph._ops.experts.parallel import gather_tokens, own_choices, own_experts, reduce_tokens
from stepgraph._ops.float8 import MULTIPLE as FLOAT8_MULTIPLE
from stepgraph._ops.float8 import float8_linear
from stepgraph._ops.group_norm import fused_group_norm
from stepgraph._ops.linear import (
    ACTIVATIONS,
    MOST_PARTS,
    adapted_linear,
    bias_activation,
    named_activation,
    split_linear,
)
from stepgraph._ops.mlp import gated_mlp, mlp
from stepgraph._ops.mlp.gate import gated_activation
from stepgraph._ops.moe import moe_combine, moe_dispatch, moe_route
from stepgraph._ops.moe.expert_parallel import return_tokens, send_tokens
from stepgraph._ops.moe.fused_moe import (
    fused_moe_combine,
    fused_moe_dispatch,
    fused_moe_route,
    fused_moe_route_dispatch,
)
from stepgraph._ops.norm import add_norm, modulated_norm
from stepgraph._ops.optim.flat import (
    as_bucket,
    flat_accumulate,
    flat_clear,
    flat_norm,
    member,
    pack,
    reduce_scatter,
)
from stepgraph._ops.optim.formula import flat_update
from stepgraph._ops.optim.fused import FUSED
from stepgraph._ops.optim.gradients import (
    accumulate,
    all_reduce,
    clip_factor,
    next_loss_scale,
    scale,
    zero_if_weightless,
)
from stepgraph._ops.optim.rules import Group, Rule, Settings, adam, lamb, sgd
from stepgraph._ops.optim.shards import state_of
from stepgraph._ops.optim.small_state import STATE_WIDTHS, state_encodings
from stepgraph._ops.orthogonalize import orthogonalize
from stepgraph._ops.padding import every_token, pack_tokens, token_slots, unpack_tokens
from stepgraph._ops.padding.seen_keys import seen_keys
from stepgraph._ops.parallel.statistics import sum_over_ranks
from stepgraph._ops.parallel.tensor_parallel import (
    enter_region,
    join_parts,
    leave_region,
    sharded_attention,
    sharded_dropout,
    take_part,
)
from stepgraph._ops.parallel.vocabulary import sharded_cross_entropy, sharded_embedding
from stepgraph._ops.precision import safe_limit, saturating_cast
from stepgraph._ops.quantized import dequantize_rows
from stepgraph._ops.recompute import after, backward_reached, replay_dropout
from stepgraph._ops.rotary import norm_rotary, rotary
from stepgraph._ops.steps import step_name
