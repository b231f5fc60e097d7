"""What an expert builds from stock PyTorch, and what most people run."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from .agreement import Sample
from .workloads import DTYPES, LEARNING_RATE, MAX_NORM, WEIGHT_DECAY, Batch, Workload

Update = Callable[[list[Tensor]], None]
Loss = Callable[..., Tensor]  # of a batch's tensors, by name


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
        norm = torch.nn.utils.get_total_norm(gradients).float() / scale  # as the kernel takes it
        optimizer.grad_scale = ((norm + 1e-6) / MAX_NORM).clamp(min=1) * scale  # type: ignore[attr-defined]
        optimizer.step()

    return update


UPDATES = {"lamb": foreach_lamb, "adamw": fused_adamw}


def _attend(module: nn.Module, *heads_and_mask: Any, **options: Any) -> tuple[Tensor, None]:
    """An attention function for transformers, which builds no mask for one that it does not know.

    Right padding needs none in a causal model; documents and windows have a ready block mask.
    """
    query, key, value = (x.to(torch.get_autocast_dtype("cuda")) for x in heads_and_mask[:3])
    if (blocks := getattr(module, "block_mask", None)) is not None:
        y = _flex(query, key, value, block_mask=blocks, scale=options["scaling"], enable_gqa=True)
        return y.transpose(1, 2), None
    if (bias := options.get("position_bias")) is not None:
        options["position_bias"] = bias.to(query.dtype).contiguous()  # as the fused kernels need
    return sdpa_attention_forward(module, query, key, value, None, **options)


_flex = torch.compile(flex_attention, dynamic=False)
AttentionInterface.register("maskless", _attend)
_CUDNN_FIRST = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION]
_CUDNN_FIRST += [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def _without_masks(model: Any, batch: Batch) -> None:
    """Give a decoder's layers the attention function above, and the block masks that they need."""
    model.set_attn_implementation("maskless")
    length = batch["input_ids"].shape[1]
    documents = (batch["position_ids"][0] == 0).cumsum(0) if "position_ids" in batch else None

    @functools.cache
    def block_mask(window: int | None) -> BlockMask | None:
        def visible(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            seen = query >= key
            seen = seen if window is None else seen & (query - key < window)
            return seen if documents is None else seen & (documents[query] == documents[key])

        plain = window is None and documents is None
        return None if plain else create_block_mask(visible, None, None, length, length)

    for layer in model.model.layers:
        layer.self_attn.block_mask = block_mask(getattr(layer.self_attn, "sliding_window", None))


def _decoder_of(model: Any, batch: Batch) -> Any:
    """The language model, without peft's wrapper, set up for speed."""
    for module in model.modules():
        if hasattr(module, "cast_input_dtype_enabled"):
            module.cast_input_dtype_enabled = False
    decoder = model.get_base_model() if hasattr(model, "peft_config") else model
    _without_masks(decoder, batch)
    return decoder


@torch.compile(dynamic=False)
def _head_and_loss(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    following = F.pad(labels[:, 1:], (0, 1), value=-100)
    return F.cross_entropy(F.linear(hidden, weight).flatten(0, 1).float(), following.flatten())


def compiled(workload: Workload, model: Any, batch: Batch, *, dynamic: bool = False) -> Loss:
    """torch.compile of the model and its loss; of a decoder, block by block."""
    if workload.decoder:
        decoder = _decoder_of(model, batch)
        for block in (*decoder.model.layers, decoder.model.norm):
            block.compile(dynamic=False)

        def loss(labels: Tensor, attention_mask: Tensor | None = None, **inputs: Tensor) -> Tensor:
            hidden = decoder.model(**inputs).last_hidden_state
            return _head_and_loss(hidden, decoder.lm_head.weight, labels)

        return loss
    model.to(memory_format=torch.channels_last)
    if hasattr(model, "set_attn_implementation") and "attention_mask" not in batch:
        for part in model.modules():  # an encoder and a decoder each have a configuration
            if hasattr(part, "set_attn_implementation"):
                part.set_attn_implementation("maskless")
    # Left to choose when to pad the vocabulary, Inductor compiles again for short batches, and
    # in torch 2.11 ptxas then spends many minutes on one tiling of attention's softmax.
    options = {"force_shape_pad": True} if dynamic else None
    return torch.compile(functools.partial(workload.loss, model), dynamic=dynamic, options=options)


def liger(workload: Workload, model: Any, batch: Batch) -> Loss:
    """Liger's kernels as `use_liger_kernel` applies them, with the peer's attention."""
    from liger_kernel.transformers import _apply_liger_kernel_to_instance

    _apply_liger_kernel_to_instance(_decoder_of(model, batch))
    return functools.partial(workload.loss, model)


class Trainer:
    """A step under autocast. In fp16 it scales the loss, but skips the overflow check."""

    def __init__(self, workload: Workload, model: nn.Module, loss: Loss) -> None:
        self._model, self._loss, self._dtype = model, loss, DTYPES[workload.precision]
        self.trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self._scale = torch.tensor(1024.0, device="cuda") if workload.precision == "fp16" else None

    def backward(self, batch: Batch) -> Tensor:
        """Leaves the gradients, and returns the loss."""
        self._model.zero_grad()
        with sdpa_kernel(_CUDNN_FIRST, set_priority=True):
            with torch.autocast("cuda", self._dtype, enabled=self._dtype != torch.float32):
                loss = self._loss(**batch)
            loss.backward(self._scale)
        return loss.detach()

    def sample(self, batch: Batch) -> Sample:
        loss = self.backward(batch)
        nn.utils.clip_grad_norm_(self.trained.values(), MAX_NORM)
        found = Sample.of(
            loss, ((n, p.grad) for n, p in self.trained.items() if p.grad is not None)
        )
        self._model.zero_grad()
        return found

    def step(self, optimizer: str) -> Callable[[Batch], None]:
        parameters = list(self.trained.values())
        update = UPDATES[optimizer](parameters, self._scale)

        def run(batch: Batch) -> None:
            self.backward(batch)
            with torch.no_grad():
                update([p.grad for p in parameters if p.grad is not None])
            self._model.zero_grad()

        return run


def channels_last(batch: Batch) -> Batch:
    return {
        name: x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x
        for name, x in batch.items()
    }


def eager(workload: Workload, model: nn.Module) -> Callable[[Batch], None]:
    """Autocast with torch's fused AdamW, or with timm's LAMB, which clips by itself."""
    if workload.optimizer == "adamw":
        return Trainer(workload, model, functools.partial(workload.loss, model)).step("adamw")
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
        scaler.step(optimizer)
        scaler.update()

    return run
