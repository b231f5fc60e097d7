import dataclasses
import hashlib
import json
import math
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors
import torch
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from stepgraph._ir import nodes
from stepgraph._ir.op import OPS
from stepgraph._ir.records import Ref
from stepgraph._ir.sizes import Size
from stepgraph._serialization import codecs, container, flat_operands, known_ops, literals
from tests.serialization.program_files import tiny_batch, tiny_forward, tiny_training

aten = torch.ops.aten
ROOT = Path(__file__).parents[2]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "program.sgp"


def reloaded(program, path):
    program.save(path)
    return sg.load(path)


def trained(program, device="cpu"):
    exe = sg.Executor(program, device=device, backend="reference")
    losses = [exe.run(tiny_batch(rows))["loss"] for rows in (6, 3, 9, 4)]
    return losses, dict(exe.scope), exe.state_dict()


@dataclasses.dataclass(frozen=True)
class Average(sg.Pass):
    """A user's pass, with state of its own and a function among its options."""

    rate: object = lambda: 0.5
    defining = True

    def rewrite(self, draft):
        old = draft.add_state("last.bias@average", like="last.bias")
        new = draft.emit(aten.lerp.Scalar, old, draft.read("last.bias"), self.rate())
        draft.assign("last.bias@average", new)


@pytest.mark.parametrize(
    "passes",
    [
        lambda: [],
        lambda: P.training(P.Lamb(0.1, master_norm=False), precision="fp16", merge_steps=2),
        lambda: P.training(P.Sgd(0.1), precision="bf16", max_norm=0.5),
        lambda: [
            *(P.Backward(), P.ClipByGlobalNorm(1), P.AllReduce(), P.GradientMerge(2)),
            *(P.Sgd(0.1, momentum=0.9), Average(), P.FuseOptimizer(group_size=2, bucket_mb=1e-5)),
        ],
        lambda: [P.Backward(), P.Adam(0.1), P.FuseOptimizer(shard=False)],
    ],
    ids=["forward", "lamb-fp16", "sgd-bf16", "user-pass", "unsharded"],
)
def test_a_loaded_program_is_the_same_program(path, device, passes):
    program = tiny_forward().apply(*passes())
    loaded = reloaded(program, path)
    for ours, theirs in ((loaded, program), (loaded.baseline(), program.baseline())):
        assert (str(ours), ours.history) == (str(theirs), theirs.history)
        torch.testing.assert_close(trained(ours, device), trained(theirs, device), rtol=0, atol=0)
    loaded.save(again := path.with_name("again.sgp"))
    assert again.read_bytes() == path.read_bytes()


def test_passes_go_on_where_the_file_left_off(path):
    rest = P.Lamb(0.1), P.FuseOptimizer()
    started = tiny_forward().apply(P.Amp("fp16"), P.Backward(), P.LossScale(init=8))
    loaded = reloaded(started, path)
    assert str(loaded.apply(*rest)) == str(started.apply(*rest))
    assert sg.compare(loaded.apply(*rest), device="cpu")
    with pytest.raises(sg.StepgraphError, match="already does"):
        loaded.apply(P.Backward())


@pytest.mark.slow
def test_the_bytes_do_not_depend_on_the_process_or_the_folder(path, tmp_path):
    (tmp_path / "program_files.py").write_bytes(
        (ROOT / "tests/serialization/program_files.py").read_bytes()
    )
    script = "import program_files; program_files.tiny_training().save('other.sgp')"
    environment = os.environ | {"PYTHONHASHSEED": "1234"}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)
    tiny_training().save(path)
    assert (tmp_path / "other.sgp").read_bytes() == path.read_bytes()

    tiny_forward().apply(P.Backward(), P.Sgd(1), Average(lambda: 0.1)).save(path)
    assert not re.search(rb" at 0x|support/", path.read_bytes())


@pytest.mark.parametrize("folder", ["/home/me/work/", "C:\\Program Files (x86)\\"])
def test_a_note_names_a_line_without_its_folder(path, folder):
    class Tell(sg.Pass):
        def rewrite(self, draft):
            draft.note(f"kept topk in gate ({folder}model.py:7) and add ({folder}a b.py:12), 1/2")

    tiny_forward().apply(Tell()).save(path)
    assert "kept topk in gate (model.py:7) and add (a b.py:12), 1/2" in sg.load(path).history[-1]


