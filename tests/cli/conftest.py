import shlex

import numpy
import pytest
from typer.testing import CliRunner

from stepgraph._cli.app import app
from tests.serialization.program_files import tiny_batch, tiny_forward, tiny_training


class Shell:
    """Runs the command in this process, in a folder with model.sgp, train.sgp and data.npz."""

    def __init__(self, folder):
        self.folder = folder

    def __call__(self, line, status=0):
        result = CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)
        assert result.exit_code == status, result.output
        assert "Traceback" not in result.output
        return result

    def refuses(self, line, *words):
        """One message, status 2, and every file as it was."""
        before = self.files()
        result = self(line, status=2)
        assert result.stderr.count("error: ") == result.stderr.count("\n  fix: ") == 1, (
            result.stderr
        )
        for word in words:
            assert word in result.stderr
        assert self.files() == before

    def files(self):
        return {path: path.read_bytes() for path in self.folder.rglob("*") if path.is_file()}


@pytest.fixture
def shell(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny_forward().save("model.sgp")
    tiny_training().save("train.sgp")
    numpy.savez("data.npz", **{name: x.numpy() for name, x in tiny_batch(26).items()})
    return Shell(tmp_path)
