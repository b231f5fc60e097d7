"""A fused op from outside the package: the gate `relu(gate)² * up`, with a Triton kernel.

Importing this module is enough for `P.training` to use it, and for `sg.load` to read a program
that holds it. `python samples/squared_relu.py` tests it, and trains a small model with it.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor, nn
from torch.fx import Node

import stepgraph as sg
from stepgraph import passes as P

BLOCK = 1024


# The definition is what the op means, and what runs where no implementation serves.
@sg.op("samples", sharding="gate: ..., up: ... -> ...")
def squared_relu_gate(gate: Tensor, up: Tensor) -> Tensor:
    return gate.relu().square() * up


# The pattern, by which P.FusePatterns finds the op in models that know nothing of it.
relu = sg.Pattern("relu", sg.Pattern.any("gate"))


@squared_relu_gate.pattern(relu**2 * sg.Pattern.any("up"))
def fuse(draft: sg.Draft, node: Node, gate: Node, up: Any) -> Node | str:
    if not isinstance(up, Node) or draft.type_of(gate) != draft.type_of(up):
        return "the two factors differ in type"
    return draft.emit(squared_relu_gate, gate, up)


@triton.jit
def forward_kernel(gate, up, y, count, BLOCK: tl.constexpr):  # noqa: ANN001, ANN201
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    g = tl.load(gate + at, at < count).to(tl.float32)
    positive = tl.where(g < 0, 0, g)  # NaN stays NaN
    tl.store(y + at, positive * positive * tl.load(up + at, at < count), at < count)


@triton.jit
def backward_kernel(gate, up, dy, dgate, dup, count, BLOCK: tl.constexpr):  # noqa: ANN001, ANN201
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    g = tl.load(gate + at, at < count).to(tl.float32)
    positive = tl.where(g < 0, 0, g)
    shared = positive * tl.load(dy + at, at < count)
    tl.store(dgate + at, 2 * shared * tl.load(up + at, at < count), at < count)
    tl.store(dup + at, shared * positive, at < count)


def launch(kernel: Any, *tensors: Tensor) -> None:
    if count := tensors[0].numel():
        kernel[(triton.cdiv(count, BLOCK),)](*(x.contiguous() for x in tensors), count, BLOCK)


# A compiled step traces the implementation on fake tensors, so each launch is a custom op.
@torch.library.custom_op("samples::gate_forward", mutates_args=())
def gate_forward(gate: Tensor, up: Tensor) -> Tensor:
    launch(forward_kernel, gate, up, y := gate.new_empty(gate.shape))
    return y


@torch.library.custom_op("samples::gate_backward", mutates_args=())
def gate_backward(gate: Tensor, up: Tensor, dy: Tensor) -> tuple[Tensor, Tensor]:
    gradients = gate.new_empty(gate.shape), gate.new_empty(gate.shape)
    launch(backward_kernel, gate, up, dy, *gradients)
    return gradients


gate_forward.register_fake(lambda gate, up: gate.new_empty(gate.shape))
gate_backward.register_fake(
    lambda gate, up, dy: (gate.new_empty(gate.shape), up.new_empty(up.shape))
)
gate_forward.register_autograd(
    lambda ctx, dy: gate_backward(*ctx.saved_tensors, dy),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def unsupported(gate: Tensor, up: Tensor) -> str:
    return "" if (gate.shape, gate.dtype) == (up.shape, up.dtype) else "its factors differ in type"


@squared_relu_gate.implementation("Triton kernel", unsupported=unsupported)
def by_triton(gate: Tensor, up: Tensor) -> Tensor:
    return gate_forward(gate, up)


@sg.testing.samples(squared_relu_gate)
def samples(dtype: torch.dtype, large: bool) -> Iterator[sg.testing.Sample]:
    gate, up = torch.randn(2, 3001 if large else 3, 77).to(dtype)
    yield sg.testing.Sample(gate, up)
    yield sg.testing.Sample(gate.t(), up.t())
    yield sg.testing.Sample(gate[:0], up[:0])
    yield sg.testing.Sample(gate, up[0])  # left to the definition


class GatedMlp(nn.Module):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.gate, self.up = nn.Linear(width, 4 * width), nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        return F.mse_loss(self.down(F.relu(self.gate(x)).square() * self.up(x)), x)


def main() -> None:
    sg.testing.assert_op_works(squared_relu_gate)
    batch = {"x": torch.randn(256, 64)}
    program = sg.export(GatedMlp(), batch).apply(*P.training(P.AdamW(1e-2), precision="bf16"))
    print(sg.testing.assert_matches_baseline(program))
    exe = sg.Executor(program)
    losses = [float(exe.run(batch)["loss"]) for _ in range(20)]
    print(f"The loss fell from {losses[0]:.3f} to {losses[-1]:.3f}.")


if __name__ == "__main__":
    main()
