"""Calls the model on fakes, and leaves it, and everything around it, as it was."""

from __future__ import annotations

import dataclasses
import inspect
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node

from stepgraph._compat.fakes import quiet_failures
from stepgraph._compat.interception import TorchPatches
from stepgraph._compat.patches import ABSENT
from stepgraph._compat.recording import fewer_questions, without_modes
from stepgraph._ir.errors import StepgraphError, a_kind, listing
from stepgraph._ir.op import is_random
from stepgraph._ir.ordering import ancestors, reachable
from stepgraph._ir.state.host_random import random_state, set_random_state
from stepgraph._ir.state.variables import Kind
from stepgraph._mixtures.loops import Coordinate, PutBack

from . import layers, unchecked_writes
from .branches import Drawn
from .fakes import Fakes, is_number, same_shape, symbolic_sizes_in
from .fingerprints import Fingerprints
from .generators import generator_states, keeping_generators, set_generator_states
from .interception import SEED_FIX, SETS_SEED, intercepting
from .python import clocks
from .python.effects import Surroundings
from .python.places import DRAW_FIX
from .python.questions import Answers, CheckKey
from .python.source import line_of, line_that_causes, refusal
from .random_branches import joined
from .recorder import Crossing, Recorder
from .recording import facts, gradient_targets, has_gradients
from .state import Held, held_by


@dataclass
class Trace:
    """One call of the model."""

    feeds: dict[str, Node] = field(default_factory=dict)
    state: dict[Node, Held] = field(default_factory=dict)
    outputs: dict[str, Node] = field(default_factory=dict)
    writes: dict[Held, Node] = field(default_factory=dict)
    checks: dict[CheckKey, tuple[Node, str]] = field(default_factory=dict)
    bounds: dict[Any, Any] = field(default_factory=dict)  # of the sizes that depend on data
    boundaries: list[Crossing] = field(default_factory=list)
    named_devices: set[torch.device] = field(default_factory=set)
    nodes: list[Node] = field(default_factory=list)
    draws: dict[CheckKey, Drawn] = field(default_factory=dict)
    joins: set[Node] = field(default_factory=set)  # of the sides of the branches on those
    coordinates: dict[Node, Coordinate] = field(default_factory=dict)  # of selections
    counts: dict[Node, Node] = field(default_factory=dict)  # of selections, by their positions
    puts: list[PutBack] = field(default_factory=list)
    skips: dict[str, int] = field(default_factory=dict)  # see idle_experts.py
    # These come from calling the model twice.
    digest: dict[object, str] = field(default_factory=dict)  # equal if they compute the same
    kept_sizes: dict[str, list[Any]] = field(default_factory=dict)  # in what the first call left
    likeliest: Trace | None = None  # where it has both sides of random branches, the call with one

    def results(self) -> dict[object, Node]:
        checks = {key: flag for key, (flag, _) in self.checks.items()}
        return {**self.outputs, **self.writes, **checks}  # type: ignore[dict-item]

    def differentiated(self) -> set[Node]:
        """The nodes that the gradient of some output reaches."""
        return reachable((n for n in self.outputs.values() if facts(n).flows), gradient_targets)


class ModelFailed(StepgraphError):
    """The model raised an error of its own; at other sizes it may not."""


