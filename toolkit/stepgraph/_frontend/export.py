"""`sg.export`: a PyTorch model as a program."""

from __future__ import annotations

import dataclasses
import functools
import threading
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from stepgraph._compat.hooks import has_gradient_hooks
from stepgraph._compat.transformers.loading import recomputed_buffers
from stepgraph._ir.errors import StepgraphError, a_kind, listing, suggest
from stepgraph._ir.evaluation import plain_torch
from stepgraph._ir.progress import progress
from stepgraph._ir.sizes import Size, evaluate
from stepgraph._ir.state.extra_state import encoded
from stepgraph._ir.state.variables import Kind
from stepgraph._rewrite.passes import collecting_once
from stepgraph._rewrite.program import Program

from .check.verdict import Check, ModelDiffers
from .guards import Guards
from .origin import ModelOrigin, Retraced
from .tracer import other_answers
from .tracer.branches import made_of_sizes
from .tracer.conversion import Converted, convert
from .tracer.dimensions import Axis, Dimensions, attempts, is_dimension_name
from .tracer.fakes import CPU
from .tracer.fingerprints import Fingerprints, identity
from .tracer.python.questions import Answers, Question
from .tracer.python.source import LeavesTorch
from .tracer.small_sizes import conditions_down_to_one, satisfied, trace_at
from .tracer.state import check_dense, extra_state, taking_snapshots
from .tracer.tracing import ModelFailed, Trace, Tracer

_WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)
_ONE_AT_A_TIME = threading.RLock()  # tracing patches torch
_FOR_ANY_REFUSAL = [question for question in Question if "COMPILING" not in question.name]
_UNCHECKED = "export did not check this program against the model"


def export(
    model: nn.Module,
    inputs: Mapping[str, Any],
    *,
    fn: Callable[..., Any] | None = None,
    dynamic: Mapping[str, Sequence[str | None]] | None = None,
    check: bool = True,
) -> Program:
    """Trace one call of a PyTorch model into a program.

    The program computes what eager PyTorch computes, gradients and buffer updates included, or this
    raises a StepgraphError that names the line. The model is left as it was.

    Args:
        model: A module on any device. Its weights, `requires_grad` flags and mode are copied. On
            the meta device it gives a program without values, which cannot be checked.
        inputs: An example tensor or array for each feed. Pass other arguments inside `fn`.
        fn: Called as `fn(model, **inputs)`; by default the model itself is. The tensors of a
            returned mapping are the outputs, and its other entries are dropped. A lone tensor is
            called `loss` if it is a scalar, and `output` if not.
        dynamic: For each feed, names for its first dimensions, whose sizes may then vary; `None`
            leaves one unnamed. Dimension 0 is dynamic anyway, wherever the model allows.
        check: Also run the model and the program for real, where the model lies, and refuse the
            program if they differ.

    Example:
        >>> print(sg.export(model, batch, fn=loss_fn).feeds["x"])
        f32[batch,8]
    """
    converted, guards, recipe = exported(model, inputs, fn, dynamic, check, follow=False)
    origin = ModelOrigin(model, guards, recipe.digest, recipe.retrace)
    program = Program(converted.body, model=origin)
    unsaved = [name for name, x in converted.body.missing().items() if not x.in_state_dict]
    with plain_torch(CPU):
        computed = recomputed_buffers(model, unsaved)
    return program.with_state(computed) if computed else program


