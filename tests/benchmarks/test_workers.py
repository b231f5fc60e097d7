import subprocess
import sys

from benchmarks import workers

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


GREEDY = """
import sys
from pathlib import Path

name, together, cache = sys.argv[1], int(sys.argv[2]), Path(sys.argv[3])
cache.mkdir()  # fails unless the start is cold
if name == "huge" or (name == "large" and together > 1):
    sys.exit("CUDA out of memory")
print("READY", flush=True)
input()
print('RESULT {"together": %d}' % together)
"""


def test_a_job_that_others_crowd_out_runs_again_alone_and_cold(monkeypatch, tmp_path, capsys):
    def start(job, scratch, together):
        cache, pipe = workers._own_cache(job, scratch), subprocess.PIPE
        command = [sys.executable, "-c", GREEDY, job[0], str(together), str(cache)]
        with workers._log(job, scratch).open("w") as log:
            return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, text=True)

    monkeypatch.setattr(workers, "_start", start)
    jobs = [(name, "stepgraph") for name in ("large", "huge", "small")]
    found = [(job[0], result) for job, result in workers.run_together(jobs, tmp_path)]
    assert found == [("small", {"together": 3}), ("large", {"together": 1}), ("huge", None)]
    assert capsys.readouterr().err.count("will run alone") == 2
