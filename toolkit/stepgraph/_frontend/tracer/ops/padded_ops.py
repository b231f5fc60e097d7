"""What each op does on a selection, whose rows are followed by copies that must not count."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from stepgraph._frontend.tracer.fakes import Result, spelling
from stepgraph._ir.op import op_name

from .across_rows import RULES, Given, dims_of, filled, position, refilled

if TYPE_CHECKING:
    from .selections import Selections

aten = torch.ops.aten
_NONE, _MEAN = 0, 1  # of `reduction`
_NEUTRAL = {"sum": 0, "mean": 0, "prod": 1, "any": False, "all": True, "logsumexp": -math.inf,
            "linalg_vector_norm": 0, "norm": 0, "nansum": 0, "count_nonzero": 0}  # fmt: skip
# The copies change none of these values, though they would share the gradient.
_EXTREMES = {"amax": -math.inf, "max": -math.inf, "amin": math.inf, "min": math.inf,
             "argmax": -math.inf, "argmin": math.inf}  # fmt: skip
_LOSSES = ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "binary_cross_entropy",
           "binary_cross_entropy_with_logits", "kl_div", "cross_entropy", "nll_loss",
           "nll_loss_nd", "cosine_embedding_loss", "margin_ranking_loss", "triplet_margin_loss",
           "hinge_embedding_loss", "soft_margin_loss", "poisson_nll_loss",
           "multi_margin_loss")  # fmt: skip
# These treat all entries alike along each dimension that their result still has, but for `dim`.
_ROW_WISE = frozenset(
    ["cast", "clone", "contiguous", "dropout", "expand", "unsqueeze", "squeeze", "permute", "t",
     "transpose", "select", "slice", "unbind", "split", "split_with_sizes", "cat", "stack", "index",
     "gather", "index_select", "linear", "embedding", "layer_norm", "rms_norm", "one_hot",
     "cdist", "glu", "prelu", "cosine_similarity", "pairwise_distance", "where", "masked_fill",
     "gelu", "silu", "leaky_relu", "softplus", "log_sigmoid", "arange", "zeros", "ones", "full",
     "zeros_like", "ones_like", "full_like", "rand", "randn",
     "rand_like", "randn_like", "floor_divide", "rsub", "__and__", "__or__", "isclose",
     "hardswish", "roll", "cummax", "cummin", "kthvalue", "linalg_cross", "fft_fft", "fft_ifft",
     "fft_rfft", "fft_irfft", "view_as_real", "view_as_complex",
     *_NEUTRAL, *_EXTREMES, *_LOSSES, *RULES]
)  # fmt: skip
# These treat the samples of a batch alike.
_BATCHED = re.compile(
    r"conv(_transpose)?\dd|(adaptive_)?(avg|max)_pool\dd|upsample_\w+|group_norm|instance_norm|"
    r"batch_norm|pixel_(un)?shuffle"
)
# torch says these in other ops, with no question about the number of rows.
DECOMPOSED = ("hstack", "vstack", "concat", "concatenate", "outer", "cross", "linalg_norm",
              "nanmean", "tile", "atleast_1d", "atleast_2d")  # fmt: skip
_SCATTERS = ("scatter", "scatter_add", "scatter_reduce", "index_copy", "index_reduce")
_INSERTS_DIM = ("unsqueeze", "stack", "squeeze", "index_select", "gather")


def rewrite(rows: Selections, op: Any, args: Any, kwargs: dict[str, Any], given: Given) -> Any:
    """The op in other ops; NotImplemented if it needs none."""
    name, x = op_name(op), args[0]
    if given and (torch.Tag.pointwise in op.tags or name == "scalar_tensor"):
        if not any(rows.involves(a) for a in args if not isinstance(a, Tensor)):
            return NotImplemented
        numbers = [a if isinstance(a, Tensor) else rows.real(a) for a in args]
        if name == "scalar_tensor":
            return numbers[0].to(given["dtype"] or torch.get_default_dtype())
        return op.overloadpacket(*numbers, **kwargs)
    if name in _LOSSES:
        return _loss(rows, op, given)
    if name == "index" and rows.involves(x.shape[: len(args[1])]):
        return op(x, _from_the_start(rows, x, rows.without_masks(args[1])))
    if name in ("index_put", "index_add"):
        return put_back(rows, given)
    if name == "gather":
        return _by_whole_rows(rows, name, given)
    if name in _SCATTERS:
        found = _by_whole_rows(rows, name, given)
        return _scattered(rows, op, given) if found is NotImplemented else found
    if name in ("triu", "tril", "eye") and not rows.involves(given.get("diagonal")):
        return refilled(rows, op(*args, **kwargs))  # the chosen rows are in their places
    if name in RULES and _is_across(rows, given):
        return RULES[name](rows, op, given)
    is_reduction = name in (_NEUTRAL | _EXTREMES) and "other" not in given
    is_reduction &= (given.get("ord", given.get("p")) or 0) >= 0  # a norm that a zero would decide
    if is_reduction and (across := sorted({*rows.dims(x.shape)} & dims_of(x, given))):
        if name in _EXTREMES and not x.is_floating_point():
            return op(refilled(rows, x), *args[1:], **kwargs)
        if name in ("argmax", "argmin") and given["dim"] is None and across != [0]:
            return NotImplemented  # its position would count the copies
        kept = filled(rows, x, (_NEUTRAL | _EXTREMES)[name], across)
        if name != "mean":
            return op(kept, *args[1:], **kwargs)
        dims = sorted(dims_of(x, given))
        total = kept.sum(dims, keepdim=bool(given.get("keepdim")), dtype=given.get("dtype"))
        return total / rows.real(math.prod(x.shape[dim] for dim in dims))
    if name == "addmm" and not rows.involves((x, args[1].shape[-1], args[2])):
        return op(*args, **kwargs)
    if name in ("matmul", "mm", "bmm", "mv", "dot"):
        y = args[1]
        if rows.involves(x.shape[-1]):
            x, y = filled(rows, x, 0, [x.dim() - 1]), filled(rows, y, 0, [max(y.dim() - 2, 0)])
        return op(x, y)
    return NotImplemented


def _is_across(rows: Selections, given: Given) -> bool:
    parts = given.get("tensors") or [next(iter(given.values()))]
    bounds = [given.get(name) for name in ("start", "end", "index", "key", "value", "pad")]
    by_rows = any(x.dim() and dims_of(x, given) & {*rows.dims(x.shape)} for x in parts)
    return by_rows or rows.involves(bounds)


def is_row_wise(rows: Selections, op: Any, given: Given, results: Any) -> bool:
    name = op_name(op)
    x: Any = next(iter(given.values()), None)
    first = results[0] if isinstance(results, list | tuple) and results else results
    if not isinstance(first, Result) or name == "cast":
        return True
    x = x[0] if isinstance(x, list | tuple) and name in ("cat", "stack") else x
    before, after = rows.dims(getattr(x, "shape", ())), rows.dims(first.shape)
    if name in ("new_zeros", "new_ones", "new_full"):
        return not rows.involves(given.get("fill_value"))
    if name == "repeat":
        counts = given["repeats"]
        return not rows.involves(counts) and all(spelling(counts[dim]) == 1 for dim in after)
    if name == "diagonal":
        sizes = {spelling(x.shape[given[dim]]) for dim in ("dim1", "dim2")}
        return len(sizes) == 1 and spelling(given["offset"]) == 0
    if name == "reshape":  # the chosen elements must stay in front
        leading = [math.prod(y.shape[: d[0]]) for y, d in ((x, before), (first, after)) if d]
        return len(before) == len(after) == 1 and spelling(leading[0]) == spelling(leading[1])
    if _BATCHED.fullmatch(name):
        dims = [rows.dims(each.shape) for each in given.values() if isinstance(each, Tensor)]
        return (x.dim() > 2 or "norm" in name) and all(each in ([], [0]) for each in dims)
    if not (name in _ROW_WISE or (given and torch.Tag.pointwise in op.tags)):
        return False
    if name in ("linear", "layer_norm", "rms_norm", "pairwise_distance", "cdist"):
        return not rows.involves(x.shape[-1:])
    numbers = [a for a in given.values() if not isinstance(a, Tensor | list | tuple)]
    if name != "arange" and rows.involves((numbers, given.get("shifts"))):
        return False
    has_dims = "dim" in given or name in ("flip", "roll")
    if name in _INSERTS_DIM or not has_dims or not before:
        return bool(after) or name == "index"
    return dims_of(x, given).isdisjoint(before)


def _call(op: Any, given: Given, **changed: Any) -> Any:
    return op(**{**given, **changed})


def _loss(rows: Selections, op: Any, given: Given) -> Any:
    x = next(iter(given.values()))
    target = given.get("target", x)
    if op_name(op) == "cross_entropy" and rows.involves(x.shape[1:2]):  # as in a contrastive loss
        if target.is_floating_point() or given["label_smoothing"] or given["weight"] is not None:
            raise rows.refusal("smooths or weighs a loss over classes whose number")
        given = {**given, "self": filled(rows, x, -math.inf, [1])}
        given["target"] = target = refilled(rows, target)
    elif op_name(op).startswith(("cosine", "triplet", "multi")) and rows.dims(x.shape) != [0]:
        raise rows.refusal(f"calls {op_name(op)} on rows whose number")
    if given["reduction"] == _NONE:
        return _call(op, given)
    if "ignore_index" in given and not target.is_floating_point():
        target = torch.where(rows.chosen(target), target, given["ignore_index"])
        return _call(op, given, target=target)
    each = _call(op, given, reduction=_NONE)
    total = torch.where(rows.chosen(each), each, 0).sum()
    return total / rows.real(each.numel()) if given["reduction"] == _MEAN else total


def _by_whole_rows(rows: Selections, name: str, given: Given) -> Any:
    """As indexing, if one index serves all columns of a row."""
    x, index, values = given["self"], given["index"], given.get("src", given.get("source"))
    if given["dim"] != 0 or "reduce" in given:
        return NotImplemented
    if name != "index_copy":
        is_whole = index.shape[1:] == x.shape[1:] and not rows.involves(x.shape)
        fits = values is None or spelling(values.shape[0]) == spelling(index.shape[0])
        index = rows.repeated(index) if is_whole and fits else None
    if index is not None and name == "gather":
        return x[index]
    if index is None or values is None or values.shape[1:] != x.shape[1:]:
        return NotImplemented
    adds = name == "scatter_add"
    return put_rows(rows, x, [index], values, adds)


def _scattered(rows: Selections, op: Any, given: Given) -> Any:
    """Within each chosen row, or of the chosen rows, whose copies go to a spare row."""
    x, index = given["self"], given["index"]
    dim = given["dim"] % x.dim()
    is_by_rows = op_name(op).startswith("index")
    across = [dim] if is_by_rows and rows.involves(index) else rows.dims(index.shape)
    if not across or rows.involves(given.get("value")):
        return NotImplemented
    if across == [dim] and not rows.involves(x):
        size = x.shape[dim]
        index = index + (index >= size)  # past the spare row, so that it stays an error
        moved = torch.where(rows.chosen(index), index, size)
        return _with_spare_row(x, dim, lambda x: _call(op, given, self=x, index=moved))
    is_aligned = all(spelling(index.shape[each]) == spelling(x.shape[each]) for each in across)
    is_within = across == rows.dims(x.shape) and dim not in across and is_aligned
    return _call(op, given) if is_within else NotImplemented


def _with_spare_row(x: Tensor, dim: int, write: Callable[[Tensor], Tensor]) -> Tensor:
    """`write` gets one more row, for the copies, which is then dropped."""
    return write(torch.cat([x, x.narrow(dim, 0, 1)], dim)).narrow(dim, 0, x.shape[dim])


def put_rows(rows: Selections, x: Tensor, indices: Any, values: Tensor, adds: bool) -> Any:
    return put_back(rows, {"self": x, "indices": indices, "values": values, "accumulate": adds})


def put_back(rows: Selections, given: Given) -> Any:
    """`x[mask] = values`, and its kin."""
    x = given["self"]
    if "index" in given:
        dim, source = given["dim"] % x.dim(), given["source"]
        index, alpha = given["index"], given["alpha"]

        def add() -> Any:
            kept = torch.where(rows.chosen(source, [dim]), source, 0)
            return x.index_add(dim, index, kept, alpha=alpha)

        return rows.put_back(x, [index], source, True, add) if (dim, alpha) == (0, 1) else add()
    indices = rows.without_masks(given["indices"])
    dim = next(dim for dim, index in enumerate(indices) if index is not None)
    index, size = indices[dim], x.shape[dim]
    if index is None or not rows.dims(index.shape):
        return NotImplemented
    values, adds = given["values"], given["accumulate"]

    def put() -> Any:
        moved = _from_the_start(rows, x, indices)
        moved[dim] = torch.where(rows.chosen(index), moved[dim] % size, size)
        return _with_spare_row(x, dim, lambda x: aten.index_put(x, moved, values, adds))

    if rows.involves(x.shape[: len(indices)]):
        return refilled(rows, put())
    return rows.put_back(x, indices, values, adds, put)


def _from_the_start(rows: Selections, x: Tensor, indices: Any) -> list[Any]:
    """In a selection, -1 is the last chosen row."""
    sized = zip(indices, x.shape, strict=False)
    return [position(rows, i, n) if i is not None and rows.involves(n) else i for i, n in sized]
