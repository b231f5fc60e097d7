"""Makes the model and its program draw the same numbers, and break near ties in the same way.

From one seed they need not: the program lacks the draws that nothing uses, draws on its own device
and in its own layouts, and may get another attention kernel. And one token that rounding sends to
another expert changes that expert's gradient outright.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from stepgraph._compat.cuda import cudnn_settings
from stepgraph._compat.dispatch import TorchDispatchMode, by_name, takes
from stepgraph._compat.overloads import is_mutable
from stepgraph._compat.patches import Patches

from ..tracer.fakes import map_tensors, tensors_in

aten = torch.ops.aten
# These jump when their arguments move a little.
_CHOICES = frozenset(
    ["topk", "sort", "kthvalue", "median", "argmax", "argmin", "max", "min", "multinomial",
     "bernoulli", "round", "floor", "ceil", "trunc", "sign", "bucketize", "searchsorted",
     "gt", "ge", "lt", "le", "eq", "ne"]
)  # fmt: skip
_SAMPLES = 4096


def same_kernels(patches: Patches) -> None:
    """So that the bits agree. The program's batch norm is never cuDNN's, and convolutions in TF32
    would magnify that difference. Nor is it worth tuning a kernel for two calls."""

    def batch_norm(original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        with cudnn_settings(enabled=False):
            return original(*args, **kwargs)

    patches.wrap(torch, "batch_norm", batch_norm)
    patches.enter_context(cudnn_settings(benchmark=False, deterministic=True))


class SameChoices(TorchDispatchMode):
    """The first run under it leads. Later ones choose as it did where they are `near` it.

    If the runs hold the same rows in other orders, dropout must draw `by_columns`.
    """

    def __init__(self, device: torch.device, near: float, by_columns: bool = False) -> None:
        super().__init__()
        self._by_columns = by_columns
        self.leads, self._device, self._near = True, device, near
        self._chosen_from: dict[Hashable, list[list[Tensor]]] = defaultdict(list)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = op.overloadpacket.__name__, kwargs or {}
        if not all(x.layout is torch.strided and not x.is_nested for x in tensors_in(args)):
            return op(*args, **kwargs)
        to_integers = name == "_to_copy" and kwargs.get("dtype") in (torch.int32, torch.int64)
        if (name in _CHOICES or to_integers) and args[0] is not None:
            args = self._snapped(op, args)
        if name == "native_dropout" and args[2] is not False:
            x, keep = args[0], 1 - args[1]
            mask = self._draw(aten.bernoulli.p, (x, keep), {})
            return x * mask.div(keep or 1), mask.bool()
        if name.startswith("rrelu_with_noise") and "backward" not in name:
            return self._rrelu(op, args, kwargs)
        if torch.Tag.nondeterministic_seeded in op.tags and kwargs.get("generator") is None:
            return self._draw(op, args, kwargs)
        result = op(*args, **kwargs)
        return result.zero_() if name.startswith(("empty", "new_empty")) else result

    def _draw(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The numbers depend only on the seed, and on each element's index."""
        for generator in (torch.default_generator, *torch.cuda.default_generators):
            generator.manual_seed(generator.initial_seed())
        if (
            self._by_columns
            and op in (aten.bernoulli.p, aten.bernoulli_.float)
            and args[0].dim() > 1
        ):
            row = self._draw(op, (args[0].new_empty(args[0].shape[-1]), *args[1:]), kwargs)
            return (args[0] if is_mutable(op) else torch.empty_like(args[0])).copy_(row)
        given = tensors_in(args)
        if op.namespace != "aten" or len(given) > 2:  # a whole layer, such as cuDNN's LSTM
            return op(*args, **kwargs)
        home = kwargs.get("device") or (given[0].device if given else "cpu")
        options = {name: x for name, x in kwargs.items() if name not in ("out", "pin_memory")}
        options |= {"device": self._device} if takes(op, "device") else {}
        options |= {"out": kwargs["out"].to(self._device)} if "out" in kwargs else {}
        layout = torch.contiguous_format
        moved = map_tensors(lambda x: x.to(self._device, memory_format=layout, copy=True), args)
        result = op(*moved, **options)
        if is_mutable(op):
            return (kwargs["out"] if "out" in kwargs else given[0]).copy_(result)
        return map_tensors(lambda x: x.to(home), result)

    def _rrelu(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        x, slopes, lower, upper, training, *_ = by_name(op, args, kwargs).values()
        if not training:
            return op(*args, **kwargs)
        slopes.copy_(torch.where(x > 0, 1, self._draw(aten.uniform.default, (x, lower, upper), {})))
        return x.mul_(slopes) if op is aten.rrelu_with_noise_.default else x * slopes

    def _snapped(self, op: Any, args: Any) -> Any:
        floats = [x for x in tensors_in(args) if x.is_floating_point()]
        if not floats:
            return args
        copies = [x.to("cpu", copy=True, memory_format=torch.contiguous_format) for x in floats]
        earlier = self._chosen_from[op, tuple((x.dtype, x.shape) for x in floats)]
        if self.leads:
            earlier.append(copies)
            return args
        # Each layer has left a candidate, so whole tensors are compared only with the likeliest.
        likeliest = min(earlier, key=lambda each: _distance(copies, each, _SAMPLES), default=None)
        if likeliest is None or _distance(copies, likeliest) > self._near:
            return args
        nearest = dict(zip(map(id, floats), likeliest, strict=True))
        return map_tensors(lambda x: nearest[id(x)].to(x.device) if id(x) in nearest else x, args)


def _distance(xs: list[Tensor], ys: list[Tensor], samples: int | None = None) -> float:
    def sample(x: Tensor) -> Tensor:
        return x.view(-1)[:: x.numel() // samples | 1] if samples else x

    return max(map(_relative_distance, map(sample, xs), map(sample, ys)))


def _relative_distance(x: Tensor, y: Tensor) -> float:
    x, y = (each.double().nan_to_num(0, 0, 0) for each in (x, y))
    return float((x - y).norm() / y.norm().clamp_min(1e-300))
