import io
import sys
import threading
import time

import pytest
import torch

import stepgraph as sg
from stepgraph import passes as P
from stepgraph._ir import progress as module
from stepgraph._ir.progress import progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


def written(monkeypatch, work, *, kind=Terminal, quiet=0.0):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(module, "QUIET_SECONDS", quiet)
    monkeypatch.setattr(sys, "stderr", stream := kind())
    threads = threading.active_count()
    work(stream)
    time.sleep(0.01)
    assert sys.stderr is stream and threading.active_count() == threads
    return stream.getvalue()


def wait_for(text, stream):
    end = time.monotonic() + 20
    while text not in stream.getvalue():
        assert time.monotonic() < end, stream.getvalue()
        time.sleep(0.01)


@pytest.mark.parametrize(("kind", "quiet"), [(Terminal, 60), (io.StringIO, 0)])
def test_short_work_and_pipes_get_nothing(monkeypatch, kind, quiet):
    def work(_):
        with progress("waiting"):
            time.sleep(0.05)

    assert written(monkeypatch, work, kind=kind, quiet=quiet) == ""


def test_work_within_work_gets_a_line_and_an_error_ends_both(monkeypatch):
    def work(stream):
        with pytest.raises(KeyError), progress("outer"), progress("inner", 4) as update:
            update(completed=3)
            wait_for("3/4", stream)
            raise KeyError

    shown = written(monkeypatch, work)
    assert "outer" in shown and "inner" in shown
    assert "\x1b[?25h" in shown  # the cursor is back


def test_export_passes_and_compare_show_what_they_do(monkeypatch):
    def work(stream):
        class Slow(sg.Pass):
            def rewrite(self, draft):
                wait_for("applying Slow", stream)

        def batches():
            wait_for("comparing", stream)
            yield {"input": torch.randn(2, 2)}

        forward = sg.export(torch.nn.Linear(2, 2), {"input": torch.randn(2, 2)})
        assert sg.compare(forward.apply(P.Simplify(), Slow()), batches(), device="cpu").ok

    assert "exporting" in written(monkeypatch, work)
