"""Runs the samples' kernels, for compute-sanitizer to watch: see `make sanitize`.

Arguments, if any, are patterns of the names of ops and programs.
"""

import sys
import warnings
from fnmatch import fnmatch

import torch

import stepgraph as sg
from stepgraph.testing import _op_checks as checks
from tests.ops.table import GPU_PROGRAMS, PROGRAMS, SAMPLED


def without_cublas():
    """racecheck aborts in cuBLAS, so its products are left to the CPU while the result lives."""

    def on_the_cpu(name):
        def run(*arguments, out=None, **scalars):
            tensors = [x.cpu().float() for x in arguments if isinstance(x, torch.Tensor)]
            found = getattr(torch, name.partition(".")[0].rstrip("_"))(*tensors, **scalars)
            out = arguments[0] if name.endswith("_") else out
            return found.to(arguments[0]) if out is None else out.copy_(found)

        return run

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is overridden
        with_out = [f"{op}.{form}" for op in ("mm", "addmm") for form in ("out", "dtype_out")]
        for name in "mm", "addmm", "addmm_", "bmm", *with_out:
            library.impl(name, on_the_cpu(name), "CUDA")
    return library


def main(patterns):
    def is_chosen(name):
        return any(fnmatch(name, pattern) for pattern in patterns or ["*"])

    _library = without_cublas()
    for op in (op for op in SAMPLED if is_chosen(op.name)):
        for case in checks.cases(op, torch.device("cuda")) if op.implementations else ():
            for implementation in case.implementations():
                checks.run(case, implementation.function)
                torch.cuda.synchronize()
                print(f"ran the {implementation.name} of {op}{case.sample}", flush=True)
    for name, build in (PROGRAMS | GPU_PROGRAMS).items():
        if is_chosen(name):
            program, feeds = build()
            exe = sg.Executor(program, device="cuda", backend="reference")
            for feed in feeds:
                exe.run(feed)
            assert exe.scope["@step"] > 0, name
            print(f"ran {name}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
