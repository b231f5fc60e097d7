"""Ops that are not recorded as they come: each has a rule that says it in other ops.

A rule gets the recorder, the op and its arguments, and runs under the recorder, so it is written in
plain torch. One that returns NotImplemented leaves the op to be recorded as it is.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from stepgraph._compat.custom_gradients import as_function, is_custom_op
from stepgraph._compat.dispatch import by_name, is_composite
from stepgraph._compat.fakes import without_guards
from stepgraph._compat.overloads import OpOverload, is_mutable, parameters, qualified_name, results
from stepgraph._compat.recording import example_of
from stepgraph._frontend.tracer.branches import require
from stepgraph._frontend.tracer.fakes import same_shape, spelling
from stepgraph._frontend.tracer.python.questions import Question
from stepgraph._frontend.tracer.python.source import refusal
from stepgraph._frontend.tracer.recording import facts
from stepgraph._ir.builtin import cast
from stepgraph._ir.op import op_name
from stepgraph._ops.experts import grouped_matmul

from . import functions, sequences
from .mutation import run_functionally

if TYPE_CHECKING:
    from stepgraph._frontend.tracer.recorder import Recorder

aten = torch.ops.aten
Rule = Callable[..., Any]
_RULES: dict[str, Rule] = {f"aten::{name}": rule for name, rule in sequences.RULES.items()}


def _rule(*names: str) -> Callable[[Rule], Rule]:
    """Register a rule for every overload of the ATen ops, or for "library::op"."""

    def register(rule: Rule) -> Rule:
        _RULES.update({name if "::" in name else f"aten::{name}": rule for name in names})
        return rule

    return register


@functools.cache
def rule_for(op: OpOverload) -> Rule | None:
    if qualified_name(op) in _RULES and not any(argument.is_out for argument in parameters(op)):
        return _RULES[qualified_name(op)]
    if op.namespace == "profiler":
        return _unrecorded
    if "c10d" in op.namespace:
        return _collective
    if op_name(op).startswith("_assert"):
        return lambda *args, **kwargs: None
    is_view = any(result.alias_info for result in results(op)) and not is_mutable(op)
    # flatten, chunk or T become the few views that passes know; a library's op loses its name.
    if is_composite(op) and (is_view or op.namespace != "aten"):
        return _decomposed
    if is_mutable(op):
        return run_functionally
    if not results(op):
        return _effect
    return custom_op if is_custom_op(op) else None


@_rule("feature_dropout", "alpha_dropout", "feature_alpha_dropout", "rrelu", "expand_as")
@_rule("feature_dropout_", "alpha_dropout_", "feature_alpha_dropout_", "rrelu_")
@_rule("_scaled_dot_product_attention_math", "unsafe_chunk", "meshgrid", "broadcast_tensors")
def _decomposed(recorder: Recorder, op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    return op.decompose(*args, **kwargs)


def custom_op(recorder: Recorder, op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """A `torch.library.custom_op` that is plain torch inside becomes a Function like any other.

    One that needs data, or a kernel of its own, stays in the program by its name.
    """
    function, refused = as_function(op, op_name(op)), recorder.refused
    if function is None or kwargs or any(isinstance(x, list) for x in args):
        return NotImplemented
    try:
        return functions.apply(recorder, function, *args)
    except Exception:
        recorder.refused = refused
        return NotImplemented


def _unrecorded(recorder: Recorder, op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    with recorder.fakes.for_real():
        return op(*args, **kwargs)


def _collective(recorder: Recorder, op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    raise refusal(
        f"talks to other ranks itself ({op_name(op)}), but a program is the same for any number",
        "export the model of one rank, and apply AllReduce or TensorParallel",
    )


def _effect(recorder: Recorder, op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    raise refusal(
        f"calls {op}, which returns nothing, so a program would drop whatever it does",
        "take the call out of the exported function",
    )


@_rule("record_stream", "_linalg_check_errors", "sym_constrain_range_for_size")
def _ignored(recorder: Recorder, op: OpOverload, *args: Any, **kwargs: Any) -> None:
    return None


@_rule("_assert_async")
def _assertion(recorder: Recorder, op: OpOverload, flag: Tensor, message: str = "") -> None:
    require(recorder, flag != 0, message)


@_rule("rms_norm")
def _rms_norm(
    recorder: Recorder, op: OpOverload, x: Tensor, shape: Any, weight: Any = None, eps: Any = None
) -> Any:
    """The default `eps` follows the dtype, and must stay the model's when a pass changes that."""
    if eps is not None:
        return NotImplemented
    return op(x, shape, weight, torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps)


