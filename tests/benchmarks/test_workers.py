import subprocess
import sys

HANGING = """
import time
from benchmarks import contestants, workers

def sleeper(workload):
    time.sleep(100)
    yield

contestants.sleeper, workers._MOST_SETUP_SECONDS = sleeper, 0.2
workers._work("bert", "sleeper")
"""


def test_a_set_up_that_hangs_ends_and_shows_where(pytestconfig):
    command = [sys.executable, "-c", HANGING]
    done = subprocess.run(command, capture_output=True, text=True, cwd=pytestconfig.rootpath)
    assert done.returncode == 1 and "in sleeper" in done.stderr and "READY" not in done.stdout
