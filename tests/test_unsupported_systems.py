"""A torch, a driver or a GPU that stepgraph cannot use is named, with what to do about it."""

import re
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch

import stepgraph as sg
from stepgraph import passes as P
from stepgraph._compat import torch_release
from stepgraph._ops import kernels
from stepgraph._runtime.devices import usable_backend
from tests.support.models import Mlp, mlp_batch


@pytest.mark.parametrize("version", ["1.13.1", "2.9.1+cu128", "2.10.0a0+git1234"])
def test_an_old_torch_is_refused_with_the_range_that_pip_installs(version):
    project = (Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8")
    with pytest.raises(sg.StepgraphError, match=re.escape(version)) as refusal:
        torch_release.check(version)
    assert refusal.value.fix == "pip install '{}'".format(*re.findall(r'"(torch>.*?)"', project))


@pytest.mark.filterwarnings("error")
def test_a_newer_torch_gets_a_warning_and_the_supported_ones_none():
    torch_release.check("2.11.0+cpu"), torch_release.check("2.14.1")
    for version in ("2.15.0.dev20261201+cu130", "3.0.0"):
        with pytest.warns(RuntimeWarning, match=r"supports torch 2\.11 to 2\.14"):
            torch_release.check(version)


@pytest.mark.quick(1)
@pytest.mark.parametrize("line", ["import stepgraph; stepgraph.export", "import stepgraph.passes"])
def test_the_check_comes_with_the_first_use(line):
    script = f"import torch; torch.__version__ = '2.4.1'; {line}"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "StepgraphError: stepgraph supports torch 2.11 to 2.14, but this is 2.4.1" in done.stderr


@pytest.fixture(scope="module")
def program():
    return sg.export(Mlp(), mlp_batch())


def without_cuda(monkeypatch, built_for, gpus):
    monkeypatch.setattr(torch.version, "cuda", built_for)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)


@pytest.mark.parametrize(
    ("built_for", "gpus", "message"),
    [
        (None, 0, "has no CUDA.\n.*install a CUDA build"),
        ("13.0", 0, "sees no GPU.\n.*CUDA_VISIBLE_DEVICES"),
        ("13.0", 1, "cannot start CUDA 13.0.*driver is too old.\n.*580"),
    ],
)
def test_a_gpu_that_torch_cannot_use(program, monkeypatch, built_for, gpus, message):
    without_cuda(monkeypatch, built_for, gpus)
    with pytest.raises(sg.StepgraphError, match=message):
        sg.Executor(program, device="cuda")


def test_an_old_driver_does_not_lead_to_the_cpu_in_silence(program, monkeypatch):
    without_cuda(monkeypatch, "13.0", 1)
    with pytest.warns(RuntimeWarning, match="Running on the CPU.*driver is too old"):
        assert sg.Executor(program).device.type == "cpu"


def test_bf16_is_not_compiled_for_a_gpu_that_lacks_it(program, monkeypatch):
    def chosen(backend, precision, capability):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        return usable_backend(backend, program.apply(P.Amp(precision))._body, torch.device("cuda"))

    assert chosen("auto", "fp16", (7, 5)) == chosen("auto", "bf16", (8, 0)) == "auto"
    with pytest.warns(RuntimeWarning, match=r"capability 7\.5 .* op by op.*fp16"):
        assert chosen("auto", "bf16", (7, 5)) == "reference"
    with pytest.raises(sg.StepgraphError, match="cannot be compiled"):
        chosen("compiled", "bf16", (7, 5))


def refusal_on(monkeypatch, capability):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "NVIDIA X1")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    with pytest.raises(sg.StepgraphError) as refusal:
        kernels._loaded_extension.__wrapped__()
    return refusal.value


@pytest.mark.parametrize(
    ("problem", "capability", "fix"),
    [
        ("no kernel image is available for execution on the device", (12, 0), "CUDAARCHS=120 "),
        ("no kernel image is available for execution on the device", (7, 0), "7.5 or later"),
        ("the provided PTX was compiled with an unsupported toolchain.", (10, 0), "driver"),
    ],
)
def test_a_gpu_that_the_kernels_were_not_built_for(monkeypatch, problem, capability, fix):
    built = types.SimpleNamespace(ARCHITECTURES="80-real", why_unusable=lambda: problem)
    monkeypatch.setitem(sys.modules, "stepgraph._cuda", built)
    refusal = refusal_on(monkeypatch, capability)
    assert "built for 80-real, cannot run on this NVIDIA X1" in refusal.cause
    assert fix in refusal.fix


@pytest.mark.skipif(torch.cuda.device_count() > 0, reason="needs a machine without a driver")
def test_the_real_kernels_without_a_driver_for_them(monkeypatch):
    """CUDA reports no driver as it does an old one."""
    if "driver" not in pytest.importorskip("stepgraph._cuda").why_unusable():
        pytest.skip("this machine has a driver")
    assert "update the NVIDIA driver" in refusal_on(monkeypatch, (9, 0)).fix


def test_kernels_that_were_not_built(monkeypatch):
    monkeypatch.setitem(sys.modules, "stepgraph._cuda", None)
    assert "reinstall stepgraph" in refusal_on(monkeypatch, (9, 0)).fix