@_rule("_is_all_true", "_is_any_true")
def _all_or_any(recorder: Recorder, op: OpOverload, flags: Tensor) -> Tensor:
    return flags.all() if op is aten._is_all_true.default else flags.any()


@_rule("masked_scatter")
def _masked_scatter(
    recorder: Recorder, op: OpOverload, x: Tensor, mask: Tensor, new: Tensor
) -> Any:
    """As a gather, which never waits for the host; of whole rows where the mask has whole rows."""
    x, mask = torch.broadcast_tensors(x, mask)
    width = 1
    if x.dim() > 1 and spelling(mask.stride(-1)) == 0:
        mask, width = mask[..., 0], x.shape[-1]
    flags, rows = mask.flatten(), new.flatten()
    rows = rows[: rows.shape[0] // width * width].reshape(-1, width)
    if not recorder.selections.involves(rows):
        _assertion(recorder, op, flags.sum() <= rows.shape[0], "the mask has more ones than values")
    taken = rows[(flags.cumsum(0) - 1).clamp(0) % rows.shape[0]]
    return torch.where(flags.unsqueeze(1), taken, x.reshape(-1, width)).reshape(x.shape)


@_rule("as_strided")
def _as_strided(recorder: Recorder, op: OpOverload, x: Tensor, shape: Any, *layout: Any) -> Any:
    """As a gather from the elements in eager's order, which passes may change."""
    order = sorted(range(x.dim()), key=lambda dim: -example_of(x.stride(dim)))
    strides, offset, stored = layout[0], (*layout, None)[1], x.permute(order)
    if not stored.is_contiguous() or (offset is not None and recorder.value(x).parent):
        return _raw_memory(recorder, op)
    index = torch.full((), offset or 0)
    for size, stride in zip(shape, strides, strict=True):
        index = index.unsqueeze(-1) + torch.arange(size) * stride
    gathered = stored.flatten()[index]
    for tensor in (x, gathered):
        recorder.value(tensor).base.locked = "that as_strided has made a view of"
    return gathered


@_rule("as_strided_", "resize_", "resize_as_", "set_")
def _raw_memory(recorder: Recorder, op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    if op is aten.set_.source_Tensor and recorder.value(args[0]) is recorder.value(args[1]):
        return args[0]  # as `register_parametrization` does
    raise refusal(
        f"calls {op_name(op)}, which depends on how a tensor lies in memory; passes change that",
        "use reshape, unfold, indexing or a new tensor instead",
    )


@_rule("batch_norm_update_stats", "_batch_norm_impl_index", "cudnn_batch_norm")
def _hidden_effect(recorder: Recorder, op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    raise refusal(
        f"calls {op_name(op)}, which does more than return a result",
        "use torch.nn.functional.batch_norm",
    )


@_rule("lift_fresh", "lift_fresh_copy")
def _literal(recorder: Recorder, op: OpOverload, x: Tensor) -> Tensor:
    """`torch.tensor(...)`: a constant, in memory that the model may write."""
    made = recorder.fakes.like(x)
    return recorder.fresh(recorder.fakes.run(aten.clone.default, (made,), {}), recorder.read(x))


@_rule("pin_memory", "resolve_conj", "resolve_neg", "positive")
def _same(recorder: Recorder, op: OpOverload, x: Tensor, *args: Any) -> Tensor:
    return x


@_rule("alias", "detach")
def _alias(recorder: Recorder, op: OpOverload, x: Tensor) -> Tensor:
    return recorder.alias(x, tracked=torch.is_grad_enabled() and op is aten.alias.default)


@_rule("to", "_to_copy", "type_as")
def _to(recorder: Recorder, op: OpOverload, *args: Any, **kwargs: Any) -> Tensor:
    given = by_name(op, args, kwargs)
    x = given["self"]
    # With a dynamic height or width, torch would rule out some sizes for the layout's sake.
    is_fixed = all(isinstance(spelling(size), int) for size in x.shape[1:])
    if is_fixed and given.get("memory_format") is torch.channels_last:
        x = x.contiguous(memory_format=torch.channels_last)
    dtype = given["other"].dtype if "other" in given else given["dtype"] or x.dtype
    if dtype == x.dtype:
        if given.get("copy") or op is aten._to_copy.default:
            return x.clone()
        # `.float()` changes nothing now, but asks for full precision once Amp has been applied.
        if op not in (aten.to.dtype, aten.to.device) or dtype != torch.float32:
            return x
    return _plainly(recorder, cast, x, dtype)


@_rule("view", "_unsafe_view", "reshape")
def _reshape(recorder: Recorder, op: OpOverload, x: Tensor, shape: Any) -> Tensor:
    """Always `reshape`: a pass may hand it a tensor that lies otherwise in memory."""
    if op is aten.view.dtype:
        return _plainly(recorder, op, _dense(recorder, x), shape)
    return _plainly(recorder, aten.reshape.default, x, shape)


@_rule("view_as_complex")
def _view_as_complex(recorder: Recorder, op: OpOverload, x: Tensor) -> Tensor:
    return _plainly(recorder, op, _dense(recorder, x))


@_rule("view_as_real")
def _view_as_real(recorder: Recorder, op: OpOverload, x: Tensor) -> Any:
    """torch conjugates lazily, which fakes do not show, and cannot view the result as real."""
    views = (each.view.op for each in recorder.value(x).lineage() if each.view)
    return op(_dense(recorder, x)) if "_conj" in map(op_name, views) else NotImplemented


def _dense(recorder: Recorder, x: Tensor) -> Tensor:
    dense = x.clone(memory_format=torch.contiguous_format)
    for tensor in (x, dense):
        recorder.value(tensor).base.locked = "that it also views in another dtype"
    return dense


@_rule("squeeze")
def _squeeze(recorder: Recorder, op: OpOverload, x: Tensor, dims: Any = None) -> Any:
    """Names the dimensions, so that a value keeps its rank when a dynamic size is 1."""
    dims = range(x.dim()) if dims is None else [dims] if isinstance(dims, int) else dims
    ones = [dim for dim in dims if x.dim() and x.shape[dim] == 1]
    if len(ones) == 1:
        return _plainly(recorder, aten.squeeze.dim, x, ones[0])
    return _plainly(recorder, aten.squeeze.dims, x, ones) if ones else aten.alias(x)


@_rule("slice")
def _slice(recorder: Recorder, op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    x, dim, start, end, step = by_name(op, args, kwargs).values()
    to_the_end = end is None or spelling(end) in (2**63 - 1, spelling(x.shape[dim]))
    if spelling(start) in (None, 0) and to_the_end and spelling(step) == 1:
        return aten.alias(x)
    # torch would take x[-3:] or x[:3] for 3 long, and rule out the sizes at which it is not.
    size = x.shape[dim]
    bound = -start if type(start) is int and to_the_end else None if spelling(start) else end
    if (
        type(bound) is not int
        or isinstance(spelling(size), int)
        or not 3 <= bound < example_of(size)
    ):
        return NotImplemented
    if recorder.selections.involves(size):
        return NotImplemented
    if spelling(step) != 1 or not recorder.answers.is_first(Question.SLICE):
        return NotImplemented
    length = torch.sym_min(size, bound)
    return _plainly(recorder, op, x, dim, *((size - length, size) if to_the_end else (0, length)))


@_rule("expand")
def _expand(recorder: Recorder, op: OpOverload, x: Tensor, shape: Any, **_: Any) -> Any:
    return aten.alias(x) if same_shape(x.shape, shape) else _plainly(recorder, op, x, shape)


@_rule("empty", "empty_strided", "new_empty", "new_empty_strided", "empty_like")
def _empty(recorder: Recorder, op: OpOverload, *args: Any, **kwargs: Any) -> Tensor:
    """Zeros, so that two runs of a program agree even where the model never writes."""
    given = by_name(op, args, kwargs)
    like = given.get("self")
    dtype = given["dtype"] or (None if like is None else like.dtype)
    return torch.zeros(
        given["size"] if like is None or "size" in given else like.shape, dtype=dtype
    )


@_rule("copy_", "fill_", "zero_")
def _overwrite(recorder: Recorder, op: OpOverload, x: Tensor, new: Any = 0, *_: Any) -> Tensor:
    if not isinstance(new, Tensor):
        new = torch.full(x.shape, new, dtype=x.dtype)
    new = new if new.dtype == x.dtype else new.to(x.dtype)
    return recorder.write(x, new.expand(x.shape))


@_rule("fill_diagonal_")
def _fill_diagonal(
    recorder: Recorder, op: OpOverload, x: Tensor, value: Any, wrap: bool = False
) -> Tensor:
    first, *others = torch.meshgrid(*map(torch.arange, x.shape), indexing="ij")
    first = first % (x.shape[1] + 1) if wrap else first
    return x.masked_fill_(functools.reduce(Tensor.__and__, (first == n for n in others)), value)


@_rule("index_put")
def _index_put(
    recorder: Recorder, op: OpOverload, x: Tensor, indices: Any, new: Tensor, add: bool = False
) -> Any:
    """`x[mask] = number`, or `= row`, as a `where`, which never waits for the host."""
    *skipped, mask = indices
    is_mask = mask is not None and mask.dtype == torch.bool and all(i is None for i in skipped)
    if add or not is_mask or new.dim() > x.dim() - len(skipped) - mask.dim():
        return NotImplemented
    for _ in range(x.dim() - len(skipped) - mask.dim()):
        mask = mask.unsqueeze(-1)
    return torch.where(mask, new if new.dtype == x.dtype else new.to(x.dtype), x)


@_rule("dropout")
def _dropout(recorder: Recorder, op: OpOverload, x: Tensor, p: float, train: bool) -> Tensor:
    return aten.native_dropout(x, p, True)[0] if train and p else x


@_rule("scaled_dot_product_attention")
def _attention(recorder: Recorder, op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """A derivative through it needs the mask of its dropout."""
    if Question.DRAWS_INSIDE in recorder.answers.changed and by_name(op, args, kwargs)["dropout_p"]:
        with sdpa_kernel(SDPBackend.MATH):
            return op.decompose(*args, **kwargs)
    return NotImplemented


@_rule("rrelu_with_noise", "rrelu_with_noise_")
def _rrelu(recorder: Recorder, op: OpOverload, *args: Any, **kwargs: Any) -> Tensor:
    """torch's functional form of this op has no gradient for negative inputs."""
    x, _, lower, upper, training, generator = by_name(op, args, kwargs).values()
    slope = (lower + upper) / 2
    if training:
        slope = torch.empty_like(x).uniform_(lower, upper, generator=generator)
    result = torch.where(x > 0, x, x * slope)
    return x.copy_(result) if op is aten.rrelu_with_noise_.default else result


@_rule("batch_norm", "native_batch_norm", "_native_batch_norm_legit")
def _batch_norm(recorder: Recorder, op: OpOverload, *args: Any) -> Any:
    if op is aten._native_batch_norm_legit.no_stats:
        return NotImplemented
    x, weight, bias, mean, variance, training, momentum, eps = args[:8]
    if mean is None:
        parts = aten._native_batch_norm_legit.no_stats(x, weight, bias, True, momentum, eps)
    elif not training:
        parts = aten._native_batch_norm_legit_no_training(*args[:5], momentum, eps)
    else:
        parts = aten._native_batch_norm_legit_functional(*args[:8])
        with torch.no_grad():  # the op gives its new statistics no gradient
            for statistic, new in zip((mean, variance), parts[3:], strict=True):
                facts(recorder.read(new)).flows = False
                statistic.copy_(new)
    return parts[0] if op is aten.batch_norm.default else tuple(parts[:3])


@_rule("instance_norm")
def _instance_norm(recorder: Recorder, op: OpOverload, *args: Any) -> Any:
    """With running statistics it writes them, though its schema does not say so."""
    x, weight, bias, mean, variance, own_statistics, momentum, eps, cudnn = args
    if mean is None or not own_statistics:
        return NotImplemented
    with torch.no_grad():
        dims = list(range(2, x.dim()))
        mean.lerp_(x.mean(dims).mean(0).to(mean.dtype), momentum)
        variance.lerp_(x.var(dims).mean(0).to(variance.dtype), momentum)
    return op(x, weight, bias, None, None, True, momentum, eps, cudnn)


@_rule("cdist")
def _cdist(recorder: Recorder, op: OpOverload, x: Tensor, y: Tensor, *args: Any) -> Any:
    """It picks a method by the number of rows, which is no condition of the program's."""
    if not same_shape(x.shape[:-2], y.shape[:-2]):
        return NotImplemented
    with without_guards(recorder.fakes.mode):
        return _plainly(recorder, op, x, y, *args)


@_rule("embedding", "embedding_bag")
def _dense_gradient(recorder: Recorder, op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    given = by_name(op, args, kwargs)
    return op(*(given | {"sparse": False}).values()) if given["sparse"] else NotImplemented


@_rule("_grouped_mm", "transformers::grouped_mm_fallback")
def _grouped_mm(
    recorder: Recorder, op: OpOverload, x: Tensor, weights: Tensor, ends: Any = None, *rest: Any
) -> Any:
    if x.dim() != 2 or weights.dim() != 3 or any(option is not None for option in rest):
        return NotImplemented
    return _plainly(recorder, grouped_matmul, x, weights, ends)


def _plainly(recorder: Recorder, op: Any, *args: Any) -> Tensor:
    found: Tensor = recorder.record(op, args, {})
    return found
