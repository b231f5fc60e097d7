import pytest
import torch

from stepgraph._ir.context import Context
from stepgraph._ops.rotary import rotary


@pytest.mark.parametrize(
    ("angles", "heads"), [((2, 5, 16), 1), ((3, 4, 16), 1), ((3, 5, 32), 1), ((3, 5, 16), 4)]
)
def test_rotary_refuses_operands_that_its_kernel_would_overrun(device, angles, heads):
    cos = torch.randn(angles, device=device)
    with pytest.raises(ValueError, match="do not fit"):
        rotary.run(Context(cos.device), cos.new_ones(3, 5, 48), cos, cos, heads)
