import errno
import os
from unittest import mock

import pytest
import torch
import torch._functorch.config
import torch._inductor.config
import torch.utils.deterministic
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import stepgraph as sg
from stepgraph import passes as P
from stepgraph._ir.op import OPS
from stepgraph._runtime.backends.compiled import compiling, disk_cache

KEY = "a" * 64


@pytest.fixture(autouse=True)
def _own_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("STEPGRAPH_CACHE", str(tmp_path))


def failing(code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    return fail


def test_a_read_only_cache_is_read(monkeypatch):
    disk_cache.store(KEY, "code")
    monkeypatch.setattr(os, "utime", failing(errno.EROFS))
    assert disk_cache.load(KEY) == "code"


def test_a_failed_write_warns_and_leaves_nothing(monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(os, "replace", failing(errno.ENOSPC))
    disk_cache.store(KEY, "code")
    assert "not cached" in caplog.text and not list(tmp_path.iterdir())


def test_an_entry_that_another_process_removes_meanwhile_is_no_error(tmp_path, caplog):
    (tmp_path / ("b" * 64)).symlink_to(tmp_path / "gone")
    disk_cache.store(KEY, "code")
    assert not caplog.text


def test_a_tilde_is_the_home_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("STEPGRAPH_CACHE", "~/code")
    assert disk_cache.folder() == tmp_path / "code"


def test_the_key_follows_the_choice_of_attention_kernels(device):
    def key(*order):
        with sdpa_kernel(list(order), set_priority=True):
            return disk_cache.key_of(torch.device(device), {})

    math, flash = SDPBackend.MATH, SDPBackend.FLASH_ATTENTION
    assert len({key(math), key(math, flash), key(flash, math), key(flash, math)}) == 3


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (torch._inductor.config, "split_reductions", False),
        (torch._inductor.config.cpp, "enable_unsafe_math_opt_flag", True),
        (torch._functorch.config, "cse", False),
        (torch.compiler.config, "cache_key_tag", "mine"),
        (torch.backends.mkldnn, "enabled", False),
        (torch.backends.mkldnn.matmul, "fp32_precision", "bf16"),
        (torch.backends.cudnn, "deterministic", True),
        (torch.backends.cuda.matmul, "allow_bf16_reduced_precision_reduction", False),
        (torch.utils.deterministic, "fill_uninitialized_memory", False),
    ],
    ids=lambda part: part if isinstance(part, str) else "",
)
def test_the_key_follows_torchs_settings(owner, name, value):
    def key():
        return disk_cache.key_of(torch.device("cpu"), {})

    before, default = key(), getattr(owner, name)
    setattr(owner, name, value)
    try:
        assert key() not in (before, None)
    finally:
        setattr(owner, name, default)
    assert key() == before


def test_a_pass_of_inductors_that_has_no_hash_turns_the_cache_off():
    with torch._inductor.config.patch(joint_custom_post_pass=lambda graph: None):
        assert disk_cache.key_of(torch.device("cpu"), {}) is None


def test_none_of_our_own_ops_or_passes_keeps_a_step_from_the_cache():
    nodes = [mock.Mock(target=op) for op in OPS.values() if not op.library]
    assert compiling._is_all_our_code(mock.Mock(nodes=nodes))


def test_the_edited_backward_of_a_custom_op_takes_effect():
    @torch.library.custom_op("elsewhere::edited", mutates_args=())
    def edited(x: Tensor) -> Tensor:
        return torch.from_numpy(x.numpy(force=True).copy())

    edited.register_fake(torch.empty_like)
    model, feed = nn.ParameterList([torch.ones(2)]), {"x": torch.ones(2)}
    for factor in (2.0, 3.0):
        edited.register_autograd(lambda _, gradient, factor=factor: gradient * factor)
        forward = sg.export(model, feed, fn=lambda m, x: edited(m[0] * x).sum())
        exe = sg.Executor(forward.apply(P.Backward()), device="cpu", backend="compiled")
        assert exe.run(feed, ["0@GRAD"])["0@GRAD"].tolist() == [factor] * 2
