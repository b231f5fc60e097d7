"""Mends Inductor where its code would be wrong, as under `torch.compile`."""

from __future__ import annotations

import operator
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest import mock

import torch
from torch._inductor.codegen.cpp import CppVecKernel
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch._inductor.dependencies import StarDep, WeakDep
from torch._inductor.scheduler import SchedulerNode
from torch._ops import OpOverload
from torch.fx import Graph, Node
from torch.fx.node import map_arg

aten = torch.ops.aten
_AVERAGE_GRADIENTS = (aten.avg_pool2d_backward.default, aten.avg_pool3d_backward.default)
_CEIL_MODE = 5  # among their arguments
# Inductor may compute these in the memory of their first argument.
_SCATTERS = (
    aten.index_put.default,
    aten._unsafe_index_put.default,
    aten.slice_scatter.default,
    aten.select_scatter.default,
    aten.diagonal_scatter.default,
    aten.as_strided_scatter.default,
)


def correcting_options() -> dict[str, Any]:
    """One pass runs before Inductor's patterns, and one after it has dropped clones."""
    return {
        "post_grad_custom_pre_pass": _Corrections(_spell_out_alphas, _spell_out_windows),
        "post_grad_custom_post_pass": _Corrections(
            _keep_scattered_values, _scatter_beside_state, _keep_old_values, _call_torchs_pools
        ),
    }


def keeping_write_order() -> AbstractContextManager[Any]:
    """When torch 2.11 reshapes a CPU loop, it forgets which reads the loop's write must follow."""
    reshape = SchedulerNode.recompute_size_and_body

    def reshape_in_order(node: SchedulerNode, *args: Any, **kwargs: Any) -> None:
        order = [read for read in node.read_writes.reads if isinstance(read, WeakDep | StarDep)]
        reshape(node, *args, **kwargs)
        for read in order:
            node.add_fake_dep(read)
        node.set_read_writes(node.read_writes.rename(node.mutation_renames))

    if torch.__version__ >= "2.14":
        return nullcontext()
    return mock.patch.object(SchedulerNode, "recompute_size_and_body", reshape_in_order)


def scoping_stored_sums() -> AbstractContextManager[Any]:
    """A CPU loop that stores one sum twice in half precision declares a variable twice."""
    store = CppVecKernel.store_reduction

    def store_in_a_block(kernel: CppVecKernel, *args: Any) -> None:
        kernel.reduction_suffix.writeline("{")
        store(kernel, *args)
        kernel.reduction_suffix.writeline("}")

    return mock.patch.object(CppVecKernel, "store_reduction", store_in_a_block)


class _Corrections(CustomGraphPass):
    def __init__(self, *rewrites: Callable[[Graph], None]) -> None:
        self._rewrites = rewrites

    def __call__(self, graph: Graph) -> None:
        for rewrite in self._rewrites:
            rewrite(graph)

    def uuid(self) -> bytes:
        return get_hash_for_files((__file__,))


def _spell_out_alphas(graph: Graph) -> None:
    """The pattern that makes one op of a matmul and a sum forgets the sum's `alpha`."""
    for node in graph.find_nodes(op="call_function", target=aten.add.Tensor):
        alpha, terms = node.kwargs.get("alpha", 1), node.args
        values = [term.meta["val"] if isinstance(term, Node) else term for term in terms]
        dtypes = [getattr(value, "dtype", None) for value in values]
        if alpha != 1 and dtypes[0] == dtypes[1] not in (None, torch.bool):
            with graph.inserting_before(node):
                node.args = terms[0], _emit(graph, aten.mul.Tensor, terms[1], alpha)
            node.kwargs = {}


def _spell_out_windows(graph: Graph) -> None:
    """A pool takes a list of one size for all dimensions, on which Inductor fails."""
    for node in graph.nodes:
        if isinstance(node.target, OpOverload) and "_pool" in node.target.name():
            parameters: list[Any] = node.target._schema.arguments
            node.args = tuple(
                [*x] * (parameter.N or 1) if isinstance(x, list | tuple) and len(x) == 1 else x
                for parameter, x in zip(parameters, node.args, strict=False)
            )


def _keep_scattered_values(graph: Graph) -> None:
    """Without its clone, `x[1:] = x[:-1].clone()` reads what it has just written."""
    for node in [n for n in graph.nodes if n.target in _SCATTERS]:

        def kept(source: Node, node: Node = node) -> Node:
            # A view of a pointwise result is inlined, and so may read the target too.
            may_read_target = _is_view(source) or _base(source) is _base(_operand(node))
            return _clone(source, before=node) if may_read_target else source

        node.args = node.args[0], *map_arg(node.args[1:], kept)


def _scatter_beside_state(graph: Graph) -> None:
    """Inductor scatters into any input that is assigned, even if it is assigned something else."""
    for write in graph.find_nodes(op="call_function", target=aten.copy_.default):
        state, first = _operand(write), _operand(write, 1)
        # A chain of scatters that only leads to the new value may stay in place.
        while first.target in _SCATTERS and _operand(first).target in _SCATTERS:
            if len(_operand(first).users) > 1:
                break
            first = _operand(first)
        for user in list(state.users):
            if user.target in _SCATTERS and user.args[0] is state and user is not first:
                user.update_arg(0, _clone(state, before=user))


def _keep_old_values(graph: Graph) -> None:
    """Without its clone, an input that is assigned another's old value gets the new one."""
    writes: dict[Node, Node] = {}
    for node in [n for n in graph.nodes if n.op == "call_function"]:
        target = _operand(node) if node.target is aten.copy_.default else None
        for source in node.all_input_nodes:
            if source is not target and (write := writes.get(_base(source))):
                node.replace_input_with(source, _clone(source, before=write))
        if target:
            writes.setdefault(_base(target), node)


def _call_torchs_pools(graph: Graph) -> None:
    """Inductor divides a window that overhangs the padding by its whole size."""
    for node in graph.nodes:
        if node.target in _AVERAGE_GRADIENTS and node.args[_CEIL_MODE]:
            node.meta["should_fallback"] = True


def _clone(source: Node, before: Node) -> Node:
    with source.graph.inserting_before(before):
        if "val" not in source.meta:  # a pattern has made it, and Inductor has yet to type it
            return source.graph.call_function(aten.clone.default, (source,))
        return _emit(source.graph, aten.clone.default, source)


def _emit(graph: Graph, target: Any, *args: Any) -> Node:
    """A new call, with the fake result that each node of Inductor's graph carries."""
    node = graph.call_function(target, args)
    with args[0].meta["val"].fake_mode:
        node.meta["val"] = target(*map_arg(args, lambda n: n.meta["val"]))
    return node


def _operand(node: Node, position: int = 0) -> Any:
    return node.args[position]


def _is_view(node: Node) -> bool:
    return bool(getattr(node.target, "is_view", False))


def _base(node: Node) -> Node:
    while _is_view(node) or (node.target is operator.getitem and _is_view(_operand(node))):
        node = _operand(node)
    return node
