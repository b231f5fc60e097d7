"""Runs the samples' Triton kernels in Triton's interpreter, which needs no GPU.

It is a script, since TRITON_INTERPRET=1 must be set before Triton is imported.
"""

import sys
from fnmatch import fnmatch

import torch

from stepgraph._ops import column_sums
from stepgraph._ops.kernels import TRITON_KERNEL, imagining_a_gpu
from stepgraph.testing import _op_checks as checks
from tests.ops.table import SAMPLED


@column_sums._finish.register_kernel("cpu")
def finish_on_the_cpu(partials, widths, dtypes):
    sums = (x.reshape(-1, width).sum(0) for x, width in zip(partials, widths, strict=True))
    return [x.to(column_sums._DTYPES[code]) for x, code in zip(sums, dtypes, strict=True)]


def serves(kernel, case):
    if case.dtype != torch.float32 or case.origin.served_by not in (None, TRITON_KERNEL):
        return False
    with imagining_a_gpu():
        return not kernel.unsupported_reason(case.call()[0])


def main(patterns):
    for op in (op for op in SAMPLED if any(fnmatch(op.name, pattern) for pattern in patterns)):
        for kernel in (each for each in op.implementations if each.name == TRITON_KERNEL):
            cases = [case for case in checks.cases(op, torch.device("cpu")) if serves(kernel, case)]
            for case in cases:
                checks.check_float64(case, kernel.name, kernel.function, deterministic=False)
            print(f"{'checked' if cases else 'no sample in fp32 for'} {op}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or ["*"])
