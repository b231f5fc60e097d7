"""For each kind of ATen op: how its inputs must be cut, for it to compute a part of its result."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from stepgraph.ir import (
    Dim,
    Op,
    OpOverload,
    Shard,
    ShardingRule,
    arguments,
    dropout_argument,
    is_item,
    is_random,
    items,
    op_name,
    operand,
    tensor_type,
)
from stepgraph.ops import custom_gradient

from .layouts import Blocked, Needs, Partitioner, shape_of, slice_start

_Pairs = Iterable[tuple[Node, Shard | None]]


def needs_of(node: Node, layout: Shard, partitioner: Partitioner) -> Needs:
    """What `node` must be given, to compute just this rank's part of its result."""
    if is_item(node):
        return {operand(node): layout}
    rule = _rule_for(node)
    if partitioner.is_padded(node, layout) and not _keeps_padding_finite(node):
        raise Blocked(node, "could turn the vocabulary's padding into NaN")
    if layout.sections and rule not in (_elementwise, _declared, _transpose):
        raise Blocked(node, "has no rule for a part in sections")
    found: Needs = {}
    for source, wanted in rule(_Call(node, arguments(node), layout, partitioner)):
        if found.setdefault(source, wanted) != wanted:
            raise Blocked(node, "needs one value cut in two ways")
    return dict.fromkeys(node.all_input_nodes) | found


@dataclass(frozen=True)
class _Call:
    """One op whose result is wanted in `layout`."""

    node: Node
    arguments: dict[str, Any]
    layout: Shard
    partitioner: Partitioner

    @property
    def x(self) -> Node:
        return operand(self.node)

    @property
    def shape(self) -> tuple[Dim, ...]:
        return shape_of(self.node)

    @property
    def from_end(self) -> int:
        """1 if the last dimension is cut, 2 if the one before it, and so on."""
        return len(self.shape) - self.layout.dim

    def at(self, dim: int) -> Shard:
        return dataclasses.replace(self.layout, dim=dim)

    def dims(self, name: str = "dim", of: Node | None = None) -> list[int]:
        """An argument that names dimensions, counted from the front. None names them all."""
        given, rank = self.arguments[name], len(shape_of(of or self.x))
        return [d % rank for d in ([given] if isinstance(given, int) else given or range(rank))]

    def refuse_if(self, mixes: bool) -> None:
        if mixes:
            raise Blocked(self.node, "works across the dimension that would be cut")

    def check_even(self, sizes: Iterable[Dim]) -> None:
        """Each of these runs of the cut dimension must give all ranks the same number of blocks."""
        stride = self.layout.block * self.partitioner.ranks
        for size in sizes:
            if self.partitioner.quotient(size, stride) is None:
                reason = f"needs {size} to be a multiple of {stride}"
                raise Blocked(self.node, reason, uneven=True)

    def broadcast(self, sources: Iterable[Node | None]) -> Iterator[tuple[Node, Shard | None]]:
        """An input that lacks the dimension, or has it as 1, is needed whole."""
        for source in filter(None, sources):
            dim = len(shape_of(source)) - self.from_end
            yield source, self.at(dim) if dim >= 0 and shape_of(source)[dim] != 1 else None


def _elementwise(call: _Call) -> _Pairs:
    return call.broadcast(call.node.all_input_nodes)


def _dropout(call: _Call) -> _Pairs:
    if is_random(call.node) and 1 in items(call.node):
        raise Blocked(call.node, "hands out its mask")
    return _elementwise(call)


def _reshape(call: _Call) -> _Pairs:
    """In flat order, ranks take turns every `run` elements. Find the input's dimension for that."""
    partitioner, shape, dim = call.partitioner, shape_of(call.x), call.layout.dim
    run = partitioner.product([call.layout.block, *call.shape[dim + 1 :]])
    padded = partitioner.is_padded(call.node, call.layout)
    for candidate, size in enumerate(shape):
        block = partitioner.quotient(run, partitioner.product(shape[candidate + 1 :]))
        if not (block and isinstance(block, int)):
            continue
        if padded:
            fits = (size, block) == (call.shape[dim], call.layout.block)
        else:
            fits = partitioner.quotient(size, block * partitioner.ranks) is not None
        if fits:
            return [(call.x, Shard(candidate, block))]
    reason = f"cannot share {tensor_type(call.x)} out evenly among {partitioner.ranks} ranks"
    raise Blocked(call.node, reason, uneven=True)


