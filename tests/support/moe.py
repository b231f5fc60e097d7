"""Small mixtures of experts, and their meaning as a loop over tokens."""

import torch
from torch import nn

import stepgraph as sg
from stepgraph._ir.context import Context
from stepgraph._ops.kernels import KERNEL
from stepgraph._ops.moe.fused_moe import (
    fused_moe_combine,
    fused_moe_dispatch,
    fused_moe_route,
    fused_moe_route_dispatch,
)


def mlp(width, hidden=12, *middle):
    return nn.Sequential(nn.Linear(width, hidden), nn.GELU(), *middle, nn.Linear(hidden, width))


def mixture(width=8, experts=4, **options):
    return sg.nn.MoE(width, [mlp(width) for _ in range(experts)], **options)


def step(layer, x, cotangent):
    y, aux, load, dropped = layer(x, counts=True)
    loss = (y * cotangent).sum() + aux
    return {"loss": loss, "y": y, "aux": aux, "load": load, "dropped": dropped}


def export_fixed(layer, batch, fn=step):
    """At the batch's own size only, which spares the passes most of their work."""

    def fixed(layer, **feeds):
        return fn(layer, **{name: x.reshape(batch[name].shape) for name, x in feeds.items()})

    return sg.export(layer, batch, fn=fixed)


def batch_of(*shape, dtype=torch.float32):
    return {"x": torch.randn(shape).to(dtype), "cotangent": torch.randn(shape).to(dtype)}


def by_loop(x, logits, expert, capacity, *, k, renormalize, aux):
    """The output, the auxiliary loss and the load. `expert(number, token)` is an answer."""
    experts = logits.shape[1]
    ranked = [sorted(range(experts), key=lambda e: (-row[e], e))[:k] for row in logits.tolist()]
    load, kept = [0] * experts, [[] for _ in ranked]
    for choice in range(k):
        for token, chosen in enumerate(ranked):
            load[chosen[choice]] += 1
            if load[chosen[choice]] <= capacity:
                kept[token].append(chosen[choice])
    probabilities, outputs = logits.softmax(1), []
    for token, p, chosen, own in zip(x, probabilities, ranked, kept, strict=True):
        total = {"none": 1, "before": p[chosen].sum(), "after": p[own].sum()}[renormalize]
        outputs.append(sum((p[e] / total * expert(e, token) for e in own), 0 * token))
    counted = [e for chosen in ranked for e in (chosen if aux == "all" else chosen[:1])]
    shares = torch.tensor(counted).bincount(minlength=experts).to(logits) / len(counted)
    loss = experts * (probabilities.mean(0) * shares).sum()
    return torch.stack(outputs), loss, torch.tensor(load)


def step_by_loop(layer, x, cotangent):
    """What `step` must give, for a matrix of tokens."""
    capacity = layer.capacity(len(x))
    options = {"k": layer.k, "renormalize": layer.renormalize, "aux": layer.aux}
    y, aux, load = by_loop(x, layer.gate(x), lambda e, t: layer.experts[e](t), capacity, **options)
    loss, dropped = (y * cotangent).sum() + aux, (load - capacity).clamp_min(0)
    return {"loss": loss, "y": y, "aux": aux, "load": load, "dropped": dropped}


def gain(number):
    """What stands in for an expert in `around_experts`: exact in every dtype, and not all alike."""
    return (1.0, -2.0, 0.5)[number % 3]


def route_then_dispatch(context, logits, x, capacity, **options):
    """`fused_moe_route_dispatch` as the two ops that stored programs may hold."""
    weights, rows, load, loss = fused_moe_route.run(context, logits, capacity, **options)
    return weights, rows, load, loss, fused_moe_dispatch.run(context, x, rows, load, capacity)


ROUTERS = fused_moe_route_dispatch.run, route_then_dispatch


def around_experts(router, x, logits, capacity, **options):
    """The fused ops, as `by_loop` with experts that multiply by `gain`."""
    context = Context(x.device)
    weights, rows, load, loss, buffer = router(context, logits, x, capacity, **options)
    gains = x.new_tensor([gain(number) for number in range(len(load))])
    y = fused_moe_combine.run(context, buffer * gains[:, None, None], weights, rows, load)
    assert not x.is_cuda or set(context.kernels.values()) == {KERNEL}
    return y, loss, load
