"""The gradient of a large embedding, in a lowered graph."""

from __future__ import annotations

import functools
import typing

import torch
from torch.fx import Node

from stepgraph._ir.nodes import info, operand
from stepgraph._lowering.graph import LoweredGraph
from stepgraph._lowering.passes.peepholes import without_padding
from stepgraph._lowering.registry import LoweredPass, lowered_pass
from stepgraph._lowering.values import base, byte_text, sole_source, strided_type

from .flat import pack

aten = torch.ops.aten
FEWEST_ELEMENTS = 2**26  # of a table, for the saving to outweigh the launches


@lowered_pass
class KeepTableGradientsHalf(LoweredPass):
    """Where the update reads the layers' gradients in bf16, give it a large embedding's in bf16.

    The rows of one token are still summed in fp32, and rounded once. A tied table's are added to
    the head's gradient in place, whose copy in fp32 would cost 10 more bytes for each element.
    """

    after = ("ScatterIntoSums",)

    def rewrite(self, graph: LoweredGraph) -> str:
        packed = [gradient for call in graph.calls(pack) for gradient in call.all_input_nodes]
        tables = [
            table
            for table in packed
            if table.target in (aten.index_put.default, aten.embedding_dense_backward.default)
            and _is_large_and_only_packed(table)
        ]
        in_bf16 = any(strided_type(gradient).dtype == torch.bfloat16 for gradient in packed)
        halved = [
            table for table in tables if _tied(graph, table) or (in_bf16 and _own(graph, table))
        ]
        nbytes = sum(map(graph.nbytes, halved)) // 2
        return f"embeddings' gradients of {byte_text(nbytes)} stay in bf16" if halved else ""


def _is_large_and_only_packed(table: Node) -> bool:
    found = strided_type(table)
    is_large = len(found.shape) == 2 and found.numel() >= FEWEST_ELEMENTS
    is_free = found.dtype == torch.float32 and not info(table).full_precision
    return is_large and is_free and len(table.users) == 1


def _tied(graph: LoweredGraph, table: Node) -> bool:
    if table.target is not aten.index_put.default or table.args[3:] != (True,):
        return False
    wide, indices = operand(table), typing.cast(list[Node], table.args[1])
    if wide.target is not aten._to_copy.default or not len(wide.users) == len(indices) == 1:
        return False
    half, (tokens,), rows = operand(wide), indices, operand(table, 2)
    is_own = sole_source(half) and base(half).op == "call_function"
    fits = strided_type(rows).shape == (*strided_type(tokens).shape, strided_type(half).shape[1])
    dtypes = strided_type(half).dtype, strided_type(tokens).dtype
    if is_own and fits and dtypes == (torch.bfloat16, torch.int64):
        is_same = strided_type(base(half)) == strided_type(half)  # as after two transpositions
        _add_rows(graph, table, base(half) if is_same else half, tokens, rows)
    return not table.users


def _own(graph: LoweredGraph, table: Node) -> bool:
    if table.target is not aten.embedding_dense_backward.default or table.args[4]:
        return False
    rows, shape = without_padding(graph, table, table), list(strided_type(table).shape)
    zeros = graph.emit(table, aten.new_zeros.default, rows, shape, dtype=torch.bfloat16)
    _add_rows(graph, table, zeros, operand(table, 1), rows)
    return True


def _add_rows(graph: LoweredGraph, table: Node, half: Node, tokens: Node, rows: Node) -> None:
    """Replaces `table` by `half`, with the `rows` added at the `tokens`."""
    emit, found = functools.partial(graph.emit, table), strided_type(half)
    tokens = emit(aten.reshape.default, tokens, [-1])
    rows = emit(aten.reshape.default, rows, [-1, found.shape[1]])
    places = emit(aten.arange.default, strided_type(tokens).shape[0], device=found.device)
    # One of each token's places, no matter which, collects its rows.
    chosen = emit(aten.new_zeros.default, places, [found.shape[0]])
    chosen = emit(aten.index_put.default, chosen, [tokens], places)
    chosen = emit(aten.index.Tensor, chosen, [tokens])
    sums = emit(aten._to_copy.default, emit(aten.index.Tensor, half, [tokens]), dtype=torch.float32)
    sums = emit(aten.index_put.default, sums, [chosen], rows, True)
    sums = emit(aten._to_copy.default, emit(aten.index.Tensor, sums, [chosen]), dtype=found.dtype)
    emit(aten.index_put_.default, half, [tokens], sums)
    table.replace_all_uses_with(half)
