"""What an expert builds from stock PyTorch, and what most people run."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from .timing import Step
from .workloads import DTYPES, LEARNING_RATE, MAX_NORM, WEIGHT_DECAY, Batch, Workload

Update = Callable[[list[Tensor]], None]


def foreach_lamb(parameters: Sequence[Tensor], loss_scale: Tensor | None = None) -> Update:
    """Clip and LAMB in torch._foreach ops, under torch.compile."""
    weights = [parameter.detach() for parameter in parameters]
    m, v = ([torch.zeros_like(weight) for weight in weights] for _ in range(2))
    step = torch.zeros((), device="cuda")

    @torch.compile(fullgraph=True)
    def update(gradients: list[Tensor]) -> None:
        norm = torch.stack(torch._foreach_norm(gradients)).norm()
        unscale = 1 if loss_scale is None else 1 / loss_scale
        g = torch._foreach_mul(
            gradients, (MAX_NORM / (norm * unscale + 1e-6)).clamp(max=1) * unscale
        )
        step.add_(1)
        torch._foreach_lerp_(m, g, 0.1)
        torch._foreach_mul_(v, 0.999)
        torch._foreach_addcmul_(v, g, g, 0.001)
        root = torch._foreach_add(torch._foreach_sqrt(torch._foreach_div(v, 1 - 0.999**step)), 1e-6)
        u = torch._foreach_div(torch._foreach_div(m, 1 - 0.9**step), root)
        u = torch._foreach_add(u, weights, alpha=WEIGHT_DECAY)
        p_norms, u_norms = (torch.stack(torch._foreach_norm(x)) for x in (weights, u))
        ratios = torch.where((p_norms > 0) & (u_norms > 0), p_norms / u_norms, 1) * LEARNING_RATE
        torch._foreach_sub_(weights, torch._foreach_mul(u, ratios.unbind()))

    return update


def fused_adamw(parameters: Sequence[Tensor], loss_scale: Tensor | None = None) -> Update:
    """torch's fused AdamW. The clip goes in as its gradient scale, which saves it a pass."""
    optimizer = torch.optim.AdamW(
        parameters, LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True, capturable=True
    )

    def update(gradients: list[Tensor]) -> None:
        scale = 1 if loss_scale is None else loss_scale
        norm = torch.nn.utils.get_total_norm(gradients) / scale
        optimizer.grad_scale = ((norm + 1e-6) / MAX_NORM).clamp(min=1) * scale  # type: ignore[attr-defined]
        optimizer.step()

    return update


class CompiledPeer:
    """torch.compile of the model and loss under autocast, channels-last for convolutions.

    In fp16 it scales the loss, but is spared the overflow check that stepgraph makes.
    """

    def __init__(self, workload: Workload, model: nn.Module, *, dynamic: bool = False) -> None:
        self._model = model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.parameters = list(model.parameters())
        self.loss_scale = (
            torch.tensor(1024.0, device="cuda") if workload.precision == "fp16" else None
        )

        # Left to choose when to pad the vocabulary, Inductor compiles again for short batches, and
        # in torch 2.11 ptxas then spends many minutes on one tiling of attention's softmax.
        @torch.compile(dynamic=dynamic, options={"force_shape_pad": True} if dynamic else None)
        def loss(batch: Batch) -> Tensor:
            with torch.autocast("cuda", DTYPES[workload.precision]):
                return workload.loss(model, **batch)

        self._loss = loss

    def step(self, batch: Batch, update: Update) -> Step:
        batch = {
            name: x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x
            for name, x in batch.items()
        }

        def run() -> None:
            self._model.zero_grad()
            self._loss(batch).backward(self.loss_scale)
            with torch.no_grad():
                update([p.grad for p in self.parameters if p.grad is not None])

        return run


def eager(
    workload: Workload, model: nn.Module, update: Update | None = None
) -> Callable[[Batch], None]:
    """Autocast with `update`, by default timm's LAMB, which clips by itself."""
    import timm.optim

    optimizer = timm.optim.Lamb(
        model.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY, max_grad_norm=MAX_NORM
    )
    scaler = torch.amp.GradScaler(init_scale=1024, enabled=workload.precision == "fp16")

    def run(batch: Batch) -> None:
        model.zero_grad()
        with torch.autocast("cuda", DTYPES[workload.precision]):
            loss = workload.loss(model, **batch)
        scaler.scale(loss).backward()
        if update:
            update([p.grad for p in model.parameters() if p.grad is not None])
        else:
            scaler.step(optimizer)
            scaler.update()

    return run
