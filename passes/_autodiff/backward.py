from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch.fx import Node

from stepgraph.ir import (
    HALF_DTYPES,
    SEED,
    WEIGHT,
    Draft,
    Info,
    Kind,
    Pass,
    Phase,
    Role,
    StepgraphError,
    Table,
    annotate,
    at_least_fp32,
    descendants,
    gradient_name,
    is_float,
    listing,
    reachable,
    suggest,
    tensor_type,
)
from stepgraph.ops import zero_if_weightless
from stepgraph.passes._calls import explaining_calls
from stepgraph.passes._options import (
    Patterns,
    check_flags,
    check_names,
    check_no_experts,
    refuse,
    select_parameters,
)

from .gradient_paths import is_scalar
from .means import Edge
from .reverse_mode import differentiate
from .weighting import differentiate_means, part_name

aten = torch.ops.aten
AUTO = "auto"


@explaining_calls
@dataclass(frozen=True, kw_only=True)
class Backward(Pass):
    """Append a `grad` op for each forward op between the trained parameters and the loss.

    Args:
        loss: The scalar output to differentiate.
        freeze: Patterns of parameters to leave untrained, as `requires_grad=False` at export does.
            They get no gradient, master or moments.
        inputs: Feeds whose gradients can be fetched as `NAME@GRAD`.
        weight: What weights this run in every later mean over runs and ranks: "auto", which finds
            the counts of the means in the loss, or the name of a scalar output, such as a token
            count. None takes the mean of the means. A run of weight 0 adds nothing, even if its
            loss is 0 / 0, and an update whose runs all have weight 0 has zero gradients.
        merged: Says that GradientMerge follows. It matters only to "auto", for a loss with several
            counts.

    Example:
        >>> exe = sg.Executor(forward.apply(P.Backward(inputs=["x"])))
        >>> exe.run(batch, ["x@GRAD"])["x@GRAD"].shape
        torch.Size([16, 8])
    """

    loss: str = "loss"
    freeze: Patterns = ()
    inputs: Sequence[str] = ()
    weight: str | None = None
    merged: bool = False

    defining: ClassVar[bool] = True
    phase: ClassVar[Phase] = Phase.BACKWARD
    provides: ClassVar[str] = "gradients"

    def __post_init__(self) -> None:
        check_names(self, "freeze", "inputs")
        check_flags(self, "merged")
        for option, value in (("loss", self.loss), ("weight", self.weight or "")):
            if not isinstance(value, str):
                refuse(self, option, value, "the name of an output")

    def rewrite(self, draft: Draft) -> None:
        if self.weight not in (None, AUTO):
            check_no_experts(draft.body, "weight=", "pass weight='auto'")
        for name in select_parameters(draft.body, self.freeze, "freeze"):
            draft.update_variable(name, trainable=False)
        readers = trained_readers(draft)
        for name in self.inputs:
            readers[name] = [self._differentiable_feed(draft, name)]
        loss = _scalar_output(draft, self.loss, "loss")
        draft.body.loss = self.loss
        with draft.emitting(Role.BACKWARD):
            seed = draft.emit(
                aten.ones.default, tensor_type(loss).shape, dtype=tensor_type(loss).dtype
            )
        draft.table(Table.SIGNALS)[SEED] = annotate(seed, name=gradient_name(self.loss))
        starts = {node for nodes in readers.values() for node in nodes}
        _narrow_reached(draft, readers, loss)
        backwards = self._differentiate(draft, starts, loss, seed)
        for name, nodes in readers.items():
            parts = [[found[node] for node in nodes if node in found] for found in backwards]
            for index, part in enumerate(parts):
                if index and part and name not in self.inputs:
                    sums = part_name(name, index)
                    draft.declare(draft.variable_like(name, sums, Kind.WINDOW).as_partial())
                    parts[index] = [provide_gradient(draft, sums, part)]
            if any(parts):
                provide_gradient(draft, name, [node for part in parts for node in part])
            elif name in self.inputs:
                cause = f"{self.loss!r} has no gradient with respect to the feed {name!r}."
                raise StepgraphError(cause, "take it out of inputs")
        if not draft.has_gradients:
            raise StepgraphError(
                f"{self.loss!r} does not depend on any trained parameter.",
                "check freeze and requires_grad, and that the loss is not computed under no_grad",
            )
        if self.weight == AUTO:
            draft.prune()
        draft.notes.insert(0, f"{len(draft.table(Table.GRADIENTS))} parameters get gradients")

    def _differentiate(
        self, draft: Draft, starts: set[Node], loss: Node, seed: Node
    ) -> list[dict[Node, Node]]:
        if self.weight == AUTO:
            return differentiate_means(draft, starts, loss, seed, apart=self.merged)
        weight = None if self.weight is None else self._bind_weight(draft, self.weight)

        def finite(edge: Edge, gradient: Node) -> Node:
            if weight and edge[1] not in starts and is_scalar(edge[1]):
                return draft.emit(zero_if_weightless, gradient, weight)
            return gradient

        return [differentiate(draft, starts, {loss: seed}, finite)]

    @staticmethod
    def _differentiable_feed(draft: Draft, name: str) -> Node:
        if name not in draft.body.feeds:
            cause = f"inputs names {name!r}, which is not a feed."
            raise StepgraphError(cause, suggest(name, draft.body.feeds))
        if not is_float(feed := draft.placeholder(name)):
            cause = f"The feed {name!r} is {tensor_type(feed)}, and only floats have gradients."
            raise StepgraphError(cause, "take it out of inputs")
        return feed

    @staticmethod
    def _bind_weight(draft: Draft, name: str) -> Node:
        with draft.emitting(Role.BACKWARD):
            scalar = draft.emit(aten.reshape.default, _scalar_output(draft, name, "weight"), [])
            draft.table(Table.SIGNALS)[WEIGHT] = weight = draft.cast(scalar, torch.float32)
        return weight


