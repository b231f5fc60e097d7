"""Files that are damaged, and files whose checksums hold but whose contents no pass would make."""

import contextlib
import json
import os
import pickle
import random
import time

import pytest
import safetensors.torch
import torch

import stepgraph as sg
from stepgraph._serialization import container, migrations, schema
from tests.serialization.program_files import VERSION_1, Forger, input_of, named, node, tiny_batch

TANH, ADAM = "aten.tanh.default", "stepgraph.distributed_fused_adam"


@pytest.fixture(scope="module")
def forger(tmp_path_factory):
    return Forger(sg.load(VERSION_1), tmp_path_factory.mktemp("forged"))


@pytest.fixture
def whole(forger):
    return forger.forged(lambda body: None).read_bytes()


def refused(path, message):
    began = time.process_time()
    with pytest.raises(sg.StepgraphError, match=message):
        sg.load(path)
    assert time.process_time() - began < 3


def with_header(header):
    return len(header).to_bytes(8, "little") + header


def stamped(stamp, size):
    entry = {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}
    header = {"__metadata__": {"stepgraph": json.dumps(stamp)}, "program.json": entry}
    return with_header(json.dumps(header).encode())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"x", "not a stepgraph program"),
        (pickle.dumps({"weights": 1}, 4), "a pickle"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (safetensors.torch.save({"w": torch.ones(1)}), "tensors alone"),
        ((2**62).to_bytes(8, "little") + b'{"a":1}', "limit is 32 MiB"),
        (with_header(b'{"a":' + b"[" * 1_000_000), "nested too deeply|cannot be read"),
        (with_header(b'{"a":1,"a":2}'), "appears twice"),
        (stamped({"version": 1}, 2**40), "limit is 128 MiB"),
        (stamped({"version": 7, "anything": []}, 0), "format version 7"),
        (stamped({"version": "1"}, 0), "no version"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_foreign_files_and_limits(tmp_path, content, message):
    (tmp_path / "file").write_bytes(content)
    refused(tmp_path / "file", message)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    refused(tmp_path / "pipe", "a pipe")


def test_any_cut_or_changed_byte_is_noticed(tmp_path, whole):
    path, draw = tmp_path / "file", random.Random(0)
    header = 8 + int.from_bytes(whole[:8], "little")
    for length in [*range(10, 20), *draw.sample(range(20, len(whole)), 50), len(whole) - 1]:
        path.write_bytes(whole[:length])
        refused(path, "cut short")
    places = [
        *range(10),
        *draw.sample(range(header + 300), 400),
        *draw.sample(range(len(whole)), 50),
    ]
    for place in places:
        changed = bytearray(whole)
        changed[place] ^= 1 << draw.randrange(8)
        path.write_bytes(changed)
        refused(path, str(path))


def set_op(name, *args, **kwargs):
    def change(body):
        tanh = node(body, TANH)
        tanh.update(op=name, args=[*tanh["args"], *args], kwargs=kwargs)

    return change


def assigns_a_buffer(stored):
    return stored["op"] == "stepgraph.bind" and stored["args"][2].startswith("@flat")


def set_argument(op, *keys, to):
    def change(body):
        holder = node(body, op)["args" if isinstance(keys[0], int) else "kwargs"]
        for key in keys[:-1]:
            holder = holder[key]
        holder[keys[-1]] = input_of(body, to[1:]) if str(to).startswith("$") else to
        # Without the assignments of flat buffers, the verifier's types alone object to nothing.
        body["graph"] = [n for n in body["graph"] if not assigns_a_buffer(n)]

    return change


def set_entry(section, name, /, **fields):
    return lambda body: named(body[section], name).update(fields)


def nested(depth):
    return [nested(depth - 1)] if depth else 1


def update_twice(body):
    body["graph"].append(node(body, ADAM))


def write_running_statistics(body):
    step = node(body, "aten._native_batch_norm_legit_functional.default")
    step.update(op="aten.batch_norm.default", args=[*step["args"], False])


def call_in_a_custom_backward(body):
    x, steps = [input_of(body, "x")], [["_unsafe_index.Tensor", ["%0", ["%1"]], []]]
    body["graph"].append({"op": "stepgraph.custom_gradient", "args": ["f", x, x, x, steps, ["%2"]]})


NOT_ALLOWED = "not one that a program file may hold"
FORGERIES = {
    # Ops
    "reads-a-file": (set_op("aten.from_file.default"), NOT_ALLOWED),
    "prints": (set_op("aten._print.default"), NOT_ALLOWED),
    "in-place": (set_op("aten.tanh_.default"), NOT_ALLOWED),
    "out": (set_op("aten.tanh.out"), NOT_ALLOWED),
    "unchecked-index": (set_op("aten._unsafe_index.Tensor"), NOT_ALLOWED),
    "script-built-in": (set_op("aten.add.int"), NOT_ALLOWED),
    "other-namespace": (set_op("c10d.barrier.default"), NOT_ALLOWED),
    "python": (set_op("os.getcwd"), NOT_ALLOWED),
    "attribute": (set_op("aten.tanh.__class__"), "unknown to torch"),
    "unknown-own": (set_op("stepgraph.lambb"), "did you mean 'lamb'"),
    "hidden-write": (write_running_statistics, "running statistics"),
    "in-a-custom-backward": (call_in_a_custom_backward, NOT_ALLOWED),
    "newer-torch": (set_op(TANH, approximate=True), "upgrade torch"),
    "device": (set_op("aten.ones_like.default", device="meta"), "names a device"),
    "ill-typed": (set_op("aten.mm.default"), "mm.* cannot take"),
    # Arguments and text
    "later-node": (set_argument(TANH, 0, to={"node": 10**6}), "does not come before"),
    "nesting": (set_op(TANH, nested(50)), "limit of 8"),
    "code-as-size": (set_op(TANH, {"size": "exit(1)"}), "unknown dimension|not a size"),
    "huge-size": (set_op(TANH, {"size": "(" * 30 + "9" + ")**16" * 30}), "more than 64 factors"),
    "code-as-dimension": (lambda body: body["dims"].update({"a or b()": 2}), "not an identifier"),
    "code-as-keyword": (set_op(TANH, **{"a=b(),c": 1}), "not an identifier"),
    "escape-codes": (lambda body: body["history"][0].update(note="\x1b[2J"), "printable"),
    "unknown-field": (lambda body: body.update(extra=1), "'extra' is unknown"),
    "too-many-nodes": (lambda body: body.update(graph=[0] * (schema.MAX_NODES + 1)), "limit is"),
    # Declarations
    "missing-tensor": (lambda body: body["values"].update({"last.bias": "gone"}), "is missing"),
    "missing-value": (lambda body: body["values"].pop("last.bias"), "inconsistent"),
    "misshapen": (lambda body: body["values"].update({"last.bias": "example/x"}), "does not fit"),
    "order": (set_entry("variables", "first.weight", order=[0, 0]), "inconsistent"),
    "buffer-dtype": (set_entry("buffers", "@flat0@m", dtype="float16"), "does not fit"),
    "buffer-axis": (
        set_entry("buffers", "@flat0@m", placements={"world": {"flat_shard": {}}}),
        "does not fit",
    ),
    "in-two-buffers": (set_entry("buffers", "@flat0@m", members=["norm.bias"]), "twice"),
    # What would send a kernel beyond its memory
    "short-gradient": (
        set_argument("stepgraph.pack", 0, 0, to="$@loss_scale"),
        "is not 4 elements",
    ),
    "other-buffer": (set_argument("stepgraph.pack", 1, to="@flat1"), "unsound"),
    "plain-master": (set_argument(ADAM, 1, 0, to="$norm.weight"), "no flat buffer"),
    "short-moment": (set_argument(ADAM, 2, 1, 0, to="$@flat0@m"), "laid out in another way"),
    "half-moment": (set_argument(ADAM, 2, 1, 0, to="$@flat1@f16"), "in another way"),
    "one-moment-twice": (set_argument(ADAM, 2, 0, 1, to="$@flat0@m"), "updated twice"),
    "copy-of-another": (
        set_argument(ADAM, 3, 1, to="$@flat1@merged"),
        "no half-precision copy",
    ),
    "narrow-rate": (set_argument(ADAM, 4, to="$@loss_scale"), "float64"),
    "shard-taken-for-whole": (set_argument(ADAM, "shard", 0, to=None), "sharded in another way"),
    "tensor-as-setting": (set_argument(ADAM, "groups", 0, 0, to="$norm.bias"), "is no number"),
    "unknown-group": (set_argument(ADAM, "group_of", 0, to=9), "group is unknown"),
    "sharded-sum": (
        set_entry("buffers", "@flat0@merged", placements={"data": {"flat_shard": {}}}),
        "sharded in another way",
    ),
    "clears-a-feed": (
        set_argument("stepgraph.flat_clear", 0, to="$x"),
        "no flat buffer",
    ),
    "second-update": (update_twice, "updated twice"),
    "plain-op-on-a-buffer": (
        lambda body: body["graph"].append({"op": TANH, "args": [input_of(body, "@flat0")]}),
        "only fused ops may",
    ),
}


@pytest.mark.parametrize("name", FORGERIES)
def test_forgeries(forger, name):
    change, message = FORGERIES[name]
    refused(forger.forged(change), message)


def places(holder):
    """Every (container, key) of a JSON value."""
    for key in holder if isinstance(holder, dict) else range(len(holder)):
        yield holder, key
        if isinstance(holder[key], dict | list):
            yield from places(holder[key])


ODD = [None, True, 0, 1, -1, 7, 2**70, 0.5, "", "data", "@flat0", [], [[]], {}, {"node": 0}]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("count", [250, pytest.param(1500, marks=pytest.mark.slow)])
def test_a_mutated_document_is_refused_or_is_a_program(forger, count):
    draw, loaded = random.Random(5), 0
    forger = Forger(sg.Program(sg.load(VERSION_1)._body), forger.path.parent)

    def mutate(body):
        found = [(h, k) for h, k in places(body) if k not in ("site", "module", "info")]
        holder, key = draw.choice(found)
        alike = [h[k] for h, k in found if k == key and type(h[k]) is type(holder[key])]
        if draw.random() < 0.15:
            del holder[key]
        else:
            holder[key] = json.loads(json.dumps(draw.choice(draw.choice([ODD, alike]))))

    for _ in range(count):
        with contextlib.suppress(sg.StepgraphError):
            program = sg.load(forger.forged(mutate))
            loaded += 1
            assert str(program) and program.outputs is not None
            if not program._body.axes and program._body.every < 9:
                exe = sg.Executor(program, device="cpu")
                for _ in range(program._body.every):
                    exe.run(tiny_batch())
    assert count // 10 < loaded < count * 9 // 10


def test_the_description_must_be_a_document(tmp_path):
    for document in (None, [], {}, {"program": {}}):
        container.write(tmp_path / "file", document, {})
        refused(tmp_path / "file", "cannot be loaded")


@pytest.mark.parametrize("depth", [20, 400, 100_000])
@pytest.mark.parametrize("place", ["argument", "field", "op_versions"])
def test_deep_nesting_is_refused_wherever_it_is(forger, place, depth):
    document = json.loads(json.dumps(forger.document))
    holder, key = {
        "argument": (node(document["program"], "aten.tanh.default"), "args"),
        "field": (document["program"], "feeds"),
        "op_versions": (document, "op_versions"),
    }[place]
    holder[key] = "@deep"
    text = json.dumps(document).replace('"@deep"', "[" * depth + "]" * depth)
    stored = {"program.json": torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)}
    stamp = {"version": migrations.current_version(), "sha256": container.checksum(stored)}
    safetensors.torch.save_file(stored, forger.path, {"stepgraph": json.dumps(stamp)})
    with pytest.raises(sg.StepgraphError, match=r"nested|a list is not an object"):
        sg.load(forger.path)
