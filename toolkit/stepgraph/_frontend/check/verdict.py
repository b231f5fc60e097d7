"""Calls the model and the program a few times, and refuses if they part."""

from __future__ import annotations

import enum
import functools
import gc
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress

import torch
from torch import Tensor

from stepgraph._compat.interception import TorchPatches
from stepgraph._frontend.tracer.python.source import line_of, refusal
from stepgraph._ir.errors import StepgraphError
from stepgraph._ir.evaluation import plain_torch
from stepgraph._ir.nodes import info
from stepgraph._ir.sizes import Size
from stepgraph._mixtures.regions import draws_of_experts

from ..tracer import layers
from ..tracer.conversion import Converted
from ..tracer.generators import generator_states, set_generator_states
from ..tracer.tracing import Tracer
from .attention import checked_attention
from .same_choices import SameChoices, same_kernels
from .sides import BOUNDARY, GRADIENT, OUTPUT, STATE, Key, Results, Sides
from .sizes import Sizes, calls, resized, spelled
from .sketches import Sketch
from .tolerance import TRIALS, Differences, Rounding


class ModelDiffers(StepgraphError):
    """The model, run for real, computes something else than its program."""


class _OutOfMemory(StepgraphError):
    pass


class _Look(enum.Enum):
    """Each costs more than the one before, and is taken only if that finds a difference."""

    BITS = enum.auto()
    RESULTS = enum.auto()  # with the same draws and ties, and measured rounding errors
    MODULES = enum.auto()  # at what each is given and returns too, to name the first that differs


class _LookCloser(Exception):
    pass


class _CannotRun(Exception):
    """One side has raised an error, which is the cause of this one."""


