"""What modules' `get_extra_state` returns. No run reads it, but `load_state_dict` wants it back."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Mapping
from typing import Any

import torch

from stepgraph._ir.errors import StepgraphError


def is_key(key: object) -> bool:
    return isinstance(key, str) and key.rpartition(".")[2] == "_extra_state"


def encoded(state: Mapping[str, Any]) -> dict[str, str]:
    """The entries that JSON can hold, tensors included. A file never holds a pickle."""
    texts = {}
    for key, value in state.items():
        with contextlib.suppress(TypeError, ValueError, RecursionError):
            texts[key] = json.dumps(_tagged(value))
    return texts


def decoded(texts: Mapping[str, str]) -> dict[str, Any]:
    try:
        return {key: json.loads(text, object_hook=_untagged) for key, text in texts.items()}
    except (AttributeError, KeyError, TypeError, ValueError, RuntimeError) as error:
        cause = f"The program's extra state is malformed ({error})."
        raise StepgraphError(cause, "export the program again") from None


def _tagged(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return {"tensor": [value.tolist(), str(value.dtype).removeprefix("torch.")]}
    if isinstance(value, dict):
        return {"dict": [[_tagged(key), _tagged(item)] for key, item in value.items()]}
    if isinstance(value, tuple):
        return {"tuple": list(map(_tagged, value))}
    return list(map(_tagged, value)) if isinstance(value, list) else value


def _untagged(tagged: dict[str, Any]) -> Any:
    ((kind, parts),) = tagged.items()
    if kind == "tensor":
        return torch.tensor(parts[0], dtype=vars(torch)[parts[1]], device="cpu")
    return {"dict": dict, "tuple": tuple}[kind](parts)
