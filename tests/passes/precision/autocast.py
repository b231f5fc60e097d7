"""What CUDA's torch.autocast does to a program. Without a GPU it is asked with fake tensors."""

from contextlib import contextmanager, nullcontext

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from stepgraph._ir.context import Context
from stepgraph._ir.evaluation import call
from stepgraph._ir.nodes import (
    describe,
    info,
    is_bind,
    is_computation,
    is_float,
    is_item,
    tensor_type,
)
from stepgraph._ir.op import op_name

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


def dtypes_of(program, op, module=None):
    """The dtype of the first input of each such op, in order."""
    nodes = (n for n in program._body.graph.nodes if is_computation(n) and op_name(n.target) == op)
    return [tensor_type(n.args[0]).dtype for n in nodes if module in (None, info(n).module)]


def differences_from_autocast(forward, converted, dtype, *, fake):
    """The ops of `forward` whose result under autocast has another dtype than in `converted`."""
    ours = {info(n).site: n for n in converted._body.graph.nodes if not is_bind(n)}
    body, values, found = forward._body, {}, []
    context = Context(torch.device("cuda"), body.dims)
    with FakeTensorMode() if fake else nullcontext(), _cuda_autocast(dtype), torch.no_grad():
        for node in body.graph.nodes:
            if node.op == "placeholder":
                given = (body.example | body.values)[info(node).name]
                empty = torch.empty(given.shape, dtype=given.dtype, device="cuda")
                values[node] = empty if fake else empty.copy_(given)
            elif not is_bind(node):
                values[node] = call(node, values.__getitem__, context)
                if is_float(node) and not (is_item(node) and _is_statistic(node)):
                    found.append((node, tensor_type(ours[info(node).site]).dtype))
    assert dtype in {result for _, result in found}
    return [f"{_name(n)}: {own}" for n, own in found if own != values[n].dtype]


def _name(node):
    return f"result {node.args[1]} of {describe(node.args[0])}" if is_item(node) else describe(node)


def _is_statistic(item):
    """Batch norm's further results, whose dtype fake tensors get wrong."""
    return op_name(item.args[0].target) == "batch_norm" and item.args[1] > 0


@contextmanager
def _cuda_autocast(dtype):
    """torch.autocast itself switches off where there is no GPU."""
    previous = torch.get_autocast_dtype("cuda")
    torch.set_autocast_dtype("cuda", dtype)
    torch.set_autocast_enabled("cuda", True)
    try:
        yield
    finally:
        torch.set_autocast_enabled("cuda", False)
        torch.set_autocast_dtype("cuda", previous)
        torch.clear_autocast_cache()
