import codecs
import contextlib
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import stepgraph as sg
from stepgraph import passes as P
from stepgraph._cli import recipes

EXPECTED = [P.Amp("fp16"), P.Backward(), P.Lamb(1e-3, no_decay=["*.bias", "a#b;c"])]
AMP, LAMB = "Amp('fp16')", "Lamb(lr=1e-3, no_decay=['*.bias', 'a#b;c'])"
LINES = f"# naïve comment (\n{AMP},  # it's here\n\nBackward(),\n{LAMB},\n"


@pytest.mark.parametrize(
    "text",
    [
        f"{AMP}, Backward(), {LAMB}",
        f"{AMP},Backward(),{LAMB},",
        f"{AMP} Backward() {LAMB}  # no newline at the end",
        f"{AMP}; Backward(); {LAMB};",
        f"{AMP}\nBackward()\n{LAMB}\n",
        f"  {AMP}\n\t\tBackward\n {LAMB}",
        f"{AMP}, \\\nBackward(), \\\n{LAMB}",
        f"[\n    P.{AMP},\n    passes.Backward()\n    sg.passes.{LAMB},\n]",
        f"({AMP}, Backward(), {LAMB})",
        f"Amp(\u201cfp16\u201d),\xa0Backward(), {LAMB}",
        f'{AMP}\nBackward ()\nLamb(\n  0.001,  # rate\n  no_decay=("*.bias", "a#b;c",),\n)',
        LINES,
        f"\x1b[32m{AMP}\x1b[0m, Backward(), {LAMB}",
    ],
)
def test_ways_to_type_the_same_passes(text):
    assert recipes.parse(text, "recipe") == EXPECTED


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_ways_to_save_the_same_recipe(tmp_path, encoding, newline):
    mark = codecs.BOM_UTF16_BE if encoding == "utf-16-be" else b""
    (tmp_path / "r").write_bytes(mark + LINES.replace("\n", newline).encode(encoding))
    assert recipes.read(tmp_path / "r") == EXPECTED


def test_values():
    text = """LossScale(init=2**16, dynamic=False, growth_interval=2 * 1_000)
    Sgd(1/4, groups=[{"params": ["a"], "lr_scale": +.5}, dict(params="b", weight_decay=10**-2)])
    *training(AdamW(1e-3), precision="bf16", max_norm=None)"""
    groups = [{"params": ["a"], "lr_scale": 0.5}, {"params": "b", "weight_decay": 0.01}]
    assert recipes.parse(text, "recipe") == [
        P.LossScale(dynamic=False),
        P.Sgd(0.25, groups=groups),
        *P.training(P.AdamW(1e-3), precision="bf16"),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Backward()\nLamp(1e-3)", r"line 2: There is no pass 'Lamp'(?s:.*)did you mean 'Lamb'"),
        ("SGD(0.1)", "did you mean 'Sgd'"),
        ("Prune()", "stepgraph passes"),
        ("Lamb(1e-3, weightdecay=0)", "did you mean 'weight_decay'"),
        ("Lamb(learning_rate=1)", r"write Lamb\(lr, \*, betas"),
        ("Lamb()", "missing a required argument: 'lr'"),
        ("Amp('fp16', 'O2')", r"fewer options by position(?s:.*)Amp\(dtype, \*, level"),
        ("Lamb(-1)", "cannot take lr=-1"),
        ("Lamb(1, eps=1, eps=2)", "and once|repeated"),
        ("Amp(fp16)", "in quotes"),
        ("AllReduce(avg=false)", "write False"),
        ("Backward()\nLamb(1e-3\nFuseOptimizer()", r"line 2: '\(' is never closed"),
        ("Backward())", "closes nothing"),
        ("Amp('fp16)", "cannot be parsed|never closed"),
        ("Guard()", r"no pass 'Guard'(?s:.*)your own in Python"),
        ("# nothing", "names no pass"),
        ("'Backward()'", "not a pass"),
        ("Lamb(9**9**9**9)", "not a value"),
        ("Lamb(1/0)", "not a value"),
        ("Lamb(1e999)", "not a value"),
        ("Lamb(" + "[" * 5000, "nested deeper"),
        ("Lamb(" + "-" * 50_000 + "1)", "too long|not a value|cannot be parsed"),
        ("Backward()," * 30_000, "256 KiB"),
        ("Back\0ward()", "not text"),
    ],
    ids=lambda value: value[:24],
)
def test_mistakes_are_named_quickly(text, message):
    began = time.process_time()
    with pytest.raises(sg.StepgraphError, match=message):
        recipes.parse(text, "recipe")
    assert time.process_time() - began < 2


@pytest.mark.parametrize(
    "text",
    [
        "open('{0}', 'w')",
        "Lamb(open('{0}', 'w'))",
        "__import__('pathlib').Path('{0}').touch()",
        "Amp(f\"{{open('{0}', 'w')}}\")",
        "Lamb([open('{0}', 'w') for _ in [1]])",
        "Lamb(**dict(lr=open('{0}', 'w')))",
        "Lamb.__init__.__globals__['open']('{0}', 'w')",
    ],
)
def test_nothing_is_evaluated(tmp_path, text):
    with pytest.raises(sg.StepgraphError):
        recipes.parse(text.format(tmp_path / "made"), "recipe")
    assert not (tmp_path / "made").exists()


WORDS = [
    *P.__all__,
    *"()[]{},;:.=*-/#'\"\\\n\r\t ",
    "lr=",
    "groups=",
    "'fp16'",
    "1e-3",
    "2",
    "None",
]
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["fp16", "params"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("params"), inner),
    max_leaves=4,
)


@settings(max_examples=400, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sampled_from(WORDS) | st.characters(), max_size=12).map("".join))
def test_any_text_gives_passes_or_a_clear_error(text):
    with contextlib.suppress(sg.StepgraphError):
        assert all(isinstance(found, sg.Pass) for found in recipes.parse(text, "recipe"))


@settings(max_examples=400, deadline=None, derandomize=True, database=None)
@given(st.sampled_from(P.__all__), st.lists(VALUES, max_size=2), VALUES, st.data())
def test_any_options_give_a_pass_that_its_own_text_gives_again(name, arguments, value, data):
    options = list(getattr(getattr(P, name), "__dataclass_fields__", ())) or ["precision"]
    keyword = data.draw(st.sampled_from([[], *([f"{option}={value!r}"] for option in options)]))
    try:
        found = recipes.parse(f"{name}({', '.join([*map(repr, arguments), *keyword])})", "recipe")
    except sg.StepgraphError:
        return
    assert recipes.parse("\n".join(given._record().text for given in found), "history") == found
