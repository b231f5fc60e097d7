"""Makes a small version of a model by rules that know no architecture."""

from __future__ import annotations

import inspect
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from types import ModuleType
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

WIDTH, HEADS, VOCABULARY, CLASSES, SIDE = 128, 4, 512, 16, 64
SPECIAL_TOKENS = 32  # inputs use the ids from here on

# The most that an option may be, by a pattern for its name. The first that matches counts.
DEPTH = r"(n|num)_(\w+_)?(layers?|blocks)|(en|de)coder_layers|depths?|layers_per_\w+|block_sizes"
COUNTS = {
    r"num_kv_shared_layers|num_nextn_predict_layers|num_mtp_layers": 0,
    r"first_k_dense_replace|num_dense_layers|\w+_layer_offset|\w+_sparse_step|topk_group": 1,
    r"num_\w*sparse_\w+_layers|moe_layer_start_index|n_groups?|mamba_n_groups": 1,
    rf"{DEPTH}|\w+_layer_period|num_experts_per_tok(en)?|moe_(top_?)?k|top_k_experts": 2,
    r"(\w+_)?(n|num)_(\w+_)?experts|zero_expert_num": 4,
    r"(\w+_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"sliding_window(_size)?|attention_window|(\w+_)?chunk_(size|length)|index_topk": 16,
}
WIDTHS = {
    r"(\w+_)?(key_value|kv)_heads|n_head_kv": HEADS // 2,
    r"mamba_(n|num)_heads|n_mamba_heads": 2 * HEADS,
    r"(\w+_)?(attention_heads|(n|num)_(\w+_)?heads?)": HEADS,
    r"qk_(rope|nope)_head_dim|rotary_dim|(\w+_)?state_size|mamba_d_state": 16,
    r"(\w+_)?(head_dim|d_head|head_size|lora_rank)|d_kv|dim_head|kv_channels": WIDTH // HEADS,
    r"(\w+_)?(intermediate|ffn|ff|inner|mlp)(_\w+)?_(size|dim)(_mlp)?|d_ff|dff|[dn]_inner": 2
    * WIDTH,
    r"hidden_dim|dim_ff|feed_forward_size|mamba_d_ssm": 2 * WIDTH,
    r"(\w+_)?(hidden_size|embed_dim|embedding_(size|dim))|d_model|n_embd|emb_dim|dim": WIDTH,
    r"lru_width|d_embed|word_embed_proj_dim": WIDTH,
}
_PLACE = re.compile(r"idx|index|_id$|layer_num")
_RANDOM = re.compile(r"drop(out|_?path|_prob|_rate|_connect)|[pr]drop$|jitter|noise|^mask_\w+_prob")


def limited(options: Mapping[str, Any], limits: Mapping[str, int]) -> dict[str, Any]:
    """Those of the options that are numbers, or lists of them, above their limits; at those."""
    found: dict[str, Any] = {}
    lengths = {len(value) for value in options.values() if isinstance(value, list | tuple)}
    for name, value in options.items():
        if re.fullmatch(DEPTH, name) and type(value) is int and value in lengths & {3, 4}:
            continue  # it counts stages, of which each has its own sizes
        most = next((n for pattern, n in limits.items() if re.fullmatch(pattern, name)), None)
        if most is not None and type(value) is int and value > most:
            found[name] = most
        elif most and isinstance(value, list | tuple) and all(type(x) is int for x in value):
            found[name] = type(value)(min(x, most) for x in value)
    return found


def without_chance(options: Mapping[str, Any]) -> dict[str, float]:
    """Zero for each probability of dropping or masking, as no two runs could be compared else."""
    return {n: 0.0 for n, value in options.items() if type(value) is float and _RANDOM.search(n)}


def prepare(model: nn.Module) -> nn.Module:
    """In training mode, without dropout, and with weights by which every gradient tells."""
    for module in model.modules():
        vars(module).update(without_chance(vars(module)))
        if re.search("Dropout|StochasticDepth", type(module).__name__):
            vars(module)["p"] = 0.0
    with torch.no_grad():
        for parameter in filter(torch.is_floating_point, model.parameters()):
            # A zero would hide the gradients behind it, and a bias that is added twice.
            if parameter.numel() and parameter.min() == parameter.max():
                inputs = parameter[0].numel() if parameter.squeeze().dim() > 1 else 100
                parameter.add_(torch.randn_like(parameter), alpha=inputs**-0.5)
    return model.float().train()


def shallow(make: Callable[[], nn.Module]) -> nn.Module:
    """With the depths limited among the arguments that a builder gives to its model's class."""
    with torch.device("meta"):
        kind = type(make())
    original = kind.__init__

    def init(*args: Any, **kwargs: Any) -> None:
        given = inspect.signature(original).bind(*args, **kwargs)
        given.apply_defaults()
        given.arguments.update(limited(given.arguments, {f"{DEPTH}|layers|block_config": 2}))
        original(*given.args, **given.kwargs)

    with mock.patch.object(kind, "__init__", init):
        return make()


def limit_defaults(module: ModuleType) -> None:
    """Of its functions' arguments, for the counts that no configuration sets."""
    for function in map(inspect.unwrap, filter(inspect.isfunction, vars(module).values())):
        if function.__module__ == module.__name__ and (defaults := function.__defaults__):
            names = inspect.getfullargspec(function).args[-len(defaults) :]
            given = dict(zip(names, defaults, strict=True))
            function.__defaults__ = tuple((given | limited(given, COUNTS)).values())


def _kind(block: nn.Module) -> frozenset[object]:
    """Its layers and their switches, such as a shift or a window, but not its sizes or place."""
    found: set[object] = set()
    for module in (module for module in block.modules() if type(module) is not nn.Identity):
        found.add(type(module))
        for name, value in vars(module).items():
            parts = value if isinstance(value, tuple | list) else [value]
            if all(isinstance(x, int | str | None) for x in parts) and not _PLACE.search(name):
                found.add((type(module), name, value if isinstance(value, str) else any(parts)))
    return frozenset(found)


def _calls(blocks: Iterable[nn.Module], run: Callable[[], object]) -> dict[nn.Module, bool]:
    """The blocks that run, and whether each keeps its input's shape."""
    found: dict[nn.Module, bool] = {}

    def watch(block: nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        given, returned = (
            next((x.shape for x in tree_leaves(side) if isinstance(x, Tensor)), None)
            for side in ((args, kwargs), result)
        )
        found[block] = bool(given) and given == returned

    with ExitStack() as hooks:
        for block in blocks:
            hooks.enter_context(block.register_forward_hook(watch, with_kwargs=True))
        run()
    return found


def drop_repeats(model: nn.Module, run: Callable[[], object]) -> None:
    """Of the blocks in lists that keep their input's shape, leave one of each kind."""
    chained = (module for name, module in model.named_modules() if "expert" not in name)
    lists = [module for module in chained if isinstance(module, nn.Sequential | nn.ModuleList)]
    blocks = {block for found in lists for block in found if len(list(block.parameters())) > 3}
    calls = _calls(blocks, run)
    seen: Counter[frozenset[object]] = Counter()
    for found in lists:
        whole, dropped = dict(found._modules), []
        for name, block in found.named_children():
            if calls.get(block):
                seen[kind := _kind(block)] += 1
                dropped += [name] * (seen[kind] > 1)
        if dropped:
            kept = [block for name, block in whole.items() if name not in dropped]
            found._modules = {str(index): block for index, block in enumerate(kept)}
            left = calls.keys() & set(model.modules())
            with suppress(Exception):
                if _calls(left, run).keys() == left:
                    continue
            found._modules = whole  # the model counts on its length or names, or zips it
