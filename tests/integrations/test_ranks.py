import pytest

from tests.test_docs import torchrun


@pytest.mark.slow
def test_trl_and_lightning_on_two_ranks_follow_their_stock_runs(tmp_path):
    torchrun("--standalone", "--nproc-per-node=2", "-m", "tests.integrations.ranks_job", tmp_path)
