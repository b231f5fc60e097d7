"""Records the low-level ops that torch runs on fake tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table as decomposition_table
from torch._decomp import get_decompositions
from torch.fx import Graph, Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
from torch.fx.experimental.proxy_tensor import make_fx as make_fx
from torch.nn import attention
from torch.utils import deterministic

from .fakes import fake_dispatch
from .faults.batch_norm import TRAINING_NORMS, with_wide_statistics

_ATTENTION_KERNELS = ("flash", "mem_efficient", "cudnn", "math")


def inside_function_forward() -> bool:
    """An autograd.Function turns forward-mode gradients off there, and `no_grad` does not."""
    return not torch._C._is_fwd_grad_enabled()


def outside_function_forward() -> AbstractContextManager[None]:
    """In this block `inside_function_forward` is false, even in inference mode."""
    return torch.autograd.forward_ad._set_fwd_grad_enabled(True)


class Recording:
    """A trace in progress. Each node has its fake result in `meta["val"]`."""

    def __init__(self) -> None:
        self._tracer: Any = get_proxy_mode().tracer  # type: ignore[union-attr]

    @contextmanager
    def collecting(self) -> Iterator[list[Node]]:
        """When the block ends, the list holds the nodes of the ops that ran in it."""
        graph, nodes = self._tracer.graph, list[Node]()
        last = next(iter(reversed(graph.nodes)), None)
        yield nodes
        for node in reversed(graph.nodes):
            if node is last:
                break
            nodes.append(node)
        nodes.reverse()

    def node_of(self, tensor: Tensor) -> Node:
        return get_proxy_slot(tensor, self._tracer).proxy.node

    def constant(self, node: Node) -> Any:
        """What a `get_attr` node reads: a tensor, or the graph that a higher-order op takes."""
        return getattr(self._tracer.root, str(node.target))


class _Finished(Exception):
    """Ends a trace without the time that torch takes to generate its code."""


def record(
    function: Callable[[Recording], None], mode: Any, sizes: Sequence[Any], split: Iterable[Any]
) -> None:
    """Run `function` on fakes of `mode`, which may have the symbolic `sizes`.

    The ops in `split` are recorded as the simpler ones that torch defines them by.
    """

    def run(*_: Any) -> None:
        function(Recording())
        raise _Finished

    decompositions: Any = get_decompositions(list(split))
    for norm in decompositions.keys() & TRAINING_NORMS:
        decompositions[norm] = partial(with_wide_statistics, decompositions[norm])
    with suppress(_Finished), fake_dispatch(mode):
        make_fx(run, decompositions)(*sizes)


def graph_of(function: Callable[..., Any], mode: Any, sizes: Sequence[Any]) -> Graph:
    """The arithmetic that `function` does on the symbolic `sizes`."""
    with mode:
        return make_fx(lambda *given: function(*given))(*sizes).graph


def tracing_settings() -> list[Any]:
    """Those by which torch chooses, while an op is traced, what that op comes to."""
    backends: Any = torch.backends
    cuda, cudnn, mkldnn = backends.cuda, backends.cudnn, backends.mkldnn
    precisions = cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn
    return [
        torch.__version__,
        torch.get_default_dtype(),
        torch.get_deterministic_debug_mode(),
        deterministic.fill_uninitialized_memory,  # type: ignore[attr-defined]
        [getattr(cuda, f"{kind}_sdp_enabled")() for kind in _ATTENTION_KERNELS],  # the CPU's too
        torch._C._get_sdp_priority_order(),
        attention.current_flash_attention_impl(),
        cuda.fp16_bf16_reduction_math_sdp_allowed(),
        cuda.matmul.allow_fp16_accumulation,
        [part.fp32_precision for part in precisions],
        (cudnn.enabled, cudnn.deterministic, cudnn.benchmark, mkldnn.enabled, mkldnn.deterministic),
    ]
