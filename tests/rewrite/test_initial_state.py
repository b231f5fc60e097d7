"""`with_state` from files and from a function: the values arrive when an executor starts."""

import functools
import json
import os
import random

import numpy
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import stepgraph as sg
from stepgraph import passes as P
from stepgraph._ir.state.initializers import FromFile
from tests.serialization.program_files import Tiny, tiny_batch, tiny_forward
from tests.support.distributed import error_of, rank

X = {"x": torch.ones(4, 8)}


def state_of(program, **options):
    return sg.Executor(program, device="cpu", **options).state_dict()


def drawn(model):
    return {key: torch.randn_like(x) if x.ndim else x + 3 for key, x in model.state_dict().items()}


@pytest.fixture
def state():
    """As transformers saves it: a tied tensor under one of its names."""
    return {key: x for key, x in drawn(Tiny()).items() if key != "first.weight"}


@pytest.fixture
def file(tmp_path, state):
    save_file(state, tmp_path / "weights.safetensors")
    return tmp_path / "weights.safetensors"


def test_a_file_gives_the_values_and_the_program_holds_none(file, state, tmp_path):
    step = tiny_forward().apply(*P.training(P.Adam(0.1), precision="bf16"))
    expected = state | {"first.weight": state["last.weight"]}
    for program in (step.with_state(file), step.with_state(str(file.parent)).baseline()):
        assert not program._body.values.keys() & {*expected}
        torch.testing.assert_close(state_of(program), expected, rtol=0, atol=0)
    eager, lazy = (sg.Executor(step.with_state(x), device="cpu") for x in (state, file))
    torch.testing.assert_close(lazy.run(tiny_batch()), eager.run(tiny_batch()), rtol=0, atol=0)

    step.with_state(file).save(tmp_path / "whole.sgp")
    file.unlink()
    torch.testing.assert_close(state_of(sg.load(tmp_path / "whole.sgp")), expected, rtol=0, atol=0)


@pytest.mark.slow
def test_a_sharded_folder_of_transformers(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 9}
    config = transformers.LlamaConfig(
        **sizes, num_hidden_layers=1, tie_word_embeddings=True, use_cache=False
    )
    saved, other = (transformers.LlamaForCausalLM(config).eval() for _ in range(2))
    saved.bfloat16().save_pretrained(tmp_path, max_shard_size=400)
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    feed = {"input_ids": torch.tensor([[1, 5, 2], [3, 3, 8]])}
    program = sg.export(other, feed).with_state(tmp_path)
    other.load_state_dict(saved.state_dict())
    found = sg.Executor(program, device="cpu").run(feed)["logits"]
    torch.testing.assert_close(found, other(**feed).logits)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"last.bias": None}, "lacks 'last.bias'"),
        ({"last.bias": torch.ones(5)}, "'last.bias' in .* has shape \\[5\\], not \\[4\\]"),
        ({"first.weight": torch.ones(4, 4)}, "are tied, but are given different values"),
        ({"last.weight": torch.ones(4, 4, dtype=torch.int8)}, "means nothing without its scale"),
        ({"norm.num_batches_tracked": torch.tensor(0.5)}, "cannot hold"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named_at_once(file, state, change, words):
    save_file({key: x for key, x in (state | change).items() if x is not None}, file)
    with pytest.raises(sg.StepgraphError, match=words):
        tiny_forward().with_state(file)


def test_what_a_file_lacks_may_keep_its_value_and_what_is_left_over_is_said(file):
    save_file({"last.bias": torch.ones(4), "pooler.bias": torch.ones(4)}, file)
    with pytest.warns(UserWarning, match="no use for 'pooler.bias'"):
        program = tiny_forward().with_state(file, strict=False)
    torch.testing.assert_close(
        state_of(program), Tiny().state_dict() | {"last.bias": torch.ones(4)}
    )
    save_file({"model.last.bias": torch.ones(4)}, file)
    assert "It has 'model.last.bias'" in error_of(tiny_forward().with_state, file, strict=False)


def test_the_index_says_which_shard_holds_a_tensor(file, state):
    save_file({"last.bias": state["last.bias"] + 1}, file.with_name("z.safetensors"))
    homes = dict.fromkeys(state, file.name) | {"gone": "z.safetensors"}
    file.with_name("model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    assert state_of(tiny_forward().with_state(file.parent))["last.bias"].equal(state["last.bias"])


def test_bad_paths_and_files_that_change(file, state):
    forward, folder = tiny_forward(), file.parent
    program = forward.with_state(file)
    os.utime(file, ns=(0, 0))
    assert "has changed since" in error_of(state_of, program)
    save_file(state, folder / "more.safetensors")
    assert "several sets of weights" in error_of(forward.with_state, folder)
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"a": file.name, "b": "gone.safetensors"}}))
    assert "gone.safetensors cannot be read" in error_of(forward.with_state, folder)
    index.write_text("[]")
    assert "is damaged" in error_of(forward.with_state, folder)
    file.write_bytes(file.read_bytes()[:-5])
    assert "is damaged" in error_of(forward.with_state, file)
    assert "takes a mapping" in error_of(forward.with_state, Tiny())


@functools.cache
def wide():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 50), nn.GELU(), nn.Linear(50, 8))
    return model, sg.export(model, X, fn=lambda model, x: model(x).square().mean())


