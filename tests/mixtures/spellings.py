"""One mixture of experts, in the ways that people write it."""

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, EXPERTS = 8, 4


class Gated(nn.Module):
    def __init__(self, hidden=4):
        super().__init__()
        self.w1, self.w3 = (nn.Linear(WIDTH, hidden, bias=False) for _ in range(2))
        self.w2 = nn.Linear(hidden, WIDTH, bias=False)

    def forward(self, x):
        return self.w2(F.silu(self.w1(x)) * self.w3(x))


class Unit(Gated):
    """Not finite for a row of zeros."""

    def forward(self, x):
        y = super().forward(x)
        return y / y.square().sum(-1, keepdim=True).sqrt()


class Mixture(nn.Module):
    """The last columns of a token are its logits, up to a small learned part."""

    def __init__(self, spelling, expert=Gated, k=2, experts=EXPERTS):
        super().__init__()
        self.first, self.gate = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, experts, bias=False)
        self.spelling, self.k, self.count = spelling, k, experts
        if spelling in STACKED.values():
            self.up = nn.Parameter(torch.randn(experts, WIDTH, 8) / 3)
            self.down = nn.Parameter(torch.randn(experts, 4, WIDTH) / 2)
        else:
            self.experts = nn.ModuleList(expert() for _ in range(experts))

    def forward(self, x, logits):
        x = self.first(x)
        learned = self.gate(x)
        scores, chosen = (logits + learned - learned.detach()).softmax(-1).topk(self.k)
        return self.spelling(self, x, scores, chosen).sin().sum()


def routed(*rows):
    """A batch in which each token has these logits."""
    logits = torch.tensor(rows, dtype=torch.float32)
    return {"x": torch.randn(len(rows), WIDTH), "logits": logits}


def spread(tokens=9, experts=EXPERTS):
    return routed(*torch.randn(tokens, experts).tolist())


def hard_batches():
    """Evenly spread; with idle experts; all on the same experts; one token."""
    return [spread(), routed([3, 2, 0, 1], [0, 2, -1, 3]), routed(*[[0, 1, 2, 3]] * 5), spread(1)]


def by_where(m, x, scores, chosen):
    y = torch.zeros_like(x)
    for number, expert in enumerate(m.experts):
        token, slot = torch.where(chosen == number)
        y.index_add_(0, token, expert(x[token]) * scores[token, slot, None])
    return y


def by_one_hot(m, x, scores, chosen):
    y, masks = torch.zeros_like(x), F.one_hot(chosen, m.count).permute(2, 1, 0)
    for number in range(m.count):
        slot, token = torch.where(masks[number])
        if token.shape[0] == 0:
            continue
        answers = m.experts[number](x[None, token].reshape(-1, WIDTH))
        answers *= scores[token, slot, None]
        y.index_add_(0, token, answers.to(x.dtype))
    return y


def by_hit_list(m, x, scores, chosen):
    y, masks = x.clone(), F.one_hot(chosen, m.count + 1).permute(2, 1, 0)
    for number in (masks.sum((-1, -2)) > 0).nonzero(as_tuple=True)[0].tolist():
        slot, token = masks[number].nonzero(as_tuple=True)
        y = y.index_add(0, token, scores[token, slot].unsqueeze(1) * m.experts[number](x[token]))
    return y


def by_counts(m, x, scores, chosen):
    y, counts = torch.zeros_like(x), torch.bincount(chosen.flatten(), minlength=m.count).tolist()
    for number in range(m.count):
        if counts[number] == 0:
            continue
        token, slot = torch.where(chosen == number)
        y[token] += m.experts[number](x[token]) * scores[token, slot, None]
    return y


def by_unique(m, x, scores, chosen):
    y = torch.zeros_like(x)
    for number in chosen.unique():
        token, slot = torch.where(chosen == number)
        y.index_add_(
            0, token, m.experts[number](x.index_select(0, token)) * scores[token, slot, None]
        )
    return y


