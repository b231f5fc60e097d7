"""One rank of a Llama with sharded parameters, beside compiled FSDP2, without communication.

python -m benchmarks.sharded [8b] [70b] [--tokens 4096] [--layers N] [--profile]
python -m benchmarks.sharded 70b --estimate      # needs no GPU

Both run as the first rank of torch's fake process group: of 8 for 8B, and of 64 for 70B. There
FSDP2 checkpoints every block, and ours gets the memory that this takes as its budget. A gather
fills its result with the rank's own shard, and a reduction keeps the rank's own term. Both compute
in bf16, and reduce, clip and run AdamW in fp32.
"""

from __future__ import annotations

import argparse
import functools
import resource
import statistics
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn

from . import timing
from .report import longest_kernels
from .workers import Contest, Job, Need, Pool, locked
from .workloads import LEARNING_RATE, MAX_NORM, WEIGHT_DECAY

VOCABULARY = 128_256


@dataclass(frozen=True)
class Setting:
    width: int
    hidden: int
    heads: int
    layers: int
    ranks: int
    gigabytes: float  # the most that a contestant needs
    steps: int  # that are timed
    budget: float | None = None  # if FSDP2 checkpoints: its peak in GiB, rounded down
    tokens: int = 4096

    def model(self, dtype: torch.dtype) -> Any:
        import transformers

        config = transformers.LlamaConfig(
            hidden_size=self.width,
            intermediate_size=self.hidden,
            num_attention_heads=self.heads,
            num_key_value_heads=8,
            num_hidden_layers=self.layers,
            vocab_size=VOCABULARY,
            use_cache=False,
        )
        with torch.device("meta"):
            return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).train()

    def batch(self, device: str) -> dict[str, Tensor]:
        ids = torch.randint(
            VOCABULARY, (1, self.tokens), generator=torch.Generator().manual_seed(0)
        )
        return {"input_ids": ids.to(device), "labels": ids.to(device)}


SETTINGS = {
    "8b": Setting(4096, 14336, 32, layers=32, ranks=8, gigabytes=48, steps=9),
    "70b": Setting(8192, 28672, 64, layers=80, ranks=64, gigabytes=42, steps=3, budget=29.5),
}
Step = Callable[[], Tensor]  # gives the loss


def _gather(output: Tensor, input: Tensor) -> None:
    own = input.view(torch.int64)
    shards = output.view(torch.int64).view(-1, len(own))
    shards[0].copy_(own)  # which may be where it lies
    shards[1:].copy_(own)


def _reduce(output: Tensor, input: Tensor) -> None:
    output.copy_(input.view(-1)[: output.numel()])


def _stub(copy: Callable[[Tensor, Tensor], None], stream: Any) -> Callable[..., Any]:
    """Like a call of NCCL's, an asynchronous one runs on a stream of its own."""

    def collective(*args: Any, async_op: bool = False, **named: Any) -> Any:
        output, input = [x for x in (*args, *named.values()) if isinstance(x, Tensor)]
        if not (async_op and output.is_cuda):
            copy(output, input)
            return SimpleNamespace(wait=lambda: None) if async_op else None
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            copy(output, input)
        done = stream.record_event()
        return SimpleNamespace(wait=done.wait, tensors=(output, input))

    return collective


def join_fake_ranks(ranks: int, device: str = "cuda") -> None:
    """torch's own stubs leave a reduction unwritten, and gather with one kernel for each rank."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    from stepgraph._ir.parallel import collectives

    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    stream = torch.cuda.Stream() if device == "cuda" else None
    for name, copy in ("all_gather_into", _gather), ("reduce_scatter_into", _reduce):
        setattr(dist, getattr(collectives, name).__name__, stub := _stub(copy, stream))
        setattr(collectives, name, stub)


def initial(name: str, shape: torch.Size, dtype: torch.dtype, device: str = "cuda") -> Tensor:
    value = torch.empty(shape, dtype=dtype, device=device)
    return value.fill_(1) if "norm" in name else value.normal_(std=0.02)


@functools.cache
def program_of(setting: Setting) -> Any:
    import stepgraph as sg
    from stepgraph import passes as P

    forward = sg.export(setting.model(torch.bfloat16), setting.batch("cpu"))
    passes = P.training(
        P.AdamW(LEARNING_RATE, weight_decay=WEIGHT_DECAY),
        precision="bf16",
        max_norm=MAX_NORM,
        shard_parameters=True,
    )
    fitting = [P.FitMemory(setting.budget, ranks=setting.ranks)] if setting.budget else []
    return forward.apply(*passes, *fitting)


def ours(setting: Setting, device: str = "cuda") -> Step:
    import stepgraph as sg
    from stepgraph._ir.parallel.collectives import GROUPS
    from stepgraph._runtime.backends.compiled import backend
    from stepgraph._runtime.distributed import collective_check, groups

    program = program_of(setting).with_state(functools.partial(initial, device=device))
    mesh = groups.imagined_mesh({}, setting.ranks)
    GROUPS.update(dict.fromkeys(mesh.groups.values(), dist.group.WORLD))
    # The hosts have no peers to agree with, and the stubs can be captured, as NCCL's calls can.
    mock.patch.object(groups, "join_world", return_value=None).start()
    mock.patch.object(groups, "join", return_value=mesh).start()
    mock.patch.object(collective_check.CollectiveCheck, "_peers_of", return_value=[0]).start()
    mock.patch.object(backend, "can_be_captured", return_value=True).start()
    exe, batch = sg.Executor(program, device=device), setting.batch("cpu")

    def step() -> Tensor:
        found = exe.run(batch, ["loss", "@skipped"])
        return found["loss"].masked_fill(found["@skipped"], torch.nan)

    return step


def fsdp2(setting: Setting, device: str = "cuda") -> Step:
    """As torchtitan builds it: each block is checkpointed, then compiled, then sharded."""
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
    from torch.nn.attention import sdpa_kernel

    from . import peers

    class Root(nn.Module):
        """Its own parameters, the head's among them, stay gathered for the backward."""

        def __init__(self, model: Any) -> None:
            super().__init__()
            self.decoder, self.head = model.model, model.lm_head

        def forward(self, input_ids: Tensor, labels: Tensor) -> Tensor:
            hidden = self.decoder(input_ids).last_hidden_state
            return peers._head_and_loss(hidden, self.head.weight, labels)

    model, batch = setting.model(torch.float32), setting.batch(device)
    model.set_attn_implementation("maskless")
    root, layers = Root(model), model.model.layers
    policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
    mesh = init_device_mesh(device, (setting.ranks,))
    fully_shard(model.model.embed_tokens, mesh=mesh, mp_policy=policy)
    for index, block in enumerate(layers):
        block = checkpoint_wrapper(block, preserve_rng_state=False) if setting.budget else block
        layers[index] = torch.compile(block, dynamic=False)
        fully_shard(layers[index], mesh=mesh, mp_policy=policy)
    model.model.norm.compile(dynamic=False)
    fully_shard(root, mesh=mesh, mp_policy=policy)
    root.to_empty(device=device)
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config).to(device)
    # Plain tensors spare the clip and the update the cost of DTensor.
    shards = {p: p.detach().to_local() for p in root.parameters()}
    for name, parameter in root.named_parameters():
        shards[parameter].copy_(initial(name, shards[parameter].shape, torch.float32, device))
    update = peers.fused_adamw(list(shards.values()))

    def step() -> Tensor:
        with sdpa_kernel(peers._CUDNN_FIRST, set_priority=True):
            with torch.autocast(device, torch.bfloat16):
                loss: Tensor = root(**batch)
            loss.backward()
        for parameter, shard in shards.items():
            shard.grad, parameter.grad = parameter.grad.to_local(), None
        update([shard.grad for shard in shards.values()])
        for shard in shards.values():
            shard.grad = None
        return loss.detach()

    return step


