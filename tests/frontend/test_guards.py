"""A run is an error once something that the program froze has changed, and only then."""

import array
import gc
import multiprocessing
import os
import pickle
import types
import weakref

import numpy
import pytest
import torch
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from stepgraph._frontend.export import exported
from stepgraph._frontend.guards import Subject
from stepgraph._frontend.tracer.tracing import Tracer
from tests.frontend.toys import Toy, rows

settings = types.ModuleType("settings")
settings.gain = shift = 1.0


class Tuned(Toy):
    power = 2

    def __init__(self):
        super().__init__()
        self.temperature, self.step, self.verbose, self.notes = 1.0, 0, False, []
        self.config = types.SimpleNamespace(loss={"weights": [1.0, 2.0], "name": "mse"}, epoch=0)
        self.a.weight.lift = 1.0
        self.drop, self.act = nn.Dropout(0.0), nn.Tanh()
        self.mask, self.ramp = torch.ones(4), numpy.ones(4, "float32")

    def forward(self, x):
        self.latest = self.act(self.drop(self.a(x))) * self.mask * torch.tensor(self.ramp)
        if self.verbose:
            repr(self.notes)
        f"step {self.step}"
        gain = self.config.loss["weights"][1] * settings.gain * getattr(self, "extra", 1)
        gain *= getattr(self.a.weight, "lift", 1) * getattr(self.a.bias, "lift", 1)
        gain *= int(os.getenv("TOY_GAIN", "1"))
        return (self.latest / self.temperature + shift).pow(self.power).mean() * gain


@pytest.fixture
def started():
    model, batch = Tuned(), rows(3)
    program = sg.export(model, batch).apply(P.Backward(), P.Sgd(0.1))
    exe = sg.Executor(program, device="cpu")
    exe.run(batch)
    return model, exe, batch


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda m, set: set(m, "temperature", 0.5), r"model.temperature \(from 1.0 to 0.5\)"),
        (lambda m, set: set(m.drop, "p", 0.5), "model.drop.p"),
        (lambda m, set: set(m, "act", nn.ReLU()), "model.act"),
        (lambda m, set: set(m, "extra", 3, raising=False), r"model.extra \(from unset to 3\)"),
        (lambda m, set: set(m, "power", 4), "model.power"),
        (lambda m, set: set(Tuned, "power", 4), "Tuned.power"),
        (lambda m, set: m.config.loss["weights"].reverse(), r"model.config.loss\['weights'\]"),
        (lambda m, set: set(settings, "gain", 2), "settings.gain"),
        (lambda m, set: set(f"{__name__}.shift", 2), "shift"),
        (lambda m, set: set(m.a.weight, "lift", 2), "model.a.weight.lift"),
        (lambda m, set: set(m.a.bias, "lift", 2, raising=False), "model.a.bias.lift"),
        (lambda m, set: set.__self__.setenv("TOY_GAIN", "2"), r"os.environ\['TOY_GAIN'\]"),
        (lambda m, set: set(m.a, "bias", None), "model.a.bias"),
        (lambda m, set: set(m, "a", nn.Linear(4, 7)), "model.a.weight"),
        (lambda m, set: m.mask.zero_(), "model.mask"),
        (lambda m, set: set(m, "mask", torch.zeros(4)), "model.mask"),
        (lambda m, set: m.ramp.fill(2), "model.ramp"),
    ],
)
def test_a_change_is_an_error_that_names_it(started, monkeypatch, change, name):
    model, exe, batch = started
    change(model, monkeypatch.setattr)
    for _ in range(2):
        with pytest.raises(sg.StepgraphError, match=name):
            exe.run(batch)
    assert exe.scope["@step"] == 1


@pytest.mark.quick(1)
@pytest.mark.parametrize(
    "make",
    [
        lambda: multiprocessing.Array("d", [1]),
        lambda: multiprocessing.RawArray("d", [1]),
        lambda: array.array("d", [1]),
        lambda: bytearray([1]),
    ],
)
def test_a_change_in_shared_memory_or_another_buffer(make):
    model, batch = Toy(), rows(3)
    model.gains = make()
    exe = sg.Executor(sg.export(model, batch, fn=lambda m, x: m(x) * m.gains[0]), device="cpu")
    exe.run(batch)
    model.gains[0] = 2
    with pytest.raises(sg.StepgraphError, match=r"model\.gains"):
        exe.run(batch)


