"""ExpertParallel for mixtures without a capacity.

Any expert may get all tokens, so with static sizes an all-to-all would need room for all of them.
Each rank therefore gathers its group's tokens once, and drops the choices of the others' experts.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch.fx import Node

from stepgraph.ir import (
    EXPERT,
    Draft,
    Kind,
    Shard,
    TensorType,
    annotate,
    arguments,
    describe,
    info,
    op_name,
    operand,
    set_argument,
    tensor_type,
)
from stepgraph.ops import (
    cast,
    expert_linear,
    expert_ops,
    gather_tokens,
    own_choices,
    own_experts,
    reduce_tokens,
)
from stepgraph.passes._fusion.dense_layers import permutation

from .dealing import check_divides, check_same_on_ranks, deal_out, refuse

aten = torch.ops.aten
_EXPERT_BY_EXPERT = ("cast", "clone", "mul", "div", "add", "bmm", "baddbmm")


def distribute(draft: Draft, end: Node, size: int) -> None:
    _, choices, experts = arguments(end).values()
    check_divides(end, experts, size)
    inside = expert_ops(end)
    ops = [node for node in draft.step.nodes if node in inside]
    for node in ops[:-1]:
        if not inside.issuperset(node.users):
            refuse(end, f"{describe(node)} is also used outside them")
    moved: dict[Node, Node] = {}

    def local(source: Node, reader: Node) -> Node:
        if source is choices:
            return draft.emit(own_choices, draft.emit(gather_tokens, choices))
        is_table = reader.target is expert_linear and source is not reader.args[0]
        if len(tensor_type(source).shape) == 3 and not is_table:
            return draft.emit(gather_tokens, source)
        check_same_on_ranks(draft, end, source)
        return _own_part(draft, source, size) if is_table else source

    for node in ops:
        for source in (each for each in node.all_input_nodes if each not in inside):
            if source not in moved:
                with draft.before(node):
                    moved[source] = local(source, node)
            node.replace_input_with(source, moved[source])
        draft.retype(node)
    set_argument(end, "experts", experts // size)
    with draft.step.inserting_after(end), draft.emitting(info(end)):
        total = draft.emit(reduce_tokens, end)
    end.replace_all_uses_with(total, lambda user: user is not total)
    for node in ops:  # they no longer hold the baseline's values
        annotate(node, site="")


def _own_part(draft: Draft, table: Node, size: int) -> Node:
    """This rank's experts of a table, cut as near to the parameters as can be."""
    shape = tensor_type(table).shape
    target: Any = table.target
    name, order = op_name(target) if table.args else "", permutation(table)
    sources = table.all_input_nodes
    are_tables = all(
        len(tensor_type(x).shape) == len(shape) and tensor_type(x).shape[0] == shape[0]
        for x in sources
    )
    if are_tables and (name in _EXPERT_BY_EXPERT or (order and order[0] == 0)):
        args, kwargs = torch.fx.node.map_arg(
            (table.args, table.kwargs), lambda x: _own_part(draft, x, size)
        )
        return draft.emit(target, *args, **kwargs)
    if target is aten.reshape.default:
        rows: Any = (*tensor_type(operand(table)).shape, 1)[0]
        if rows == shape[0]:
            part = _own_part(draft, operand(table), size)
            return draft.emit(target, part, [-1, *shape[1:]])
        if rows % shape[0] == 0:
            part = draft.emit(own_experts, operand(table), rows // shape[0])
            return draft.emit(target, part, [-1, *shape[1:]])
    return draft.emit(own_experts, table, 1)


def store_parts(draft: Draft, size: int) -> int:
    """Keep only its own part of each tensor of which no rank reads more. Returns their number."""
    count = 0
    for cut in draft.calls(own_experts):
        table, block = arguments(cut).values()
        is_stack = table.target is aten.stack.default and arguments(table)["dim"] == 0
        if cut.users and is_stack and block == 1:
            count += _deal_stack(draft, table, size)
        elif cut.users:
            cuts = [u for u in table.users if u.target is own_experts and u.args[1] == block]
            if _is_read_only_by(draft, table, cuts):
                _shard(draft, table, block, size)
                count += 1
    return count


def _is_read_only_by(draft: Draft, node: Node, readers: Collection[Node]) -> bool:
    """Whether it is a whole parameter or buffer that nothing else reads or writes, in any dtype."""
    variable = draft.body.variables.get(info(node).name) if node.op == "placeholder" else None
    if not variable or variable.kind is Kind.CONSTANT or variable.placements.only(Shard):
        return False
    owner = variable.source or variable.name
    others = (draft.placeholder(n) for n in (owner, *draft.copies(owner)) if n != variable.name)
    is_alone = owner not in draft.body.assigned() and not any(other.users for other in others)
    return is_alone and all(user in readers for user in node.users)


def _shard(draft: Draft, table: Node, block: int, size: int) -> None:
    owner = draft.variable(info(table).name).source or info(table).name
    for name in (owner, *draft.copies(owner)):
        variable = draft.variable(name)
        rows, *rest = variable.whole_shape
        part, shard = TensorType(variable.type.dtype, (rows // size, *rest)), Shard(0, block, rows)
        draft.update_variable(name, placements=variable.placements | {EXPERT: shard}, type=part)
    for cut in list(table.users):
        cut.replace_all_uses_with(table)


def _deal_stack(draft: Draft, stack: Node, size: int) -> int:
    """Each expert's tensor is a parameter of its own, which one rank then holds."""
    parts = list(arguments(stack)["tensors"])
    sources = [operand(part) if part.target is cast else part for part in parts]
    stacks = [
        user for user in parts[0].users if user.target is stack.target and user.args == stack.args
    ]
    cuts = [cut for each in stacks for cut in each.users]
    is_private = all(
        _is_read_only_by(draft, source, [part, *stacks]) and set(part.users) == set(stacks)
        for source, part in zip(sources, parts, strict=True)
    )
    if (
        not is_private
        or len(set(sources)) < len(parts)
        or not all(cut.target is own_experts for cut in cuts)
    ):
        return 0
    variables = [draft.variable(info(source).name) for source in sources]
    if len({(v.type, v.kind, v.trainable, v.order) for v in variables}) > 1:
        return 0
    for start in range(0, len(parts), size):
        deal_out(draft, tuple(variable.name for variable in variables[start : start + size]))
    for cut in cuts:
        with draft.before(cut):
            cut.replace_all_uses_with(draft.emit(aten.stack.default, parts[::size]))
    return len(parts) // size
