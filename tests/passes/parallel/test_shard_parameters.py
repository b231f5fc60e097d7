"""ShardParameters against eager PyTorch, on a model whose sizes no count of ranks divides."""

import copy
import functools
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from stepgraph._ir.state.variables import Kind
from stepgraph._lowering.gathers import start_gather
from stepgraph._lowering.memory import allocations
from stepgraph._ops.kernels import imagining_a_gpu
from stepgraph._ops.parallel import buckets
from stepgraph.passes._parallel import shard_parameters
from tests.support.distributed import Average, assert_identical, error_of, lasting, rank, state

WORDS, WIDTH, UPDATES = 23, 16, 3
# Behind a layer norm a gradient is singular. Muon rounds it to bf16, and each of its iterations
# multiplies the singular value that this leaves by 3.4, so five make a whole direction of it.
ITERATIONS = 2


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 38), nn.Linear(38, WIDTH)

    def forward(self, x):
        y = self.norm(x)
        q, k, v = (f(y).unflatten(-1, (2, -1)).transpose(1, 2) for f in (self.q, self.k, self.v))
        x = x + self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(x)))


class Model(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.words, self.image = nn.Embedding(WORDS, WIDTH), nn.Conv2d(3, WIDTH, 3)
        self.blocks = nn.Sequential(*(Block() for _ in range(depth)))

    def forward(self, ids, image, label):
        x = self.words(ids) / 4 + self.image(image).mean((2, 3))[:, None]
        logits = F.linear(self.blocks(x), self.words.weight)
        return {"loss": F.cross_entropy(logits.flatten(0, 1), label.flatten()), "logits": logits}


def model(depth=3):
    torch.manual_seed(3)
    made = Model(depth)
    made.blocks[1].requires_grad_(False).down.weight.data[0, 0] = -0.0
    return made


def batch(run, share):
    """Ranks and runs differ in their rows, and in how many of their labels count."""
    generator, rows = torch.Generator().manual_seed(100 * share + run), 2 + share % 2
    ids, label = torch.randint(WORDS, (2, rows, 5), generator=generator)
    label[0, : (run + share) % 5] = -100
    return {"ids": ids, "image": torch.randn(rows, 3, 4, 4, generator=generator), "label": label}


@functools.cache
def forward(depth=3):
    return sg.export(model(depth), batch(0, 0), check=False)


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    monkeypatch.setattr(shard_parameters, "_FROZEN_ELEMENTS", 256)


@dataclass(frozen=True)
class Case:
    optimizer: str = "AdamW"
    precision: str = "fp32"
    merge: int = 1
    weight: str | None = "auto"
    recompute: tuple = ()
    tensor: int = 1
    group_size: int | None = None

    def program(self, sharded=True, depth=3):
        optimizer = {
            "AdamW": P.AdamW(0.01, eps=1e-3),
            "Sgd": P.Sgd(0.1, momentum=0.9),
            "Lamb": P.Lamb(0.01, eps=1e-3),
            "Muon": P.Muon(0.01, ns_steps=ITERATIONS, rest=P.AdamW(0.01, eps=1e-3)),
        }[self.optimizer]
        options = {"merge_steps": self.merge, "weight": self.weight, "recompute": self.recompute}
        passes = P.training(optimizer, precision=self.precision, max_norm=0.5, **options)
        last = [P.FuseOptimizer(bucket_mb=2**-10)]
        last += [P.ShardParameters(group_size=self.group_size)] * sharded
        return forward(depth).apply(P.TensorParallel(self.tensor), *passes[:-1], *last)

    def eagerly(self, shares):
        eager = model()
        trained = {name: x for name, x in eager.named_parameters() if x.requires_grad}
        hidden = [x for name, x in trained.items() if x.dim() == 2 and "words" not in name]
        rest = [x for x in trained.values() if not any(x is y for y in hidden)]
        optimizers = {
            "AdamW": lambda: [torch.optim.AdamW(trained.values(), 0.01, eps=1e-3)],
            "Sgd": lambda: [torch.optim.SGD(trained.values(), 0.1, momentum=0.9)],
            "Lamb": lambda: [Lamb(trained.values())],
            "Muon": lambda: [
                torch.optim.Muon(hidden, 0.01, ns_steps=ITERATIONS),
                torch.optim.AdamW(rest, 0.01, eps=1e-3),
            ],
        }[self.optimizer]()
        for update in range(UPDATES):
            eager.zero_grad()
            runs = range(update * self.merge, (update + 1) * self.merge)
            feeds = [batch(run, share) for run in runs for share in range(shares)]
            counts = [(feed["label"] >= 0).sum() if self.weight else 1 for feed in feeds]
            for feed, count in zip(feeds, counts, strict=True):
                (eager(**feed)["loss"] * count / sum(counts)).backward()
            assert nn.utils.clip_grad_norm_(trained.values(), 0.5) > 0.5
            for optimizer in optimizers:
                optimizer.step()
        return eager.state_dict()


class Lamb(torch.optim.AdamW):
    """AdamW's step, scaled to the norm of each whole tensor."""

    def __init__(self, parameters):
        super().__init__(parameters, 1.0, eps=1e-3, weight_decay=0.01)

    @torch.no_grad()
    def step(self):
        before = {x: x.clone() for x in self.param_groups[0]["params"]}
        super().step()
        for x, old in before.items():
            ratio = old.norm() / (old - x).norm() if old.any() else 1
            x.copy_(old - 0.01 * ratio * (old - x))


def trained(jobs, device):
    """On each rank: the weights, and the share of each kind of state that the rank holds."""
    buckets._MOST_BYTES, found = 0, []
    for program, runs, backend in jobs:
        exe = sg.Executor(program, device=device, backend=backend)
        if "@loss_scale" in exe.scope:
            exe.scope["@loss_scale"] = 256.0  # so that no update is skipped
        for run in range(runs):
            exe.run(batch(run, exe.data_rank))
        shares, storage = {}, exe._storage
        for kind in (Kind.PARAMETER, Kind.COPY, Kind.WINDOW):
            if names := [name for name, v in storage.variables.items() if v.kind is kind]:
                held = sum(len(storage.piece(name)[1]) for name in names)
                shares[kind] = held / sum(storage.variables[n].type.numel() for n in names)
        found.append(({n: x.cpu() for n, x in exe.state_dict().items()}, shares))
    return found


def assert_train_as_eager(on_ranks, ranks, cases, device="cpu"):
    jobs = [(case.program(), UPDATES * case.merge, backend) for case, backend in cases]
    found = on_ranks(ranks, trained, jobs, device, backend="nccl" if device == "cuda" else "gloo")
    before = model().state_dict()
    for (case, backend), results in zip(cases, zip(*found, strict=True), strict=True):
        weights, expected = results[0][0], case.eagerly(ranks // case.tensor)
        assert_identical([own for own, _ in results], [weights] * ranks)
        assert weights["blocks.1.down.weight"][0, 0].signbit()
        tolerance = 0.02 if case.optimizer == "Muon" else 1e-3 if case.precision == "fp32" else 0.1
        for name, value in expected.items():
            bound = tolerance * (value - before[name]).norm()
            assert (weights[name] - value).norm() <= bound, (case, backend, name)
        for kind in results[0][1]:
            copies = sum(shares[kind] for _, shares in results) / case.tensor
            groups = ranks // case.tensor // (case.group_size or ranks // case.tensor)
            assert copies == pytest.approx(groups, rel=0.01), (case, kind)


def test_two_ranks_train_as_eager(on_ranks):
    assert_train_as_eager(on_ranks, 2, [(Case("Lamb", merge=2), "lowered")])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "cases"),
    [
        (2, [(Case(precision="bf16"), "lowered"), (Case("Muon", merge=2), "lowered")]),
        (2, [(Case("Sgd", "fp16", 2, recompute=("blocks.*",)), "lowered")]),
        (3, [(Case("Lamb", merge=2, weight=None), "reference"), (Case("Muon"), "reference")]),
        (3, [(Case(recompute=("blocks.*",)), "lowered")]),
        (
            4,
            [
                (Case("Lamb", tensor=2, merge=2), "lowered"),
                (Case(merge=2, group_size=2), "lowered"),
            ],
        ),
        (2, [(Case(precision="bf16"), "compiled")]),
    ],
)
def test_every_recipe_trains_as_eager(on_ranks, ranks, cases):
    assert_train_as_eager(on_ranks, ranks, cases)


