"""What a pass needs to read and rewrite a program. docs/guides/writing-a-pass.md describes it.

The built-in passes import nothing else of the representation.
"""

# ruff: noqa: F401, I001

# Passes
from stepgraph._ir.errors import StepgraphError, listing, suggest
from stepgraph._rewrite.draft import Draft
from stepgraph._rewrite.passes import Pass
from stepgraph._rewrite.patterns import Pattern, uncast
from stepgraph._rewrite.rules import Outcome

# What a node of ATen's calls
from stepgraph._compat.overloads import OpOverload, OpOverloadPacket

# A program's data
from stepgraph._ir.body import SEED, SKIP, WEIGHT, Body, Budget, Phase, Table, in_update, table_of
from ._ir.parallel.mesh import DATA, EXPERT, NODE, TENSOR, data_axis
from ._ir.parallel.placement import FlatShard, OnRank, Partial, Placements, Shard
from ._ir.state.quantization import SCALE_DTYPES, Quantization
from ._ir.state.variables import (
    GRAD_NORM,
    LEARNING_RATE,
    LOSS_SCALE,
    SKIPPED,
    OWN_COUNTS,
    UPDATE_COUNT,
    FlatBuffer,
    Kind,
    Variable,
    gradient_name,
    round_up,
)

# Types and sizes
from stepgraph._ir.counted_sizes import FlagCounter, bucketed
from stepgraph._ir.inference import Inference
from stepgraph._ir.sizes import Dim, Size, evaluate
from stepgraph._ir.types import HALF_DTYPES, TensorType, at_least_fp32, dtype_name, is_float8

# Nodes
from stepgraph._ir.nodes import (
    Info,
    Role,
    absorbing,
    annotate,
    describe,
    grad_parts,
    info,
    is_bind,
    is_computation,
    is_float,
    is_item,
    is_precision_cast,
    is_view,
    item_index,
    items,
    literals,
    number_operands,
    operand,
    passes_gradients,
    tensor_type,
    value_type,
)
from stepgraph._ir.ordering import ancestors, descendants, inputs_first, reachable

# The ops that nodes call
from ._ir.parallel.sharding import ShardingRule
from stepgraph._ir.op import (
    OPS,
    Op,
    arguments,
    dropout_argument,
    familiar_name,
    is_foreign,
    is_random,
    is_repeatable,
    op_name,
    set_argument,
    short_name,
)

# Computing a node's value while the pass runs
from stepgraph._ir.context import Context
from stepgraph._ir.evaluation import call, call_op
