"""What CUDA graphs hold, and steps that cannot be one."""

import gc

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import stepgraph as sg
from stepgraph import passes as P

pytestmark = pytest.mark.gpu


@torch.library.custom_op("elsewhere::on_the_host", mutates_args=())
def on_the_host(x: Tensor) -> Tensor:
    return torch.from_numpy(x.numpy(force=True).cumsum(1)).to(x.device)


on_the_host.register_fake(torch.empty_like)
on_the_host.register_autograd(lambda _, gradient: gradient.flip(1).cumsum(1).flip(1))


@torch.library.custom_op("elsewhere::rescaled", mutates_args=())
def rescaled(x: Tensor, solves: bool) -> Tensor:
    return x * (torch.linalg.eigvalsh(x.T @ x / 16) if solves else x).max().item()


rescaled.register_fake(lambda x, solves: torch.empty_like(x))
rescaled.register_autograd(lambda _, gradient: (gradient, None))

WAITING = {
    "eigenvalues": lambda h: torch.linalg.eigvalsh(h.T @ h / 16),
    "singular values": torch.linalg.svdvals,
    "pseudo-inverse": torch.linalg.pinv,
    "NumPy in a custom op": on_the_host,
    "item in a custom op": lambda h: rescaled(h, False),
    "cuSOLVER in a custom op": lambda h: rescaled(h, True),
}


def dropping():
    """An executor that has a graph, and a check that its replays follow the generator."""
    feed = {"input": torch.ones(8, 64)}
    exe = sg.Executor(sg.export(nn.Dropout(0.5), feed))

    def three_runs():
        torch.manual_seed(5)
        return torch.stack([exe.run(feed)["output"] for _ in range(3)])

    expected = three_runs()
    assert exe._backend.graphs._captured and not torch.equal(expected[1], expected[2])
    return lambda: torch.equal(three_runs(), expected)


@pytest.mark.parametrize("name", WAITING)
def test_a_step_that_waits_for_the_gpu_runs_without_a_graph(name):
    still_works, feed = dropping(), {"x": torch.randn(16, 8)}
    forward = sg.export(nn.Linear(8, 8), feed, fn=lambda m, x: WAITING[name](m(x)).square().mean())
    program = forward.apply(P.Backward(), P.Sgd(0.01), P.FuseOptimizer())
    exe, reference = sg.Executor(program), sg.Executor(program, backend="reference")
    with pytest.warns(RuntimeWarning, match="without a CUDA graph") as warned:
        found = [exe.run(feed) for _ in range(4)]
    assert sum("without a CUDA graph" in str(warning.message) for warning in warned) == 1
    assert exe._storage.context.kernels["CUDA graph"].startswith("no (")
    assert not torch.equal(*(F.dropout(torch.ones(64, device="cuda")) for _ in range(2)))
    expected = [reference.run(feed) for _ in range(4)], dict(reference.scope)
    torch.testing.assert_close((found, dict(exe.scope)), expected, rtol=1e-4, atol=1e-5)
    assert still_works() and dropping()()

    del exe
    gc.collect()
    torch.empty(2**28, device="cuda"), torch.empty(8, pin_memory=True)
    before = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= before - 2**30


def test_another_fetch_list_keeps_its_graph_beside_one_that_cannot_have_any():
    def function(m, x):
        return {"plain": m(x), "waits": on_the_host(m(x))}

    model, feed = nn.Linear(8, 8), {"x": torch.randn(16, 8)}
    exe = sg.Executor(sg.export(model, feed, fn=function), backend="compiled")
    with pytest.warns(RuntimeWarning, match="without a CUDA graph"):
        for rows in (16, 16, 16, 5, 5, 5):
            feed = {"x": torch.randn(rows, 8)}
            found = exe.run(feed, ["plain"]) | exe.run(feed, ["waits"])
            torch.testing.assert_close(found, function(model, **feed), check_device=False)
    assert len(exe._backend.graphs._captured) == 2


def test_an_op_that_is_tagged_unsafe_runs_its_python_every_time():
    @torch.library.custom_op("elsewhere::count", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
    def count(x: Tensor) -> Tensor:
        return x + next(calls) if x.data_ptr() else x

    count.register_fake(torch.empty_like)
    feed = {"x": torch.zeros(2)}
    exe = sg.Executor(sg.export(nn.Identity(), feed, fn=lambda _, x: count(x), check=False))
    calls = iter(range(4))
    with pytest.warns(RuntimeWarning, match="cudagraph_unsafe"):
        assert [exe.run(feed)["output"][0].item() for _ in range(4)] == [0, 1, 2, 3]


def test_graphs_for_many_sizes_share_the_memory_of_their_results():
    model, mebibyte = nn.Linear(8, 2**18, bias=False).cuda(), 2**20  # for each row
    feeds = [{"input": torch.randn(rows, 8, device="cuda")} for rows in range(64, 44, -1)]
    exe = sg.Executor(sg.export(model, feeds[0]))
    for feed in feeds:
        exe.run(feed)
    gc.collect()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    for _ in range(2):
        found = [exe.run(feed)["output"][:, ::1024].clone() for feed in feeds]
        torch.cuda.empty_cache()
        torch.testing.assert_close(found, [model(**feed)[:, ::1024] for feed in feeds])
    torch.cuda.empty_cache()
    assert len(exe._backend.graphs._captured) == len(feeds)
    assert torch.cuda.memory_reserved() - before < 4 * 64 * mebibyte