def _transpose(call: _Call) -> _Pairs:
    rank = len(call.shape)
    order = list(range(rank))
    if "dims" in call.arguments:
        order = call.dims("dims")
    elif "source" in call.arguments:
        moved = dict(zip(call.dims("destination"), call.dims("source"), strict=True))
        rest = iter(d for d in order if d not in moved.values())
        order = [moved[d] if d in moved else next(rest) for d in order]
    elif op_name(call.node.target) == "numpy_T":
        order.reverse()
    else:
        a, b = (d % rank for d in list(call.arguments.values())[1:] or (-2, -1))
        order[a], order[b] = b, a
    return [(call.x, call.at(order[call.layout.dim]))]


def _reduction(call: _Call) -> _Pairs:
    """Also for ops that pick along a dimension and drop it."""
    call.refuse_if("dim" not in call.arguments)
    reduced = call.dims()
    dropped = [] if call.arguments.get("keepdim") else reduced
    dim = [d for d in range(len(shape_of(call.x))) if d not in dropped][call.layout.dim]
    call.refuse_if(dim in reduced)
    return [(call.x, call.at(dim))]


def _along_a_dimension(call: _Call) -> _Pairs:
    call.refuse_if(call.layout.dim in call.dims("dims" if "dims" in call.arguments else "dim"))
    return _elementwise(call)


def _select_scatter(call: _Call) -> _Pairs:
    (selected,), dim = call.dims(), call.layout.dim
    call.refuse_if(dim == selected)
    return [(call.x, call.layout), (call.arguments["src"], call.at(dim - (dim > selected)))]


def _index_select(call: _Call) -> _Pairs:
    call.refuse_if(call.layout.dim in call.dims())
    return [(call.x, call.layout)]


def _gather(call: _Call) -> _Pairs:
    dim = call.layout.dim
    call.refuse_if(dim in call.dims() or shape_of(call.x)[dim] != call.shape[dim])
    return [(call.x, call.layout), (call.arguments["index"], call.layout)]


def _scatter(call: _Call) -> _Pairs:
    dim, operands = call.layout.dim, call.node.all_input_nodes
    call.refuse_if(dim in call.dims() or not all(map(shape_of, operands)))
    call.refuse_if(any(shape_of(x)[dim] != call.shape[dim] for x in operands))
    return [(x, call.layout) for x in operands]


def _last_dimension_apart(call: _Call) -> _Pairs:
    """The op adds or removes a last dimension, and keeps the others."""
    call.refuse_if(call.layout.dim >= len(shape_of(call.x)))
    return [(call.x, call.layout)]


def _repeat(call: _Call) -> _Pairs:
    """Whole copies of the input follow one another, so each must hold whole turns of the ranks."""
    shape = shape_of(call.x)
    dim = len(shape) - call.from_end
    call.refuse_if(dim < 0 or shape[dim] == 1)
    call.check_even([shape[dim]])
    return [(call.x, call.at(dim))]


def _norm(call: _Call) -> _Pairs:
    call.refuse_if(call.from_end <= len(call.arguments["normalized_shape"]))
    return _elementwise(call)


def _declared(call: _Call) -> _Pairs:
    """An op of ours carries its own rule."""
    op = call.node.target
    assert isinstance(op, Op) and op.sharding
    given = {name: x for name, x in call.arguments.items() if isinstance(x, Node)}
    shapes = {name: shape_of(x) for name, x in given.items()}
    cuts = ShardingRule.parse(op.sharding).cuts(shapes, len(call.shape), call.layout.dim)
    call.refuse_if(cuts is None)
    return [
        (x, call.at(cuts[name]) if cuts and name in cuts else None) for name, x in given.items()
    ]


def _custom_gradient(call: _Call) -> _Pairs:
    """An autograd Function, such as a hand-written GELU. Its backward must be elementwise too."""
    given = call.arguments
    alike = all(shape_of(node) == call.shape for node in (*given["values"], *given["inputs"]))
    if not alike or not all(_is_elementwise_step(*step) for step in given["steps"]):
        raise Blocked(call.node, f"has a backward, {given['name']}'s, that is not elementwise")
    return _elementwise(call)


