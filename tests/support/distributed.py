"""A model with odd sizes, and ways to train it, for the tests of ranks and checkpoints."""

import functools
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import stepgraph as sg
from stepgraph import passes as P

aten = torch.ops.aten
ROWS = 12
SMALL_BUCKETS = 2**-11  # megabytes: 128 elements, which gives Net several


class Net(nn.Module):
    def __init__(self, dropout=0.0, batch_norm=False, width=37):
        super().__init__()
        self.first = nn.Linear(5, width)
        self.norm = nn.BatchNorm1d(width) if batch_norm else nn.LayerNorm(width)
        self.dropout = nn.Dropout(dropout)
        self.middle = nn.Linear(width, 11)
        self.last = nn.Linear(11, 3)

    def forward(self, x, label):
        hidden = self.dropout(torch.tanh(self.norm(self.first(x))))
        logits = self.last(torch.tanh(self.middle(hidden))).float()
        count = (label >= 0).sum()
        loss = F.cross_entropy(logits, label, reduction="sum") / count.clamp(min=1)
        return {"loss": loss, "count": count}


def net(**options):
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(1)
        return Net(**options)


def batch(step, rank=0, ranks=1, rows=ROWS):
    """One rank's share of a batch that does not depend on the global generator."""
    generator = torch.Generator().manual_seed(step)
    x, label = (
        torch.randn(rows, 5, generator=generator),
        torch.randint(3, (rows,), generator=generator),
    )
    return {"x": x.chunk(ranks)[rank], "label": label.chunk(ranks)[rank]}


@functools.cache
def forward(**options):
    # A process that has run a backward, as the check does, cannot fork ranks that run one.
    return sg.export(net(**options), batch(0), check=False)


@functools.cache
def program(
    precision="fp32", merge=1, fused=True, group_size=None, extra=(), weight=None, **options
):
    """LAMB with a clip that binds. The passes in `extra` come after the optimizer."""
    passes = [
        precision != "fp32" and P.Amp(precision),
        P.Backward(weight=weight),
        precision == "fp16" and P.LossScale(init=1024.0, growth_interval=2),
        P.GradientMerge(merge),
        P.AllReduce(),
        P.ClipByGlobalNorm(0.5),
        P.Lamb(0.02, no_decay=["*.bias"]),
        *extra,
        fused and P.FuseOptimizer(bucket_mb=SMALL_BUCKETS, group_size=group_size),
    ]
    return forward(**options).apply(*filter(None, passes))


def train(exe, steps):
    """The losses of these steps, on this rank's share of each batch."""
    return [float(exe.run(batch(s, exe.data_rank, exe.data_size))["loss"]) for s in steps]


def state(exe):
    return {name: exe.scope[name].cpu() for name in exe.scope}


def lasting(state):
    """Without the merge window, which only some programs have."""
    return {name: value for name, value in state.items() if "@merged" not in name}


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def error_of(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except sg.StepgraphError as error:
        return str(error)
    return "no error"


@dataclass(frozen=True)
class Average(sg.Pass):
    """A user's pass: a running average of `NAME + suffix` for each parameter."""

    suffix: str = ""

    defining = True
    phase = sg.Phase.OPTIMIZER

    def rewrite(self, draft):
        for name in draft.parameters:
            old = draft.add_state(f"{name}@average", like=name)
            new = draft.emit(aten.lerp.Scalar, old, draft.read(name + self.suffix), 0.25)
            draft.assign(f"{name}@average", new)


@dataclass(frozen=True)
class Momentum(sg.Pass):
    """A user's gradient pass with state, which is each rank's own if it comes before AllReduce."""

    defining = True
    phase = sg.Phase.GRADIENT

    def rewrite(self, draft):
        for name, gradient in draft.gradients.items():
            old = draft.add_state(f"{name}@trace", 0.0, like=name)
            draft.gradients[name] = draft.emit(aten.lerp.Scalar, old, gradient, 0.5)
            draft.assign(f"{name}@trace", draft.gradients[name])
