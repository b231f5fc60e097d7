import runpy
import sys
from pathlib import Path

import pytest

SAMPLE = Path(__file__).parents[2] / "samples" / "finetune_smollm2.py"


@pytest.mark.slow
def test_it_follows_the_stock_run_and_its_adapter_loads(monkeypatch, capsys, tmp_path):
    pytest.importorskip("trl")
    sample = runpy.run_path(str(SAMPLE))
    try:
        pytest.importorskip("huggingface_hub").hf_hub_download(sample["MODEL"], "config.json")
    except Exception as error:
        pytest.skip(f"SmolLM2 cannot be downloaded: {type(error).__name__}")
    options = ["--compare", "--steps", "4", "--batch-size", "2", "--out", str(tmp_path)]
    monkeypatch.setattr(sys, "argv", [str(SAMPLE), *options])
    assert sample["main"]() == 0
    assert "OK: the losses differ" in capsys.readouterr().out
