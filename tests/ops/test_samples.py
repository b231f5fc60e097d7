"""Every op, from its samples: kernels on the GPU, and plain definitions on the CPU."""

import functools

import pytest
import torch

import stepgraph as sg
from stepgraph._ops.samples import SAMPLES
from stepgraph.testing import _op_checks as checks
from tests.ops.table import BUILT_IN, PROGRAMS, SAMPLED

each_op = pytest.mark.parametrize("op", SAMPLED, ids=str)
each_program = pytest.mark.parametrize("name", PROGRAMS)


@functools.cache
def built(name):
    torch.manual_seed(0)
    return PROGRAMS[name]()


def test_every_op_has_samples():
    programs = [built(name)[0] for name in PROGRAMS]
    bodies = [body for program in programs for body in (program._body, program._baseline)]
    held = {node.target for body in bodies for node in body.graph.nodes}
    missing = [op for op in BUILT_IN if op not in SAMPLED and op not in held]
    assert not missing, "add a samples.py to the folder of each, or see tests/ops/table.py"


def test_no_two_folders_define_ops_of_one_name():
    assert [op for op in SAMPLES if not op.library and op not in BUILT_IN] == []


@each_op
def test_against_float64_and_opcheck(op, device):
    checks.check_on(op, torch.device(device))


@pytest.mark.parametrize("op", [op for op in SAMPLED if op.flops or op.sharding], ids=str)
def test_the_traits_are_true(op):
    checks.check_traits(op)


@each_op
def test_save_and_load(op):
    checks.check_file(op)


@each_program
def test_a_program_against_its_baseline_in_float64(name, device):
    sg.testing.assert_matches_baseline(*built(name), device=device, backend="reference")


@each_program
def test_a_program_saves_and_loads(name, tmp_path):
    (program, feeds), states = built(name), []
    program.save(tmp_path / "program.sgp")
    for each in program, sg.load(tmp_path / "program.sgp"):
        exe = sg.Executor(each, device="cpu", backend="reference")
        for feed in feeds:
            exe.run(feed)
        assert exe.scope["@step"] > 0
        states.append(exe.state_dict())
    torch.testing.assert_close(*states, rtol=0, atol=0)
