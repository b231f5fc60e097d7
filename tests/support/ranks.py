"""Worker processes that stay alive between tests, and keep the programs that they have built."""

import faulthandler
import multiprocessing
import multiprocessing.connection
import os
import pickle
import tempfile
import traceback

import pytest
import torch
import torch.distributed as dist

# Lets several NCCL ranks share one GPU: each claims a host of its own, and they talk over loopback.
NCCL_ON_ONE_GPU = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_RAS_ENABLE": "0"}
# A pool of compilers for each rank takes longer to start than these small programs take to compile.
RANK_ENVIRONMENT = NCCL_ON_ONE_GPU | {
    "GLOO_SOCKET_IFNAME": "lo",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
}


def fork_server():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.support.preload"])
    return context


class RankPools:
    """Processes are shared between rank counts; each call gets a process group of its size."""

    def __init__(self):
        self._workers = []
        self._group = None

    def run(self, ranks, function, *args, backend="gloo", timeout=240):
        """The results of `function(*args)` on each rank, after `torch.manual_seed(0)`."""
        if self._group and self._group[1] == "nccl" and self._group[:2] != (ranks, backend):
            self.close()  # NCCL may hang when it is torn down under live CUDA graphs
        while len(self._workers) < ranks:
            self._start()
        if not self._group or self._group[:2] != (ranks, backend):
            self._group = (ranks, backend, os.path.join(tempfile.mkdtemp(), "store"))
        pipes = [pipe for _, pipe in self._workers[:ranks]]
        for pipe in pipes:
            pipe.send_bytes(pickle.dumps((self._group, function, args, timeout)))
        results = {}
        while waiting := [pipe for pipe in pipes if pipe not in results]:
            ready = multiprocessing.connection.wait(waiting, timeout)
            try:
                failure, value = (
                    pickle.loads(ready[0].recv_bytes()) if ready else ("timed out", None)
                )
            except EOFError:
                failure = "died"
            if failure:
                self.close()
                pytest.fail(f"rank {pipes.index((ready or waiting)[0])}: {failure}", pytrace=False)
            results[ready[0]] = value
        return [results[pipe] for pipe in pipes]

    def close(self):
        for process, _ in self._workers:
            process.kill()
            process.join()
        self._workers, self._group = [], None

    def _start(self):
        context = fork_server()
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(len(self._workers), theirs))
        process.start()
        theirs.close()
        self._workers.append((process, ours))


def _serve(rank, pipe):
    os.environ.update(RANK_ENVIRONMENT, NCCL_HOSTID=f"rank{rank}")
    torch.set_num_threads(1)
    joined = None
    while True:
        try:
            message = pipe.recv_bytes()
        except EOFError:
            return
        try:
            group, function, args, timeout = pickle.loads(message)
            faulthandler.dump_traceback_later(0.95 * timeout)  # shows where a stuck rank is
            if group != joined:
                if dist.is_initialized():
                    dist.destroy_process_group()
                ranks, backend, store = joined = group
                dist.init_process_group(backend, f"file://{store}", world_size=ranks, rank=rank)
            torch.manual_seed(0)
            pipe.send_bytes(pickle.dumps((None, function(*args))))
        except BaseException:
            pipe.send_bytes(pickle.dumps((traceback.format_exc(), None)))
        faulthandler.cancel_dump_traceback_later()
