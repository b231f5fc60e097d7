import runpy
import sys
from pathlib import Path

import pytest

SAMPLE = Path(__file__).parents[2] / "samples" / "finetune_gpt2.py"


@pytest.mark.slow
def test_the_pretrained_model_follows_eager_and_learns(monkeypatch, capsys):
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download("distilbert/distilgpt2", "config.json")
    except Exception as error:
        pytest.skip(f"distilgpt2 cannot be downloaded: {type(error).__name__}")
    options = ["--steps", "3", "--batch-size", "2", "--length", "32", "--precision", "fp32"]
    monkeypatch.setattr(sys, "argv", [str(SAMPLE), *options])
    assert runpy.run_path(str(SAMPLE))["main"]() == 0
    assert "OK: the losses differ" in capsys.readouterr().out
