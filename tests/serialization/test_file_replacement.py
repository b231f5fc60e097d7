"""A save removes what killed saves of the same file left, and leaves living ones alone."""

import os
import signal

import stepgraph as sg
from stepgraph._serialization.files import replacing
from tests.serialization.program_files import tiny_forward


def test_the_next_save_removes_what_a_killed_one_left(tmp_path):
    path = tmp_path / "model[1].sgp"
    if not (child := os.fork()):
        with replacing(path) as partial:
            partial.write_bytes(b"half")
            partial.with_name(".tmp of the writer's own").touch()
            os.kill(os.getpid(), signal.SIGKILL)
    os.waitpid(child, 0)
    assert len(os.listdir(tmp_path)) == 1
    (tmp_path / ".model[1].sgp.0123abcd.partial").touch()  # as stepgraph 0.1 left it
    (tmp_path / ".model[1].sgp.notes.partial").touch()
    tiny_forward().save(path)
    assert sorted(os.listdir(tmp_path)) == [".model[1].sgp.notes.partial", path.name]


def test_two_saves_of_one_file_may_overlap(tmp_path):
    path = tmp_path / "model.sgp"
    with replacing(path) as partial:
        partial.write_bytes(b"the slower one")
        tiny_forward().save(path)
        assert sg.load(path).parameters == tiny_forward().parameters
    assert path.read_bytes() == b"the slower one"
    assert os.listdir(tmp_path) == [path.name]
