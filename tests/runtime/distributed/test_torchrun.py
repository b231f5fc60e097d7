"""Two torchrun agents on loopback act as two machines."""

import atexit
import os
import pathlib
import runpy
import socket
import subprocess
import sys

import pytest
import safetensors
import safetensors.torch
import torch

import stepgraph as sg
from stepgraph._runtime.checkpoints.reader import read_checkpoint
from tests.support.distributed import assert_identical, program, state, train
from tests.support.ranks import RANK_ENVIRONMENT, fork_server


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def on_two_machines(device, folder, ending):
    """Each agent's exit status and output."""
    port = free_port()
    environment = os.environ | RANK_ENVIRONMENT
    agents, logs = [], [folder / f"log{node}" for node in range(2)]
    for node, log in enumerate(logs):
        command = [
            *(sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={node}"),
            *("--nproc-per-node=1", "--master-addr=127.0.0.1", f"--master-port={port}"),
            *("-m", "tests.runtime.distributed.torchrun_job", device, str(folder), ending),
        ]
        with log.open("w") as output:
            root = pathlib.Path(__file__).parents[3]
            agents.append(
                subprocess.Popen(command, cwd=root, env=environment, stdout=output, stderr=output)
            )
    try:
        return [(agent.wait(150), log.read_text()) for agent, log in zip(agents, logs, strict=True)]
    except subprocess.TimeoutExpired:
        pytest.fail("\n".join(["The job hangs.", *(log.read_text() for log in logs)]))
    finally:
        for agent in agents:
            agent.terminate()  # which the agent passes on to its worker
            agent.wait()


def as_a_worker(rank, port, folder):
    """What torchrun would start, in a fork that need not import torch."""
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    sys.argv[1:] = "cpu", str(folder), "even"
    atexit._clear()
    runpy.run_module("tests.runtime.distributed.torchrun_job", run_name="__main__")
    atexit._run_exitfuncs()
    assert not torch.distributed.is_initialized()


@pytest.mark.slow
def test_ranks_that_the_environment_describes_equal_one_rank(tmp_path):
    start, port = fork_server().Process, str(free_port())
    workers = [start(target=as_a_worker, args=(r, port, tmp_path), daemon=True) for r in range(2)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(150)
    assert [worker.exitcode for worker in workers] == [0, 0]
    assert_equals_one_rank(tmp_path)


@pytest.mark.parametrize(
    "device",
    [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)],
)
def test_two_machines_equal_one_rank_and_exit_cleanly(tmp_path, device):
    for status, output in on_two_machines(device, tmp_path, "even"):
        assert status == 0 and "Traceback" not in output and "was not called" not in output, output
    assert_equals_one_rank(tmp_path)
    if device == "cuda":
        facts = safetensors.safe_open(tmp_path / "state", "pt").metadata()
        assert (facts["backend"], facts["CUDA graph"]) == ("nccl", "yes")


def assert_equals_one_rank(tmp_path):
    exe = sg.Executor(program(fused=False), device="cpu")
    train(exe, range(4))
    result = safetensors.torch.load_file(tmp_path / "state")
    torch.testing.assert_close(result, state(exe), rtol=1e-3, atol=1e-5)
    assert_identical(read_checkpoint(tmp_path / "checkpoint"), result)


@pytest.mark.gpu
def test_a_replayed_collective_that_no_rank_joins_ends_the_job_with_a_reason(tmp_path):
    (first, stuck), (second, _) = on_two_machines("cuda", tmp_path, "uneven")
    assert first != 0 and second != 0
    assert "A run on rank 0 did not finish within the timeout" in stuck, stuck
    assert "state_dict() after 4 runs" in stuck, stuck