def _is_elementwise_step(name: str, args: Any, keywords: Any) -> bool:
    packet, _, overload = name.partition(".")
    if overload and torch.Tag.pointwise in getattr(getattr(torch.ops.aten, packet), overload).tags:
        return True
    names_sizes = any(isinstance(argument, list | tuple) and argument for argument in args)
    return (name == "cast" or _RULES.get(packet) is _elementwise) and not names_sizes


def _triangle(call: _Call) -> _Pairs:
    call.refuse_if(call.from_end <= 2)
    return _elementwise(call)


def _pad(call: _Call) -> _Pairs:
    call.refuse_if(any(call.arguments["pad"][2 * call.from_end - 2 : 2 * call.from_end]))
    return _elementwise(call)


def _slice(call: _Call) -> _Pairs:
    dim = call.layout.dim
    if dim in call.dims() and shape_of(call.x) != call.shape:
        call.refuse_if(call.arguments.get("step", 1) != 1)
        call.check_even([slice_start(call.node), call.shape[dim], shape_of(call.x)[dim]])
    return [(call.x, call.layout)]


def _split(call: _Call) -> _Pairs:
    if call.layout.dim in call.dims():
        call.check_even(piece.shape[call.layout.dim] for piece in call.node.meta["type"])
    return [(call.x, call.layout)]


def _cat(call: _Call) -> _Pairs:
    # cat ignores a tensor of shape [0], which is what an empty cache of keys and values holds.
    pieces = [piece for piece in call.arguments["tensors"] if shape_of(piece) != (0,)]
    if call.layout.dim in call.dims(of=call.node):
        call.check_even(shape_of(piece)[call.layout.dim] for piece in pieces)
    return [(piece, call.layout) for piece in pieces]


def _stack(call: _Call) -> _Pairs:
    (new,), dim = call.dims(of=call.node), call.layout.dim
    call.refuse_if(dim == new)
    return [(piece, call.at(dim - (dim > new))) for piece in call.arguments["tensors"]]