class Tracer:
    def __init__(self, model: nn.Module, fn: Callable[..., Any] | None) -> None:
        self.model, self.fn = model, fn
        self.state = held_by(model)
        self.around = Surroundings(model, fn)

    def run(self, inputs: Mapping[str, Tensor], gradients: bool = True) -> Any:
        with torch.set_grad_enabled(gradients):
            return self.fn(self.model, **inputs) if self.fn else self.model(**inputs)

    def trace(
        self, fakes: Fakes, feeds: Mapping[str, Tensor], answers: Answers, *, twice: bool = False
    ) -> Trace:
        """`twice` calls the model again, to check that every call does what the first did."""
        recorder = Recorder(fakes, self.state, answers)

        def call(follow: bool = False) -> Trace:
            with intercepting(recorder, self.model, self.around, follow=follow):
                return self._call(recorder, feeds)

        with _quiet(), TorchPatches() as patches:
            registered = (held for held in self.state if held.kind is not Kind.CONSTANT)
            stand_ins = {id(held.tensor): recorder.hold(held).tensor for held in registered}
            stand_ins |= patches.am_i_compiled(answers.is_compiling)
            stand_ins |= patches.am_i_fake(answers.is_fake)
            layers.replace(patches, self.model, recorder)
            with self.undoing(stand_ins | clocks.stand_ins()):
                first = _without_draws(call)
                if writes := recorder.memory.unchecked_writes:
                    differentiated = first.differentiated()
                    for write in writes:
                        unchecked_writes.check(write, differentiated, fakes)
                return self._repeated(first, call, recorder) if twice else first

    @contextmanager
    def undoing(self, stand_ins: Mapping[int, Any]) -> Iterator[None]:
        """Afterwards the Python objects around the model, and all generators, are as they were."""
        drawn = random_state()
        try:
            with keeping_generators(), self.around.borrowed(stand_ins):
                yield
        finally:
            set_random_state(drawn)

    def _call(self, recorder: Recorder, feeds: Mapping[str, Tensor]) -> Trace:
        recorder.start_call()
        trace, inputs = Trace(checks=recorder.checks, bounds=recorder.fakes.bounds), {}
        trace.boundaries, trace.named_devices = recorder.boundaries, recorder.named_devices
        with recorder.working():
            for name, like in feeds.items():
                node = recorder.recording.input(name, like, flows=has_gradients(like.dtype))
                trace.feeds[name], inputs[name] = node, recorder.fresh(facts(node).result, node)
        try:
            result = self.run(inputs)
        except Exception as error:
            if recorder.refused or isinstance(error, StepgraphError):
                raise recorder.refused or error from None
            if isinstance(error, TypeError):
                self._check_feed_names(inputs)
            reason = (str(error).strip().splitlines() or [""])[0]
            if recorder.selections.is_named_in(reason):
                what = "needs two sizes to be equal, and export cannot tell if they are: one"
                raise recorder.selections.refusal(what, line_of(error)) from error
            failure = refusal(
                f"fails while it is traced, with {type(error).__name__}: {reason.rstrip('.')}",
                "check that it runs on the example, and computes with torch's ops alone",
                line_of(error),
            )
            raise ModelFailed(failure.cause, failure.fix) from error
        if recorder.refused:
            raise recorder.refused
        with recorder.working():
            recorder.selections.finish()
            for name, tensor in named_outputs(result).items():
                if recorder.selections.involves(tensor):
                    raise recorder.selections.refusal(f"returns {name!r}, whose size", "")
                trace.outputs[name] = recorder.recording.outside_no_grad(recorder.read(tensor))
            trace.writes = self._writes(recorder)
        if (errors := recorder.no_gradient) and (found := errors.keys() & trace.differentiated()):
            raise errors[min(found, key=lambda node: facts(node).position)]
        trace.state, trace.draws = dict(recorder.inputs), recorder.draws
        trace.nodes = recorder.recording.nodes[recorder.first :]
        selections = recorder.selections
        trace.coordinates, trace.puts = selections.coordinates, selections.puts
        trace.counts, trace.skips = selections.counts, selections.idle.asked
        return trace

    def _check_feed_names(self, inputs: Mapping[str, Tensor]) -> None:
        what, first = ("fn", [self.model]) if self.fn else ("The model's forward", [])
        signature = inspect.signature(self.fn or self.model.forward)
        try:
            signature.bind(*first, **inputs)
        except TypeError:
            raise StepgraphError(
                f"{what} takes ({', '.join(signature.parameters)}), but is called with "
                f"({', '.join(['the model'] * len(first) + [f'{name}=' for name in inputs])}).",
                "name the feeds after its arguments, or pass fn=lambda model, x: model(x)",
            ) from None

    def _writes(self, recorder: Recorder) -> dict[Held, Node]:
        """State that was written in place or assigned. The next call starts from new inputs."""
        writes = {}
        for held, value in list(recorder.state.items()):
            original = held.tensor if held.kind is Kind.CONSTANT else value.tensor
            current = [table.get(key) for table, key in held.places]
            if any(tensor is not original for tensor in current):
                writes[held] = recorder.read(_assigned(held, current, recorder.assigned_at))
                for table, key in held.places:
                    table[key] = original
            elif value.writes:
                writes[held] = value.node
            if held in writes and held in recorder.asked_at:
                raise refusal(
                    f"reads {held.name} into Python and also changes it, and a static program "
                    "would keep what it was during export",
                    "stay with tensors: torch.cond or torch.where to branch",
                    recorder.asked_at[held],
                )
            if held.kind is Kind.PARAMETER and value.tensor.requires_grad != held.trainable:
                raise refusal(
                    f"changes whether {held.name} requires a gradient",
                    "set requires_grad before export, or pass freeze= to Backward",
                )
            if held in writes or held.trainable:
                recorder.hold(held)
        return writes

    def _repeated(self, first: Trace, call: Callable[..., Trace], recorder: Recorder) -> Trace:
        """A cache that the first call fills is harmless; a counter or a carried tensor is not."""
        start = recorder.recording.mark()
        self.around.enter_new_objects()
        between = self.around.snapshot()
        left = [(p.label(key), between[p].get(key, ABSENT)) for p, key in self.around.changes()]
        first.kept_sizes = {name: sizes for name, x in left if (sizes := symbolic_sizes_in(x))}

        def again(flipped: Collection[CheckKey] = ()) -> Trace:
            recorder.flipped = flipped
            trace = _without_draws(call)
            if change := next(self.around.changes(between), None):
                place, key = change
                entries = place.read()
                raise refusal(
                    f"changes {place.label(key)} on {'some calls' if flipped else 'every call'}, "
                    "and a program runs no Python",
                    place.access.fix,
                    line_that_causes(lambda: bool(place.changed_keys(entries)), call),
                )
            return trace

        second = again()
        names = listing(dict.fromkeys(name for name, _ in left))
        for node in ancestors(second.results().values()):
            if facts(node).position < start and node.op != "placeholder" and is_random(node):
                raise refusal(
                    f"keeps random numbers that its first call draws{f', in {names}' * bool(left)}"
                    ", and a program would draw them anew on every run",
                    "call the model once before export, or draw them into a buffer in __init__",
                    facts(node).info.source,
                )
        changing = {held for held in first.state.values() if held.trainable or held in first.writes}
        stale = {node for node, held in first.state.items() if held in changing}
        # The inputs that `_writes` made for the second call are also listed in the first.
        stale = set(first.feeds.values()) | (stale - _latest(first.state))
        fingerprints = Fingerprints(first)
        first.digest = fingerprints.summary()
        difference = fingerprints.difference(Fingerprints(second, stale=stale))
        if difference is not None:
            cause = f", after the first changed {names}" if left else ""
            raise refusal(
                f"computes something else on its second call{cause}; a program runs no Python",
                "keep what one call leaves for the next in a buffer of a fixed shape, or call "
                "the model once before export if it only sets itself up",
                facts(difference).info.source or None,
            )
        if not second.draws:
            return first
        second = joined(recorder, second, again)
        second.digest = Fingerprints(second).summary()
        return dataclasses.replace(second, kept_sizes=first.kept_sizes, likeliest=first)


