import os
import subprocess
import sys

import pytest


@pytest.mark.slow
def test_the_samples_in_tritons_interpreter(pytestconfig):
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "tests.ops.interpret_triton"]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run(
        command, env=environment, cwd=pytestconfig.rootpath, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "checked norm_rotary" in done.stdout