def _grouped(call: _Call, source: Node) -> tuple[Node, Shard | None]:
    """Each index of `source` serves a group of neighbours in the result, as a key head does."""
    dim = len(shape_of(source)) - call.from_end
    groups = shape_of(source)[dim]
    if groups == 1:
        return source, None
    members = call.partitioner.quotient(call.shape[call.layout.dim], groups)
    if not isinstance(members, int) or call.layout.block % members:
        reason = (
            f"cannot share {tensor_type(source)} out evenly among {call.partitioner.ranks} ranks"
        )
        raise Blocked(call.node, reason, uneven=True)
    return source, Shard(dim, call.layout.block // members)


def _repeat_interleave(call: _Call) -> _Pairs:
    given = call.arguments
    call.refuse_if(given.get("dim") is None or not isinstance(given["repeats"], int))
    if call.layout.dim not in call.dims():
        return [(call.x, call.layout)]
    call.refuse_if(shape_of(call.x)[call.layout.dim] == 1 or given["output_size"] is not None)
    return [_grouped(call, call.x)]


def _attention(call: _Call) -> _Pairs:
    call.refuse_if(call.from_end <= 2)
    query, key, value, mask = (call.arguments[n] for n in ("query", "key", "value", "attn_mask"))
    if call.arguments["enable_gqa"] and call.from_end == 3:
        return [*call.broadcast([query, mask]), _grouped(call, key), _grouped(call, value)]
    return call.broadcast([query, key, value, mask])


def _matmul(call: _Call) -> _Pairs:
    """The result's columns come from the right factor's, and its rows from the left one's."""
    *added, left, right = (a for a in call.arguments.values() if isinstance(a, Node))
    call.refuse_if(len(shape_of(right)) < 2 or len(shape_of(left)) < min(call.from_end, 2))
    whole = {1: [left], 2: [right]}.get(call.from_end, [])
    cut = {1: [right], 2: [left]}.get(call.from_end, [left, right])
    return [*call.broadcast([*added, *cut]), *((factor, None) for factor in whole)]


def _linear(call: _Call) -> _Pairs:
    x, weight, bias = (call.arguments[name] for name in ("input", "weight", "bias"))
    call.refuse_if(len(shape_of(weight)) != 2)
    if call.from_end == 1:
        return [(x, None), (weight, call.at(0)), *call.broadcast([bias])]
    return [(x, call.layout), (weight, None), *call.broadcast([bias])]


def _einsum(call: _Call) -> _Pairs:
    terms, arrow, result = call.arguments["equation"].replace(" ", "").partition("->")
    if not arrow:
        raise Blocked(call.node, "does not name the dimensions of its result")

    def letters(term: str, rank: int) -> list[Any]:
        """The dimensions under `...` are numbered from their end."""
        front, _, back = term.partition("...")
        return [*front, *range(rank - len(front) - len(back), 0, -1), *back]

    letter = letters(result, len(call.shape))[call.layout.dim]
    for term, source in zip(terms.split(","), call.arguments["tensors"], strict=True):
        named = letters(term, len(shape_of(source)))
        call.refuse_if(named.count(letter) > 1)
        has_it = letter in named and shape_of(source)[named.index(letter)] != 1
        yield source, call.at(named.index(letter)) if has_it else None


def _embedding(call: _Call) -> _Pairs:
    call.refuse_if(call.from_end != 1)
    return [(call.arguments["weight"], call.at(1))]


_RULES: dict[str, Callable[[_Call], _Pairs]] = {
    name: rule
    for names, rule in {
        """alias clone contiguous detach expand fill full_like masked_fill ones_like
        where zeros_like gelu silu mish softplus hardswish leaky_relu elu
        __and__ __or__ ones zeros full scalar_tensor log_sigmoid
        kl_div mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy
        binary_cross_entropy_with_logits""": _elementwise,
        "dropout": _dropout,
        "reshape view _unsafe_view flatten unflatten squeeze unsqueeze": _reshape,
        "transpose permute t mT numpy_T movedim swapaxes": _transpose,
        """select unbind sum mean amax amin max min var std logsumexp any all
        argmax argmin linalg_vector_norm""": _reduction,
        """softmax _softmax _safe_softmax log_softmax _log_softmax cumsum flip glu
        slice_scatter topk sort argsort""": _along_a_dimension,
        "view_as_complex view_as_real one_hot": _last_dimension_apart,
        "select_scatter": _select_scatter,
        "index_select": _index_select,
        "gather": _gather,
        "scatter scatter_add": _scatter,
        "repeat": _repeat,
        "layer_norm rms_norm": _norm,
        "tril triu": _triangle,
        "pad constant_pad_nd": _pad,
        "slice narrow": _slice,
        "split split_with_sizes chunk": _split,
        "cat concat concatenate": _cat,
        "stack": _stack,
        "repeat_interleave": _repeat_interleave,
        "scaled_dot_product_attention": _attention,
        "matmul mm bmm addmm baddbmm": _matmul,
        "linear": _linear,
        "einsum": _einsum,
        "embedding": _embedding,
    }.items()
    for name in names.split()
}


def _rule_for(node: Node) -> Callable[[_Call], _Pairs]:
    target, name = node.target, op_name(node.target)
    if is_random(node) and (isinstance(target, Op) or not dropout_argument(node)):
        raise Blocked(node, "draws random numbers")
    if isinstance(target, Op) and target.sharding:
        return _declared
    if target is custom_gradient:  # its rule depends on those of the ops in its backward
        return _custom_gradient
    if "dtype" in arguments(node) and name == "view":
        raise Blocked(node, "reinterprets bytes")
    if isinstance(target, OpOverload) and torch.Tag.pointwise in target.tags:
        return _elementwise
    if name in ("max", "min") and "other" in arguments(node):
        return _elementwise
    if name not in _RULES:
        raise Blocked(node, "has no rule for working on a part")
    return _RULES[name]


def _keeps_padding_finite(node: Node) -> bool:
    """Padding gets a zero cotangent, which only a finite derivative keeps at zero."""
    name = op_name(node.target)
    if name == "div":
        return not isinstance(node.args[1], Node)
    moves = _RULES.get(name) in (_reshape, _transpose, _slice, _linear, _matmul)
    copies = name in ("alias", "cast", "clone", "contiguous", "detach", "select")
    return moves or copies or name in ("add", "sub", "mul", "neg", "tanh", "masked_fill", "where")