@pytest.mark.gpu
def test_nccl_ranks_in_a_cuda_graph_train_as_eager(on_ranks):
    cases = Case("Lamb", "bf16", merge=2, recompute=("blocks.*",)), Case("Muon")
    assert_train_as_eager(on_ranks, 2, [(case, "compiled") for case in cases], "cuda")


@pytest.mark.slow
@pytest.mark.parametrize("case", [Case(precision="bf16"), Case(recompute=("blocks.*",))])
def test_a_gathered_weight_is_freed_after_its_use_and_so_is_a_whole_gradient(case, monkeypatch):
    monkeypatch.setattr(buckets, "_MOST_BYTES", 0)
    graph = sg.lower(case.program(depth=8), ranks=4)._graph
    starts = graph.calls(start_gather)
    weights = sum({start.args[1]: graph.nbytes(start) for start in starts}.values())
    assert 1.7 * weights < sum(map(graph.nbytes, starts)) <= 2.2 * weights
    for target, share in ((start_gather, 0.3), (buckets.reduce_scatter, 0.3)):
        own = [each for each in allocations(graph) if each.value.target is target]
        alive = (sum(a.nbytes for a in own if a.first <= b.first <= a.last) for b in own)
        assert max(alive) < share * (
            weights if target is start_gather else sum(a.nbytes for a in own)
        )
    finishes = {next(iter(start.users)): start for start in starts}
    waits = [[n for n in starts if start < n < finish] for finish, start in finishes.items()]
    assert sum(map(bool, waits)) > 0.8 * len(starts)  # later gathers are under way by then


