"""Ops and the document may change, and files written before still mean what they meant."""

import dataclasses
import inspect
from pathlib import Path

import pytest
import torch
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from stepgraph._ir.op import OPS, Op, call_whole
from stepgraph._ir.upgraders import UPGRADERS
from stepgraph._serialization import container, migrations
from tests.serialization.program_files import Forger, node

aten = torch.ops.aten
SIGNATURES = Path(__file__).parents[1] / "data" / "op_signatures.txt"
X = torch.arange(12.0).view(3, 4)


def spelled(parameters):
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def takes_the_calls_of(old, parameters):
    """Whether it begins with the old parameters, and the rest have defaults."""
    new = list(parameters)
    return any(
        spelled(new[:count]) == old and all(p.default is not p.empty for p in new[count:])
        for count in range(len(new) + 1)
    )


def test_every_released_signature_is_still_taken_by_its_op_or_by_an_upgrader():
    """The list has a line for each op and version that a release could store. It only grows."""
    for line in SIGNATURES.read_text("utf-8").splitlines():
        name, version, old = line.split(" ", 2)
        if upgrade := UPGRADERS.get((name, int(version))):
            parameters = list(inspect.signature(upgrade).parameters.values())[1:]
        else:
            assert name in OPS and OPS[name].version == int(version), f"no upgrader for {line}"
            parameters = OPS[name].signature.parameters.values()
        assert takes_the_calls_of(old, parameters), f"raise the version, and upgrade {line}"


def test_an_op_has_an_upgrader_for_each_earlier_version():
    for name, op in OPS.items():
        versions = sorted(version for upgraded, version in UPGRADERS if upgraded == name)
        assert versions == list(range(1, op.version)), name


@pytest.fixture
def release(monkeypatch):
    """Makes `definition` the op `shrink`, as a later release would."""

    def install(definition, version, upgrade=None):
        definition.__name__ = "shrink"
        monkeypatch.setitem(OPS, "shrink", Op(definition, version=version))
        if upgrade:
            monkeypatch.setitem(UPGRADERS, ("shrink", version - 1), upgrade)

    return install


@pytest.fixture
def model():
    return nn.Linear(4, 2)


@pytest.fixture
def forward(release, model):
    def loss(model, x):
        return call_whole(OPS["shrink"], model(x), 4.0).square().sum()

    release(lambda x, divisor: x / divisor, 1)
    return sg.export(model, {"x": X}, fn=loss)


def test_upgraders_run_in_a_chain_and_once(release, model, forward, tmp_path):
    forward.apply(P.Backward()).save(tmp_path / "1.sgp")
    release(lambda x, factor: x * factor, 2, lambda emit, x, by: emit(OPS["shrink"], x, 1 / by))
    sg.load(tmp_path / "1.sgp").save(tmp_path / "2.sgp")
    assert container.read(tmp_path / "2.sgp")[0]["op_versions"] == {"shrink": 2}
    release(
        lambda x, *, percent: x * percent / 100,
        3,
        lambda emit, x, factor: emit(OPS["shrink"], x, percent=factor * 100),
    )
    (model(X) / 4).square().sum().backward()
    for name in ("1.sgp", "2.sgp"):
        found = sg.Executor(sg.load(tmp_path / name), device="cpu").run({"x": X}, ["weight@GRAD"])
        torch.testing.assert_close(found["weight@GRAD"], model.weight.grad)

    release(lambda x, divisor: x / divisor, 1)
    with pytest.raises(sg.StepgraphError, match="version 2 of the op 'shrink', which is too new"):
        sg.load(tmp_path / "2.sgp")


def test_a_removed_op_becomes_several_others(monkeypatch, model, forward, tmp_path):
    def upgrade(emit, x, divisor):
        return emit(aten.div.Tensor, emit(aten.neg.default, x), -divisor)

    forger = Forger(forward, tmp_path)
    monkeypatch.delitem(OPS, "shrink")
    monkeypatch.setitem(UPGRADERS, ("shrink", 1), upgrade)
    (found,) = sg.Executor(sg.load(forger.path), device="cpu").run({"x": X}).values()
    torch.testing.assert_close(found, (model(X) / 4).square().sum())
    with pytest.raises(sg.StepgraphError, match="a node is malformed"):
        sg.load(forger.forged(lambda body: node(body, "stepgraph.shrink")["args"].pop()))


def test_migrations_run_from_the_files_version_on(monkeypatch, forward, tmp_path):
    def add_a_mark(body):
        body["history"][0]["text"] += "!"

    program = forward.apply(P.Simplify(), P.Backward())
    program.save(tmp_path / "old.sgp")
    monkeypatch.setattr(migrations, "MIGRATIONS", [*migrations.MIGRATIONS, add_a_mark])
    sg.load(tmp_path / "old.sgp").save(tmp_path / "new.sgp")
    for name in ("old.sgp", "new.sgp"):
        loaded = sg.load(tmp_path / name)
        for body, was in ((loaded._body, program._body), (loaded._baseline, program._baseline)):
            first = was.history[0]
            assert body.history[0] == dataclasses.replace(first, text=first.text + "!")


if __name__ == "__main__":  # before a release
    lines = set(SIGNATURES.read_text("utf-8").splitlines())
    for name, op in OPS.items():
        lines.add(f"{name} {op.version} {spelled(op.signature.parameters.values())}")
    SIGNATURES.write_text("".join(f"{line}\n" for line in sorted(lines)), "utf-8")
