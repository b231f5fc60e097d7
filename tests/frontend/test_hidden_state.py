"""State that Python holds is refused, even if it changes the result only many calls later."""

import collections
import dataclasses
import datetime
import itertools
import logging
import math
import os
import pickle
import random
import secrets
import sys
import time
import types
import uuid
import weakref
from time import monotonic

import numpy
import pytest
import torch

import stepgraph as sg
from tests.frontend.toys import Toy, check, refused, rows

steps = 0


def holding(thing):
    model = Toy()
    model.thing = thing
    return model


@pytest.mark.parametrize(
    "make", [random.Random, numpy.random.default_rng, numpy.random.RandomState]
)
def test_a_rare_branch_on_a_generator_of_the_models_own(make):
    def fn(m, x):
        return x if m.thing.random() < 1e-3 else m.a(x)  # here

    model = holding(make(0))
    refused(fn, "the random generator model.thing", model)
    assert model.thing.random() == make(0).random()


@pytest.mark.parametrize(
    "make", [itertools.count, lambda: iter(range(9)), lambda: (n for n in range(9))]
)
def test_an_iterator(make):
    def fn(m, x):
        return m.a(x) * (next(m.thing) > 5)  # here

    model = holding(make())
    refused(fn, "the iterator model.thing", model)
    assert next(model.thing) == 0


@dataclasses.dataclass(slots=True)
class Clock:
    ticks: int = 0


def in_an_array(m, x):
    m.thing[0] += 1  # here
    return m.a(x)


def in_a_slot(m, x):
    m.thing.ticks += 1  # here
    return m.a(x)


def in_a_tensor_attribute(m, x):
    m.thing += 1
    return m.a(x) * (m.thing.item() > 5)  # here


def in_an_assigned_tensor_attribute(m, x):
    late = m.thing.item() > 5  # here
    m.thing = m.thing + 1
    return m.a(x) * late


def in_a_full_queue(m, x):
    m.thing.append(x.mean())  # here
    return m.a(x) * m.thing[0]


@pytest.mark.parametrize(
    ("fn", "thing", "message"),
    [
        (in_an_array, numpy.zeros(2), "changes model.thing on"),
        (in_a_slot, Clock(), "changes model.thing.ticks on"),
        (in_a_tensor_attribute, torch.tensor(0), "reads thing into Python and also changes it"),
        (in_an_assigned_tensor_attribute, torch.tensor(0), "reads thing into Python and also"),
        (in_a_full_queue, collections.deque(map(torch.ones, [1] * 4), 4), "changes model.thing on"),
    ],
)
def test_state_in_an_attribute(fn, thing, message):
    model, before = holding(thing), repr(thing)
    refused(fn, message, model)
    assert model.thing is thing and repr(thing) == before


class Counting(Toy):
    calls = 0

    def in_the_class(self):
        type(self).calls += 1  # here

    def in_a_global(self):
        global steps
        steps += 1  # here

    def in_a_default(self, seen=[]):  # noqa: B006
        seen.append(1)  # here


@pytest.mark.parametrize(
    ("fn", "at", "message"),
    [
        (lambda m, x: m.in_the_class() or m.a(x), Counting.in_the_class, "Counting.calls"),
        (lambda m, x: m.in_a_global() or m.a(x), Counting.in_a_global, "changes steps"),
        (lambda m, x: m.in_a_default() or m.a(x), Counting.in_a_default, "a default argument"),
    ],
)
def test_state_that_only_a_method_names(fn, at, message):
    refused(fn, message, Counting(), at=at)
    assert (Counting.calls, steps, Counting.in_a_default.__defaults__) == (0, 0, ([],))


def test_state_that_is_only_read_is_harmless():
    model = holding([numpy.arange(4.0), Clock(2), random.Random(0), iter(range(3))])
    before = pickle.dumps(model.thing)
    check(lambda m, x: m.a(x) * torch.tensor(m.thing[0]).float() * m.thing[1].ticks, model)
    assert pickle.dumps(model.thing) == before


far = types.ModuleType("far")


def in_an_imported_module(m, x):
    far.step = getattr(far, "step", 0) + 1  # here
    return m.a(x)


