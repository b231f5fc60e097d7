"""A patch is seen, stays in its thread, is undone, and fails if its target has moved."""

import threading
import types

import pytest
import torch
from torch import nn

from stepgraph._compat.calls import listening
from stepgraph._compat.hooks import (
    BUFFERS,
    CHILDREN,
    HOOK_TABLES,
    PARAMETERS,
    has_backward_hooks,
    has_gradient_hooks,
    is_persistent,
)
from stepgraph._compat.interception import TorchPatches
from stepgraph._compat.patches import Patches, unpatched


def test_a_patch_of_what_is_not_there_fails():
    with Patches() as patches, pytest.raises(AttributeError):
        patches.set(types.SimpleNamespace(), "moved", 1)


def test_module_calls_are_wrapped_with_their_hooks_in_one_thread():
    module, seen, original = nn.Identity(), [], nn.Module._call_impl
    module.register_forward_hook(lambda _, args, result: result + 1)
    with TorchPatches() as patches:
        patches.module_calls(lambda call, *args: seen.append(call(*args)))
        assert unpatched(nn.Module._call_impl) is original
        module(1)
        (thread := threading.Thread(target=module, args=[5])).start()
        thread.join()
    assert module(7) == 8 and seen == [2]


def test_hooks_lie_where_we_look():
    module = nn.Sequential(nn.BatchNorm1d(2))
    assert [len(vars(module[0])[name]) for name in (PARAMETERS, BUFFERS, CHILDREN)] == [2, 3, 0]
    module.register_buffer("cache", None, persistent=False)
    assert is_persistent(module[0], "running_mean") and not is_persistent(module, "cache")
    assert not has_backward_hooks(module)
    for kind in (
        "forward_hook",
        "forward_pre_hook",
        "full_backward_hook",
        "full_backward_pre_hook",
    ):
        getattr(module, f"register_{kind}")(print)
    assert all(vars(module)[table] for table in HOOK_TABLES) and has_backward_hooks(module)


def test_hooks_on_a_parameter_are_found():
    x = torch.ones(2, requires_grad=True)
    node = torch.autograd.graph.get_gradient_edge(x).node
    on_tensor = x.register_hook, x.register_post_accumulate_grad_hook
    for register in (*on_tensor, node.register_hook, node.register_prehook):
        assert not has_gradient_hooks(x)
        with register(print):
            assert has_gradient_hooks(x)


def test_a_function_is_heard_of_before_it_runs_each_time_we_listen():
    events = []

    def function():
        events.append("ran")

    def listener(frame):
        if frame.f_code is function.__code__:
            events.append("heard")
        return True

    for _ in range(2):
        with listening(listener):
            function()
    function()
    assert events == ["heard", "ran", "heard", "ran", "ran"]
