"""An eager training loop beside a TrainStep, on two copies of a model."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

import stepgraph as sg


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 8), nn.Linear(8, 3)
        self.temperature = 1.0

    def logits(self, x):
        return self.last(torch.tanh(self.first(x))) / self.temperature

    def forward(self, x, y):
        return F.cross_entropy(self.logits(x), y)


def batch(rows=6):
    return {"x": torch.randn(rows, 4), "y": torch.randint(3, (rows,))}


def adamw(model):
    return torch.optim.AdamW(model.parameters(), 0.05)


class Run:
    def __init__(self, model, make_optimizer):
        self.model, self.optimizer = model, make_optimizer(model)


class Pair:
    """Iterating gives `ours` and `eager`, to change both alike."""

    def __init__(self, model=None, optimizer=adamw, fn=None, **options):
        model = model or Net()
        self.eager, self.ours = Run(copy.deepcopy(model), optimizer), Run(model, optimizer)
        self.fn, self.max_norm = fn or (lambda m, **b: m(**b)), options.get("max_norm")
        self.step = sg.TrainStep(model, self.ours.optimizer, fn=fn, **options)
        self.executors = []

    def __iter__(self):
        return iter((self.ours, self.eager))

    def train(self, *batches):
        """One step on each batch, after which both sides must be equal."""
        for given in batches or [batch()]:
            found = self.step(given, ["loss", "@grad_norm"])
            if self.step.executor not in self.executors:
                self.executors.append(self.step.executor)
            model, optimizer = self.eager.model, self.eager.optimizer
            loss = self.fn(model, **given) if hasattr(given, "keys") else self.fn(model, *given)
            loss = loss if isinstance(loss, torch.Tensor) else loss["loss"]
            model.zero_grad()
            loss.backward()
            trained = [p for group in optimizer.param_groups for p in group["params"]]
            norm = nn.utils.clip_grad_norm_(trained, self.max_norm or torch.inf)
            optimizer.step()
            assert_close((found["loss"], found["@grad_norm"]), (loss, norm))
            assert_close(self.ours.model.state_dict(), model.state_dict())


def assert_close(ours, theirs, tolerance=2e-5):
    torch.testing.assert_close(
        ours, theirs, rtol=10 * tolerance, atol=tolerance, check_device=False, check_dtype=False
    )
