"""A truth value that the model reads from data: the example decides it, and every run checks it.

That serves an assertion as it serves a branch. The program holds only the side that was taken.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from stepgraph._compat.recording import example_of
from stepgraph._ir.context import Context
from stepgraph._ir.evaluation import call_op
from stepgraph._ir.op import is_random
from stepgraph._ir.ordering import ancestors
from stepgraph._ir.state.variables import Kind
from stepgraph._ir.symbolic import SYMBOLIC

from .fakes import CPU, map_tensors
from .generators import keeping_generators
from .python.questions import CheckKey, Question
from .python.source import current_line, current_place, refusal
from .recording import facts, result_of

if TYPE_CHECKING:
    from .recorder import Recorder

aten = torch.ops.aten
TENSORS_FIX = "stay with tensors of fixed sizes: torch.cond to branch, a mask to select"


def truth_asked(op: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """The flag that the op reads into Python, if it reads one. Call this under the recorder."""
    if op in (aten.item.default, aten._local_scalar_dense.default, aten.is_nonzero.default):
        is_flag = args[0].dtype == torch.bool
        return args[0] if is_flag else args[0] != 0 if op is aten.is_nonzero.default else None
    if op is aten.equal.default and args[0].shape == args[1].shape:
        return (args[0] == args[1]).all()
    return torch.isclose(*args, **kwargs).all() if op is aten.allclose.default else None


@dataclass(frozen=True)
class Drawn:
    """A question whose answer comes from no feed, but from a draw or from state that changes."""

    flag: Node
    answer: bool  # the likelier one
    start: int  # the number of ops that the call has recorded so far
    line: str


def require(recorder: Recorder, flag: Tensor, message: str = "") -> None:
    place = current_place()
    said = f"An assertion at {place} fails{f': {message}' if message else '.'}"
    recorder.checks[recorder.next_check(place)] = recorder.read(flag), said


def decide(recorder: Recorder, flag: Tensor) -> bool:
    answers, node, place = recorder.answers, recorder.read(flag), current_place()
    key, sources = recorder.next_check(place), ancestors([node])
    inputs = [n for n in sources if n.op == "placeholder"]
    if all(n in recorder.inputs for n in inputs):  # so it changes with a draw, or with the state
        if any(n.op != "placeholder" and is_random(n) for n in sources):
            return _draw(recorder, flag, key)
        state = [
            h for h in map(recorder.inputs.__getitem__, inputs) if h.kind is not Kind.PARAMETER
        ]
        if state and not answers.is_first(Question.STATE):
            return _draw(recorder, flag, key)
        for held in state:
            recorder.asked_at.setdefault(held, current_line())
    if key not in answers.decided:
        answers.decided[key] = bool(on_example(recorder, node))
    answer = answers.decided[key]
    if key not in answers.waived:
        with recorder:
            holds = flag if answer else ~flag
        message = (
            f"The model asks a question of its data at {place}. The example's answer was {answer}, "
            "and the program holds only that case. With torch.cond it would hold both."
        )
        recorder.checks[key] = recorder.read(holds), message
    return answer


def _draw(recorder: Recorder, flag: Tensor, key: CheckKey) -> bool:
    with recorder:
        node = recorder.read(flag.reshape(()))
    start = len(recorder.recording.nodes) - recorder.first
    drawn = Drawn(node, bool(on_example(recorder, node, draws=False)), start, current_line())
    return recorder.draws.setdefault(key, drawn).answer != (key in recorder.flipped)


def without_value(recorder: Recorder, target: Node) -> str | None:
    """A tensor on the meta device that it is computed from."""
    held = (recorder.inputs[n] for n in ancestors([target]) if n in recorder.inputs)
    return min((each.name for each in held if each.tensor.is_meta), default=None)


def on_example(recorder: Recorder, target: Node, *, draws: bool = True) -> Tensor:
    """Its value, with the real weights and on their device. Without `draws`, each gives a half."""
    if name := without_value(recorder, target):
        raise refusal(
            f"branches on data that comes from {name}, which is on the meta device, so the "
            "example cannot tell which side to hold",
            "write the branch with torch.cond or torch.where, or export the model with values",
        )
    nodes = sorted(ancestors([target]), key=lambda node: facts(node).position)
    last_use = {used: node for node in nodes for used in node.all_input_nodes}
    context, values = Context(recorder.answers.device), dict[Node, Any]()
    with recorder.fakes.for_real(), keeping_generators():
        for node in nodes:
            if node.op == "placeholder":
                values[node] = _input(recorder, node).detach().to(context.device)
                continue
            values[node] = _evaluated(node, values, context, example_of)
            if not draws and is_random(node):
                values[node] = map_tensors(lambda x: torch.full_like(x, 0.5), values[node])
            for used in node.all_input_nodes:
                if last_use[used] is node:
                    del values[used]
        found: Tensor = values[target].cpu()
    return found


def made_of_sizes(results: Iterable[Node], number: Callable[[Any], Any]) -> dict[Node, Tensor]:
    """The tensors that come from no input and no draw, such as a causal mask.

    `number` gives each dynamic size its value.
    """
    values: dict[Node, Any] = {}
    for node in sorted(ancestors(results), key=lambda node: facts(node).position):
        if node.op == "placeholder" or is_random(node):
            continue
        if all(used in values for used in node.all_input_nodes):
            values[node] = _evaluated(node, values, Context(CPU), number)
    return {node: x for node, x in values.items() if isinstance(x, Tensor)}


def _evaluated(
    node: Node, values: Mapping[Node, Any], context: Context, number: Callable[[Any], Any]
) -> Any:
    arguments = map_aggregate(
        (node.args, node.kwargs), lambda x: number(x) if isinstance(x, SYMBOLIC) else x
    )
    return call_op(node.target, *map_arg(arguments, values.__getitem__), context)


def _input(recorder: Recorder, node: Node) -> Tensor:
    if node in recorder.inputs:
        return recorder.inputs[node].tensor
    if (x := recorder.answers.example.get(str(node.target))) is None:
        raise refusal(f"reads a value into Python: it comes from {node.target!r}", TENSORS_FIX)
    for dim, size in enumerate(map(example_of, result_of(node).shape)):
        x = x if size == x.shape[dim] else x.index_select(dim, torch.arange(size) % x.shape[dim])
    return x
