"""Runs an exported body under autograd, in the memory that the model's own call needs."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.utils.checkpoint import checkpoint

from stepgraph._compat.dispatch import by_name
from stepgraph._ir.body import Body, Table
from stepgraph._ir.context import Context
from stepgraph._ir.evaluation import call_op, resolve
from stepgraph._ir.nodes import describe, info, is_bind, passes_gradients
from stepgraph._ir.op import is_foreign, op_name
from stepgraph._ir.ordering import reachable

from .attention import checked_attention

aten = torch.ops.aten
Values = dict[Node, Any]
_ATTENTION = aten.scaled_dot_product_attention.default


class Forward:
    def __init__(self, body: Body) -> None:
        self.outputs, self.writes = body.table(Table.OUTPUTS), body.table(Table.WRITES)
        self._checks = body.table(Table.CHECKS)
        self._calls = [n for n in body.graph.nodes if n.op != "placeholder" and not is_bind(n)]
        self._results = {*self.outputs.values(), *self.writes.values(), *self._checks.values()}
        self._differentiated = reachable(
            self.outputs.values(),
            lambda node: node.all_input_nodes if passes_gradients(node) else (),
        )
        self._last_use = {used: node for node in self._calls for used in node.all_input_nodes}

    def run(
        self,
        read: Callable[[str], Tensor],
        context: Context,
        after: Callable[[Node, Any], Any] | None = None,
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The outputs and the writes. `after` may replace each node's value, and comes with
        SameChoices."""

        def value_of(values: Values, node: Node) -> Any:
            return values[node] if node in values else read(info(node).name)

        def run(nodes: Sequence[Node], values: Values) -> Values:
            for node in nodes:
                args, kwargs = resolve(node, functools.partial(value_of, values), context)
                if context.device.type != "cpu":
                    _check_indices(node, args, kwargs)
                with torch.set_grad_enabled(node in self._differentiated):
                    if node.target is _ATTENTION:
                        value = checked_attention(_ATTENTION, *args, draws=not after, **kwargs)
                    else:
                        value = call_op(node.target, args, kwargs, context)
                    values[node] = after(node, value) if after else value
                del args, kwargs, value
                self._free(values, node)
            return values

        def region(nodes: Sequence[Node], names: Sequence[Node], *given: Any) -> Values:
            return run(nodes, dict(zip(names, given, strict=True)))

        values: Values = {}
        for number, group in itertools.groupby(self._calls, lambda node: info(node).checkpoint):
            nodes = list(group)
            if number is None:
                run(nodes, values)
                continue
            names = list({used for node in nodes for used in node.all_input_nodes} - set(nodes))
            given = [value_of(values, name) for name in names]
            with torch.enable_grad():
                values |= checkpoint(region, nodes, names, *given, use_reentrant=False)
            for node in nodes:
                self._free(values, node)
        for message, flag in self._checks.items():
            if not value_of(values, flag):
                raise ValueError(message)
        outputs, writes = (
            {name: value_of(values, node) for name, node in table.items()}
            for table in (self.outputs, self.writes)
        )
        return outputs, writes

    def _free(self, values: Values, node: Node) -> None:
        for used in node.all_input_nodes:
            if self._last_use[used] is node and used not in self._results:
                values.pop(used, None)


def _check_indices(node: Node, args: Any, kwargs: Any) -> None:
    """On a GPU an index out of range ends the process's use of it, so it must not get there."""
    name = op_name(node.target)
    if is_foreign(node.target) or not name.startswith(_INDEXING):
        return
    given = by_name(node.target, args, kwargs)
    x, ranges = next(iter(given.values())), []
    if name.startswith("embedding"):
        ranges = [(given["indices"], 0, len(x))]
    elif name == "one_hot":
        ranges = [(x, 0, given["num_classes"])]
    elif "ignore_index" in given:
        counted = given["target"][given["target"] != given["ignore_index"]]
        ranges = [(counted, 0, x.shape[min(1, x.dim() - 1)])]
    elif isinstance(given.get("indices"), list | tuple):
        dim = 0
        for index in given["indices"]:
            ranges += [] if index is None else [(index, -x.shape[dim], x.shape[dim])]
            dim += index.dim() if index is not None and index.dtype == torch.bool else 1
    elif (index := given.get("index", given.get("indices"))) is not None:
        size = x.numel() if given.get("dim") is None or not x.dim() else x.shape[given["dim"]]
        ranges = [(index, -size if name in ("take", "index_fill") else 0, size)]
    for index, low, high in ranges:
        is_index = isinstance(index, Tensor) and index.dtype in (torch.int32, torch.int64)
        if is_index and ((index < low) | (index >= high)).any():
            raise IndexError(f"{describe(node)} gets an index outside [{low}, {high})")


_INDEXING = (
    "embedding",
    "one_hot",
    "cross_entropy",
    "nll_loss",
    "index",
    "gather",
    "scatter",
    "take",
)
