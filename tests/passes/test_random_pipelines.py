"""Random small models through random valid pass lists, against eager PyTorch in float64."""

import copy

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import stepgraph as sg
from stepgraph import passes as P
from tests.comparison.random_programs import random_model, random_recipe

SEEDED = {"derandomize": True, "deadline": None, "database": None}
SEEDED["suppress_health_check"] = list(HealthCheck)
EFFORTS = [5, pytest.param(40, marks=pytest.mark.slow)]
seeds = st.integers(0, 10**6)


class EagerLamb(torch.optim.AdamW):
    """AdamW's step at a rate of 1, then scaled for each tensor by |parameter| / |step|."""

    def __init__(self, parameters, options):
        super().__init__(parameters, 1.0, options.betas, options.eps, options.weight_decay)
        self.rate = options.lr

    @torch.no_grad()
    def step(self):
        before = {p: p.clone() for p in self.param_groups[0]["params"]}
        super().step()
        for p, old in before.items():
            update = old - p
            ratio = old.norm() / update.norm() if old.norm() and update.norm() else 1
            p.copy_(old - self.rate * ratio * update)


def eager_optimizer(o, parameters):
    if isinstance(o, P.Sgd):
        return torch.optim.SGD(parameters, o.lr, o.momentum, 0, o.weight_decay, o.nesterov)
    if isinstance(o, P.Lamb):
        return EagerLamb(parameters, o)
    return getattr(torch.optim, type(o).__name__)(parameters, o.lr, o.betas, o.eps, o.weight_decay)


def eager_update(model, optimizer, recipe, batches):
    """Returns the losses."""
    trained, losses = optimizer.param_groups[0]["params"], []
    totals = [torch.zeros_like(p) for p in trained]
    for batch in batches:
        optimizer.zero_grad()
        losses.append(model(**batch)["loss"])
        losses[-1].backward()
        if recipe.clips_each_run:
            torch.nn.utils.clip_grad_norm_(trained, recipe.max_norm)
        totals = [total + p.grad / len(batches) for total, p in zip(totals, trained, strict=True)]
    for total, p in zip(totals, trained, strict=True):
        p.grad = total
    if recipe.max_norm and not recipe.clips_each_run:
        torch.nn.utils.clip_grad_norm_(trained, recipe.max_norm)
    optimizer.step()
    return [loss.detach() for loss in losses]


@pytest.mark.slow
@pytest.mark.parametrize("examples", EFFORTS)
def test_training_follows_eager(examples):
    @settings(max_examples=examples, **SEEDED)
    @given(seeds, seeds, st.lists(st.integers(1, 9), min_size=3, max_size=3))
    def check(model_seed, recipe_seed, sizes):
        torch.manual_seed(recipe_seed)
        model, forward = random_model(model_seed, torch.float64)
        model, recipe = copy.deepcopy(model), random_recipe(recipe_seed, "fp32")
        exe = sg.Executor(forward.apply(*recipe.passes), device="cpu")
        optimizer = eager_optimizer(
            recipe.optimizer, [p for p in model.parameters() if p.requires_grad]
        )
        for update, rows in enumerate(sizes):
            # The last window is cut short, and flushed.
            batches = [model.batch(rows) for _ in range(1 if update == 2 else recipe.merge)]
            losses = [exe.run(batch)["loss"] for batch in batches]
            exe.flush()
            torch.testing.assert_close(
                losses, eager_update(model, optimizer, recipe, batches), rtol=1e-6, atol=1e-6
            )
        torch.testing.assert_close(exe.state_dict(), model.state_dict(), rtol=1e-6, atol=1e-6)

    check()


@pytest.mark.slow
@pytest.mark.parametrize("examples", EFFORTS)
def test_half_precision_gradients_are_near_eager(examples):
    @settings(max_examples=examples, **SEEDED)
    @given(seeds, seeds, st.sampled_from([("fp16", 0.02), ("bf16", 0.16)]))
    def check(model_seed, recipe_seed, setting):
        torch.manual_seed(recipe_seed)
        (precision, tolerance), (model, forward) = setting, random_model(model_seed, smooth=True)
        exe = sg.Executor(
            forward.apply(*random_recipe(recipe_seed, precision).passes), device="cpu"
        )
        if "@loss_scale" in exe.scope:
            exe.scope["@loss_scale"] = 128.0
        batch, exact = model.batch(8), copy.deepcopy(model).double()
        exact(batch["x"] if model.tokens else batch["x"].double(), batch["label"])[
            "loss"
        ].backward()
        expected = {f"{n}@GRAD": p.grad for n, p in exact.named_parameters() if p.requires_grad}
        found = exe.run(batch, list(expected))
        error = torch.cat([(found[name] - expected[name]).flatten() for name in expected]).norm()
        assert error < tolerance * torch.cat([g.flatten() for g in expected.values()]).norm()

    check()