@dataclasses.dataclass(frozen=True)
class _Recipe:
    """How the model was traced, and what came of it. It holds neither model nor weights."""

    fn: Callable[..., Any] | None
    example: dict[str, Tensor]
    named: dict[Axis, str]
    free: list[Axis]
    answers: Answers
    digest: object = None

    def trace(self, tracer: Tracer) -> tuple[Trace, Dimensions, tuple[object, ...]]:
        dimensions = Dimensions(self.example, self.named, self.free)
        trace = tracer.trace(
            dimensions.fakes, dimensions.symbolic_feeds(), self.answers, twice=True
        )
        dimensions.resolve()
        return trace, dimensions, (trace.digest, dimensions.feed_types(), dimensions.conditions)

    def retrace(self, model: nn.Module, ignored: Collection[str]) -> Retraced | None:
        with _tracing():
            try:
                trace, dimensions, digest = self.trace(tracer := Tracer(model, self.fn))
            except StepgraphError:
                return None
            guards = _guards(tracer, trace, False, ignored)

        for held in trace.state.values():  # the trace may outlive the model
            held.digest, held.tensor, held.places = identity(held), torch.empty(0), []

        def folded(sizes: Mapping[str, int]) -> object:
            def number(size: Any) -> Any:
                return evaluate(dimensions.frozen(size), {**dimensions.dims, **sizes})

            with _tracing():
                values = made_of_sizes(trace.results().values(), number)
                return Fingerprints(trace, values=values).summary(), digest[1:]

        return Retraced(guards, digest, folded)


@contextmanager
def _tracing() -> Iterator[None]:
    with _ONE_AT_A_TIME, plain_torch(CPU), torch.compiler.set_stance("force_eager"):
        yield


def _guards(tracer: Tracer, trace: Trace, follow: bool, ignored: Collection[str] = ()) -> Guards:
    read = (held for held in trace.state.values() if held.kind is Kind.CONSTANT)
    constants = [held for held in read if held not in trace.writes]
    return Guards(tracer, constants, trace.writes, follow=follow, ignored=ignored)


@collecting_once()
def exported(
    model: nn.Module,
    inputs: Mapping[str, Any],
    fn: Callable[..., Any] | None,
    dynamic: object,
    check: object,
    *,
    follow: bool,
    tracer_type: Callable[..., Tracer] = Tracer,
) -> tuple[Converted, Guards, _Recipe]:
    """Tries the answers to the model's questions until one set gives a program that is right."""
    if not isinstance(check, bool):
        raise StepgraphError(f"check is {a_kind(check)}.", "pass True or False")
    with progress("exporting") as update, _tracing(), ExitStack() as background:
        _check_model(model, fn)
        example = _example(inputs)
        named, tracer = _named_axes(example, dynamic), tracer_type(model, fn)
        background.enter_context(taking_snapshots(tracer.state))
        device, feed_devices = _devices(tracer, inputs)
        answers: Answers | None = Answers(device, example)
        errors: list[StepgraphError] = []
        while answers:
            try:
                update(description="exporting: tracing the model")
                recipe, trace, dimensions, conditions = _trace(tracer, example, named, answers)
                converted = convert(trace, tracer.state, dimensions)
                body = converted.body
                body.example, body.conditions, body.checked = example, conditions, _UNCHECKED
                if body.missing():
                    body.checked += ", which was on the meta device"
                elif check and _has_its_devices(trace):
                    again = functools.partial(trace_at, dimensions.dims, tracer, dimensions)
                    if other_answers.prefers_eager(trace, answers, again):
                        answers = answers.changing(Question.LIBRARY_COMPILING) or answers
                        continue
                    update(description="exporting: checking the program against the model")
                    with _explained(answers, trace):
                        checker = Check(tracer, converted, device, feed_devices)
                        body.checked = checker.run(*_sizes_to_check(trace, dimensions))
            except ModelDiffers as error:
                errors.append(error)
                answers = answers.changing(Question.LIBRARY_COMPILING)
            except StepgraphError as error:
                errors.append(error)
                # Eager code that reads data or keeps state may matter on other batches than the
                # example, so the check could not vouch for leaving it out.
                portable = [Question.COMPILING] if isinstance(error, LeavesTorch) else []
                if (
                    isinstance(error, LeavesTorch) and error.__cause__
                ):  # the model itself has raised
                    portable.append(Question.LIBRARY_COMPILING)
                answers = answers.changing(*_FOR_ANY_REFUSAL, *portable)
            else:
                body.extra_state = encoded(extra_state(model))
                return converted, _guards(tracer, trace, follow), recipe
    raise next((error for error in errors if isinstance(error, ModelDiffers)), errors[-1])


