"""Attention spelled out, with the mask that csrc/attention/attention_dropout.cuh describes."""

import numpy as np
import torch

_U = np.uint64


def _tags(seed, heads, positions):
    x = _U(seed) + (np.arange(heads, dtype=_U)[:, None] << _U(32)) + positions.astype(_U)
    x = x * _U(0x9E3779B97F4A7C15)
    x = (x ^ x >> _U(30)) * _U(0xBF58476D1CE4E5B9)
    return (x ^ x >> _U(27)) * _U(0x94D049BB133111EB) >> _U(32)


def kept_weights(seed, heads, queries, keys, p):
    """A boolean `[heads, queries, keys]`; `heads` counts through all batches."""
    query, key = np.arange(queries), np.arange(keys)
    product = (
        _tags(seed, heads, 2 * query)[..., None] * _tags(seed, heads, 2 * (key & ~8) + 1)[:, None]
    )
    bits = (product ^ product >> _U(32)) >> (key & 8).astype(_U) * _U(2)
    in_order = np.sort(np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32))
    return torch.from_numpy(~(bits.astype(np.uint16).view(np.float16) < in_order[round(p * 2**16)]))


def spelled_out(query, key, value, mask, p, is_causal, scale, seed):
    sharing = query.shape[1] // key.shape[1]
    key, value = (x.repeat_interleave(sharing, 1) for x in (key, value))
    scores = query @ key.mT * (scale or query.shape[-1] ** -0.5)
    allowed = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device)
    allowed = allowed.tril() if is_causal else allowed if mask is None else allowed & mask
    weights = scores.masked_fill(~allowed, -1e30).softmax(-1) * allowed
    if p:
        kept = kept_weights(seed, scores.shape[:2].numel(), *scores.shape[2:], p)
        weights = weights * kept.view(scores.shape).to(scores.device) / (1 - p)
    return weights @ value