def wide_step(ranks):
    parallel = [P.TensorParallel(ranks)] * (ranks > 1)
    return wide()[1].apply(*parallel, *P.training(P.Adam(0.1), precision="fp32"))


def start_from(files):
    """The state, and how many elements of the first matrix in the file any op was given to read."""
    read, matrices, elements = FromFile.read, [], [0]

    def watched(self):
        tensor = read(self)
        matrices.extend([tensor] * (self.key == "0.weight"))
        return tensor

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            reads = not op.is_view and op is not torch.ops.aten.new_zeros.default
            mapped = {matrix.untyped_storage().data_ptr() for matrix in matrices}
            for x in torch.utils._pytree.tree_leaves(args if reads else ()):
                if isinstance(x, torch.Tensor) and x.untyped_storage().data_ptr() in mapped:
                    elements[0] += x.numel()
            return op(*args, **(kwargs or {}))

    program = wide_step(2).with_state(files[rank()])
    with pytest.MonkeyPatch.context() as patch, Counting():
        patch.setattr(FromFile, "read", watched)
        exe = sg.Executor(program, device="cpu")
    return exe.state_dict(), elements[0]


def refusal_to_start_from(files):
    return error_of(sg.Executor, wide_step(2).with_state(files[rank()]), device="cpu")


def test_each_rank_reads_its_own_slices_of_the_same_file(on_ranks, tmp_path):
    files = [tmp_path / f"{name}.safetensors" for name in "ab"]
    states = [drawn(wide()[0]) for _ in files]
    for state, path in zip(states, files, strict=True):
        save_file(state, path)
    for found, elements in on_ranks(2, start_from, files[:1] * 2):
        torch.testing.assert_close(found, states[0], rtol=0, atol=0)
        assert elements == 25 * 8
    for error in on_ranks(2, refusal_to_start_from, files):
        assert "but rank 1 from a file" in error


def refusals_of_a_huge_weight(file, ranks):
    model = wide()[0].half().requires_grad_(False)
    model.register_buffer("mask", torch.zeros(8).half())
    forward = sg.export(model, {"x": X["x"].half()}, fn=lambda m, x: (m(x) + m.mask).exp().sum())
    forward = forward.apply(*[P.TensorParallel(ranks)] * (ranks > 1))
    state = load_file(file)
    exe = sg.Executor(forward.with_state({"mask": state["mask"]}), device="cpu")
    assert exe.scope["mask"].isneginf().all()
    return [
        error_of(state_of, forward.with_state(file)),
        error_of(state_of, forward.with_state(lambda name, *_: state[name])),
        error_of(forward.with_state, state),
        error_of(exe.scope.__setitem__, "0.weight", state["0.weight"]),
    ]


def test_a_weight_that_would_overflow_float16_is_refused(on_ranks, tmp_path):
    state = drawn(wide()[0]) | {"mask": torch.full([8], -1e9)}
    state["0.weight"][-1, -1] = 7e4  # only the last rank reads it
    save_file(state, file := tmp_path / "weights.safetensors")
    for errors in (
        refusals_of_a_huge_weight(file, 1),
        *on_ranks(2, refusals_of_a_huge_weight, file, 2),
    ):
        assert all("'0.weight' is float16" in error and "bfloat16" in error for error in errors)


def noisy(name, shape, dtype):
    return torch.randn(shape, dtype=dtype) + numpy.random.rand() + random.random()


def start_from_a_function(ranks):
    step = wide_step(ranks)
    torch.manual_seed(rank() if ranks > 1 else 0)
    failing = step.with_state(lambda name, shape, dtype: 1 / 0)
    return state_of(step.with_state(noisy)), error_of(state_of, failing)


def test_a_function_gives_the_same_values_on_any_number_of_ranks(on_ranks):
    expected, _ = start_from_a_function(1)
    assert not torch.equal(expected["0.bias"][:8], expected["2.bias"])
    for found, error in on_ranks(2, start_from_a_function, 2):
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
        assert "raised ZeroDivisionError for '0.weight'" in error


def test_a_function_is_called_late_and_leaves_the_generators_alone(file, state):
    calls = []

    def biases(name, shape, dtype):
        calls.append((name, shape, dtype))
        return noisy(name, shape, dtype) if name.endswith("bias") else None

    program = tiny_forward().with_state(file).with_state(biases).apply(P.Simplify())
    assert not calls
    before = torch.get_rng_state(), random.getstate()
    found = state_of(program)
    assert torch.equal(torch.get_rng_state(), before[0]) and random.getstate() == before[1]
    assert ("norm.num_batches_tracked", (), torch.int64) in calls and len(calls) == 7
    assert {key for key in state if not found[key].equal(state[key])} == {"norm.bias", "last.bias"}
    torch.testing.assert_close(state_of(program), found, rtol=0, atol=0)
    assert sg.compare(program, device="cpu")
    misshapen = program.with_state(lambda name, shape, dtype: torch.ones(3))
    assert "'first.weight' has shape [3]" in error_of(state_of, misshapen)


def test_a_function_may_fill_the_same_memory_for_each_tensor(tmp_path):
    memory = torch.empty(400)
    program = wide()[1].with_state(
        lambda _, shape, __: memory[: shape.numel()].view(shape).normal_()
    )
    program.save(tmp_path / "saved.sgp")
    torch.testing.assert_close(state_of(sg.load(tmp_path / "saved.sgp")), state_of(program))