def _trace(
    tracer: Tracer, example: dict[str, Tensor], named: dict[Axis, str], answers: Answers
) -> tuple[_Recipe, Trace, Dimensions, tuple[Size, ...]]:
    """Trace with as many dynamic dimensions as the model allows."""
    choices = attempts(example, named)
    for free in choices:
        recipe = _Recipe(tracer.fn, example, named, free, answers)
        try:
            trace, dimensions, digest = recipe.trace(tracer)
        except ModelFailed as failure:
            if free is choices[-1]:
                raise LeavesTorch(failure.cause, failure.fix) from failure.__cause__
            continue
        sizes = dimensions.example_sizes()
        if sizes is None:
            continue
        other_answers.check_skips(
            trace, answers, functools.partial(trace_at, dimensions.dims, tracer, dimensions)
        )
        other_answers.waive(trace, answers, functools.partial(_retrace, tracer, recipe))
        other_answers.refuse_clocks(trace, answers, functools.partial(_retrace, tracer, recipe))
        conditions = conditions_down_to_one(tracer, trace, dimensions, answers)
        if all(satisfied(condition, sizes) for condition in conditions):
            return dataclasses.replace(recipe, digest=digest), trace, dimensions, tuple(conditions)
    ones = sorted({name for (feed, dim), name in named.items() if example[feed].shape[dim] == 1})
    raise StepgraphError(
        f"The model does something else at the example's sizes than at others "
        f"({listing(ones or named.values())}).",
        "export with an example whose dynamic sizes are above 1, and name all that must agree",
    )


def _retrace(tracer: Tracer, recipe: _Recipe, answers: Answers) -> Trace:
    return dataclasses.replace(recipe, answers=answers).trace(tracer)[0]


def _devices(
    tracer: Tracer, inputs: Mapping[str, Any]
) -> tuple[torch.device, dict[str, torch.device]]:
    """Where the model lies, and where each feed goes: there too, unless the user has put some."""
    given = {name: x.device if isinstance(x, Tensor) else CPU for name, x in inputs.items()}
    state = [held.tensor.device for held in tracer.state if held.kind is not Kind.CONSTANT]
    device = next(
        (each for each in state or given.values() if each.type not in ("cpu", "meta")), CPU
    )
    return device, given if CPU != device in given.values() else dict.fromkeys(given, device)


def _has_its_devices(trace: Trace) -> bool:
    gpus = (device for device in trace.named_devices if device.type == "cuda")
    absent = [str(gpu) for gpu in gpus if (gpu.index or 0) >= torch.cuda.device_count()]
    if absent:
        warnings.warn(
            f"The model names {listing(sorted(absent))}, which this machine lacks, so it cannot "
            "run here, and the program is not checked against it.",
            stacklevel=4,
        )
    return not absent


def _sizes_to_check(trace: Trace, dimensions: Dimensions) -> tuple[dict[str, int], list[Size]]:
    """The example's sizes, and those that the model keeps in Python from one call to the next."""
    kept = (dimensions.frozen(size) for sizes in trace.kept_sizes.values() for size in sizes)
    example = dimensions.example_sizes() or {}
    return {n: example[n] for n in dimensions.dims}, [s for s in kept if isinstance(s, Size)]


@contextmanager
def _explained(answers: Answers, trace: Trace) -> Iterator[None]:
    """Puts the likely reason for a difference into its remedy."""
    try:
        yield
    except ModelDiffers as error:
        fixes = []
        if trace.kept_sizes:
            fixes.append(
                f"the model keeps sizes in {listing(trace.kept_sizes)}: compute that on every "
                "call, or call the model once at the largest sizes before export"
            )
        if Question.COMPILING in answers.changed:
            line = answers.asked[Question.COMPILING]
            fixes.append(f"the eager branch at {line} cannot be traced: make the other equal to it")
        if Question.DEVICE in answers.changed:
            line = answers.asked[Question.DEVICE]
            fixes.append(f"the GPU's branch at {line} cannot be traced: make the CPU's equal to it")
        if not fixes and (line := answers.asked.get(Question.LIBRARY_COMPILING, "")):
            fixes.append(f"{error.fix}; it first asks is_compiling() at {line}")
        raise ModelDiffers(error.cause, "; or ".join(fixes) or error.fix) from None