def deep_in_an_attribute(m, x):
    m.thing.a.b["c"][0].d.ticks += 1  # here
    return m.a(x)


def behind_a_proxy(m, x):
    m.thing[0].a += 1  # here
    return m.a(x)


def in_a_large_array(m, x):
    m.thing[70_000] += 1  # here
    return m.a(x)


def in_an_object_made_anew(m, x):
    m.thing = Clock(m.thing.ticks + 1)  # here
    return m.a(x)


def in_an_object_of_the_first_call(m, x):
    m.thing = m.thing or Clock()
    m.thing.ticks += 1  # here
    return m.a(x)


def in_a_computed_global(m, x):
    globals()["steps"] += 1  # here
    return m.a(x)


def in_one_of_pythons_modules(m, x):
    sys.modules["math"].ticks = getattr(sys.modules["math"], "ticks", 0) + 1  # here
    return m.a(x)


def on_a_parameter(m, x):
    m.a.bias.ticks = getattr(m.a.bias, "ticks", 0) + 1  # here
    return m.a(x)


class Node:
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def __repr__(self):
        return repr(vars(self))


@pytest.mark.parametrize(
    ("fn", "thing", "name"),
    [
        (in_an_imported_module, None, "far.step"),
        (deep_in_an_attribute, Node(a=Node(b={"c": [Node(d=Clock())]})), r"b\['c'\].d.ticks"),
        (behind_a_proxy, (weakref.proxy(node := Node(a=0)), node), "model.thing.a"),
        (in_a_large_array, numpy.zeros(70_001), "model.thing"),
        (in_a_computed_global, None, "steps"),
        (in_one_of_pythons_modules, None, "math.ticks"),
        (on_a_parameter, None, "model.a.bias.ticks"),
        (in_an_object_made_anew, Clock(), "model.thing"),
        (in_an_object_of_the_first_call, None, "model.thing.ticks"),
    ],
)
def test_state_at_any_distance(fn, thing, name):
    before = repr(thing)
    refused(fn, f"changes .*{name} on every call", holding(thing))
    assert repr(thing) == before and not hasattr(far, "step")


@pytest.mark.parametrize(
    "draw",
    [
        lambda: numpy.random.default_rng().random(),
        lambda: numpy.random.RandomState().rand(),
        lambda: random.Random().random(),
        random.SystemRandom().random,
        lambda: secrets.randbelow(9),
        lambda: os.urandom(1)[0],
        lambda: uuid.uuid4().int,
        lambda: torch.Generator().seed(),
    ],
)
def test_a_rare_branch_on_the_systems_randomness(draw):
    with pytest.raises(sg.StepgraphError, match=r"(?s)system's randomness.*test_hidden_state"):
        sg.export(Toy(), rows(3), fn=lambda m, x: m(x * 0 if draw() < 1e-9 else x))


def test_a_rare_branch_on_a_torch_generator_of_the_models_own():
    def fn(m, x):
        return x if m.thing.seed() == 1 else m.a(x)  # here

    model = holding(torch.Generator().manual_seed(3))
    refused(fn, "the random generator model.thing", model)
    assert model.thing.initial_seed() == 3


def after_an_import():
    from datetime import date

    return date.today().year > 9000


@pytest.mark.parametrize(
    "is_late",
    [
        lambda: int(time.time()) % 9999 == 0,
        lambda: monotonic() - 5 > 1e12,
        lambda: math.exp(-time.time()) > 0.5,
        lambda: datetime.datetime.now().hour == 25,
        lambda: datetime.datetime.now() - datetime.timedelta(1) < datetime.datetime(1970, 1, 1),
        lambda: time.localtime().tm_year > 9000 and time.gmtime()[1] > 12,
        lambda: time.strftime("%A").startswith("Doomsday"),
        after_an_import,
        lambda: str(datetime.date.today()).startswith("1970"),
        lambda: int(f"{datetime.datetime.now():%H}") == 25,
        lambda: f"{time.time():.0f}"[:2] == "00",
        lambda: numpy.datetime64("now") < numpy.datetime64("1970-01-02"),
    ],
)
def test_a_rare_branch_on_the_clock(is_late):
    with pytest.raises(sg.StepgraphError, match=r"(?s)by the clock.*test_hidden_state"):
        sg.export(Toy(), rows(3), fn=lambda m, x: m(x * 0 if is_late() else x))
    assert type(time) is type(datetime) is type(os)


