import gc
import hashlib
import logging
import os
import tempfile
from collections import defaultdict

import pytest
import torch

from stepgraph._ir.op import OPS
from stepgraph._ir.upgraders import UPGRADERS
from tests.support.ranks import RankPools

# Tests must neither read nor fill the user's cache of compiled programs.
_cache = tempfile.TemporaryDirectory(prefix="stepgraph-test-cache-", ignore_cleanup_errors=True)
os.environ["STEPGRAPH_CACHE"] = _cache.name
torch.set_num_threads(1)

# pytest listens to every logger that does not propagate. Once this one has a listener, torch
# writes down each symbol and graph with its stack, which triples the time of an export.
_trace_log = logging.getLogger("torch.__trace")
_trace_log.propagate = _trace_log.disabled = True


def pytest_collection_finish():
    """Spare the garbage collector the libraries' million objects, which never die."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    cases = defaultdict(list)
    for item in items:
        if item.get_closest_marker("gpu"):
            if not torch.cuda.is_available():
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
        elif (quick := item.get_closest_marker("quick")) and not item.get_closest_marker("slow"):
            cases[item.function, quick.args[0]].append(item)
    for (_, count), found in cases.items():
        # A fixed order that follows no parameter, so that the chosen cases vary in each.
        found.sort(key=lambda item: hashlib.sha256(item.name.encode()).digest())
        for item in found[count:]:
            item.add_marker(pytest.mark.slow)


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup(fixturedef):
    # A shared fixture is made before `_seed` runs, and must not depend on which test came before.
    if fixturedef.scope != "function":
        torch.manual_seed(1)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _forget_users_ops():
    """An op that a test defines would otherwise join every later `P.training`."""
    yield
    for name in [name for name, op in OPS.items() if op.library]:
        del OPS[name]
    for key in [key for key in UPGRADERS if "." in key[0]]:
        del UPGRADERS[key]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def on_ranks():
    """`on_ranks(2, function, *args)` calls a module-level function on each rank; see RankPools."""
    pools = RankPools()
    yield pools.run
    pools.close()


@pytest.fixture
def as_a_reader(tmp_path, monkeypatch):
    """For the manual's examples: in an empty folder, and without a GPU's compilations."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
