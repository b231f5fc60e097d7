"""The statistics of attention's dropout. test_attention_kernels holds the kernels to this mask."""

import pytest
import torch

from tests.support.attention import kept_weights


def standardized(seed, p, shape=(4, 512, 512)):
    """Mean 0 and variance 1, if the mask is fair."""
    return (kept_weights(seed, *shape, p).double() - (1 - p)) / (p * (1 - p)) ** 0.5


def assert_centred(products):
    assert abs(products.sum()) / products.numel() ** 0.5 < 4.5


def assert_standard_normal(z):
    assert_centred(z)
    assert_centred((z * z - 1) / 2**0.5)
    assert z.abs().max() < 6.5


@pytest.mark.parametrize("p", [2**-10, 0.1, 0.484375, 0.5, 0.9, 0.96875])
def test_the_share_that_is_dropped(p):
    assert_centred(standardized(1, p))


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_rows_and_columns_vary_as_fair_ones_do(p):
    x = standardized(2, p)
    for dim in (1, 2):
        assert_standard_normal(x.sum(dim) / 512**0.5)


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_no_two_rows_or_columns_are_alike(p):
    x, pairs = standardized(3, p), torch.ones(512, 512, dtype=torch.bool).triu(1)
    for matrix in (x, x.mT):
        assert_standard_normal((matrix @ matrix.mT)[:, pairs] / 512**0.5)


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_neighbours_heads_and_seeds_are_independent(p):
    x = standardized(4, p)
    assert_centred(x[1:] * x[:-1])
    assert_centred(x * standardized(5, p))
    for down, across in [(1, 1), (8, 8), (1, 8), (64, 16)]:
        beside = x[:, :, across:] * x[:, :, :-across]
        assert_centred(beside)
        assert_centred(x[:, down:] * x[:, :-down])
        assert_centred(beside[:, down:] * beside[:, :-down])  # the corners of a rectangle