def wide_step(widths=(64,) * 4):
    """Its matrices fill buckets without padding, and the ranks' shares of the mean differ."""
    torch.manual_seed(0)
    mlp = nn.Sequential(*(m for n in widths for m in (nn.Tanh(), nn.Linear(64, n, bias=False))))
    forward = sg.export(mlp, wide_batch(0), fn=lambda m, x: m(x).float().square().mean())
    passes = P.training(P.Sgd(1.0), precision="bf16")
    return mlp, forward.apply(*passes[:-1], P.FuseOptimizer(bucket_mb=2**-6), P.ShardParameters())


def wide_batch(share):
    return {"x": torch.randn(8 + 24 * share, 64, generator=torch.Generator().manual_seed(share))}


def test_on_a_gpu_a_matmul_writes_its_bucket():
    with imagining_a_gpu():
        lowered = sg.lower(wide_step()[1], device="cpu", ranks=2)
    assert "MultiplyIntoBuckets: 4 buckets are not copied" in lowered.history


def test_gradients_travel_for_several_buckets_but_a_heads_makes_room_at_once(monkeypatch):
    monkeypatch.setattr(buckets, "_MOST_BYTES", 0)
    with imagining_a_gpu():
        graph = sg.lower(wide_step([64] * 9 + [64 * 7])[1], device="cpu", ranks=2)._graph
    products, waits = graph.calls(torch.ops.aten.mm.dtype), graph.calls(buckets.finish_reduction)
    made_before = [sum(product < wait for product in products) for wait in waits]
    assert made_before == [1, 7, 8, 9]  # there is room for 4 times the mean of 1.6


def after_wide_steps(program):
    exe = sg.Executor(program, device="cuda", backend="compiled")
    for _ in range(4):
        exe.run(wide_batch(rank()))
    return exe.state_dict(), sg.lower(program, ranks=2).history


@pytest.mark.gpu
def test_nccl_scales_the_buckets_that_matmuls_write(on_ranks):
    mlp, program = wide_step()
    found, history = on_ranks(2, after_wide_steps, program, backend="nccl")[0]
    assert "MultiplyIntoBuckets: 4 buckets are not copied" in history
    before, optimizer = copy.deepcopy(mlp.state_dict()), torch.optim.SGD(mlp.parameters(), 1.0)
    for _ in range(4):
        optimizer.zero_grad()
        mlp(torch.cat([wide_batch(share)["x"] for share in range(2)])).square().mean().backward()
        optimizer.step()
    for name, value in mlp.state_dict().items():
        assert (found[name] - value).norm() < 0.03 * (value - before[name]).norm()


def handed_on(programs, folder):
    """Each program loads what the one before it saved, and trains on."""
    states = []
    for program in programs:
        exe = sg.Executor(program, device="cpu")
        if folder.exists():
            exe.load(folder)
        states.append(lasting(state(exe)))
        for run in range(2):
            exe.run(batch(run, exe.data_rank))
        exe.save(folder, frozen=False)
        states.append(lasting(state(exe)))
    return states


@pytest.mark.slow
def test_a_checkpoint_resumes_on_any_number_of_ranks_sharded_or_not(on_ranks, tmp_path):
    case, folder = Case(precision="bf16", merge=2), tmp_path / "checkpoint"
    case.program().save(tmp_path / "sharded.sgp")
    sharded, whole = sg.load(tmp_path / "sharded.sgp"), case.program(sharded=False)
    states = on_ranks(3, handed_on, [sharded, whole], folder)[1]
    states += on_ranks(2, handed_on, [sharded], folder)[0] + handed_on([whole], folder)
    assert_identical(states[1:-1:2], states[2::2])


