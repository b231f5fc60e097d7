"""A user's script under torchrun: `torchrun_job DEVICE FOLDER ENDING`. Each agent is a machine."""

import os
import sys
from pathlib import Path

import safetensors.torch
import torch.distributed as dist

import stepgraph as sg
from tests.support.distributed import program, state, train

if __name__ == "__main__":
    device, folder, ending = sys.argv[1], Path(sys.argv[2]), sys.argv[3]
    os.environ["NCCL_HOSTID"] = f"machine{os.environ['RANK']}"
    exe = sg.Executor(program(), device=device, timeout=120)
    train(exe, range(4))
    exe.save(folder / "checkpoint")
    result = state(exe)
    if exe.data_rank == 0:
        facts = {"backend": dist.get_backend(), **exe._storage.context.kernels}
        safetensors.torch.save_file(result, folder / "state", facts)
    if ending == "even":  # scripts end in both ways
        if exe.data_rank == 0:
            dist.destroy_process_group()
    else:
        sg.Executor(program().baseline(), device=device, backend="reference", timeout=4)
        if exe.data_rank == 1:  # it agrees to the run, and is then lost before its GPU joins
            exe._backend.run = lambda *_: exe._communicator.agree("state_dict()")
        train(exe, [4])
        exe.scope["@step"].item()
