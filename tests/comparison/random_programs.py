"""Small models and valid pass lists, drawn from a seed."""

import functools
import random
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from tests.comparison.planted import SpellOutLinear, SplitAdd

CLASSES, LENGTH = 5, 4


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Attention(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(width, width) for _ in range(3))
        self.dropout = dropout

    def forward(self, x):
        q, k, v = (f(x).unflatten(-1, (2, -1)).transpose(1, 2) for f in (self.q, self.k, self.v))
        mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=self.dropout, is_causal=True)
        return x + mixed.transpose(1, 2).flatten(2)


class OverChannels(nn.Sequential):
    def forward(self, x):
        return super().forward(x.transpose(1, 2)).transpose(1, 2)


class Gate(nn.Linear):
    """Keeps the larger half of the features, so a rounding can change which."""

    def forward(self, x):
        scores = super().forward(x)
        chosen = scores.topk(self.out_features // 2).indices
        return x * torch.zeros_like(x).scatter(-1, chosen, 1.0) + 0.1 * scores


class RandomModel(nn.Module):
    """Layers over [batch, LENGTH, width]. `smooth` leaves out all that can flip on a rounding."""

    def __init__(self, rng, dropout, smooth):
        super().__init__()
        self.width = width = rng.choice([6, 8, 16, 32])
        self.tokens, self.regression = rng.random() < 0.4, rng.random() < 0.3

        def activation():
            return rng.choice([nn.GELU, nn.Tanh, nn.SiLU, *([] if smooth else [nn.ReLU] * 2)])()

        def linear():
            return nn.Linear(width, width, bias=rng.random() < 0.8)

        choices = [
            lambda: nn.Sequential(linear(), activation()),
            lambda: nn.Sequential(Residual(linear(), nn.Dropout(dropout)), nn.LayerNorm(width)),
            lambda: Residual(nn.RMSNorm(width, eps=1e-5), linear(), activation(), linear()),
            lambda: Attention(width, dropout),
            lambda: OverChannels(
                nn.Conv1d(width, width, 3, 1, 1), nn.BatchNorm1d(width), activation()
            ),
            lambda: nn.Sequential(shared := linear(), activation(), shared),
            lambda: Residual(linear().requires_grad_(False)),
            *([] if smooth else [lambda: Gate(width, width)]),
        ]
        self.embed = nn.Embedding(CLASSES, width) if self.tokens else nn.Linear(3, width)
        self.layers = nn.Sequential(*(rng.choice(choices)() for _ in range(rng.randint(1, 4))))
        self.head = nn.Linear(width, CLASSES)
        if self.tokens and rng.random() < 0.5:
            self.head.weight = self.embed.weight

    def forward(self, x, label):
        logits = self.head(self.layers(self.embed(x)))
        if self.regression:
            return {"loss": (logits.mean(-1) - label).square().mean(), "logits": logits}
        return {"loss": F.cross_entropy(logits.flatten(0, 1), label.flatten()), "logits": logits}

    def batch(self, rows):
        shape = (rows, LENGTH)
        floats = torch.randn(*shape, 3, dtype=self.head.weight.dtype)
        x = torch.randint(CLASSES, shape) if self.tokens else floats
        return {"x": x, "label": torch.randint(CLASSES, shape)}


@functools.lru_cache(maxsize=8)
def random_model(seed, dtype=torch.float32, dropout=0.0, smooth=False):
    """The model and its program. Copy the model before training it."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        rng = random.Random(seed)
        model = RandomModel(rng, dropout, smooth).to(dtype)
        return model, sg.export(model, model.batch(rng.choice([2, 3, 8])))


@dataclass(frozen=True)
class Recipe:
    optimizer: sg.Pass
    merge: int
    max_norm: float | None
    clips_each_run: bool  # the clip comes before the merge
    passes: list


def random_recipe(seed, precision):
    rng = random.Random(seed)

    def some(*passes):
        return [given for given in passes if rng.random() < 0.6]

    decay = rng.choice([0.0, 0.1])
    optimizer = rng.choice(
        [
            P.Sgd(0.05, weight_decay=decay),
            P.Sgd(0.02, momentum=0.9, nesterov=rng.random() < 0.5, weight_decay=decay),
            P.Adam(0.01, betas=(0.8, 0.95), weight_decay=decay),
            P.AdamW(0.01, weight_decay=decay),
            P.Lamb(0.02, weight_decay=decay),
        ]
    )
    merge, max_norm = rng.choice([1, 1, 2, 3]), rng.choice([None, 0.1, 10.0])
    merging, clip = P.GradientMerge(merge), max_norm and P.ClipByGlobalNorm(max_norm)
    on_gradients = [merging, *some(P.AllReduce()), *([clip] if clip else [])]
    rng.shuffle(on_gradients)
    passes = some(SplitAdd()) + ([SpellOutLinear()] if rng.random() < 0.3 else [])
    if precision != "fp32":
        passes.append(P.Amp(precision, level=rng.choice(["O1", "O1", "O2"])))
    fusions = some(P.Simplify(), P.FuseCrossEntropy(), P.FuseNorm(), P.FuseLinears())
    passes += [*fusions, P.Backward()]
    if precision == "fp16" or rng.random() < 0.2:
        passes.append(P.LossScale(init=rng.choice([128.0, 65536.0]), growth_interval=2))
    passes += [P.Recompute(["layers.0"])] if rng.random() < 0.3 else []
    fuse = P.FuseOptimizer(shard=rng.random() < 0.5, bucket_mb=rng.choice([2**-11, 32.0]))
    passes += [*on_gradients, optimizer, *([fuse] if rng.random() < 0.8 else [])]
    early = bool(clip) and on_gradients.index(clip) < on_gradients.index(merging)
    return Recipe(optimizer, merge, max_norm, early, passes)
