"""Finds the tensors in safetensors files, under the names that a program knows them by."""

from __future__ import annotations

import json
import re
from collections import Counter, defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from stepgraph._compat.transformers.loading import Conversion, conversions
from stepgraph._ir.errors import StepgraphError, listing
from stepgraph._ir.state.initializers import FromFile, FromFiles, file_stamp

_INDEX = ".index.json"
_FORMS = "name a .safetensors file, or a folder that save_pretrained wrote"
# What peft adds to the names in a model's own files, and to those in an adapter's.
_WRAPPED = re.compile(r"\.(base_layer|original_module|token_adapter|modules_to_save\.[^.]+)(?=\.)")
_ADAPTER = r"(?<=magnitude_vector)\.{0}\.weight|(\.modules_to_save)?\.{0}(?=\.|$)"


class Stored(NamedTuple):
    initializer: FromFile | FromFiles
    tensor: Tensor  # a view of the mapped file; or on the meta device, if it must be converted


def stored_tensors(path: Path, wanted: Collection[str]) -> dict[str, Stored]:
    """By their names in the files, unless more are `wanted` as transformers would read them."""
    file = _entry_point(path.absolute())
    stored = _contents(file)
    try:
        found, base = conversions(file.parent, stored)
        converted = {name: x for each in found for name, x in _converted(each, stored).items()}
    except Exception as error:  # transformers raises errors of every kind
        raise StepgraphError(
            f"transformers cannot read {path} as the model of its config.json: {error!r}.",
            "check that all tensors are there; to take them as they are named, remove that file",
        ) from error
    if file.name.startswith("adapter_model."):
        # peft saves each adapter but the default one in a folder of its name.
        added = (_ADAPTER.format(re.escape(name)) for name in (file.parent.name, "default"))
        readings = (_as_wanted(stored, base, wanted, re.compile(each)) for each in added)
        return max(readings, key=lambda reading: len(reading.keys() & wanted))
    renamed = _as_wanted(converted, base, wanted, _WRAPPED)
    is_better = len(renamed.keys() & wanted) >= max(len(stored.keys() & wanted), 1)
    return renamed if is_better else stored


def _converted(conversion: Conversion, stored: dict[str, Stored]) -> dict[str, Stored]:
    sources = [stored[key] for key in conversion.sources]
    if conversion.converter is None:
        return {conversion.target: sources[0]}
    files = tuple(s.initializer for s in sources if isinstance(s.initializer, FromFile))
    made = conversion([torch.empty_like(source.tensor, device="meta") for source in sources])
    return {name: Stored(FromFiles(files, conversion, name), x) for name, x in made.items()}


def _as_wanted(
    tensors: dict[str, Stored], base: str, wanted: Collection[str], by_peft: re.Pattern[str]
) -> dict[str, Stored]:
    """The exported model may wrap the one that was saved, or have another head on the same base."""
    plain = defaultdict[str, list[str]](list)
    for key in wanted:
        plain[by_peft.sub("", key)].append(key)
    votes = Counter[tuple[str, str]]()
    for key in plain:
        for start in (0, *(index + 1 for index, letter in enumerate(key) if letter == ".")):
            for dropped in ("", f"{base}."):
                votes[dropped, key[:start]] += dropped + key[start:] in tensors

    def renamed(dropped: str, added: str) -> dict[str, Stored]:
        names = {
            k: added + k.removeprefix(dropped) if k.startswith(dropped) else k for k in tensors
        }
        return {name: x for k, x in tensors.items() for name in plain.get(names[k], [names[k]])}

    most = max(votes.values(), default=0)
    best = [renamed(*change) for change, count in votes.items() if count == most] if most else []
    # Two copies of the model, as of a teacher and a student, leave it open which one is meant.
    is_clear = len({frozenset(each.keys() & wanted) for each in best}) == 1
    return best[0] if is_clear else tensors


def _contents(file: Path) -> dict[str, Stored]:
    stored = {}
    try:
        homes: dict[str, Path] = {}
        shards = [file]
        if file.name.endswith(_INDEX):
            names = json.loads(file.read_bytes())["weight_map"]
            homes = {key: file.parent / name for key, name in names.items()}
            shards = sorted(set(homes.values()))
        for file in shards:
            stamp = file_stamp(file)
            with safe_open(file, "pt") as opened:
                for key in opened.keys():  # noqa: SIM118
                    if homes.get(key, file) == file:  # another shard may hold a stale copy
                        stored[key] = Stored(FromFile(file, key, stamp), opened.get_tensor(key))
    except OSError as error:
        cause = f"{file} cannot be read: {error.strerror or error}."
        raise StepgraphError(cause, "check the path, and that all its shards are there") from None
    except (
        SafetensorError,
        AttributeError,
        LookupError,
        RecursionError,
        TypeError,
        ValueError,
    ) as error:
        cause = f"{file} is damaged, or is neither safetensors nor their index ({error!r})."
        raise StepgraphError(cause, _FORMS) from None
    return stored


def _entry_point(path: Path) -> Path:
    """The one file of weights, or the index of its shards. The order is transformers' own."""
    if not path.is_dir():
        return path
    for name in ("model.safetensors", f"model.safetensors{_INDEX}"):
        if (path / name).exists():
            return path / name
    found = sorted(path.glob(f"*.safetensors{_INDEX}")) or sorted(path.glob("*.safetensors"))
    if (path / "manifest.json").exists():
        cause = f"{path} holds a checkpoint, and no model.safetensors."
        raise StepgraphError(cause, "load it into an executor, with exe.load")
    if len(found) > 1:
        cause = f"{path} holds several sets of weights: {listing(file.name for file in found)}."
        raise StepgraphError(cause, "name one of these files")
    if not found:
        raise StepgraphError(f"{path} holds no .safetensors file.", _FORMS)
    return found[0]