def _without_draws(call: Callable[..., Trace]) -> Trace:
    """Ops on fakes draw nothing, so no generator may have moved after the call."""
    drawn = random_state()
    torch.rand((), device="cpu")  # or the model's seed might give the state that a generator has
    for generator in torch.cuda.default_generators:
        generator.set_offset(generator.get_offset() + 4)
    states = generator_states()

    def is_reseeded() -> bool:
        with without_modes():
            return not all(torch.equal(g.get_state(), state) for g, state in states.items())

    trace = call(follow=True)
    if is_reseeded():
        set_generator_states(states)
        raise refusal(SETS_SEED, SEED_FIX, line_that_causes(is_reseeded, call))
    if random_state() != drawn:
        set_random_state(drawn)
        raise refusal(
            "draws from Python's or NumPy's random generator, and a program would repeat "
            "that one draw for ever",
            DRAW_FIX,
            line_that_causes(lambda: random_state() != drawn, call),
        )
    return trace


def _latest(state: Mapping[Node, Held]) -> set[Node]:
    return set({held: node for node, held in state.items()}.values())


def _assigned(held: Held, current: Sequence[Tensor | None], lines: Mapping[str, str]) -> Tensor:
    """The tensor that the model has put in the place of `held`."""
    new, old = current[0], held.tensor
    line = next((lines[name] for name in held.names if name in lines), None)
    if held.kind is Kind.PARAMETER:
        fix = "write into it, under torch.no_grad()"
        raise refusal(f"replaces its parameter {held.name}", fix, line)
    if any(tensor is not new for tensor in current):
        raise refusal(f"unties {listing(held.names)} by assigning to one", "use copy_", line)
    if isinstance(new, Tensor) and new.dtype == old.dtype and same_shape(new.shape, old.shape):
        return new
    found = f"{new.dtype} {list(new.shape)}" if isinstance(new, Tensor) else repr(new)
    raise refusal(
        f"assigns {found} to {held.name}, which is {old.dtype} {list(old.shape)}",
        "state keeps its dtype and shape: give it those from the start",
        line,
    )


def named_outputs(result: Any) -> dict[str, Tensor]:
    if isinstance(result, Tensor):
        return {"output" if result.dim() else "loss": result}
    if isinstance(result, tuple) and hasattr(result, "_asdict"):
        result = result._asdict()
    entries = result.items() if isinstance(result, Mapping) else ()
    outputs = {name: value for name, value in entries if isinstance(value, Tensor)}
    outputs = {name: x for name, x in outputs.items() if not is_number(x)}
    if not outputs:
        raise StepgraphError(
            f"The model returns {a_kind(result)}, which is neither a tensor nor a "
            "mapping with tensors in it.",
            'pass fn=, a function that calls the model and returns {"loss": ..., "logits": ...}',
        )
    for name in outputs:
        if not isinstance(name, str) or not name or "@" in name:
            cause = f"An output cannot be named {name!r}."
            raise StepgraphError(cause, "use a string without '@', which marks stepgraph's names")
    return outputs


@contextmanager
def _quiet() -> Iterator[None]:
    """Shut out torch's own warnings, and its needless questions about sizes."""
    with warnings.catch_warnings(), quiet_failures(), fewer_questions():
        warnings.filterwarnings("ignore", module=r"(torch|stepgraph)(\.|$)")
        yield