def _check_model(model: object, fn: object) -> None:
    if not isinstance(model, nn.Module):
        cause = f"The model must be a torch.nn.Module, but is {a_kind(model)}."
        raise StepgraphError(cause, "pass the module, and any function around it as fn=")
    if fn is not None and not callable(fn):
        cause = f"fn must be a function, but is {a_kind(fn)}."
        raise StepgraphError(cause, "pass one that takes the model, then the feeds by name")
    for path, module in model.named_modules():
        subject = f"{path or 'The model'} is {a_kind(module)}"
        if isinstance(module, _WRAPPERS):
            cause = f"{subject}, but a program is the same for any number of ranks."
            raise StepgraphError(cause, "export its .module, and apply AllReduce")
        if isinstance(module, torch.jit.ScriptModule):
            cause = f"{subject}, whose TorchScript hides its gradient modes and state."
            raise StepgraphError(cause, "export the Python module that it was made from")
    for name, parameter in model.named_parameters():
        if not nn.parameter.is_lazy(parameter) and has_gradient_hooks(parameter):
            raise StepgraphError(
                f"{name!r} has a hook on its gradient, and a program runs no Python.",
                "remove the hook, and change the gradient in a pass",
            )


def _example(inputs: object) -> dict[str, Tensor]:
    """A copy of each input on the CPU; so one tensor given under two names makes two feeds."""
    if not isinstance(inputs, Mapping):
        cause = f"The inputs must map feed names to tensors, but are {a_kind(inputs)}."
        raise StepgraphError(cause, 'pass a dict, such as {"x": x}')
    example = {}
    for name, value in inputs.items():
        if not isinstance(name, str) or not name or "@" in name:
            cause = f"A feed cannot be named {name!r}."
            raise StepgraphError(cause, "use a string without '@', which marks stepgraph's names")
        if isinstance(value, numpy.ndarray | numpy.generic) and value.dtype.kind in "biufc":
            value = torch.from_numpy(numpy.array(value))
        if not isinstance(value, Tensor):
            raise StepgraphError(
                f"The input {name!r} is {a_kind(value)}, not a tensor or numeric array.",
                "make it a tensor to feed it, or pass it to the model inside fn= to fix it",
            )
        check_dense(value, f"The input {name!r}")
        example[name] = value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    return example


def _named_axes(example: Mapping[str, Tensor], dynamic: object) -> dict[Axis, str]:
    form = 'write it as {"input_ids": ["batch", "seq"]}, with None for a dimension without a name'
    if not isinstance(dynamic, Mapping | None):
        raise StepgraphError(f"dynamic is {a_kind(dynamic)}, not a mapping.", form)
    named: dict[Axis, str] = {}
    sizes: dict[str, int] = {}
    for feed, names in (dynamic or {}).items():
        if feed not in example:
            cause = f"dynamic names {feed!r}, which is not an input."
            raise StepgraphError(cause, suggest(feed, example))
        shape = list(example[feed].shape)
        if not isinstance(names, list | tuple) or len(names) > len(shape):
            raise StepgraphError(f"dynamic gives {names!r} for {feed!r}, of shape {shape}.", form)
        for dim, name in ((dim, name) for dim, name in enumerate(names) if name is not None):
            if not is_dimension_name(name):
                cause = f"A dimension cannot be named {name!r}."
                raise StepgraphError(cause, "use a word, such as 'seq', that Python does not use")
            if not shape[dim] or sizes.setdefault(name, shape[dim]) != shape[dim]:
                elsewhere = f", but {sizes[name]} elsewhere" if shape[dim] else ""
                raise StepgraphError(
                    f"{name!r} is {shape[dim]} in the example of {feed!r}{elsewhere}.",
                    "give each name one size above 0, and sizes that differ two names",
                )
            named[feed, dim] = name
    return named
