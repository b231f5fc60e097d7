"""The samples of the ops that need a program around them, for its flat buffers or its backward."""

import functools

import torch

import stepgraph as sg
from samples.lion import Lion
from samples.weight_average import WeightAverage
from stepgraph import passes as P
from tests.ops.optim.displace import Misalign
from tests.support.models import Mlp, mlp_batch
from tests.support.updates import as_feed, fed_program, random_like

CHUNK = 8192  # kChunk in csrc/optim/optimizer.h
SIZES = (0, 1, 3, 127, CHUNK, 2 * CHUNK + 5)
MORE_THAN_ONE_LAUNCH_CARRIES = 449  # see AddressBatch in csrc/optim/segments.cu


def beyond_lambs_slots():
    """An element count that LAMB cannot keep on the chip, so that it takes a second pass."""
    gpu = torch.cuda.get_device_properties()
    return gpu.multi_processor_count * (gpu.max_threads_per_multi_processor // 256) * CHUNK + 5


def update(sizes, dtype, *passes):
    tensors = {f"p{index}": torch.randn(size).to(dtype) for index, size in enumerate(sizes)}
    feeds = [as_feed(random_like(tensors)) for _ in range(2)]
    return fed_program(tensors, *passes, P.FuseOptimizer()), feeds


def step():
    batches = [{**mlp_batch(), "rows": torch.tensor(6)} for _ in range(2)]

    def loss(model, x, label, rows):
        return {"loss": model(x, label), "rows": rows}

    options = {"precision": "fp16", "merge_steps": 2, "max_norm": 1.0, "weight": "rows"}
    return sg.export(Mlp(), batches[0], fn=loss).apply(*P.training(P.Sgd(0.1), **options)), batches


F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
CLIP, LAMB = P.ClipByGlobalNorm(1.0), P.Lamb(0.1, no_decay=["p2"], always_adapt=False)
GROUP = {"params": ["p1", "p4"], "betas": (0.5, 0.7)}
of_all_sizes = functools.partial(functools.partial, update, SIZES)

# Each gives a program and its feeds.
PROGRAMS = {
    "a whole step": step,
    "LAMB after a norm and a merge": of_all_sizes(F16, CLIP, P.GradientMerge(2), LAMB),
    "AdamW and a reader of its results": of_all_sizes(BF16, P.AdamW(0.1), WeightAverage(0.5)),
    "a formula": of_all_sizes(F16, CLIP, Lion(0.1)),
}
# These add no op, only paths through the kernels.
GPU_PROGRAMS = {
    **{f"LAMB in {dtype}": of_all_sizes(dtype, CLIP, LAMB) for dtype in (F32, F16, BF16)},
    "scheduled LAMB": of_all_sizes(F32, P.Lamb(0.1, groups=[GROUP], scheduled=True)),
    "Adam": of_all_sizes(F32, P.Adam(0.1)),
    **{
        f"{rule.__name__} with {state} state": of_all_sizes(dtype, rule(0.1, state=state))
        for rule in (P.AdamW, P.Lamb)
        for state, dtype in (("int8", BF16), ("bf16", F16))
    },
    "SGD": of_all_sizes(F32, P.Sgd(0.1)),
    "SGD with momentum": of_all_sizes(F16, P.Sgd(0.1, momentum=0.9)),
    "misaligned gradients": of_all_sizes(F32, Misalign(1, F16), LAMB),
    "many tensors": lambda: update([3] * MORE_THAN_ONE_LAUNCH_CARRIES, F32, LAMB),
    "LAMB's second pass": lambda: update([beyond_lambs_slots()], F16, P.Lamb(0.1)),
}