def evaluated(trainer, evaluator):
    exe = sg.Executor(trainer, device="cpu")
    reader = sg.Executor(evaluator, device="cpu", backend="lowered", scope=exe.scope)
    assert exe.find_nonfinite(batch(0, rank())) is None
    exe.run(batch(0, rank()))
    exe.scope["blocks.1.up.weight"] = torch.ones(38, WIDTH) / 9
    differing = error_of(reader.run, batch(1, rank()), ["loss", "logits"][: 1 + dist.get_rank()])
    return reader.run(batch(1, rank()))["logits"], exe.state_dict(), differing


@pytest.mark.slow
def test_an_evaluator_is_sharded_too_and_its_runs_are_collective(on_ranks):
    evaluator = forward().apply(P.ShardParameters())
    for share, (logits, weights, error) in enumerate(
        on_ranks(2, evaluated, Case().program(), evaluator)
    ):
        (eager := model()).load_state_dict(weights)
        assert eager.blocks[1].up.weight.eq(1 / 9).all()
        torch.testing.assert_close(logits, eager(**batch(1, share))["logits"])
        assert "compute each run together, but they fetch" in error


@pytest.mark.slow
def test_the_comparison_passes():
    report = sg.compare(
        Case(precision="bf16", merge=2).program(depth=2), ranks=2, backend="lowered"
    )
    assert report.ok, report


def test_it_fuses_the_optimizer_itself_and_says_what_stays_whole():
    step = forward(2).apply(P.Backward(), P.GradientMerge(2))
    plain = step.apply(P.AllReduce(), P.Sgd(0.1))
    assert "whole" not in plain.apply(P.ShardParameters()).history[-1]
    clipped = step.apply(P.ClipByGlobalNorm(1.0), P.AllReduce(), P.Sgd(0.1), P.ShardParameters())
    assert "whole, since each rank works on its own" in clipped.history[-1]
    assert "whole, for ops" in plain.apply(Average(), P.ShardParameters()).history[-1]
    for fused, words in (({"shard": False}, "shard=False"), ({"group_size": 4}, "only one")):
        passes = P.FuseOptimizer(**fused), P.ShardParameters(group_size=2)
        assert words in error_of(plain.apply, *passes)


def decoder_steps(name):
    """A recipe without the pass and with it, on a Llama that is exported without values."""
    hf, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_key_value_heads": 2}
    config = hf.LlamaConfig(
        **sizes, vocab_size=WORDS, num_attention_heads=4, num_hidden_layers=2, use_cache=False
    )
    with torch.device("meta"):
        llama = hf.LlamaForCausalLM(config)
    llama = peft.get_peft_model(llama, peft.LoraConfig(r=4)) if name == "quantized" else llama
    first = [P.QuantizeFrozen()] * (name == "quantized")
    narrow = [P.Float8(min_width=16)] * (name == "float8")
    optimizer = P.AdamW(0.01, eps=1e-3, state="int8" if name == "small state" else "fp32")
    passes = P.training(optimizer, precision="bf16", max_norm=1.0)
    forward = sg.export(llama, padded(0, 0)).with_state(drawn)
    whole = forward.apply(
        *first, passes[0], *narrow, *passes[1:-1], P.FuseOptimizer(bucket_mb=2**-6)
    )
    return whole, whole.apply(P.ShardParameters())


def drawn(name, shape, dtype):
    return 0.1 * torch.randn(shape) + ("norm" in name)


def padded(run, share):
    ids = torch.randint(WORDS, (2 + share, 8), generator=torch.Generator().manual_seed(run))
    mask = (torch.arange(8) < 4 + 2 * torch.arange(len(ids))[:, None]).long()
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def states_after_training(programs):
    executors = [sg.Executor(program, device="cpu", backend="lowered") for program in programs]
    for exe in executors:
        for run in range(2):
            exe.run(padded(run, rank()))
    return [state(exe) for exe in executors]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["small state", "quantized", "float8"])
def test_fewer_bits_train_to_the_same_bits_as_without_the_pass(on_ranks, name):
    programs = decoder_steps(name)
    assert programs[1].op_counts()["float8_linear"] or name != "float8"
    whole, sharded = on_ranks(2, states_after_training, programs)[0]
    assert whole["@step"] == 2
    assert_identical(sharded, whole)
