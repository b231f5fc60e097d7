"""Runs a tensor-parallel program on a rank, and holds the result against the eager model.

What runs on the ranks lives here, so that they need not import transformers.
"""

from unittest import mock

import torch
import torch.distributed as dist

import stepgraph as sg
from tests.support.lowering import without_inductor


def observe(program, batch, device="cpu", backend="auto"):
    """On each rank: all outputs and gradients, and how many elements of each tensor it stores."""
    exe = sg.Executor(program, device=device, backend=backend)
    values = exe.run(batch, [*program.outputs, *gradient_names(program)])
    stored = {name: tensor.numel() for name, tensor in exe._storage.tensors.items()}
    return {name: value.cpu() for name, value in values.items()}, stored


def first_compiled_steps(program, batch):
    """The third run replays a CUDA graph. The learning rate is zero, so all three are alike."""
    exe = sg.Executor(program, device="cuda", backend="compiled")
    exe.scope["@lr"] = 0.0
    fetch = [*program.outputs, *gradient_names(program)]
    runs = [{n: x.cpu() for n, x in exe.run(batch, fetch).items()} for _ in range(3)]
    return runs, dict(exe._storage.context.kernels)


def traced_for_any_size(program, batches):
    """On each rank: the results of what "auto" runs on a GPU, less Inductor, and its traces."""
    from stepgraph._runtime.backends.compiled import backend

    exe, fetch = sg.Executor(program, device="cpu"), [*program.outputs, *gradient_names(program)]
    exe._backend = backend.CompiledBackend(exe._body, exe._storage, generalize=True)
    with without_inductor():
        results = [exe.run(batch, fetch) for batch in batches]
    return results, sum(map(len, exe._backend.lowered.values()))


def count_all_reduces(program, batch):
    """On each rank: how many the forward makes, and how many the backward."""
    exe, counts = sg.Executor(program, device="cpu"), []
    for fetch in (["loss"], ["loss", *gradient_names(program)]):
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as spy:
            exe.run(batch, fetch)
        counts.append(spy.call_count)
    return counts[0], counts[1] - counts[0]


def seeded_apart(program, batch):
    torch.manual_seed(dist.get_rank())
    exe = sg.Executor(program, device="cpu")
    return [exe.run(batch)["loss"] for _ in range(2)]


def compared(program, **options):
    report = sg.compare(program, **options)
    return report.ok, str(report)


def train(program, batches, load=None, save=None):
    exe, norms = sg.Executor(program, device="cpu"), []
    if load:
        exe.load(load)
    for batch in batches:
        share = {name: x.chunk(exe.data_size)[exe.data_rank] for name, x in batch.items()}
        norms.append(exe.run(share, ["@grad_norm"])["@grad_norm"])
    if save:
        exe.save(save)
    return exe.state_dict() | {"norms": torch.stack(norms)}


def gradient_names(program):
    return [f"{name}@GRAD" for name in program._body.table("raw")]


def eager(model, batch, fn=None):
    """The outputs and gradients, under the names that a program gives them."""
    model.zero_grad()
    outputs = fn(model, **batch) if fn else model(**batch)
    outputs["loss"].backward()
    gradients = {f"{n}@GRAD": p.grad for n, p in model.named_parameters() if p.grad is not None}
    return {name: value.detach() for name, value in (outputs | gradients).items()}


def assert_all_ranks_match(observed, expected, tolerance=1e-5):
    for values, _ in observed:
        torch.testing.assert_close(values, expected, atol=tolerance, rtol=0)


def split_parameters(model, observed):
    """The parameters of which each rank stores only its share, padding included."""
    ranks, names = len(observed), set()
    for name, parameter in model.named_parameters():
        (count,) = {stored[name] for _, stored in observed}
        if count != parameter.numel():
            padded = -(-len(parameter) // ranks) * parameter[0].numel()
            assert count in (parameter.numel() / ranks, padded), name
            names.add(name)
    return names
