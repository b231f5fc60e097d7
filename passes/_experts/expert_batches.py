"""Turns the same op in every expert of a layer into one op with a leading dimension of experts.

Linear layers and pointwise ops are batched. Any other op stays in each expert, between slices of
the batch before it and a stack for the batch after it. So a dropout keeps its own mask.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from stepgraph.ir import (
    Draft,
    arguments,
    info,
    inputs_first,
    is_item,
    is_random,
    item_index,
    op_name,
    operand,
    reachable,
    tensor_type,
    value_type,
)
from stepgraph.ops import ACTIVATIONS, cast, moe_dispatch, return_tokens, send_tokens
from stepgraph.passes._fusion.dense_layers import Dense

aten = torch.ops.aten
Peers = tuple[Node, ...]  # the nodes at one place in each expert


def batch_experts(draft: Draft, combine: Node) -> int:
    """Batch the experts whose answers `combine` reads. Returns how many matmuls that gives."""
    stack, rows = operand(combine), operand(combine, 2)
    stack = operand(stack) if stack.target is return_tokens else stack
    if stack.target is not aten.stack.default or arguments(stack)["dim"] != 0:
        return 0
    buffers = [user for user in rows.users if user.target is moe_dispatch]
    buffers += [user for buffer in buffers for user in buffer.users if user.target is send_tokens]
    inputs = [item for buffer in buffers for cut in buffer.users for item in cut.users]
    batcher = _Batcher(draft, stack, [item for item in inputs if is_item(item)])
    if batch := batcher.batch(tuple(arguments(stack)["tensors"])):
        draft.replace(stack, batch)
    return batcher.matmuls


class _Batcher:
    def __init__(self, draft: Draft, stack: Node, inputs: Sequence[Node]) -> None:
        self._draft, self.matmuls = draft, 0
        self._batches: dict[Peers, Node | None] = {}
        self._readers: dict[Node, set[int]] = {}  # whose tokens each value is computed from
        for item in inputs:
            for node in reachable([item], lambda n: [u for u in n.users if u is not stack]):
                self._readers.setdefault(node, set()).add(item_index(item))
        # Replacing a value by a slice of its batch changes the graph, but not who is whose peer.
        self._operands = {node: operands_of(node) for node in self._readers}
        # Peers must lie equally deep, or two batches could each need the other.
        self._depths: dict[Node, int] = {}
        for node in inputs_first(self._readers, lambda n: self._operands.get(n, ())):
            below = (self._depths[n] for n in self._operands.get(node, ()) if n in self._readers)
            self._depths[node] = 1 + max(below, default=0)

    def batch(self, answers: Peers) -> Node | None:
        """The node that holds all their values, if there is one. Their readers get its slices."""
        columns: dict[Peers, list[Peers]] = {}
        pending = [answers]  # not by recursion, since an expert may be deep
        while pending:
            if (peers := pending.pop()) not in columns:
                columns[peers] = self._columns(peers)
                pending += columns[peers]
        for peers in sorted(columns, key=lambda peers: self._depths.get(peers[0], 0)):
            self._batches[peers] = self._build(peers, columns[peers])
        return self._batches[answers]

    def _are_apart(self, peers: Peers) -> bool:
        """Whether each is computed from its own expert's tokens, and from no others."""
        return all(self._readers.get(node) == {number} for number, node in enumerate(peers))

    def _columns(self, peers: Peers) -> list[Peers]:
        """The peers of each operand, if these are the same op in every expert."""
        if not self._are_apart(peers) or len({(form_of(n), self._depths[n]) for n in peers}) > 1:
            return []
        return list(zip(*(self._operands[node] for node in peers), strict=True))

    def _build(self, peers: Peers, columns: Sequence[Peers]) -> Node | None:
        first = peers[0]
        if self._are_apart(peers) and is_item(first) and operand(first) not in self._readers:
            return _uncut(peers)  # the experts' inputs
        if not columns:
            return None
        batches = [self._batches[column] for column in columns]
        layers = [layer for node in peers if (layer := Dense.at(node))]
        with self._draft.before(first):
            if layers and len(tensor_type(first).shape) == 2:
                made = self._linear(layers, dict(zip(operands_of(first), batches, strict=True)))
            elif _is_pointwise(first) and any(batches) and all(map(_keeps_promotion, columns)):
                made = self._pointwise(peers, batches)
            else:
                return None
            slices = self._draft.emit_many(aten.unbind.int, made)
        for node, own in zip(peers, slices, strict=True):
            self._draft.replace(node, own)
        return made

    def _linear(self, layers: Sequence[Dense], batches: dict[Node, Node | None]) -> Node:
        emit, first = self._draft.emit, layers[0]
        x = batches.get(first.x) or self._stack([layer.x for layer in layers], 2)
        # Under ExpertParallel a run of experts has one weight, and so makes one taller matrix.
        run = math.gcd(*(len(list(same)) for _, same in groupby(layers, lambda d: d.weight)))
        if run > 1:
            x = emit(aten.reshape.default, x, [len(layers) // run, -1, tensor_type(x).shape[2]])
        weight = self._stack([layer.linear_weight(self._draft) for layer in layers[::run]], 2)
        y = emit(aten.bmm.default, x, emit(aten.transpose.int, weight, 1, 2))
        if run > 1:
            y = emit(aten.reshape.default, y, [len(layers), *tensor_type(first.node).shape])
        self.matmuls += 1
        biases = [layer.bias for layer in layers if layer.bias]
        return emit(aten.add.Tensor, y, self._stack(biases, 2)) if biases else y

    def _pointwise(self, peers: Peers, batches: Sequence[Node | None]) -> Node:
        first, rank = peers[0], len(tensor_type(peers[0]).shape)
        columns = zip(*map(operands_of, peers), strict=True)

        def joined(column: Peers, batch: Node | None) -> Node:
            if batch:
                return self._aligned(batch, rank)
            return column[0] if len(set(column)) == 1 else self._stack(column, rank)

        operands = map(joined, columns, batches)
        args, kwargs = map_arg((first.args, first.kwargs), lambda _: next(operands))
        assert callable(first.target)
        return self._draft.emit(first.target, *args, **kwargs)

    def _stack(self, nodes: Sequence[Node], rank: int) -> Node:
        return self._aligned(self._draft.emit(aten.stack.default, list(nodes)), rank)

    def _aligned(self, batch: Node, rank: int) -> Node:
        """So that each expert's part broadcasts against values of that rank, as it did alone."""
        while len(tensor_type(batch).shape) <= rank:
            batch = self._draft.emit(aten.unsqueeze.default, batch, 1)
        return batch


def operands_of(node: Node) -> list[Node]:
    found: list[Node] = []
    map_arg((node.args, node.kwargs), found.append)
    return found


def form_of(node: Node) -> Any:
    """All that peers must share: the op, its literals, its operands' types, and its region."""
    about = info(node)
    typed = map_arg((node.args, node.kwargs), lambda n: repr(value_type(n)))
    return node.target, repr(typed), about.full_precision, about.checkpoint


def _uncut(peers: Peers) -> Node | None:
    cut = operand(peers[0])
    are_all = all(is_item(node) and operand(node) is cut for node in peers)
    if not are_all or cut.target is not aten.unbind.int or arguments(cut)["dim"] != 0:
        return None
    return operand(cut) if tensor_type(operand(cut)).shape[0] == len(peers) else None


def _is_pointwise(node: Node) -> bool:
    if is_random(node) or isinstance(value_type(node), tuple):
        return False
    is_tagged = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return is_tagged or node.target is cast or op_name(node.target) in ACTIVATIONS


def _keeps_promotion(column: Peers) -> bool:
    """A scalar tensor yields to the other operand's dtype, but a stack of them would not."""
    return len(set(column)) == 1 or bool(tensor_type(column[0]).shape)