def trained_readers(draft: Draft) -> dict[str, list[Node]]:
    """The placeholders through which the forward reads each trained parameter.

    Half-precision ones get an fp32 master here, and are read through a copy from then on.
    """
    readers = {}
    for name, variable in draft.body.parameters().items():
        parameter, dtype = draft.placeholder(name), variable.type.dtype
        if not (variable.trainable and (dtype.is_floating_point or dtype.is_complex)):
            continue
        if dtype in HALF_DTYPES:
            draft.update_variable(
                name, type=variable.type.with_dtype(torch.float32), model_dtype=dtype
            )
            parameter.replace_all_uses_with(copy := draft.copy_in(name, dtype))
            if written := draft.table(Table.WRITES).get(name):
                # Where a write, such as a clip, changes nothing, the master keeps its lower bits.
                with draft.emitting(Info()):
                    same = draft.emit(aten.eq.Tensor, written, copy)
                    wide = draft.cast(written, torch.float32)
                    draft.assign(name, draft.emit(aten.where.self, same, parameter, wide))
        readers[name] = [parameter, *map(draft.placeholder, draft.copies(name))]
    return readers


def _narrow_reached(draft: Draft, readers: Mapping[str, list[Node]], loss: Node) -> None:
    """A penalty on the weights, which a pass may have added since export, reaches them always."""
    reached = draft.table(Table.REACHED)
    if reached.keys().isdisjoint(draft.body.logical_names(readers)):
        reached.clear()
        return
    fed = descendants(map(draft.placeholder, draft.body.feeds))

    def terms(node: Node) -> list[Node]:
        stops = node.target is aten.where.self or (node in fed and not is_scalar(node))
        return [] if stops else node.all_input_nodes

    always = reachable([loss], terms)
    penalized = draft.body.logical_names(n for n in readers if not always.isdisjoint(readers[n]))
    if any(known := list(map(set(penalized).__contains__, draft.body.flag_places()))):
        with draft.emitting(Info()):
            flags, more = next(iter(reached.values())), draft.constant(torch.tensor(known))
            reached.update(dict.fromkeys(reached, draft.emit(aten.logical_or.default, flags, more)))


def provide_gradient(draft: Draft, name: str, parts: Sequence[Node]) -> Node:
    """Make the sum of `parts`, in at least fp32, the gradient of a variable or a feed."""
    dtype = at_least_fp32(tensor_type(draft.placeholder(name)).dtype)
    with draft.emitting(Role.BACKWARD):
        total, *rest = (draft.cast(part, dtype) for part in parts)
        for part in rest:
            total = draft.emit(aten.add.Tensor, total, part)
    draft.table(Table.RAW)[name] = draft.outputs[gradient_name(name)] = total
    if name not in draft.body.feeds and draft.variable(name).kind is Kind.PARAMETER:
        draft.table(Table.GRADIENTS)[name] = total
    return total


def _scalar_output(draft: Draft, name: str, option: str) -> Node:
    if name not in draft.outputs:
        raise StepgraphError(
            f"The program has no output {name!r} to use as the {option}; "
            f"it has {listing(draft.outputs)}.",
            f"return {name!r} from the exported function, or name another with {option}="
            + (", or insert Loss(...) before it" if option == "loss" else ""),
        )
    if not is_scalar(draft.outputs[name]):
        cause = f"The {option} {name!r} is {tensor_type(draft.outputs[name])}, not a scalar."
        raise StepgraphError(cause, "reduce it, with .mean() or .sum(), in the exported function")
    return draft.outputs[name]