def test_what_does_not_matter_is_no_error(started, monkeypatch):
    model, exe, batch = started
    model.load_state_dict(exe.state_dict(), assign=True)
    model.eval().requires_grad_(False).a.register_forward_hook(lambda *_: None)
    model(**rows(5))
    model.mask, model.verbose = model.mask.clone(), True
    model.config = types.SimpleNamespace(**vars(model.config))
    model.config.loss["name"] = "squares"
    for step in range(8):
        if step == 3:  # by now it knows what the model only prints
            monkeypatch.setattr(Tracer, "trace", None)
        model.step = model.epoch = model.config.epoch = step + 1
        model.notes.append(step)
        exe.run(batch)
    model.temperature = 1
    exe.run(batch)
    assert not model.training and not model.a.weight.requires_grad


def test_a_harmless_change_beside_a_hook_and_another_dtype(started):
    model, exe, batch = started
    model.a.register_forward_hook(lambda module, x, y: 2 * y)
    model.b.double()
    model.verbose = True
    exe.run(batch)
    model.temperature = 2.0
    with pytest.raises(sg.StepgraphError, match="temperature"):
        exe.run(batch)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_what_users_do_to_a_language_model_between_runs():
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    sizes["num_key_value_heads"] = 1
    config = transformers.LlamaConfig(vocab_size=16, num_hidden_layers=1, **sizes)
    model, batch = transformers.LlamaForCausalLM(config), {"ids": torch.randint(16, (2, 5))}
    options = {"dynamic": {"ids": ["batch", "seq"]}, "check": False}
    program = sg.export(model, batch, fn=lambda m, ids: m(ids, labels=ids).loss, **options)
    exe = sg.Executor(program, device="cpu")
    model.eval().generate(batch["ids"], max_new_tokens=1)
    model.to(torch.bfloat16).gradient_checkpointing_enable()
    config.use_cache = False
    exe.run(batch)
    model.model.layers[0].self_attn.scaling = 1.0
    with pytest.raises(sg.StepgraphError, match="scaling"):
        exe.run(batch)


def test_a_switch_that_changes_a_mask_or_other_data():
    model = Toy()
    model.causal = model.clips = False

    def fn(m, x):
        mask = torch.ones(4, 4).tril() if m.causal else torch.ones(4, 4)
        return m((x.clamp(max=100) if m.clips else x) @ mask)

    exe = sg.Executor(sg.export(model, rows(3), fn=fn), device="cpu")
    for model.causal, model.clips in ((True, False), (False, True)):
        with pytest.raises(sg.StepgraphError, match="from False to True"):
            exe.run(rows(3))


def test_a_switch_whose_mask_differs_only_at_other_sizes():
    model = Toy()
    model.windowed = None

    def fn(m, x):
        mask = torch.ones(len(x), len(x)).tril()
        return m((mask.triu(-4) if m.windowed else mask) @ x)

    exe = sg.Executor(sg.export(model, rows(3), fn=fn), device="cpu")
    model.windowed = True
    torch.testing.assert_close(exe.run(batch := rows(5))["loss"], fn(model, **batch))
    with pytest.raises(sg.StepgraphError, match="from None to True"):
        exe.run(rows(6))
    model.windowed = None
    exe.run(rows(6))
    model.windowed = True
    exe.run(rows(2))
    weight = weakref.ref(model.a.weight)
    del model
    gc.collect()
    assert weight() is None
    with pytest.raises(sg.StepgraphError, match="windowed"):
        exe.run(rows(6))


def test_the_run_goes_on_once_the_value_is_back(started):
    model, exe, batch = started
    model.temperature = 2.0
    with pytest.raises(sg.StepgraphError):
        exe.run(batch)
    assert sg.Executor(pickle.loads(pickle.dumps(exe.program)), device="cpu").run(batch)
    model.temperature = 1.0
    assert exe.run(batch)


def test_a_value_that_one_of_torchs_own_objects_hands_out():
    model = Toy()
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    exe = sg.Executor(sg.export(model, rows(3), fn=lambda m, x: m(x) * schedule.get_last_lr()[0]))
    optimizer.step(), schedule.step()
    with pytest.raises(sg.StepgraphError, match="_last_lr"):
        exe.run(rows(3))


def test_a_threshold_is_noticed_when_it_is_crossed():
    state = {"step": 0}
    exe = sg.Executor(
        sg.export(model := Toy(), rows(3), fn=lambda m, x: m(x) * (state["step"] > 1))
    )
    state["step"] = 1
    exe.run(rows(3))
    state["step"] = 2
    with pytest.raises(sg.StepgraphError, match=r"state\['step'\] \(from 1 to 2\)"):
        exe.run(rows(3))
    assert model.training