def by_token_masks(m, x, scores, chosen):
    y, dense = torch.zeros_like(x), x.new_zeros(x.shape[0], m.count).scatter(1, chosen, scores)
    for number, expert in enumerate(m.experts):
        mask = (chosen == number).any(dim=-1)
        if mask.any():
            y[mask] += expert(x[mask.view(-1)]) * dense[mask, number].unsqueeze(1)
    return y


def by_two_masks(m, x, scores, chosen):
    x, scores, chosen = (each.unsqueeze(1) for each in (x, scores, chosen))
    y = torch.zeros_like(x)
    for number, expert in enumerate(m.experts):
        tokens = (mask := chosen == number).any(-1)
        if tokens.any():
            y[tokens] += expert(x[tokens]) * scores[mask].unsqueeze(1)
    return y


def by_slots(m, x, scores, chosen):
    y = torch.zeros_like(x)
    for slot in range(m.k):
        for number, expert in enumerate(m.experts):
            mask = chosen[:, slot] == number
            if not mask.any():
                continue
            y[mask] += scores[mask, slot : slot + 1] * expert(x[mask])
    return y


def by_copies(m, x, scores, chosen):
    rows, flat = x.repeat_interleave(m.k, dim=0), chosen.view(-1)
    y = torch.empty_like(rows)
    for number, expert in enumerate(m.experts):
        y[flat == number] = expert(rows[flat == number])
    return (y.view(*scores.shape, -1) * scores.unsqueeze(-1)).sum(1)


