"""The narrow forms of fp32 state: how near they stay, and that rounding is right on average."""

import pytest
import torch

from stepgraph._ir.state.encodings import ENCODINGS, GROUP, Packed, unpacked

COUNT = 64 * GROUP
# The distance between neighbouring values, relative to a value in the form's normal range.
STEPS = {
    **{"bf16": 2**-7, "e3m4": 2**-4, "ue4m4": 2**-4},
    **{"bf16+16": 2**-22, "bf16+8": 2**-7 / 250, "f16+16": 2**-22, "f16+8": 2**-10 / 240},
}


def values_for(name, octaves=5):
    """Each group lies at a scale of its own."""
    scales = 2.0 ** torch.randint(*((-8, 8) if name.startswith("f16") else (-90, 90)), (64, 1))
    x = (scales * 2 ** (-octaves * torch.rand(64, GROUP))).flatten()
    return x if name == "ue4m4" else x * torch.randn(COUNT).sign()


def any_draws():
    return torch.randint(2**32, (COUNT,))


@pytest.mark.parametrize("name", ENCODINGS)
def test_values_move_by_less_than_a_step_and_only_once(name):
    form, x = ENCODINGS[name], values_for(name)
    for draws, most in (None, STEPS[name] / 2), (any_draws(), STEPS[name]):
        assert ((form.rounded(x, draws) - x) / x).abs().max() <= most
    for x in values_for(name), values_for(name, octaves=40):
        stored = form.rounded(x, any_draws())
        for draws in None, any_draws(), torch.zeros(COUNT).long(), torch.full([COUNT], 2**32 - 1):
            assert torch.equal(form.rounded(stored, draws), stored)


@pytest.mark.parametrize("name", ["bf16", "e3m4", "ue4m4", "bf16+8", "f16+8"])
def test_stochastic_rounding_is_right_on_average(name):
    x, draws = values_for(name), range(2**24, 2**32, 2**25)
    rounded = (ENCODINGS[name].rounded(x, torch.full([COUNT], draw)) for draw in draws)
    mean = sum(found.double() for found in rounded) / len(draws)
    assert ((mean - x) / x).abs().max() < STEPS[name] / 16


@pytest.mark.parametrize("name", [name for name in ENCODINGS if "+" in name])
def test_a_corrected_copy_is_the_rounded_value(name):
    form = ENCODINGS[name]
    ties = (torch.arange(COUNT) + 0.5) * torch.finfo(form.half).eps + 1
    for x in values_for(name, octaves=30), ties, -ties:
        assert torch.equal(form.encode(x, None)[0], x.to(form.half))
        planes = form.encode(x, any_draws())
        assert torch.equal(form.decode(planes).to(form.half), planes[0])
        assert torch.equal(form.rounded(x.to(form.half).float(), None), x.to(form.half).float())


def test_only_zero_is_stored_as_a_second_moment_of_zero():
    x = values_for("ue4m4", octaves=50) * (torch.rand(COUNT) < 0.9)
    assert torch.equal(ENCODINGS["ue4m4"].rounded(x, any_draws()) == 0, x == 0)


@pytest.mark.parametrize("name", ENCODINGS)
def test_what_is_not_finite_stays_so_and_zeroed_memory_is_zeros(name):
    form, x = ENCODINGS[name], torch.tensor([torch.inf, torch.nan, -torch.inf, 0.0])
    for draws in None, any_draws()[:4]:
        assert form.rounded(x, draws).isfinite().tolist() == [False, False, False, True]
    zeros = torch.zeros(form.nbytes(COUNT), dtype=torch.uint8)
    assert not unpacked(Packed.over(zeros, name, COUNT)).any()


@pytest.mark.parametrize("name", ENCODINGS)
def test_a_packed_run_goes_through_its_bytes(name):
    form, x = ENCODINGS[name], values_for(name)[:-7]
    packed = Packed.over(torch.zeros(form.nbytes(len(x)), dtype=torch.uint8), name, len(x))
    packed.copy_(x)
    run = packed[3 * GROUP :]
    again = Packed.over(run.to_bytes(), name, len(run))
    assert torch.equal(unpacked(again), form.rounded(x, None)[3 * GROUP :])


@pytest.mark.parametrize(
    ("name", "first", "second", "value"),
    [
        ("bf16", [0xC0, 0xBF], [], -1.5),
        ("e3m4", [0x80 | 3 << 4 | 8], [127], -1.5 * 2**2),
        ("ue4m4", [3], [130], 3 / 16 * 2**3),
        ("bf16+16", [0x80, 0xBF], [0x00, 0x01], -1 - 256 * 2**-23),
        ("bf16+8", [0xC0, 0x3F], [0xFE], 1.5 - 2 * 257 * 2**-23),
        ("f16+16", [0x00, 0x3C], [0x10, 0x00], 1 + 2 * 2**-23),
        ("f16+8", [0x00, 0x3C], [0x01], 1 + 33 * 2**-23),
    ],
)
def test_stored_bytes_keep_their_meaning(name, first, second, value):
    """As docs/checkpoints.md gives it."""
    data = first * GROUP + second * (1 if "m4" in name else GROUP)
    assert unpacked(Packed.over(torch.tensor(data, dtype=torch.uint8), name, 1)).item() == value