class Check:
    def __init__(
        self,
        tracer: Tracer,
        converted: Converted,
        device: torch.device,
        feed_devices: Mapping[str, torch.device],
    ) -> None:
        self._tracer, self._converted, self._body = tracer, converted, converted.body
        self._device, self._feed_devices = device, feed_devices
        self._sides, self._rounding = Sides(tracer, converted, device), Rounding(self._body, device)
        self._has_gradients = False

    def run(self, example: Sizes, kept: Sequence[Size]) -> str:
        """Returns a sentence on what was checked. `kept` are the sizes in the model's caches."""
        plan = calls(self._body, example, kept)
        with plain_torch(self._device), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the trace has shown the model's own
            try:
                done = self._compare(plan)
            except _CannotRun as failure:
                self._sides.differentiates = False  # it may be meant for inference alone
                try:
                    done = self._compare(plan)
                except _CannotRun:
                    raise _failed(failure) from failure.__cause__
        what = "outputs, gradients and buffers" if self._has_gradients else "outputs and buffers"
        where = "; ".join(map(spelled, done))
        return f"export checked {what} against the model in {len(done)} calls on " + (
            f"{self._device.type} ({where})" if example else self._device.type
        )

    def _compare(self, plan: list[list[Sizes]]) -> list[Sizes]:
        def compare() -> list[Sizes]:
            for look in (_Look.BITS, _Look.RESULTS):
                with suppress(_LookCloser):
                    return self._all_calls(plan, look)
            return self._all_calls(plan, _Look.MODULES)

        with suppress(_OutOfMemory):
            return compare()
        gc.collect()  # the failed call's frames hold its tensors
        # The model's own step may be larger than the program's, which is in half precision.
        with torch.autograd.graph.save_on_cpu():
            return compare()

    def _all_calls(self, plan: list[list[Sizes]], look: _Look) -> list[Sizes]:
        done: list[Sizes] = []
        with self._borrowing_model(look is not _Look.BITS):
            for candidates in plan:
                for sizes in candidates:
                    try:
                        self._call(sizes, done, look)
                    except _CannotRun:
                        # Feeds that we made up may be invalid; the example must not be.
                        if sizes is candidates[-1] and (not done or sizes in done):
                            raise
                    else:
                        done.append(sizes)
                        break
        return done

    @contextmanager
    def _borrowing_model(self, closely: bool) -> Iterator[None]:
        with TorchPatches() as patches:
            patches.callback(self._sides.restore_tensors)
            same_kernels(patches)
            stand_ins = patches.attention(functools.partial(checked_attention, draws=not closely))
            layers.replace(patches, self._tracer.model, None)
            with self._tracer.undoing(stand_ins):
                yield

    def _call(self, sizes: Sizes, earlier: Sequence[Sizes], look: _Look) -> None:
        closely, boundaries = look is not _Look.BITS, look is _Look.MODULES
        sides, rounding, feeds = self._sides, self._rounding, resized(self._body, sizes)
        near, has_experts = max(0.01, 32 * rounding.negligible), draws_of_experts(self._body)
        same_choices = SameChoices(self._device, near, by_columns=bool(has_experts))
        for generator in generator_states() if closely else ():
            generator.manual_seed(0x5EED + len(earlier))
        state, drawn = sides.written_state(), generator_states()
        program = functools.partial(sides.program, feeds, sizes, state, boundaries=boundaries)

        @contextmanager
        def running(side: str) -> Iterator[None]:
            set_generator_states(drawn)
            gc.collect(0)  # export holds the collector back, and cycles may hold a run's tensors
            try:
                with same_choices if closely else nullcontext():
                    yield
            except torch.OutOfMemoryError as error:
                raise _OutOfMemory(
                    f"Checking the program against the model ran out of memory on {self._device}"
                    f"{f', at {spelled(sizes)}' if sizes else ''}.",
                    "export with a smaller example and dynamic sizes, or pass check=False",
                ) from error
            except Exception as error:
                raise _CannotRun(side, len(earlier)) from error
            same_choices.leads = False

        # The program goes first, since it checks its indices before a kernel can trip on them.
        try:
            with running("program"):
                ours = program((lambda _, x: x) if closely else None)
        except _CannotRun:
            if self._device.type == "cpu" and not earlier:  # the model's own error names its line
                with running("model"):
                    sides.model(self._placed(feeds), boundaries=False)
            raise
        with running("model"):
            theirs = sides.model(self._placed(feeds), boundaries=boundaries)
        differences = self._differences(theirs, ours)
        for _ in range(TRIALS if closely else 0):
            if differences.keys(_is_result):
                with running("program"):
                    noisy = program(rounding.perturb)
                differences.allow_for(noisy.sketches)
        if differences.keys(_is_result):
            raise self._refusal(differences, [*earlier, sizes]) if boundaries else _LookCloser()

    def _placed(self, feeds: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: x.to(self._feed_devices[name], copy=True) for name, x in feeds.items()}

    def _differences(self, theirs: Results, ours: Results) -> Differences:
        is_finite = all(
            x.is_finite()
            for (kind, _), x in theirs.sketches.items()
            if kind == OUTPUT and not x.shape
        )
        with_gradients = theirs.has_gradients and ours.has_gradients and is_finite
        model, program = {}, {}
        for key in theirs.sketches | ours.sketches:
            a, b = theirs.sketches.get(key), ours.sketches.get(key)
            if key[0] == GRADIENT and with_gradients:
                self._has_gradients = True
                a, b = a or (b and b.zeros()), b or (a and a.zeros())
            elif key[0] == STATE:
                a, b = a or self._sides.unwritten(key[1]), b or self._sides.unwritten(key[1])
            elif key[0] == OUTPUT:
                a, b = a or _NOTHING, b or _NOTHING
            elif key[0] == GRADIENT or not (a and b and a.fits(b)):
                continue
            # An overflow in a half-precision backward spreads as each kernel has it.
            if a and b and (key[0] != GRADIENT or a.dtype != torch.float16 or a.is_finite()):
                model[key], program[key] = a, b
        return Differences(model, program, self._rounding.negligible)

    def _refusal(self, differences: Differences, made: Sequence[Sizes]) -> ModelDiffers:
        results = sorted(differences.keys(_is_result), key=lambda key: _ORDER.index(key[0]))
        (kind, name), line = results[0], ""
        subject = {OUTPUT: "the output", STATE: "the new value of", GRADIENT: "the gradient of"}
        found = _how(differences.model[kind, name], differences.program[kind, name])
        boundaries = differences.keys(lambda key: key[0] == BOUNDARY)
        if boundaries:
            path, side, _ = boundary = boundaries[0][1]
            sites = [s for s, at in self._converted.boundaries.items() if boundary in at]
            about = next(info(n) for n in self._body.graph.nodes if info(n).site in sites)
            line = about.source
            where = self._module(path)
            if side == "given":
                events = [key[1] for key in differences.model if key[0] == BOUNDARY]
                where = (
                    f"{self._caller(events, boundary)}, in what it passes to {path or 'the model'}"
                )
        elif kind == OUTPUT:
            where = "fn" if self._tracer.fn else self._module("")
            output = self._body.model_outputs().get(name)
            line = info(output).source if output else ""
        else:  # the backward came to this gradient first
            where = self._module(name.rpartition(".")[0]) if name[0] != "@" else "a constant"
        sizes = f" ({'; then '.join(map(spelled, made))})" if made[0] else ""
        error = refusal(
            f"computes something else when it really runs than while it is traced: in call "
            f"{len(made)}{sizes}, {subject[kind]} {name!r} {found}. The first difference is in "
            f"{where}",
            "make the model do the same on every call, whether or not it is traced",
            line,
        )
        return ModelDiffers(error.cause, error.fix)

    def _caller(self, events: Sequence[tuple[str, str, int]], call: tuple[str, str, int]) -> str:
        """The innermost module around `call` that returns after it."""
        later = (path for path, side, _ in events[events.index(call) :] if side == "returned")
        around = (p for p in later if p != call[0] and (not p or call[0].startswith(f"{p}.")))
        return next(map(self._module, around), "fn" if self._tracer.fn else self._module(""))

    def _module(self, path: str) -> str:
        return f"{path or 'the model'} ({type(self._tracer.model.get_submodule(path)).__name__})"


_ORDER = (OUTPUT, STATE, GRADIENT)
_NOTHING = Sketch(torch.bool, (0,), torch.zeros(0, device="cpu"))


def _is_result(key: Key) -> bool:
    return key[0] != BOUNDARY


def _how(theirs: Sketch, ours: Sketch) -> str:
    if _NOTHING is theirs or _NOTHING is ours:
        return "is missing from one of them"
    if not theirs.fits(ours):
        return f"is {theirs.dtype} {list(theirs.shape)}, not {ours.dtype} {list(ours.shape)}"
    if (distance := theirs.distance(ours)) == math.inf:
        return "has inf or NaN in other places"
    return f"differs by {100 * distance / (theirs.norm() or ours.norm()):.3g}%"


def _failed(failure: _CannotRun) -> StepgraphError:
    (side, calls_made), error = failure.args, failure.__cause__
    assert error is not None
    if isinstance(error, StepgraphError):
        return error
    reason = (str(error).strip().splitlines() or [""])[0].rstrip(".")
    when = f"in call {calls_made + 1} " if calls_made else ""
    who = "it" if side == "model" else "its program"
    return refusal(
        f"cannot be checked: {when}on the example, {who} fails with {type(error).__name__}: "
        f"{reason}",
        "export with a real batch, on which the model runs where it lies, or pass check=False",
        line_of(error) if who == "it" else "",
    )