def by_splitting(m, x, scores, chosen):
    order, counts = chosen.flatten().argsort(), F.one_hot(chosen.flatten(), m.count).sum(0)
    parts = x[order // m.k].split(counts.tolist())
    answers = torch.cat([expert(part) for expert, part in zip(m.experts, parts, strict=True)])
    return x.index_add(0, order // m.k, answers * scores.flatten()[order, None])


def by_slicing(m, x, scores, chosen):
    order, counts = chosen.flatten().argsort(), torch.zeros_like(x[:, : m.count]).long()
    rows, answers, start = x[order // m.k], [], 0
    for expert, count in zip(m.experts, counts.scatter(1, chosen, 1).sum(0).tolist(), strict=True):
        if count == 0:
            continue
        answers.append(expert(rows[start : start + count]))
        start += count
    y = torch.empty_like(rows)
    y[order] = torch.cat(answers)
    return (y.view(*scores.shape, -1) * scores.unsqueeze(-1)).sum(1)


def by_filling_slices(m, x, scores, chosen):
    order, counts = chosen.flatten().argsort(), F.one_hot(chosen.flatten(), m.count).sum(0)
    rows, ends = x[order // m.k], F.pad(counts.cumsum(0), (1, 0))
    y = torch.zeros_like(rows)
    for number, expert in enumerate(m.experts):
        y[ends[number] : ends[number + 1]] = expert(rows[ends[number] : ends[number + 1]])
    return x.index_add(0, order // m.k, y * scores.flatten()[order, None])


def by_slicing_indices(m, x, scores, chosen):
    y, order = torch.zeros_like(x), chosen.flatten().argsort()
    ends = chosen.flatten().bincount(minlength=m.count).cumsum(0).tolist()
    for expert, start, end in zip(m.experts, [0, *ends], ends, strict=False):
        if start == end:
            continue
        token = order[start:end] // m.k
        y[token] += expert(x[token]) * scores.view(-1, 1)[order[start:end]]
    return y


def by_concatenating(m, x, scores, chosen):
    tokens, slots, answers = [], [], []
    for number, expert in enumerate(m.experts):
        token, slot = torch.where(chosen == number)
        if token.numel():
            tokens.append(token), slots.append(slot), answers.append(expert(x[token]))
    token, slot = torch.cat(tokens), torch.cat(slots)
    return x.index_add(0, token, torch.cat(answers) * scores[token, slot, None])


def by_lists(m, x, scores, chosen):
    y = torch.zeros_like(x)
    for number, expert in enumerate(m.experts):
        token, slot = torch.where(chosen == number)
        tokens, slots = token.tolist(), slot.tolist()
        y.index_add_(0, token, expert(x[tokens]) * scores[tokens, slots, None])
    return y


def by_scattering(m, x, scores, chosen):
    y = torch.zeros_like(x)
    for number, expert in enumerate(m.experts):
        token, slot = torch.where(chosen == number)
        index = token[:, None].expand(-1, WIDTH)
        y.scatter_add_(0, index, expert(x.gather(0, index)) * scores[token, slot, None])
    return y


def by_own_zeros(m, x, scores, chosen):
    parts = []
    for number, expert in enumerate(m.experts):
        token, slot = torch.where(chosen == number)
        answers = expert(x[token]) * scores[token, slot, None]
        parts.append(torch.zeros_like(x).index_copy(0, token, answers))
    return sum(parts)


def with_padding(m, x, scores, chosen):
    y, is_real = torch.zeros_like(x), x[:, :1] > x[:, 1:2]
    for number, expert in enumerate(m.experts):
        if (mask := (chosen == number) & is_real).any():
            token, slot = torch.where(mask)
            y[token] += expert(x[token]) * scores[token, slot, None]
    return y + x * scores[:, :1]


def with_capacity(m, x, scores, chosen):
    y = torch.zeros_like(x)
    for number, expert in enumerate(m.experts):
        token, slot = torch.where(chosen == number)
        if len(token):
            token, slot = token[:2], slot[:2]
            y.index_add_(0, token, expert(x[token]) * scores[token, slot, None])
    return y


def _gated(z):
    gate, up = z.chunk(2, -1)
    return F.silu(gate) * up


def _grouped(m, rows, ends):
    return F.grouped_mm(_gated(F.grouped_mm(rows, m.up, offs=ends)), m.down, offs=ends)


def by_sorting(m, x, scores, chosen):
    order = chosen.flatten().argsort(stable=True)
    ends = F.one_hot(chosen.flatten(), m.count).sum(0).cumsum(0).int()
    token = order // m.k
    answers = _grouped(m, x[token], ends) * scores.flatten()[order, None]
    return x.index_add(0, token, answers)


def by_gathering(m, x, scores, chosen):
    order = torch.argsort(chosen.view(-1), stable=True)
    ends = torch.histc(chosen.view(-1).float(), m.count, 0, m.count).cumsum(0, dtype=torch.int32)
    token = (order // m.k).reshape(-1, 1).expand(-1, WIDTH)
    answers = _grouped(m, x.gather(0, token), ends) * scores.view(-1)[order].reshape(-1, 1)
    return torch.zeros_like(x).scatter_add(0, token, answers)


def by_unsorting(m, x, scores, chosen):
    numbers, order = chosen.flatten().sort()
    ends = torch.searchsorted(numbers, torch.arange(m.count), right=True).int()
    answers = _grouped(m, x.repeat_interleave(m.k, dim=0)[order], ends)[order.argsort()]
    return torch.bmm(scores.unsqueeze(1), answers.view(-1, m.k, WIDTH)).squeeze(1)


def by_copying_weights(m, x, scores, chosen):
    rows, flat = x.unsqueeze(1).expand(-1, m.k, -1).reshape(-1, 1, WIDTH), chosen.flatten()
    answers = _gated(rows @ m.up[flat]) @ m.down[flat]
    return (answers.view(-1, m.k, WIDTH) * scores[..., None]).sum(1)


def by_running_all(m, x, scores, chosen):
    dense = x.new_zeros(x.shape[0], m.count).scatter(1, chosen, scores)
    return (_gated(x @ m.up) @ m.down * dense.t().unsqueeze(2)).sum(0)


def _by_name(*functions):
    return {function.__name__: function for function in functions}


LOOPS = _by_name(
    by_where,
    by_one_hot,
    by_hit_list,
    by_counts,
    by_unique,
    by_token_masks,
    by_two_masks,
    by_slots,
    by_copies,
    by_splitting,
    by_slicing,
    by_filling_slices,
    by_slicing_indices,
    by_concatenating,
    by_lists,
    by_scattering,
    by_own_zeros,
    with_padding,
    with_capacity,
)
STACKED = _by_name(by_sorting, by_gathering, by_unsorting, by_copying_weights, by_running_all)


def call(model, **batch):
    return model(**batch)
