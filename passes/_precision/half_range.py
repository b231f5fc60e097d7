"""Finds, for Amp, where half precision would turn a model's constant into inf or into zero.

A mask of -1e9 would make a fully masked row NaN, and an epsilon of 1e-12 would guard nothing.
"""

from __future__ import annotations

import math

import torch
from torch.fx import Node

from stepgraph.ir import (
    Body,
    OpOverload,
    TensorType,
    arguments,
    info,
    is_computation,
    is_float,
    is_float8,
    number_operands,
    reachable,
    short_name,
    tensor_type,
    value_type,
)
from stepgraph.ops import safe_limit

from .autocast_rules import HALF, NORMS, names

# A huge literal shows in the result of these ops, which it does not in those of clamp or div.
_SPREADING = names("""
    add constant_pad_nd fill full full_like index_fill masked_fill mul new_full pad rsub
    scalar_tensor scatter sub threshold where
""")
# What these make of a huge value is an ordinary activation.
_ABSORBING = HALF | NORMS | names("cos exp sigmoid sin softmax tanh")


def ops_needing_fp32(body: Body, half: torch.dtype) -> set[Node]:
    """The ops that use a constant beyond the range of `half`, or a value that may contain one."""
    limit, smallest = safe_limit(half), torch.finfo(half).smallest_normal * torch.finfo(half).eps
    found: set[Node] = set()
    # Values that pull their readers into fp32: those with huge elements, and scalars made with a
    # tiny constant, since a scalar takes the dtype of the tensor that it meets.
    huge: set[Node] = set()
    scalars: set[Node] = set()
    for node in (n for n in body.graph.nodes if _is_wider(n, half)):
        name, inputs = short_name(node.target), set(node.all_input_nodes) - {attention_mask(node)}
        sizes = [abs(x) for x in _constants(body, node) if x and math.isfinite(x)]
        if inputs & huge or inputs & scalars or any(not smallest <= x <= limit for x in sizes):
            found.add(node)
            if is_float(node) and not tensor_type(node).shape:
                scalars.add(node)
        shows = max(sizes, default=0) > limit and (node.op == "placeholder" or name in _SPREADING)
        if shows or (inputs & huge and name not in _ABSORBING):
            huge.add(node)
    return set(filter(is_computation, found))


def attention_mask(node: Node) -> Node | None:
    """The input that a half-precision op adds to attention scores. It is clamped as it is cast."""
    if not is_computation(node):
        return None
    given = arguments(node)
    mask = given.get("attn_mask", given.get("mask"))
    if short_name(node.target) == "baddbmm":
        scores = reachable(node.users, lambda n: () if short_name(n.target) in HALF else n.users)
        mask = given["self"] if any(short_name(n.target) == "softmax" for n in scores) else None
    return mask if is_float(mask) else None


def _is_wider(node: Node, half: torch.dtype) -> bool:
    """Whether the model computes this in floats that are not `half` already."""
    found = value_type(node)
    return any(
        isinstance(part, TensorType) and part.dtype.is_floating_point and part.dtype != half
        for part in (found if isinstance(found, tuple) else (found,))
    )


def _constants(body: Body, node: Node) -> list[float]:
    """The numbers that an op computes with, as opposed to its sizes and indices.

    For a constant, a buffer or a frozen parameter, the largest finite magnitude in it.
    """
    if isinstance(node.target, OpOverload):
        return number_operands(node)
    variable = body.variables.get(info(node).name) if node.op == "placeholder" else None
    value = body.initial_value(variable.name) if variable and not variable.trainable else None
    if value is None or not value.numel():
        return []
    value = value.float() if is_float8(value.dtype) else value
    return [float(value.nan_to_num(0, 0, 0).abs().max())]
