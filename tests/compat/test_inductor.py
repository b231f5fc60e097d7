"""Each fails if torch moves a private part of Inductor, or changes what it does."""

import weakref
from unittest import mock

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from stepgraph._compat import inductor
from stepgraph._compat.faults import inductor as inductor_faults
from stepgraph._ir.symbolic import FakeWorld

aten = torch.ops.aten
watched = []


@torch.library.custom_op("stepgraph_tests::mix", mutates_args=())
def mix(a: torch.Tensor, b: torch.Tensor) -> list[torch.Tensor]:
    return [a + b, a - b]


@torch.library.custom_op("stepgraph_tests::count_alive", mutates_args=())
def count_alive(a: torch.Tensor) -> torch.Tensor:
    return torch.full_like(a, sum(reference() is not None for reference in watched))


mix.register_fake(lambda a, b: [torch.empty_like(a), torch.empty_like(a)])
count_alive.register_fake(torch.empty_like)


@pytest.mark.timeout(120)
def test_compiled_code_frees_its_inputs_and_can_be_stored():
    """It is deep, since the time for a log message once doubled with each residual layer."""

    def deep(a, b):
        for _ in range(24):
            a, b = mix(a, b)
        return a, count_alive(b)

    world, real = FakeWorld({}, ()), [torch.ones(2), torch.zeros(2)]
    fakes = [world.like(tensor) for tensor in real]
    fresh = inductor.compile_graph(make_fx(deep)(*real), fakes, world.mode, {}, "")
    for compiled in (fresh, inductor.Compiled.deserialize(fresh.serialize())):
        arguments = [tensor.clone() for tensor in real]
        watched[:] = map(weakref.ref, arguments)
        assert [x.tolist() for x in compiled(arguments)] == [[2.0**12] * 2, [0, 0]]


def test_which_ops_are_generated():
    generated = aten.add.Tensor, aten.gelu_backward.default, aten.sum.dim_IntList, aten.cat.default
    called = aten.mm.default, aten.convolution.default, aten.linalg_qr.default, mix._opoverload
    assert all(map(inductor.is_generated, generated))
    assert not any(map(inductor.is_generated, called))


def test_every_option_and_patch_has_its_target():
    """Patching what does not exist raises."""
    options = inductor.options(fp16=True) | inductor_faults.correcting_options()
    options |= inductor.tuning(False)
    with torch._inductor.config.patch(options), inductor_faults.keeping_write_order():
        assert torch._inductor.config.deterministic


def test_warming_up_starts_the_workers_and_three_jobs():
    from torch._inductor.async_compile import AsyncCompile

    with (
        mock.patch.object(AsyncCompile, "warm_pool") as warm_pool,
        mock.patch.object(AsyncCompile, "use_process_pool"),
        mock.patch.object(inductor, "ThreadPoolExecutor") as threads,
    ):
        inductor.warm_up.__wrapped__(torch.device("cuda"))
    assert warm_pool.called and threads.return_value.submit.call_count == 3
