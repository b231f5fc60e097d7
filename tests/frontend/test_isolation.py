"""Export leaves the model and the process as they were, and ignores the caller's modes."""

import copy
import functools
import gc
import queue
import threading
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stepgraph as sg
from tests.frontend.toys import Toy, check, rows


@pytest.mark.slow
def test_export_takes_a_snapshot_and_changes_nothing(device):
    model = Toy()
    model.norm, model.cell = nn.BatchNorm1d(4), nn.GRU(4, 4)
    model.to(device)

    def fn(m, x):
        m.total = m.total + 1
        m.note = x.sum()
        noise = torch.randn(4, device=device) * torch.tensor([2.0], device=device)
        return m.cell(m.norm(F.dropout(m.a(x.to(device))) + noise)[None])[0].sum()

    def surroundings():
        on_gpu = device == "cuda"
        gc.collect()  # or an earlier test's tensors may be freed in between
        gpu = (torch.cuda.memory_allocated(), torch.cuda.get_rng_state().tolist()) if on_gpu else ()
        tensors = [
            id(x) for x in (*model.parameters(), *model.buffers(), *model.cell._flat_weights)
        ]
        return gpu, torch.get_rng_state().tolist(), tensors, set(vars(model)), dict(vars(nn.Module))

    batch = {"x": torch.randn(3, 4, device=device)}
    sg.export(copy.deepcopy(model), batch, fn=fn)  # cuBLAS keeps a workspace from its first use
    state = copy.deepcopy(model.state_dict())
    before = surroundings()
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        program = sg.export(model, batch, fn=fn)
    assert surroundings() == before
    assert "len" not in globals()
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    nn.init.zeros_(model.a.weight)
    exe = sg.Executor(program, device=device, backend="reference")
    torch.testing.assert_close(exe.state_dict(), state, check_device=False)
    assert exe.run(batch)["loss"].isfinite()


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_the_callers_modes_do_not_reach_the_program(mode):
    model, batch = Toy(), rows(3)
    with mode():
        program = sg.export(model, batch)
    assert str(program) == str(sg.export(model, batch))


def test_a_device_that_the_model_names_is_left_out():
    def fn(m, x):
        return m.a(x) * torch.tensor([2.0], device="cuda") + torch.ones(4, device="cuda:99")

    model, batch = Toy(), rows(3)
    with pytest.warns(UserWarning, match="cuda:99, which this machine lacks"):
        program = sg.export(model, batch, fn=fn)
    found = sg.Executor(program, device="cpu").run(batch)["output"]
    torch.testing.assert_close(found, model.a(batch["x"]) * 2 + 1)


def test_a_compiled_module_is_traced_as_it_is_written():
    model = Toy()
    model.a.compile()
    assert sg.export(model, rows(3)).op_counts()["linear"] == 2


def test_other_threads_run_as_usual_meanwhile():
    other, batch, results = Toy(), rows(3), queue.SimpleQueue()

    def elsewhere():
        with torch.autocast("cpu"):
            results.put(other.a(batch["x"]).dtype)

    class Waiting(Toy):
        def wait(self):
            thread = threading.Thread(target=elsewhere)
            thread.start()
            thread.join()

        def forward(self, x):
            self.wait()
            return self.a(x)

    sg.export(Waiting(), batch)
    assert results.get_nowait() == torch.bfloat16


def test_caches_are_harmless_and_left_empty():
    @functools.cache
    def ramp(count):
        return torch.arange(count)

    def fn(m, x):
        if getattr(m, "table", None) is None:
            m.table = m.total.cos()
        m.latest = m.a(x).detach()
        return m.a(x) * m.table + ramp(4)

    check(fn)