@pytest.mark.parametrize(
    "write",
    [
        lambda weight: weight.lerp_(torch.ones_like(weight), 0.1),
        lambda weight: weight.data[1, 2].mul_(0.99),
        lambda weight: setattr(weight, "data", weight.data * 0.9),
        lambda weight: torch._foreach_mul_([weight.data], 0.9),
    ],
)
@pytest.mark.parametrize("memory", ["own", "shared"])
def test_a_teacher_that_is_updated(device, write, memory):
    teacher = nn.Linear(4, 4).requires_grad_(False).to(device)
    teacher = teacher.share_memory() if memory == "shared" else teacher
    batch = {"x": torch.randn(3, 4, device=device)}

    def start():
        program = sg.export(Toy().to(device), batch, fn=lambda m, x: m(teacher(x)))
        return sg.Executor(program, backend="reference")

    exe = start()
    teacher(batch["x"]), teacher.bias.mul_(1)
    exe.run(batch)
    write(teacher.weight)
    start().run(batch)
    with pytest.raises(sg.StepgraphError, match=r"since export: teacher\.weight\."):
        exe.run(batch)


def test_the_program_keeps_no_model_alive():
    options = types.SimpleNamespace(scale=2, table={"used": 1, "other": 1})
    model = Tuned()
    model.itself = [model.forward]
    program = sg.export(
        model, rows(3), fn=lambda m, x: m(x) * options.scale * options.table["used"]
    )
    exe, weight = sg.Executor(program), weakref.ref(model.a.weight)
    exe.run(rows(3))
    del model
    gc.collect()
    assert weight() is None
    options.table["other"] = 2
    exe.run(rows(3))
    options.scale = 3
    with pytest.raises(sg.StepgraphError, match=r"options\.scale"):
        exe.run(rows(3))


def test_a_follower_hears_of_modes_hooks_and_state():
    model = Tuned()
    _, guards, _ = exported(model, rows(3), None, None, True, follow=True)
    assert guards.changes() == []
    model.drop.eval(), model.a.bias.requires_grad_(False), model.mask.zero_()
    model.total = model.total + 1
    model.a.register_forward_hook(print)
    model.temperature = 2.0
    changes = guards.changes()
    assert {change.name: change.subject for change in changes} == {
        "model.drop.training": Subject.MODE,
        "model.a.bias": Subject.STATE,
        "model.total": Subject.STATE,
        "model.mask": Subject.TENSOR,
        "model.a._forward_hooks": Subject.HOOKS,
        "model.temperature": Subject.VALUE,
    }
    for change in changes:
        guards.accept(change)
    assert guards.changes() == []
    model.mask.data.add_(1)
    assert [change.name for change in guards.changes()] == ["model.mask"]


@pytest.mark.parametrize("extra", [{"version": 3, "names": ["a"]}, torch.arange(3.0)], ids=type)
def test_extra_state_goes_back_into_the_model(tmp_path, extra):
    class Versioned(Toy):
        def get_extra_state(self):
            return self.extra

        def set_extra_state(self, state):
            self.extra = state

    model = nn.Sequential(Versioned())
    model[0].extra = extra
    program = sg.export(model, {"input": torch.randn(3, 4)}).with_state(model.state_dict())
    program.save(tmp_path / "model.sgp")
    model[0].extra = "later"
    for each, wanted in ((program, "later"), (sg.load(tmp_path / "model.sgp"), extra)):
        model.load_state_dict(sg.Executor(each, device="cpu").state_dict())
        assert repr(model[0].extra) == repr(wanted)


@torch.library.custom_op("elsewhere::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


doubled.register_fake(torch.empty_like)


def test_the_caches_of_a_custom_op_are_not_the_models():
    ops, feed = {"doubled": doubled}, {"x": torch.randn(3, 4)}
    program = sg.export(nn.Identity(), feed, fn=lambda _, x: ops["doubled"](x))
    exe = sg.Executor(program, device="cpu", backend="lowered")
    for _ in range(2):
        assert torch.equal(exe.run(feed)["output"], 2 * feed["x"])
        doubled._opoverload._dispatch_cache.clear()
        doubled._opoverload._dispatch_cache[object()] = None
    doubled._opoverload._dispatch_cache.clear()