def contest(make: Callable[[Setting], Step], setting: Setting, profile: bool) -> Contest:
    if make is ours:
        program_of(setting)  # which needs no GPU
    yield Need(setting.gigabytes)
    join_fake_ranks(setting.ranks)
    step = make(setting)
    losses = [step()]
    megabytes = timing.peak_megabytes(step)  # ours is captured in this one
    losses.append(step())
    torch.cuda.synchronize()
    yield Need(setting.gigabytes, alone=True)
    is_alone = timing.wait_for_quiet()
    times = timing._each(lambda: losses.append(step()), setting.steps)
    print(f"alone: {is_alone}, ms: {times}, losses: {[round(loss.item(), 3) for loss in losses]}")
    assert torch.stack(losses).isfinite().all(), "the training has diverged"
    kernels = timing.kernel_times(step, repeats=1) if profile else {}
    return {"ms": statistics.median(times), "GiB": megabytes / 1024, "kernels": kernels}


def estimate(setting: Setting) -> None:
    """Export, transform and estimate, and say what that took of this process."""
    import stepgraph as sg

    print(sg.estimate_memory(program_of(setting), setting.batch("cpu"), ranks=setting.ranks))
    used = resource.getrusage(resource.RUSAGE_SELF)
    print(f"{used.ru_utime + used.ru_stime:.0f} s of CPU, and {used.ru_maxrss / 2**20:.2f} GiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=list(SETTINGS), help="8b, 70b or both")
    parser.add_argument("--tokens", type=int, default=Setting.tokens, help="of each rank's one row")
    parser.add_argument("--layers", type=int, help="fewer than the model has")
    parser.add_argument("--memory", type=float, help="the GB of the GPU to use; by default all")
    parser.add_argument("--lock", type=Path, help="a file that is locked while timing")
    parser.add_argument("--logs", type=Path, help="a folder for the contestants' output")
    parser.add_argument("--profile", action="store_true", help="also list each step's kernels")
    parser.add_argument("--estimate", action="store_true", help="only estimate the memory")
    options = parser.parse_args()
    if unknown := set(options.models) - set(SETTINGS):
        parser.error(f"{sorted(unknown)} is not among {list(SETTINGS)}")
    sizes = {"tokens": options.tokens} | ({"layers": options.layers} if options.layers else {})
    settings = {name: replace(SETTINGS[name], **sizes) for name in options.models}
    if options.estimate:
        for setting in settings.values():
            estimate(setting)
        return
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA device.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, without communication\n")
    print("| Model | Contestant | ms | Peak GiB |\n|---|---|---:|---:|")
    jobs, profiles = [], ""
    for name, setting in settings.items():
        for make in (fsdp2, ours):  # ours is exported meanwhile
            run = functools.partial(contest, make, setting, options.profile)
            jobs.append(Job(f"{name}+{make.__name__}", run, setting.gigabytes))
    with tempfile.TemporaryDirectory() as scratch:
        total = options.memory or torch.cuda.get_device_properties().total_memory / 2**30
        lock = functools.partial(locked, options.lock)
        pool = Pool(Path(scratch), len(jobs), total, lock, ["benchmarks.preload"], options.logs)
        for job, found in pool.run(jobs):
            row = "{ms:.1f} | {GiB:.2f}".format(**found) if found else "failed |"
            print(f"| {job.name.replace('+', ' | ')} | {row} |", flush=True)
            if found and options.profile:
                profiles += longest_kernels(job.name, found["kernels"])
    print(f"\n{profiles}", end="")


if __name__ == "__main__":
    main()
