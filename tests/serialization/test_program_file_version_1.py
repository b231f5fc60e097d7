"""tests/data/version1.sgp is `tiny_training()`, as torch 2.14 and stepgraph 0.1 saved it.

Never write it again: it stands for the files that users have kept.
"""

import torch

import stepgraph as sg
from tests.serialization.program_files import VERSION_1, Tiny, tiny_batch


def test_it_still_trains_as_eager_does(device):
    program, model = sg.load(VERSION_1), Tiny()
    assert program.op_counts()["distributed_fused_adam"] == 1
    assert program.baseline().op_counts()["adam"] == 4
    exe = sg.Executor(program, device=device)
    groups = [
        {"params": [model.first.weight, model.norm.weight]},
        {"params": [model.norm.bias, model.last.bias], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, 0.01)
    for _ in range(3):
        optimizer.zero_grad()
        for batch in (tiny_batch(8), {name: x[4:] for name, x in tiny_batch(12).items()}):
            (loss := model(**batch)).div(2).backward()
            torch.testing.assert_close(exe.run(batch)["loss"].cpu(), loss, rtol=3e-3, atol=0)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    # The weights move by 0.03, and fp16 rounds the forward to about 1e-3.
    found = {name: x.cpu() for name, x in exe.state_dict().items()}
    torch.testing.assert_close(found, model.state_dict(), rtol=1e-3, atol=1e-3)


def test_it_still_agrees_with_its_baseline():
    assert sg.compare(sg.load(VERSION_1), device="cpu")