def test_a_rare_branch_on_the_clock_of_pandas():
    pandas = pytest.importorskip("pandas")
    test_a_rare_branch_on_the_clock(lambda: pandas.Timestamp.now().hour == 25)
    test_a_rare_branch_on_the_clock(lambda: pandas.to_datetime("now") < pandas.Timestamp(0))


def installed(source):
    """A function of a library's, as far as its file's name tells."""
    namespace = {"__name__": "library", "time": time, "datetime": datetime, "monotonic": monotonic}
    return eval(compile(source, "/site-packages/library.py", "eval"), namespace)


@pytest.mark.quick(2)
@pytest.mark.parametrize(
    "number",
    [
        lambda: int(f"1{datetime.datetime.now():%Y%m}"),
        installed("lambda: time.time() // 1e6"),
        lambda: "-".join(["at", time.strftime("%p")]).count("A"),
        lambda: int("1%d" % (time.time() // 1e6)),  # noqa: UP031
        installed("lambda: datetime.date.today().year"),
        installed("lambda: monotonic() // 1e6"),
    ],
)
def test_a_time_that_gets_away_into_a_text_or_a_library(number):
    with pytest.raises(sg.StepgraphError, match="by the clock"):
        sg.export(torch.nn.Linear(2, 2), {"x": torch.ones(3, 2)}, fn=lambda m, x: m(x) * number())


def test_a_library_may_time_the_model():
    timed = installed("lambda f, start=time.time(): (f(), float(time.time() - start))[0]")
    sg.export(torch.nn.Linear(2, 2), {"x": torch.ones(3, 2)}, fn=lambda m, x: timed(lambda: m(x)))


def test_a_loop_that_waits_for_the_clock():
    def fn(m, x):
        start = time.time()
        while time.time() - start > 1e9:  # here
            pass
        return m.a(x)

    refused(fn, "by the clock")


def test_a_model_may_time_itself_and_log_when_it_is_slow(capsys):
    def fn(m, x):
        start, y = time.perf_counter(), m.a(x)
        seconds = time.perf_counter() - start
        f"{seconds:.3f} s, or {round(seconds * 1e3, 1)} ms" + "%d" % seconds  # noqa: UP031
        if seconds > 50 or time.time() - m.thing > 1e12:
            print(datetime.datetime.now(), datetime.timedelta(seconds=seconds))
            logging.getLogger(__name__).debug("%f", seconds)
            print(", ".join([str(seconds), f"{seconds:.1f}".rjust(9), time.strftime("%H") + "h"]))
            m.thing = time.time()
        return y

    check(fn, model := holding(0.0))
    assert model.thing == 0


def test_a_counter_in_the_environment():
    def fn(m, x):
        os.environ["TOY_CALLS"] = str(int(os.getenv("TOY_CALLS", "0")) + 1)  # here
        return x if os.environ["TOY_CALLS"] == "9" else m.a(x)

    refused(fn, r"os.environ\['TOY_CALLS'\] on every call")
    assert "TOY_CALLS" not in os.environ


def test_a_generator_with_a_fixed_seed_gives_constants():
    check(lambda m, x: m.a(x) * numpy.random.default_rng(3).random() * random.Random(3).random())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_lightning_module_in_its_trainer():
    lightning = pytest.importorskip("lightning")

    class Lit(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.save_hyperparameters({"gain": 2.0})
            self.toy = Toy()

        def forward(self, x):
            return self.toy(x) * self.hparams.gain * self.trainer.max_steps

        def training_step(self, x, index):
            torch.testing.assert_close(self.exe.run({"x": x})["loss"], loss := self(x))
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.0)

        def on_train_start(self):
            self.exe = sg.Executor(sg.export(self, rows(3)), device="cpu")

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(max_steps=3, accelerator="cpu", **quiet)
    trainer.fit(Lit(), torch.utils.data.DataLoader(torch.randn(9, 4), 3))
    assert trainer.global_step == 3
