"""A long training with all its interruptions: memory stays flat, and the loss follows eager's."""

import copy
import gc

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stepgraph as sg
from stepgraph import passes as P

FEATURES, WIDTH, CLASSES = 32, 64, 16
ROUNDS, RATE, DECAY, GROWTH_INTERVAL = 10, 1e-2, 0.01, 200
# A run's flags may be on its way to the host, and the allocator caches segments of 2 MiB.
SLACK = {"tensors": 1, "allocated": 0, "reserved": 4 * 2**20}


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(FEATURES, WIDTH), nn.Linear(WIDTH, CLASSES)
        self.block = nn.Sequential(
            nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH)
        )
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, x, label):
        hidden = self.first(x)
        return F.cross_entropy(self.last(self.norm(hidden + self.block(hidden))), label)


class EagerTrainer:
    """Stock autocast, GradScaler and clipping, and LAMB as in its paper. It never waits."""

    def __init__(self, model, device):
        self.model, self.device, self.updates = copy.deepcopy(model).to(device), device, 0
        self.parameters = list(self.model.parameters())
        self.adam = torch.optim.Adam(self.parameters, 1.0, eps=1e-6, fused=True)
        self.scaler = torch.amp.GradScaler(device, growth_interval=GROWTH_INTERVAL)

    def run(self, batch, rate):
        self.adam.zero_grad()
        with torch.autocast(self.device, torch.float16):
            loss = self.model(**batch)
        self.scaler.scale(loss).backward()
        self.scaler.unscale_(self.adam)
        applied = torch.nn.utils.clip_grad_norm_(self.parameters, 1.0).isfinite()
        self.updates += applied.int()
        self._update(self.parameters, rate * applied)
        self.scaler.update()
        return loss.detach()

    @torch.no_grad()
    def _update(self, parameters, rate):
        old = torch._foreach_mul(parameters, 1)
        torch._foreach_zero_(parameters)
        self.scaler.step(self.adam)  # from zero and at rate 1, this leaves minus Adam's direction
        torch._foreach_sub_(parameters, old, alpha=DECAY)
        norms, lengths = (torch.stack(torch._foreach_norm(x)) for x in (old, parameters))
        trust = torch.where(norms > 0, norms / lengths, 1)
        torch._foreach_mul_(parameters, (rate * trust).unbind())
        torch._foreach_add_(parameters, old)


def memory_in_use(device):
    gc.collect()
    held = {"tensors": sum(type(x) is torch.Tensor for x in gc.get_objects())}
    if device == "cuda":
        held |= {
            "allocated": torch.cuda.memory_allocated(),
            "reserved": torch.cuda.memory_reserved(),
        }
    return held


@pytest.mark.quick(0)
@pytest.mark.parametrize(
    ("device", "steps"), [("cpu", 200), pytest.param("cuda", 5000, marks=pytest.mark.gpu)]
)
def test_soak(device, steps, tmp_path):
    model, teacher = Classifier(), torch.randn(FEATURES, CLASSES, device=device)

    def draw(rows):
        x = torch.randn(rows, FEATURES, device=device)
        noise = torch.randn(rows, CLASSES, device=device)
        return {"x": x, "label": (x.abs().sub(0.8) @ teacher + x @ teacher + noise).argmax(1)}

    held_out = draw(1024)
    forward = sg.export(model, held_out)
    passes = P.training(P.Lamb(RATE, weight_decay=DECAY), precision="fp16", max_norm=1.0)
    scale = P.LossScale(growth_interval=GROWTH_INTERVAL)
    program = forward.apply(*(scale if isinstance(p, P.LossScale) else p for p in passes))
    exe, eager = sg.Executor(program, device=device), EagerTrainer(model, device)
    evaluator = sg.Executor(forward, device=device, scope=exe.scope)

    length = steps // ROUNDS
    losses, evaluations = torch.zeros(2, steps, device=device), torch.zeros(2, ROUNDS)
    memory = []
    for step in range(steps):
        done, place = divmod(step, length)
        batch = draw(128 if place < length - 4 else 72 + 24 * (place % 2))
        overflows = place == length // 2
        if overflows:
            batch["x"][0] *= 1e6
        exe.scope["@lr"] = rate = RATE * (1 - step / steps)
        results = exe.run(batch, ["loss", "@skipped"])
        if overflows:
            assert results["@skipped"] and not eager.run(batch, rate).isfinite()
        else:
            losses[0, step], losses[1, step] = results["loss"], eager.run(batch, rate)
        if place == length - 1:
            exe.save(tmp_path, {"step": step})
            exe.run(draw(128), ["loss", "@skipped"])  # the load takes this back
            assert exe.load(tmp_path) == {"step": step}
            evaluations[0, done] = evaluator.run(held_out)["loss"].item()
            evaluations[1, done] = eager.model(**held_out).item()
            memory.append(memory_in_use(device))

    curves = losses.view(2, ROUNDS, length).sum(2).cpu() / (length - 1)
    print(curves, evaluations, *memory, exe.scope["@step"], eager.updates, sep="\n")
    torch.testing.assert_close(losses[0, :10], losses[1, :10], rtol=2e-3, atol=0)
    torch.testing.assert_close(curves[0], curves[1], rtol=0.01, atol=0)
    torch.testing.assert_close(evaluations[0], evaluations[1], rtol=0.03, atol=0)
    assert curves[0, -1] < 0.5 * losses[0, 0].item()
    assert abs(exe.scope["@step"] - eager.updates) <= steps // 1000
    # By the end of the second round every shape, and the evaluation, has been captured.
    for kind, settled in memory[1].items():
        assert max(held[kind] for held in memory[2:]) <= settled + SLACK[kind], kind
