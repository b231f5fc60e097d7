"""Comparisons on the GPU: with the kernels, within a memory budget, and with few waits."""

import time
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from tests.comparison.planted import with_bug
from tests.comparison.random_programs import random_model, random_recipe

pytestmark = pytest.mark.gpu


def test_a_correct_program_passes_compiled():
    report = sg.testing.assert_matches_baseline(with_bug(None, "fp16"))
    assert "compiled back end" in str(report)
    assert "distributed_fused_lamb: CUDA kernel" in str(report)


@pytest.mark.parametrize("name", ["ChangesADropout", "CountsSkippedUpdates"])
def test_a_planted_bug_is_blamed(name):
    report = sg.compare(with_bug(name, "bf16"))
    assert report.culprit == name, report
    assert report.first_divergence.op


@pytest.mark.parametrize("seed", range(0, 20, 5))
def test_correct_programs_raise_no_alarm_with_the_kernels(seed):
    _, forward = random_model(seed // 5, dropout=0.1 * (seed // 5 % 2))
    program = forward.apply(*random_recipe(seed, ["fp32", "fp16", "bf16"][seed % 3]).passes)
    sg.testing.assert_matches_baseline(program, backend="reference")


def test_memory_and_waits_stay_small():
    model = nn.Sequential(
        *(f for _ in range(20) for f in (nn.Linear(1024, 1024), nn.LayerNorm(1024)))
    )
    feeds = {"x": torch.randn(8, 1024), "y": torch.randn(8, 1024)}
    forward = sg.export(model, feeds, fn=lambda m, x, y: F.mse_loss(m(x), y))
    program = forward.apply(P.Amp("bf16"), P.Backward(), P.Lamb(1e-3), P.FuseOptimizer())
    count = sum(parameter.numel() for parameter in model.parameters())
    torch.cuda.reset_peak_memory_stats()
    before, start = torch.cuda.memory_allocated(), time.perf_counter()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            report = sg.compare(program, backend="reference")
        finally:
            torch.cuda.set_sync_debug_mode("default")
    seconds = time.perf_counter() - start
    per_parameter = (torch.cuda.max_memory_allocated() - before) / count
    waits = sum("synchroniz" in str(warning.message) for warning in caught)
    print(f"FIGURE compare: {per_parameter:.0f} bytes a parameter, {waits} waits, {seconds:.1f} s")
    assert report.ok, report
    assert per_parameter < 200
    # Copying each of the 80 tensors to each of 5 sides waits once; comparing them must not.
    assert waits < 80 * 5 * 3
