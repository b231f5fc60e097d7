"""A program gives what torch's own flex_attention does, and its attention is fused."""

import pytest
import torch
from torch import nn
from torch.nn.attention import flex_attention as flex
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

import stepgraph as sg
from stepgraph import passes as P
from stepgraph.ir import arguments
from stepgraph.ops import fused_attention
from tests.support.fusions import Net


def batch(rows=2, length=6):
    return {"x": torch.randn(rows, 2, length, 8), "ids": torch.randint(3, (rows, length))}


def documents(m, x, ids, score_mod=None):
    def same(b, h, q, k):
        return (ids[b, q] == ids[b][k]) & (k < q)

    mask = create_block_mask(same, x.shape[0], None, x.shape[2], x.shape[2], device="cpu")
    keys = m.fc(x[:, :1])
    return torch.compile(flex_attention)(x, keys, keys, score_mod, mask, enable_gqa=True)


def capped(m, x, ids):
    return documents(m, x, ids, lambda s, b, h, q, k: (s / 2).tanh() * 2 + m.fc.bias[h] * (q - k))


@pytest.fixture
def torchs_own(monkeypatch):
    """Without Dynamo, which takes seconds."""

    def run(model, feed):
        with monkeypatch.context() as patch, torch.no_grad():
            patch.setattr(flex, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True)
            patch.setattr(torch, "compile", lambda function: function)
            return model(**feed)["y"]

    return run


@pytest.mark.slow
@pytest.mark.parametrize(("attend", "given"), [(documents, []), (capped, ["softcap", "bias"])])
def test_masks_and_scores_that_the_model_makes(attend, given, torchs_own):
    model, dynamic = Net(attend, fc=nn.Linear(8, 8)), {"x": ["n", None, "s"], "ids": ["n", "s"]}
    program, feed = sg.export(model, batch(), dynamic=dynamic), batch(3, 140)
    found = sg.Executor(program, device="cpu", backend="reference").run(feed)["y"]
    torch.testing.assert_close(found, torchs_own(model, feed), atol=1e-4, rtol=1e-4)
    nodes = program.apply(P.Amp("bf16"), P.FuseAttention())._body.graph.nodes
    (call,) = (arguments(node) for node in nodes if node.target is fused_attention)
    assert all(call[name] for name in ["ranges", *given]) and call["fill"] is None


def test_blocks_that_are_listed_by_hand_count_as_in_the_compiled_kernel():
    """The second block of queries sees only the second of keys."""
    counts, blocks = torch.ones(1, 1, 2).int(), torch.tensor([[[[0, 1], [1, 0]]]]).int()
    mask = BlockMask.from_kv_blocks(
        counts, blocks, BLOCK_SIZE=3, mask_mod=lambda b, h, q, k: k <= q
    )
    model, x = Net(lambda m, x: flex_attention(x, x, x, block_mask=mask)), batch()["x"]
    found = sg.Executor(sg.export(model, {"x": x}), device="cpu").run({"x": x})["y"]
    halves = x.unflatten(2, (2, 3))
    expected = nn.functional.scaled_dot_product_attention(halves, halves, halves, is_causal=True)
    torch.testing.assert_close(found, expected.flatten(2, 3))


def test_the_log_sums():
    more = flex.AuxRequest(lse=True)
    model, feed = Net(lambda m, x, ids: flex_attention(x, x, x, return_aux=more)[1].lse), batch()
    found = sg.Executor(sg.export(model, feed), device="cpu").run(feed)["y"]
    torch.testing.assert_close(found, (feed["x"] @ feed["x"].mT / 8**0.5).logsumexp(-1))
