"""Programs that are an update alone, and what their passes mean, worked out in float64."""

from fnmatch import fnmatchcase

import torch

import stepgraph as sg
from stepgraph import passes as P
from stepgraph._ops.kernels import KERNEL
from tests.support.models import export_holder


def fed_program(tensors, *passes):
    """A program whose parameters start as `tensors`, and whose gradients are fed."""
    return export_holder(tensors).apply(P.FeedGradients(), *passes)


def as_feed(gradients):
    return {f"{name}@GRAD": gradient for name, gradient in gradients.items()}


def random_like(tensors, scale=1.0):
    return {name: (torch.randn(t.shape) * scale).to(t.dtype) for name, t in tensors.items()}


def run_updates(program, runs, device="cpu", backend="reference"):
    """An executor that has been fed each dict of gradients in `runs`."""
    exe = sg.Executor(program, device=device, backend=backend)
    for gradients in runs:
        exe.run(as_feed(gradients))
    assert_kernels_ran(exe)
    return exe


def assert_kernels_ran(exe):
    """On a GPU, the program's fused update must have run as a CUDA kernel."""
    if exe.device.type == "cuda":
        for op in exe.program.op_counts():
            if op.startswith("distributed_fused_"):
                assert exe._storage.context.kernels.get(op) == KERNEL


def state_of(exe):
    """Everything in the executor's scope, on the CPU."""
    return {name: value.cpu() for name, value in exe.scope.items()}


def assert_same_bits(actual, expected):
    assert actual.keys() == expected.keys()
    assert [name for name in expected if not torch.equal(actual[name], expected[name])] == []


def assert_near_float64(state, expected, initial, rtol=1e-4):
    """Each parameter's update, and each moment, is within `rtol` of its norm in `expected`."""
    for name, wanted in expected.items():
        found = state[name].cpu().double()
        assert found.shape == wanted.shape, name
        moved = wanted - initial[name].double() if name in initial else wanted
        stored_in_fp32 = 4 * torch.finfo(torch.float32).eps * wanted.norm()
        error = (found - wanted).norm()
        assert error <= rtol * moved.norm() + stored_in_fp32, (name, error, moved.norm())


def in_float64(tensors, passes, *runs_by_rank):
    """The parameters, moments and `@step` after these runs. It reads only the passes' options."""
    state = {name: tensor.double() for name, tensor in tensors.items()}
    state["@step"] = torch.zeros((), dtype=torch.float64)
    window = []
    for run in zip(*runs_by_rank, strict=True):
        ranks = [{name: g.double() for name, g in gradients.items()} for gradients in run]
        for given in passes:
            if isinstance(given, P.ClipByGlobalNorm):
                ranks = [_clipped(gradients, given.max_norm) for gradients in ranks]
            elif isinstance(given, P.AllReduce):
                ranks = [_summed(ranks, given.avg)] * len(ranks)
            elif isinstance(given, P.GradientMerge):
                window.append(ranks)
                if len(window) < given.steps:
                    break
                ranks, window = [_summed(runs, given.avg) for runs in zip(*window, strict=True)], []
            elif isinstance(given, P.Lamb | P.Adam | P.Sgd):
                state["@step"] += 1
                for name, gradient in ranks[0].items():
                    _update(given, state, name, gradient)
    return state


def global_norm(gradients):
    return sum(gradient.double().square().sum() for gradient in gradients.values()).sqrt()


def _clipped(gradients, limit):
    factor = min(1.0, limit / (global_norm(gradients).item() + 1e-6))
    return {name: gradient * factor for name, gradient in gradients.items()}


def _summed(parts, mean):
    return {n: sum(part[n] for part in parts) / (len(parts) if mean else 1) for n in parts[0]}


def _update(rule, state, name, g):
    def matches(patterns):
        return any(fnmatchcase(name, pattern) for pattern in patterns)

    group = next((group for group in rule.groups if matches(group["params"])), {})
    decay = 0.0 if matches(rule.no_decay) else group.get("weight_decay", rule.weight_decay)
    lr, p, t = rule.lr * group.get("lr_scale", 1.0), state[name], state["@step"]
    decoupled = isinstance(rule, P.Lamb | P.AdamW)
    g = g if decoupled else g + decay * p
    if isinstance(rule, P.Sgd):
        if rule.momentum:
            m = state[f"{name}@m"] = rule.momentum * state.get(f"{name}@m", 0) + g
            g = g + rule.momentum * m if rule.nesterov else m
        state[name] = p - lr * g
        return
    b1, b2 = rule.betas
    m = state[f"{name}@m"] = b1 * state.get(f"{name}@m", 0) + (1 - b1) * g
    v = state[f"{name}@v"] = b2 * state.get(f"{name}@v", 0) + (1 - b2) * g * g
    u = (m / (1 - b1**t)) / ((v / (1 - b2**t)).sqrt() + rule.eps) + (decay * p if decoupled else 0)
    if isinstance(rule, P.Lamb) and (rule.always_adapt or decay) and p.norm() > 0 and u.norm() > 0:
        lr = lr * p.norm() / u.norm()
    state[name] = p - lr * u
