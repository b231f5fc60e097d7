"""Looks at lowered graphs, and runs the compiled back end without waiting for Inductor."""

import pickle
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from unittest import mock

import torch

import stepgraph as sg
from stepgraph._compat import inductor
from stepgraph._ir.op import arguments, op_name


class Uncompiled:
    """Stands for Inductor's code, and runs the graph that Inductor would be given."""

    def __init__(self, module, *_):
        self.module = module

    def __call__(self, arguments):
        return self.module(*arguments)

    def serialize(self):
        return None


class Storable(Uncompiled):
    kept = []  # noqa: RUF012

    def serialize(self):
        self.kept.append(self)
        return pickle.dumps(len(self.kept) - 1)


@contextmanager
def without_inductor(stand_in=Uncompiled):
    """Yields the graphs that would be compiled."""
    modules = []

    def compile_graph(module, *_):
        modules.append(module)
        return stand_in(module)

    def deserialize(data):
        return Storable.kept[pickle.loads(data)]

    with (
        mock.patch.object(inductor, "compile_graph", compile_graph),
        mock.patch.object(inductor.Compiled, "deserialize", deserialize),
    ):
        yield modules


@contextmanager
def kernels_on_the_cpu(*ops):
    """These ops lower to their kernels, which then run only by their meanings."""
    with ExitStack() as stack:
        for op in ops:
            stack.callback(op.implementations.__setitem__, slice(None), list(op.implementations))
            op.implementations[:] = [replace(i, device="cpu") for i in op.implementations]
        yield


def notes(lowered):
    """What each pass that changed the graph says."""
    lines = dict(line.split(": ", 1) for line in lowered.history)
    return {name: note for name, note in lines.items() if note not in ("nothing to do", "skipped")}


def calls(lowered, name):
    """The arguments of each call of an op, by name."""
    return [arguments(node) for node in lowered._graph.nodes if op_name(node.target) == name]


def assert_runs_as_the_reference(program, batches, fetch=None, backend="lowered"):
    exe, reference = (sg.Executor(program, device="cpu", backend=b) for b in (backend, "reference"))
    found, expected = ([run(b, fetch) for b in batches] for run in (exe.run, reference.run))
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(dict(exe.scope), dict(reference.scope))
