"""Two torchrun agents on loopback act as two machines."""

import os
import pathlib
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
from tests.support.ranks import RANK_ENVIRONMENT


def on_two_machines(device, folder, ending):
    """Each agent's exit status and output."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    environment = os.environ | RANK_ENVIRONMENT
    agents, logs = [], [folder / f"log{node}" for node in range(2)]
    for node, log in enumerate(logs):
        command = [
            *(sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={node}"),
            *("--nproc-per-node=1", "--master-addr=127.0.0.1", f"--master-port={port}"),
            *("-m", "tests.support.torchrun_job", device, str(folder), ending),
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


def test_two_machines_equal_one_rank_and_exit_cleanly(tmp_path, device):
    for status, output in on_two_machines(device, tmp_path, "even"):
        assert status == 0 and "Traceback" not in output and "was not called" not in output, output
    exe = sg.Executor(program(fused=False), device="cpu")
    train(exe, range(4))
    result = safetensors.torch.load_file(tmp_path / "state")
    torch.testing.assert_close(result, state(exe), rtol=1e-3, atol=1e-5)
    assert_identical(read_checkpoint(tmp_path / "checkpoint"), result)
    if device == "cuda":
        facts = safetensors.safe_open(tmp_path / "state", "pt").metadata()
        assert (facts["backend"], facts["CUDA graph"]) == ("nccl", "yes")


@pytest.mark.gpu
def test_a_replayed_collective_that_no_rank_joins_ends_the_job_with_a_reason(tmp_path):
    (first, stuck), (second, _) = on_two_machines("cuda", tmp_path, "uneven")
    assert first != 0 and second != 0
    assert "A run on rank 0 did not finish within the timeout" in stuck, stuck
    assert "state_dict() after 4 runs" in stuck, stuck
