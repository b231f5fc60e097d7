"""Takes one architecture through export, `P.training` and a back end."""

from __future__ import annotations

import dataclasses
import math
import time
import traceback
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

import stepgraph as sg
from stepgraph import passes as P
from stepgraph._rewrite.layers import layer_remarks

from . import gradients as G
from .architectures import Batch, Case, NotBuilt, build
from .table import covers

_RATE = 2.0**20  # so that an update shows its gradient with all its bits

Row = dict[str, Any]


class TooLong(BaseException):
    """No Exception, which a model or a library might catch."""


def run(earlier: Row, backends: Mapping[str, str], most_ops: float = math.inf) -> Row:
    """Its `outcome` is "trains", "wrong", "refused" or "failed"; or, if stepgraph has not seen
    the model, "not built" or "too large".

    `earlier` has the name, and may have steps that need not be taken again.
    """
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    machine = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
    row: Row = {"name": earlier["name"], "device": machine, "seconds": {}}
    if earlier.get("outcome") == "trains" and covers(earlier["bf16"], backends["bf16"]):
        row |= {"bf16": earlier["bf16"], "layers": earlier["layers"]}
    try:
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            _train(row, backends, device, most_ops)
    except (Exception, TooLong) as error:
        stage = list(row["seconds"])[-1]
        is_refusal = isinstance(error, sg.StepgraphError) and stage == "export"
        is_eagers = stage == "build" and not isinstance(error, torch.OutOfMemoryError)
        row["outcome"] = "not built" if is_eagers else "refused" if is_refusal else "failed"
        row["message"] = str(error) if is_refusal or is_eagers else f"{stage}: {error}"
        row["traceback"] = "" if is_eagers else traceback.format_exc()
    return row


@contextmanager
def _stage(row: Row, name: str) -> Iterator[None]:
    start = time.thread_time()
    try:
        yield
    finally:
        row["seconds"][name] = round(time.thread_time() - start, 1)


def _train(row: Row, backends: Mapping[str, str], device: torch.device, most_ops: float) -> None:
    with _stage(row, "build"):
        case = build(row["name"], device)
        example, batch = case.batch(), case.batch()
        row["ops"] = _count_ops(case.loss(case.model, **example))
        if row["ops"] > most_ops:
            row["outcome"] = "too large"
            return
        exact = G.eager(case, batch)
        rounding = {"bf16": G.rounding_errors(case, batch, exact, "bf16")}
        if not torch.allclose(G.eager(case, batch)[G.LOSS], exact[G.LOSS], rtol=1e-5):
            raise NotBuilt("its loss is random even without dropout")
    with _stage(row, "export"):
        forward = sg.export(case.model, example, fn=case.loss)
    for precision in [p for p in backends if p not in row]:
        with _stage(row, f"{precision} passes"):
            program = forward.apply(*P.training(P.Sgd(_RATE), precision=precision))
        if precision == "bf16":
            remarks = (remark for _, remark in layer_remarks(program._body))
            counts = Counter((remark.layer, remark.reason) for remark in remarks)
            row["layers"] = [[*kind, count] for kind, count in counts.items()]
        with _stage(row, f"{precision} run"):
            found = _applied(program, case, batch, backends[precision], device)
        if precision not in rounding:
            rounding[precision] = G.rounding_errors(case, batch, exact, precision)
        verdict = G.judge(found, exact, rounding, precision)
        if not verdict.ok:  # rounding may have tipped a router or a ReLU, which few runs show
            rounding[precision] = G.rounding_errors(case, batch, exact, precision, count=32)
            verdict = G.judge(found, exact, rounding, precision)
        row[precision] = {"backend": backends[precision], **dataclasses.asdict(verdict)}
        row["outcome"] = "trains" if verdict.ok else "wrong"
        if not verdict.ok:
            off = f"{verdict.error:.1%}, and may be by {verdict.tolerance:.1%}"
            row["message"] = f"in {precision}, {verdict.worst} is off by {off}"
        if not (verdict.ok and verdict.blunt):
            break


def _count_ops(loss: torch.Tensor) -> int:
    """Of eager's backward. The time to compile grows with them."""
    seen, waiting = set[Any](), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return len(seen)


def _applied(
    program: sg.Program, case: Case, batch: Batch, backend: str, device: torch.device
) -> G.Gradients:
    """The loss, and the gradients by which a whole step has moved the weights."""
    exe = sg.Executor(program, backend=backend, device=device)
    before = exe.state_dict()
    # The third run is the first to replay a CUDA graph that an earlier one has used.
    for _ in range(2 if backend == "compiled" and device.type == "cuda" else 0):
        exe.run(batch)
        for name, value in before.items():
            if isinstance(value, torch.Tensor):
                exe.scope[name] = value
    loss, after = exe.run(batch)["loss"], exe.state_dict()
    moved = {
        name: (before[name] - after[name]) / _RATE for name, _ in case.model.named_parameters()
    }
    return {G.LOSS: loss.float(), **moved}
