"""An Optimizer that has no kernel is flattened, sharded and stored like those that have."""

import functools
from dataclasses import dataclass

import pytest
import torch

import stepgraph as sg
from samples.lion import Lion
from samples.weight_average import WeightAverage
from stepgraph import passes as P
from tests.support.updates import as_feed, fed_program, random_like, run_updates, state_of


@dataclass(frozen=True)
class Rms(sg.Optimizer):
    """Its formula makes NaN of the padding's zeros."""

    state = ("v", "last")

    def update(self, parameter, gradient, v, last, lr, step):
        v = v + (last.square() + gradient.square() - v) / (step + 1)
        return parameter - lr * gradient / v.sqrt(), v, gradient


@dataclass(frozen=True)
class Lars(sg.Optimizer):
    def update(self, parameter, gradient, lr):
        return parameter - lr * gradient * parameter.norm() / gradient.norm()


def rms(p, g, state, t):
    v = state.get("v", 0)
    state["v"] = v + (state.get("last", 0) ** 2 + g**2 - v) / t
    state["last"] = g
    return p - 0.1 * g / state["v"].sqrt()


def lion(p, g, state, t):
    m, state["m"] = state.get("m", 0), 0.99 * state.get("m", 0) + 0.01 * g
    return p - 0.1 * ((0.9 * m + 0.1 * g).sign() + 0.2 * p)


RULES = {
    "lion": (Lion(0.1, weight_decay=0.2), lion),
    "rms": (Rms(0.1), rms),
    "lars": (Lars(0.1), lambda p, g, state, t: p - 0.1 * g * p.norm() / g.norm()),
}


@functools.cache
def example():
    """Tensors, and the gradients of six runs. The second update is skipped."""
    torch.manual_seed(0)
    shapes = {"a": (13, 11), "b": (3,), "c": (13, 11), "d": (), "e": (13, 11), "f": (200,)}
    tensors = {name: torch.randn(shape) for name, shape in shapes.items()}
    tensors["f"] = tensors["f"].bfloat16()
    runs = [random_like(tensors) for _ in range(6)]
    runs[3]["b"][1] = torch.inf
    return tensors, runs


def expected(name):
    tensors, runs = example()
    weights, state = {n: t.double() for n, t in tensors.items()}, {n: {} for n in tensors}
    for t, (one, other) in enumerate([runs[:2], runs[4:]], 1):
        mean = {n: (one[n].double() + other[n].double()) / 2 for n in one}
        clip = 5 / torch.cat([g.flatten() for g in mean.values()]).norm()
        weights = {n: RULES[name][1](weights[n], clip * mean[n], state[n], t) for n in mean}
    found = weights | {f"{n}@{key}": x for n in state for key, x in state[n].items()}
    return {key: value.float() for key, value in found.items()}


def program_of(name, fused=True):
    passes = P.GradientMerge(2), P.AllReduce(), P.ClipByGlobalNorm(5.0), RULES[name][0]
    return fed_program(example()[0], *passes, *[P.FuseOptimizer(bucket_mb=1e-3)] * fused)


def assert_right(state, name):
    wanted = expected(name)
    torch.testing.assert_close({key: state[key] for key in wanted}, wanted)


@pytest.mark.parametrize("fused", [False, True], ids=["unfused", "fused"])
@pytest.mark.parametrize("name", RULES)
def test_against_float64_from_a_file(name, fused, device, tmp_path):
    program_of(name, fused).save(tmp_path / "program.sgp")
    exe = run_updates(sg.load(tmp_path / "program.sgp"), example()[1], device)
    assert_right(state_of(exe), name)
    assert ("flat_update" in exe.program.op_counts()) == fused
    assert all(flat.isfinite().all() for flat in exe._storage.tensors.values())


def part_of_a_run(name, folder, runs):
    exe = sg.Executor(program_of(name), device="cpu")
    if runs.start:
        exe.load(folder)
    for gradients in example()[1][runs]:
        exe.run(as_feed(gradients))
    exe.save(folder)
    held = {key: exe._storage.piece(key)[1].numel() for key in exe.scope if key[1:] in ("@m", "@v")}
    return state_of(exe), sum(held.values())


@pytest.mark.quick(1)
@pytest.mark.parametrize("name", RULES)
def test_sharded_on_two_ranks_and_resumed_on_three(name, on_ranks, tmp_path):
    everything = sum(tensor.numel() for tensor in example()[0].values()) * (name != "lars")
    for ranks, runs in (2, slice(0, 4)), (3, slice(4, 6)):
        states, held = zip(*on_ranks(ranks, part_of_a_run, name, tmp_path, runs), strict=True)
        assert sum(held) == everything
    for state in states:
        assert_right(state, name)


def test_only_a_formula_that_mixes_elements_gets_whole_tensors():
    for name in RULES:
        wholes = {buffer.whole for buffer in program_of(name)._body.buffers.values()}
        assert wholes == {name == "lars"}


def test_a_later_pass_reads_the_new_weights():
    program = fed_program(example()[0], Lion(0.1), WeightAverage(0.5), P.FuseOptimizer())
    assert "flat_update" in program.op_counts()
    fused, unfused = (run_updates(form, example()[1][:2]) for form in (program, program.baseline()))
    torch.testing.assert_close(state_of(fused), state_of(unfused))


def test_a_formula_that_draws_stays_unfused_and_says_so():
    class Noisy(sg.Optimizer):
        def update(self, parameter, gradient, lr):
            return parameter - lr * (gradient + torch.randn_like(gradient))

    program = fed_program(example()[0], Noisy(0.1), P.FuseOptimizer())
    assert "nothing to do; the update of a has randn_like" in program.history[-1]


@pytest.mark.parametrize(
    ("members", "options", "message"),
    [
        ({}, {}, "has no update rule"),
        ({"update": lambda self, parameter, grad: grad}, {}, "did you mean 'gradient'"),
        ({"update": lambda self, m: m, "state": ("m",)}, {}, "return parameter, m"),
        ({"update": lambda self, parameter: parameter}, {"weight_decay": 0.1}, "does not take"),
    ],
)
def test_mistakes_in_a_rule(members, options, message):
    with pytest.raises(sg.StepgraphError, match=message):
        fed_program(example()[0], type("Mine", (sg.Optimizer,), members)(0.1, **options))
