"""Ranks that may be killed, or may break their process group: cheap forks of one warm process."""

import atexit
import concurrent.futures
import contextlib
import functools
import multiprocessing
import os
import tempfile
from datetime import timedelta

import torch
import torch.distributed as dist

from tests.support.ranks import fork_server


def in_warm_process(function, *args):
    """Call a module-level function in a process without GPU or group, which may fork."""
    return _warm_process().submit(function, *args).result()


@functools.cache
def _warm_process():
    pool = concurrent.futures.ProcessPoolExecutor(1, fork_server(), _prepare)
    atexit.register(pool.shutdown)
    return pool


def _prepare():
    os.environ.update(CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)


@contextlib.contextmanager
def forked_ranks(ranks, function, timeout=60):
    """Pairs of a process, which joins a gloo group and calls `function(pipe)`, and its pipe."""
    context, started = multiprocessing.get_context("fork"), []
    with tempfile.TemporaryDirectory() as folder:

        def work(rank, pipe):
            torch.set_num_threads(1)  # or autograd's thread races this one to remake torch's pool
            store, limit = f"file://{folder}/store", timedelta(seconds=timeout)
            dist.init_process_group("gloo", store, limit, ranks, rank)
            function(pipe)

        try:
            for rank in range(ranks):
                ours, theirs = context.Pipe()
                process = context.Process(target=work, args=(rank, theirs))
                process.start()
                theirs.close()
                started.append((process, ours))
            yield started
        finally:
            for process, _ in started:
                process.kill()
                process.join()