def test_the_documented_layout_holds_each_weight_once(path):
    tiny_training().save(path)
    with safetensors.safe_open(path, "np") as file:
        stamp = json.loads(file.metadata()["stepgraph"])
        arrays = {key: file.get_tensor(key) for key in sorted(file.keys())}
    assert [key for key, x in arrays.items() if x.shape == (4, 4)] == ["values/first.weight"]
    assert not any(key.startswith("baseline/") for key in arrays)
    assert list(json.loads(arrays["program.json"].tobytes())) == ["program", "baseline"]
    digest = hashlib.sha256()
    for key, x in arrays.items():
        digest.update(json.dumps([key, str(x.dtype), x.shape]).encode() + x.tobytes())
    assert stamp == {"version": 2, "sha256": digest.hexdigest()}


def test_a_value_in_which_the_baseline_differs_is_kept(path):
    program = tiny_forward()
    other = program.with_state({"last.bias": torch.ones(4)})
    loaded = reloaded(sg.Program(other._body, program._body), path)
    torch.testing.assert_close(trained(loaded), trained(other))
    torch.testing.assert_close(trained(loaded.baseline()), trained(program))


def test_tensors_of_any_dtype_and_layout(path):
    base = torch.arange(12.0).view(3, 4)
    tensors = {
        "whole": base,
        "again": base,
        "view": base[1],
        "transposed": base.t(),
        "column": base[:1, 1],
        "expanded": torch.ones(()).expand(2, 2),
        "empty": torch.empty(0, 3),
        "nan": torch.tensor(math.nan),
        "conjugate": torch.tensor([1 + 2j], dtype=torch.complex128).conj(),
        **{str(d): base.to(d) for d in (torch.bool, torch.bfloat16, torch.int8, torch.complex64)},
    }
    container.write(path, {}, tensors)
    found = container.read(path)[1]
    path.write_bytes(bytes(path.stat().st_size))  # what was read no longer needs the file
    torch.testing.assert_close(found, tensors, rtol=0, atol=0, equal_nan=True)


def test_arguments_keep_their_types():
    numbers = [1, 1.0, True, -0.0, -math.inf, math.nan, 1e-45, 2**63 - 1, complex(1, math.inf)]
    others = [None, "inf", (1, [()]), Size("2*batch"), Ref(3), torch.half, torch.channels_last]
    stored = json.dumps(literals.LITERAL.write(numbers + others), allow_nan=False)
    assert repr(literals.LITERAL.read(json.loads(stored))) == repr(numbers + others)
    with pytest.raises(codecs.Invalid, match="of type slice"):
        literals.LITERAL.write([slice(1)])


