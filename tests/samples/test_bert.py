import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForMaskedLM, AutoTokenizer

from samples import bert

SAMPLE = Path(__file__).parents[2] / "samples" / "bert.py"
ON_THE_CPU = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}


def options(out):
    return ["--out", str(out), "--updates", "30", "--save-every", "10", "--batch-size", "8"]


def losses(output):
    return {int(n): float(loss) for n, loss in re.findall(r"update (\d+): .* loss (\S+)", output)}


def in_this_process(out, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["bert.py", *options(out)])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    bert.main()
    return capsys.readouterr().out


@pytest.mark.slow
def test_it_resumes_learns_and_writes_a_model_that_transformers_loads(
    tmp_path, monkeypatch, capsys
):
    def interrupt(update, updates, schedule=bert.warm_up_and_decay):
        if update == 15:
            raise KeyboardInterrupt
        return schedule(update, updates)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(bert, "warm_up_and_decay", interrupt)
        in_this_process(tmp_path, monkeypatch, capsys)
    before = losses(capsys.readouterr().out)
    after = losses(in_this_process(tmp_path, monkeypatch, capsys))
    assert list(after) == [10, 20, 30] and after[10] == before[10]
    assert after[30] < before[0] - 0.2

    model = AutoModelForMaskedLM.from_pretrained(tmp_path / "model")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "model")
    assert tokenizer.tokenize("The class") == ["the", "class"]
    _, held_out = bert.sequences(bert.read_text(None), tokenizer, 32)
    batch = bert.masked(held_out, tokenizer, torch.Generator().manual_seed(0))
    assert model(**batch).loss.item() == pytest.approx(after[30], abs=1e-3)


@pytest.mark.slow
def test_a_killed_run_goes_on_under_torchrun_on_two_ranks(tmp_path):
    command = [SAMPLE, *options(tmp_path), "--updates", "200"]
    run = {
        "env": ON_THE_CPU | {"GLOO_SOCKET_IFNAME": "lo"},
        "stdout": subprocess.PIPE,
        "text": True,
    }
    with subprocess.Popen([sys.executable, *command], **run) as first:
        seen = next(line for line in first.stdout if line.startswith("update 10:"))
        first.kill()
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    output = subprocess.run([*torchrun, *loopback, *command], check=True, **run).stdout
    assert re.search(r"resumed after update \d+, on 2 ranks", output)
    print(f"FIGURE the BERT sample's held-out loss: {losses(seen)} -> {losses(output)[200]}")
    assert losses(output)[200] < losses(seen)[10] - 1
    assert (tmp_path / "model" / "model.safetensors").exists()
