"""The random bits of csrc/common/random.cuh, in plain torch."""

import torch


def split_mix(position):
    """SplitMix64 (Steele, Lea and Flood, 2014) at these positions of its stream, as int64."""

    def folded(x, shift):
        return x ^ ((x >> shift) & (2 ** (64 - shift) - 1))

    x = position * (0x9E3779B97F4A7C15 - 2**64)
    x = folded(x, 30) * (0xBF58476D1CE4E5B9 - 2**64)
    x = folded(x, 27) * (0x94D049BB133111EB - 2**64)
    return folded(x, 31)


def draw_octets(seed, count, threshold):
    even = (torch.arange(count, device=seed.device) + seed) * 2
    numbers = [(split_mix(even + k // 4) >> 15 * (k % 4)) & 0x7FFF for k in range(8)]
    return sum((number >= threshold) * 2**k for k, number in enumerate(numbers)).to(torch.uint8)
