"""Attention spelled out, with the mask that csrc/attention/attention_dropout.cuh describes."""

import numpy as np
import torch

_U = np.uint64
_HALVES_IN_ORDER = np.sort(np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32))


def _tags(seed, heads, positions):
    x = _U(seed) + (np.arange(heads, dtype=_U)[:, None] << _U(32)) + positions.astype(_U)
    x = x * _U(0x9E3779B97F4A7C15)
    x = (x ^ x >> _U(30)) * _U(0xBF58476D1CE4E5B9)
    return torch.from_numpy(((x ^ x >> _U(27)) * _U(0x94D049BB133111EB) >> _U(32)).view(np.int64))


def kept_weights(seed, heads, queries, keys, p, device="cpu"):
    """A boolean `[heads, queries, keys]`; `heads` counts through all batches."""
    query, key = np.arange(queries), np.arange(keys)
    rows, columns = (_tags(seed, heads, x).to(device) for x in (2 * query, 2 * (key & ~8) + 1))
    product = rows[..., None] * columns[:, None]
    bits = (product ^ product >> 32) >> torch.from_numpy(2 * (key & 8)).to(device)
    return ~(bits.short().view(torch.float16) < float(_HALVES_IN_ORDER[round(p * 2**16)]))


def allowed_by(ranges, labels):
    labels = labels[..., None, :]
    inside = (ranges[:, :, 0, ..., None] <= labels) & (labels <= ranges[:, :, 1, ..., None])
    return inside.all(1).any(0)


def spelled_out(
    query, key, value, mask, p, is_causal, scale, seed, *,
    ranges=None, labels=None, bias=0, fill=None, fill_replaces="", softcap=None, sinks=None,
):  # fmt: skip
    sharing = query.shape[1] // key.shape[1]
    key, value = (x.repeat_interleave(sharing, 1) for x in (key, value))
    product = query @ key.mT * (scale or query.shape[-1] ** -0.5)
    product = softcap * (product / softcap).tanh() if softcap else product
    allowed = torch.ones(product.shape[-2:], dtype=torch.bool, device=product.device)
    allowed = allowed.tril() if is_causal else allowed
    allowed = allowed if mask is None else allowed & mask
    allowed = allowed if ranges is None else allowed & allowed_by(ranges, labels)
    rest = {"": product + bias, "product": bias, "bias": product, "both": 0}[fill_replaces]
    scores = torch.where(allowed, product + bias, -1e300 if fill is None else fill + rest)
    if sinks is None:
        weights = scores.softmax(-1)
    else:
        extra = sinks.view(-1, 1, 1).expand(*scores.shape[:3], 1)
        weights = torch.cat([extra, scores], 3).softmax(-1)[..., 1:]
    weights = weights * allowed if fill is None else weights
    if p:
        kept = kept_weights(seed, scores.shape[:2].numel(), *scores.shape[2:], p, scores.device)
        weights = weights * kept.view(scores.shape) / (1 - p)
    return weights @ value


def structure(*alternatives):
    """Ranges and labels from lists of terms (lowest, label, highest), each `[batch, length]`."""
    batches = max(len(x) for terms in alternatives for term in terms for x in term)

    def stacked(part):
        rows = [[term[part].expand(batches, -1) for term in terms] for terms in alternatives]
        return torch.stack([torch.stack(row) for row in rows]).long()[..., None, :]

    return {"ranges": torch.stack([stacked(0), stacked(2)], 2), "labels": stacked(1)}


def structures(length, device="cpu", batches=2):
    """Masks of `length` queries and keys, by name."""
    generator = torch.Generator().manual_seed(length)
    at, far = torch.arange(length)[None], torch.full((1, length), 2**62)
    one, lengths = torch.ones_like(at), torch.randint(length, (batches, 1), generator=generator)
    starts = torch.rand(batches, length, generator=generator) < 5 / length
    documents, holes = starts.cumsum(1), torch.rand(batches, length, generator=generator) < 0.7
    causal = -far, at, at
    masks = {
        "causal": [[causal]],
        "window": [[(at - length // 3, at, at)]],
        "right padding": [[causal, (one, at < lengths, one)]],
        "left padding": [[causal, (one, at >= lengths, one)]],
        "holes": [[(one, holes, one)]],
        "documents": [[causal, (documents, documents, documents)]],
        "window or first keys": [[(at - 70, at, at), causal], [(0 * one, at, 3 * one), causal]],
        "strided": [[(at % 3, at % 3, at % 3)]],
        "nothing": [[(one, 0 * one, one)]],
    }
    return {
        name: {key: x.to(device) for key, x in structure(*mask).items()}
        for name, mask in masks.items()
    }
