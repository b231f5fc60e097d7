import runpy
import sys
from pathlib import Path

import pytest

SAMPLE = Path(__file__).parents[2] / "samples" / "moe_language_model.py"


@pytest.mark.slow
def test_it_learns_more_than_how_common_each_byte_is(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [str(SAMPLE), "--steps", "40", "--layers", "1"])
    assert runpy.run_path(str(SAMPLE))["main"]() == 0
    assert "OK: " in capsys.readouterr().out
