"""`sg.op`, by which code outside the package adds an op."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, Literal

from stepgraph._ir.errors import StepgraphError
from stepgraph._ir.op import OPS, Op


def op(
    library: str,
    *,
    precision: Literal["half", "full"] | None = None,
    sharding: str | None = None,
    flops: Callable[..., int] | None = None,
    version: int = 1,
    check: Callable[..., None] | None = None,
    dropout: str | None = None,
    discontinuous: Literal["gradient", "value"] | None = None,
) -> Callable[[Callable[..., Any]], Op]:
    """Decorator: make a function in plain torch the definition of the op `library.function`.

    A model that calls it is exported with the op as one node. Add faster ways to compute it with
    `@your_op.implementation`, and expressions that it replaces with `@your_op.pattern`. The
    functions among the traits take only those arguments of the op that they name.

    Args:
        library: A name of your own, which keeps the op apart from others.
        precision: "half" or "full": what Amp casts its floats to. By default they stay as they
            come.
        sharding: A rule that says along which dimensions TensorParallel may cut it. Without one it
            works only on whole tensors.
        flops: A function that counts the operations in its matrix products. It tells FitMemory what
            running the op again costs.
        version: That of its signature, for program files. See `upgrader`.
        check: A function that raises ValueError for arguments that do not fit together.
        dropout: The name of the argument that holds a probability, if the op draws random numbers.
        discontinuous: "gradient" if one rounding can flip its gradient, as at a ReLU, or "value" if
            it can flip its result, as in a top-k. `compare` then allows for that.

    Example:
        >>> @sg.op("example", sharding="x: ... -> ...")
        ... def cubed(x):
        ...     return x * x * x
        >>> sg.export(model, {"x": batch["x"]}, fn=lambda _, x: cubed(x)).op_counts()
        Counter({'example.cubed': 1})
    """
    if not (isinstance(library, str) and library.isidentifier()) or library == "stepgraph":
        cause = f"An op's library is a name of your own, not {library!r}."
        raise StepgraphError(cause, 'write @sg.op("my_library")')
    if precision not in ("half", "full", None):
        raise StepgraphError(f"An op's precision cannot be {precision!r}.", "pass 'half' or 'full'")
    if discontinuous not in ("gradient", "value", None):
        cause = f"An op cannot be discontinuous in {discontinuous!r}."
        raise StepgraphError(cause, "pass 'gradient' or 'value'")
    if type(version) is not int or version < 1:
        raise StepgraphError(f"An op's version cannot be {version!r}.", "count from 1")

    def register(definition: Callable[..., Any]) -> Op:
        _check_definition(definition)
        made = Op(
            definition,
            library=library,
            precision=precision,
            sharding=sharding,
            flops=flops,
            version=version,
            check=check,
            dropout=dropout,
            discontinuous=discontinuous,
        )
        # A notebook may run a cell again, but two modules must not mean two things by one name.
        home = OPS.get(made.name, made).definition.__module__
        if home != definition.__module__:
            cause = f"The module {home} already defines the op {made.name}."
            raise StepgraphError(cause, "rename the function, or choose another library")
        OPS[made.name] = made
        return made

    return register


def _check_definition(definition: Any) -> None:
    if inspect.isfunction(definition) and definition.__name__.isidentifier():
        kinds = {parameter.kind for parameter in inspect.signature(definition).parameters.values()}
        if kinds and kinds <= {
            inspect.Parameter.POSITIONAL_OR_KEYWORD,
            inspect.Parameter.KEYWORD_ONLY,
        }:
            return
    raise StepgraphError(
        f"{definition!r} cannot define an op, whose arguments are passed and stored by name.",
        "decorate a `def` that has at least one parameter, and no *args, **kwargs or /",
    )
