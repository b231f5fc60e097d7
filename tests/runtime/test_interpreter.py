"""Schedules, and the memory that the reference back end needs to run them."""

import weakref

import torch
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from stepgraph._ir.context import Context
from stepgraph._ir.op import op_name
from stepgraph._lowering.schedule import Blocks, make_schedule
from stepgraph._runtime.interpreter import Interpreter
from tests.support.models import Mlp, mlp_batch


def ops_of(program, blocks, *, overlap=False):
    schedule = make_schedule(program._body, blocks, [], overlap=overlap)
    return [op_name(node.target) for node in schedule.nodes]


def test_each_kind_of_run_has_only_its_own_ops():
    passes = P.Backward(), P.GradientMerge(2), P.AllReduce(), P.Lamb(0.1)
    program = sg.export(Mlp(), mlp_batch()).apply(*passes)
    step, both, flush = (set(ops_of(program, blocks)) for blocks in Blocks)
    every_run, update = {"linear", "grad", "accumulate"}, {"all_reduce", "lamb"}
    assert (step & (every_run | update), flush & (every_run | update)) == (every_run, update)
    assert both == step | flush


def test_with_overlap_a_transfer_starts_before_the_backward_ends():
    passes = P.Backward(), P.AllReduce(), P.Lamb(0.1), P.FuseOptimizer(bucket_mb=1e-4)
    program = sg.export(Mlp(), mlp_batch()).apply(*passes)
    early, late = (ops_of(program, Blocks.BOTH, overlap=overlap) for overlap in (True, False))
    assert sorted(early) == sorted(late)
    assert "grad" in early[early.index("reduce_scatter") :]
    assert "grad" not in late[late.index("reduce_scatter") :]


def test_values_are_freed_after_their_last_use():
    results, alive = [], []

    class Counting(Interpreter):
        def call(self, node, value_of, context):
            alive.append(sum(result() is not None for result in results))
            value = super().call(node, value_of, context)
            results.append(weakref.ref(value))
            return value

    batch = {"input": torch.ones(2)}
    body = sg.export(nn.Sequential(*(nn.Tanh() for _ in range(6))), batch)._body
    schedule = make_schedule(body, Blocks.BOTH, ["output"], overlap=False)
    Counting(schedule).run(batch, Context(torch.device("cpu"), body.dims))
    assert alive == [0, 1, 1, 1, 1, 1]
