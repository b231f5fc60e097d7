import re
import runpy
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton")
SAMPLE = Path(__file__).parents[2] / "samples" / "squared_relu.py"


def test_the_op_is_found_checked_and_trained(capsys):
    runpy.run_path(str(SAMPLE), run_name="__main__")
    printed = capsys.readouterr().out
    served = "Triton kernel\n" if torch.cuda.is_available() else "plain torch (on the CPU)"
    assert f"samples.squared_relu_gate: {served}" in printed
    first, last = map(float, re.search(r"from (\S+) to (\S+)\.", printed).groups())
    assert last < first / 2
