import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from tests.lowering.test_kernel_passes import examined
from tests.support.lowering import notes

PASS = "KeepTableGradientsHalf"


@pytest.fixture(autouse=True)
def any_size(monkeypatch):
    monkeypatch.setattr("stepgraph._ops.optim.table_gradients.FEWEST_ELEMENTS", 0)


def language_model(precision, tied=True):
    def loss(model, ids):
        logits = F.linear(model[0](ids).sin(), model[0 if tied else 1].weight)
        return F.cross_entropy(logits.flatten(0, 1), ids.flatten())

    # One token comes so often that a sum in bf16 would stop growing.
    ids = torch.cat([torch.arange(40).view(2, 20) % 30, torch.full((2, 600), 5)], 1)
    model = nn.ModuleList([nn.Embedding(32, 8, padding_idx=1), *[nn.Linear(8, 32, False)][tied:]])
    forward = sg.export(model, {"ids": ids}, fn=loss)
    return forward.apply(*P.training(P.Sgd(1.0), precision=precision)), {"ids": ids}


@pytest.mark.parametrize("tied", [True, False])
def test_an_embeddings_gradient_stays_in_bf16_and_is_rounded_once(device, tied):
    program, batch = language_model("bf16", tied)
    assert PASS in notes(sg.lower(program, device=device))
    assert not examined(program).diverged
    changes = []
    for backend in "reference", "lowered" if device == "cpu" else "compiled":
        exe = sg.Executor(program, device=device, backend=backend)
        before = exe.scope["0.weight"]
        exe.run(batch)
        changes.append(exe.scope["0.weight"] - before)
    assert ((changes[1] - changes[0]).norm(dim=1) <= 0.01 * changes[0].norm(dim=1)).all()


@pytest.mark.quick(1)
@pytest.mark.parametrize(
    ("precision", "tied", "fetch"),
    [("fp32", False, None), ("fp16", True, None), ("bf16", True, ["0.weight@GRAD"])],
)
def test_it_is_left_alone_in_other_precisions_and_when_it_is_fetched(precision, tied, fetch):
    assert PASS not in notes(
        sg.lower(language_model(precision, tied)[0], fetch=fetch, device="cpu")
    )
