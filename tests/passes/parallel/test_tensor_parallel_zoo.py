"""TensorParallel on every architecture in the zoo, at sizes other than the example's."""

import pytest

from stepgraph import passes as P
from tests.support import sharding
from tests.support.eager import eager_step
from tests.support.zoo import ZOO

# How many attention blocks and MLPs are sharded. The other architectures have none.
REGIONS = dict.fromkeys(("vit", "bert", "roberta", "distilbert", "gpt2", "bloom", "opt"), 4)
REGIONS |= {"llama": 4, "lora": 4, "prompt_tuning": 4}
REGIONS |= {"mixtral": 2, "t5": 22, "bart": 5, "whisper": 5}
REGIONS |= {"mobilenet_v3": 1, "convnext": 2, "swin": 6, "transformer": 5}


@pytest.mark.slow
@pytest.mark.parametrize("name", ZOO)
def test_the_result_equals_eager(on_ranks, name):
    architecture = ZOO[name]
    model, batch = architecture.model(), architecture.batch(rows=3, length=7)
    program = architecture.export(model).apply(P.TensorParallel(2), P.Backward())
    observed = on_ranks(2, sharding.observe, program, batch)
    sharding.assert_all_ranks_match(observed, eager_step(model, batch, architecture.fn), 1e-4)
    counts = program.op_counts()
    regions = counts["leave_region"] - counts["sharded_embedding"]
    assert regions == REGIONS.get(name, 0), program.history[0]