@pytest.mark.slow
def test_common_layers_travel(path):
    class Layers(nn.Module):
        def __init__(self):
            super().__init__()
            self.image = nn.Sequential(
                nn.utils.parametrizations.weight_norm(nn.Conv2d(2, 4, 3, padding="same")),
                nn.InstanceNorm2d(4),
                nn.MaxPool2d(2),
                nn.Upsample(scale_factor=2, mode="bilinear"),
                nn.Dropout2d(0.2),
                nn.PReLU(),
                nn.AdaptiveAvgPool2d(2),
            )
            self.attend = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)

        def forward(self, x):
            y = self.attend(self.image(x).flatten(2))
            return torch.fft.rfft(y.masked_fill(y > 1, -math.inf).clamp(min=-2)).abs().mean()

    feed, results = {"x": torch.randn(3, 2, 4, 4)}, []
    program = sg.export(Layers(), feed).apply(P.Backward())
    for each in (program, reloaded(program, path)):
        torch.manual_seed(0)
        results.append(sg.Executor(each, device="cpu").run(feed, ["loss", "image.5.weight@GRAD"]))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("failure", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_old_file_and_nothing_else(path, monkeypatch, failure):
    def write_half(tensors, file, metadata):
        Path(file).write_bytes(b"half")
        raise failure

    path.write_bytes(b"old")
    monkeypatch.setattr(container, "save_file", write_half)
    with pytest.raises((sg.StepgraphError, KeyboardInterrupt)):
        tiny_forward().save(path)
    assert [(p, p.read_bytes()) for p in path.parent.iterdir()] == [(path, b"old")]


def test_saving_keeps_links_and_permissions(path, tmp_path):
    (plain := tmp_path / "plain").touch()
    tiny_forward().save(path)
    assert path.stat().st_mode == plain.stat().st_mode
    path.chmod(0o640)
    (link := tmp_path / "link").symlink_to(path)
    tiny_training().save(str(link))
    assert link.is_symlink() and sg.load(path).history and path.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize("where", [None, "", ".", "missing/program.sgp", "x" * 300])
def test_bad_paths(tmp_path, monkeypatch, where):
    monkeypatch.chdir(tmp_path)
    for action in (tiny_forward().save, sg.load):
        with pytest.raises(sg.StepgraphError):
            action(where)
    assert not list(tmp_path.iterdir())


def test_what_would_not_load_is_not_saved(path):
    @dataclasses.dataclass(frozen=True)
    class Unlisted(sg.Pass):
        def rewrite(self, draft):
            draft.outputs["loss"] = draft.emit(aten._neg_view.default, draft.outputs["loss"])

    with pytest.raises(sg.StepgraphError, match=r"cannot be saved: .*_neg_view"):
        tiny_forward().apply(Unlisted()).save(path)
    assert not path.exists()


def test_a_field_that_the_schema_lacks_is_never_dropped():
    @dataclasses.dataclass
    class Grown:
        old: int
        new: int = 0

    codec = codecs.record(Grown, old=codecs.integer())
    del codecs.RECORDS[Grown]
    assert codec.write(Grown(1)) == {"old": 1}
    with pytest.raises(codecs.Invalid, match=r"no place for Grown\.new"):
        codec.write(Grown(1, 2))


# A file leaves out what equals its default, so changing a default changes what old files mean.
FIELDS = {
    "Applied": "name text defining phase provides='' note='' remarks=()",
    "Remark": "layer module='' source='' op='' reason=''",
    "Body": "graph feeds={} variables={} buffers={} values={} example={} initializers={} "
    "dims={} conditions=() "
    "axes={} loss=None every=1 reduced=False budget=None "
    "history=() checked='' extra_state={} modules={}",
    "Budget": "nbytes binding=True",
    "Document": "program baseline=None",
    "FlatBuffer": "name dtype members placements={} whole=False encoding=None",
    "Info": "role='forward' name='' module='' source='' site='' full_precision=False "
    "checkpoint=None absorbed=()",
    "FlatShard": "",
    "OnRank": "names rank",
    "Partial": "",
    "Shard": "dim block length=None sections=()",
    "StoredNode": "op args=() kwargs={} info",
    "TensorType": "dtype shape",
    "Variable": "name type kind trainable=False keys=() model_dtype=None source=None fill=0.0 "
    "placements={} order=None quantization=None",
    "Quantization": "bits width scales",
    "Missing": "name in_state_dict",
}


def test_the_fields_and_defaults_of_the_format():
    def spelled(field):
        default = codecs._default(field)
        if default is dataclasses.MISSING or isinstance(default, torch.fx.Graph | nodes.Info):
            return field.name
        return f"{field.name}={getattr(default, 'value', default)!r}"

    found = {c.__name__: " ".join(map(spelled, dataclasses.fields(c))) for c in codecs.RECORDS}
    assert found == FIELDS, "add the field to schema.py, program-file.md and FIELDS"
    for cls, stored in codecs.RECORDS.items():
        assert set(stored) == {field.name for field in dataclasses.fields(cls)}


def test_every_op_that_touches_raw_memory_has_a_check():
    rules = flat_operands.Rules(tiny_forward()._body)
    assert all(callable(rules.of(op)) for op in OPS.values() if op.direct)


def test_every_aten_op_that_a_pass_emits_can_be_saved():
    sources = "".join(file.read_text() for file in (ROOT / "passes").rglob("*.py"))
    names = set(re.findall(r"emit(?:_many)?\(\s*(aten\.\w+\.\w+)", sources))
    assert len(names) > 10
    assert {str(known_ops.op_named(name)) for name in names} == names
