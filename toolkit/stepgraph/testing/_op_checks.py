"""The checks that an op's samples drive. Each raises AssertionError, and names the sample."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate
from torch.utils.flop_counter import FlopCounterMode

from stepgraph._compat.dispatch import LibraryCalls
from stepgraph._compat.tracing import make_fx
from stepgraph._frontend.export import export
from stepgraph._ir import evaluation
from stepgraph._ir.body import Table
from stepgraph._ir.context import Context
from stepgraph._ir.dispatch import DEFINITION, Call, Implementation, apply
from stepgraph._ir.errors import suggest
from stepgraph._ir.nodes import is_bind, value_type
from stepgraph._ir.op import Op
from stepgraph._ir.parallel.mesh import EXPERT, Mesh
from stepgraph._ir.parallel.sharding import ShardingRule
from stepgraph._ir.types import TensorType, is_float8
from stepgraph._ops.kernels import NO_HOPPER
from stepgraph._ops.samples import Sample, SampleSet, sample_sets
from stepgraph._rewrite.draft import Draft
from stepgraph._rewrite.passes import Pass
from stepgraph._rewrite.program import Program
from stepgraph._serialization.program_file import load

# Of a whole tensor's error, relative to its norm.
TOLERANCES = {torch.float32: 1e-5, torch.float16: 1.5e-3, torch.bfloat16: 1.2e-2}
_CPU = torch.device("cpu")
_AXES = {EXPERT: 1}  # ops that talk to other ranks are sampled as they work on one


@dataclass(frozen=True)
class Case:
    """One sample, on one device."""

    op: Op
    origin: SampleSet
    sample: Sample
    dtype: torch.dtype
    device: torch.device

    def call(self, prepare: Callable[[Tensor], Tensor] = lambda x: x) -> tuple[Call, list[Tensor]]:
        """The arguments by name, and those among them whose gradients are wanted."""
        leaves: list[Tensor] = []

        def fresh(x: Tensor) -> Tensor:
            if not self.sample._is_trained(x):
                return prepare(x)
            leaves.append(prepare(x).detach().requires_grad_())
            return leaves[-1]

        args, kwargs = self.sample._mapped(fresh)
        return self.op.bind(Context(self.device, mesh=Mesh(_AXES)), *args, **kwargs), leaves

    def implementations(self) -> list[Implementation]:
        """Those that this sample tests. What would be slower is tested too."""
        call, wanted = self.call()[0], self.origin.served_by
        if wanted is None:
            return [each for each in self.op.implementations if not each.unsupported_reason(call)]
        named = {each.name: each for each in self.op.implementations}
        if wanted not in named:
            raise self.failure(wanted, f"does not exist; {suggest(wanted, named)}")
        if not (reason := named[wanted].unsupported_reason(call)):
            return [named[wanted]]
        if named[wanted].device == self.device.type and reason not in NO_HOPPER:
            raise self.failure(wanted, f"does not serve it: {reason}")
        return []

    def failure(self, who: str, what: str) -> AssertionError:
        return AssertionError(
            f"{self.op.name}{self.sample} on the {self.device.type.upper()}: {who} {what}"
        )


def cases(op: Op, device: torch.device) -> Iterator[Case]:
    for origin, dtype in ((each, dtype) for each in sample_sets(op) for dtype in each.dtypes):
        with _seeded(device):
            made = origin.made(dtype, device)
        yield from (Case(op, origin, sample, dtype, device) for sample in made)


def _one_dtype_of_each_set(op: Op) -> list[Case]:
    return [case for case in cases(op, _CPU) if case.dtype == case.origin.dtypes[0]]


@contextlib.contextmanager
def _seeded(device: torch.device) -> Iterator[None]:
    with torch.random.fork_rng([] if device == _CPU else [device]), torch.enable_grad():
        torch.manual_seed(0)
        yield


def _listed(results: Any) -> list[Tensor]:
    return list(results) if isinstance(results, list | tuple) else [results]


def _widened(x: Tensor) -> Tensor:
    return x.double() if x.is_floating_point() else x


def run(case: Case, function: Callable[..., Any], *, wide: bool = False) -> dict[str, Tensor]:
    """The results, the gradients of all of them together, and those of each alone."""
    call, leaves = case.call(_widened) if wide else case.call()
    if wide and function is case.op.definition:
        call = dict(map_aggregate(call, _widened_dtype))
    with _seeded(case.device):
        results = _listed(apply(function, call))
        torch.manual_seed(1)
        # Rounded to the sample's dtype, so that every run is given the same numbers.
        cotangents = [torch.randn(y.shape, device=y.device).to(case.dtype).to(y) for y in results]
    found = {f"result {index}": y.detach() for index, y in enumerate(results)}
    live = [index for index, y in enumerate(results) if y.requires_grad]
    for used in [live, *([index] for index in live)] if len(live) > 1 else filter(None, [live]):
        outputs, given = [results[i] for i in used], [cotangents[i] for i in used]
        gradients = torch.autograd.grad(
            outputs, leaves, given, retain_graph=True, materialize_grads=True
        )
        for index, gradient in enumerate(gradients):
            found[f"the gradient of trained tensor {index} from the results {used}"] = gradient
    return found


def _widened_dtype(argument: Any) -> Any:
    is_float = isinstance(argument, torch.dtype) and argument.is_floating_point
    return torch.float64 if is_float else argument


def check_on(op: Op, device: torch.device, *, deterministic: bool = True) -> None:
    """Test each implementation on the samples that it serves, and the definition on the others."""
    untested = {each.name: "" for each in op.implementations if each.device == device.type}
    for case in cases(op, device):
        tested = case.implementations()
        for each in tested:
            untested.pop(each.name, None)
            check_float64(case, each.name, each.function, deterministic)
            check_traceable(case, each)
        if not tested and (device == _CPU or case.origin.served_by is None):
            # On a GPU, some of torch's own kernels add in whatever order.
            check_float64(case, DEFINITION, op.definition, deterministic and device == _CPU)
        for each in op.implementations:
            if each.name in untested:
                reason = each.unsupported_reason(case.call()[0])
                untested[each.name] = f"{reason}, for {case.sample}"
                if reason in NO_HOPPER:
                    del untested[each.name]
    for name, reason in untested.items():
        raise AssertionError(f"No sample of {op.name} tests its {name}: {reason}")


def check_float64(case: Case, name: str, function: Callable[..., Any], deterministic: bool) -> None:
    """Results and gradients lie within the dtype's rounding of the reference's."""
    op, found = case.op, run(case, function)
    if deterministic:
        for key, again in run(case, function).items():
            if not torch.equal(found[key], again):
                raise case.failure(name, f"gives other bits in a second run, for {key}")
    if function is not op.definition:
        with _seeded(case.device), torch.no_grad():
            defined = list(map(TensorType.of, _listed(apply(op.definition, case.call()[0]))))
        types = [TensorType.of(y) for key, y in found.items() if key.startswith("result")]
        if types != defined:
            raise case.failure(name, f"returns {types}, and the definition {defined}")
    if op.dropout and case.call()[0][op.dropout] and not case.origin.reference:
        # Each kernel and each dtype draws in its own way.
        if wrong := [key for key, x in found.items() if not x.isfinite().all()]:
            raise case.failure(name, f"is not finite in {wrong[0]}")
        return
    expected = run(case, case.origin.reference or op.definition, wide=True)
    if differing := sorted(found.keys() ^ expected.keys()):
        raise case.failure(name, f"and the reference do not both give {differing[0]}")
    for key, exact in expected.items():
        if found[key].shape != exact.shape:
            raise case.failure(name, f"gives {key} the shape {list(found[key].shape)}")
        error = _relative_error(found[key], exact)
        if not error <= (TOLERANCES[case.dtype] if exact.is_floating_point() else 0):
            raise case.failure(name, f"is off by {error:.1e} in {key}")


def _relative_error(found: Tensor, exact: Tensor) -> float:
    found, exact = found.double(), exact.double()
    difference = (found - exact).where(found != exact, 0)  # equal infinities agree
    return float(difference.norm() / exact.nan_to_num(0, 0, 0).norm().clamp(min=1e-30))


def check_traceable(case: Case, implementation: Implementation) -> None:
    """A compiled step traces an implementation on fake tensors, and so believes the schemas and
    the fake functions of the custom ops that launch its kernels."""

    def traced(*fakes: Tensor) -> Any:
        given = iter(fakes)
        return apply(implementation.function, case.call(lambda _: next(given))[0])

    tensors: list[Tensor] = []
    case.sample._mapped(tensors.append)
    try:
        with _seeded(case.device):
            make_fx(traced, tracing_mode="fake")(*tensors)
    except Exception as error:
        what = f"cannot be traced; launch its kernels inside a torch.library.custom_op ({error})"
        raise case.failure(implementation.name, what) from error
    with LibraryCalls() as recorded:
        run(case, implementation.function)
    for target, (args, kwargs) in recorded.calls.items():
        # The test of the schema compares the arguments, which torch cannot do in float8.
        has_float8 = any(isinstance(x, Tensor) and is_float8(x.dtype) for x in args)
        tests = ("test_schema", "test_faketensor")[has_float8:]
        outcomes = torch.library.opcheck(
            target, args, kwargs, test_utils=tests, raise_exception=False
        )
        for test, outcome in outcomes.items():
            if outcome != "SUCCESS":
                raise case.failure(
                    implementation.name, f"calls {target}, which fails {test}: {outcome}"
                )


def check_traits(op: Op) -> None:
    """The count of operations and the sharding rule are true of the definition."""
    for case in _one_dtype_of_each_set(op) if op.flops or op.sharding else ():
        call = case.call(_widened)[0]
        with torch.no_grad():
            with (
                FlopCounterMode(display=False) if op.flops else contextlib.nullcontext() as counter
            ):
                results = _listed(apply(op.definition, call))
            if (
                op.flops
                and counter
                and (flops := apply(op.flops, call)) != counter.get_total_flops()
            ):
                raise case.failure("flops", f"is {flops}, and not {counter.get_total_flops()}")
            if op.sharding and not (op.dropout and call[op.dropout]):
                _check_sharding(case, ShardingRule.parse(op.sharding), call, results)


def _check_sharding(case: Case, rule: ShardingRule, call: Call, results: list[Tensor]) -> None:
    """Along each dimension that may be cut, drop the first index."""
    shapes = {name: x.shape for name, x in call.items() if isinstance(x, Tensor)}
    for dim, size in enumerate(results[0].shape):
        if size < 2 or (cuts := rule.cuts(shapes, results[0].dim(), dim)) is None:
            continue
        parts = {
            name: call[name].narrow(at, 1, call[name].shape[at] - 1) for name, at in cuts.items()
        }
        try:
            found = _listed(apply(case.op.definition, {**call, **parts}))
            torch.testing.assert_close(found, [y.narrow(dim, 1, size - 1) for y in results])
        except (AssertionError, RuntimeError, ValueError) as error:
            raise case.failure("the sharding rule", f"is wrong along dimension {dim}") from error


@dataclass(frozen=True)
class _AddCalls(Pass):
    cases: Sequence[Case]

    defining = True

    def rewrite(self, draft: Draft) -> None:
        draft.body.axes = dict(_AXES)
        for number, case in enumerate(self.cases):
            args, kwargs = case.sample._mapped(Tensor.contiguous)  # as a file holds them
            node = draft.emit(case.op, *args, **kwargs)
            results = draft.results(node) if isinstance(value_type(node), tuple) else [node]
            for index, result in enumerate(results):
                draft.outputs[f"@sample{number}_{index}"] = result


def check_file(op: Op) -> None:
    """A program that holds the samples' calls is saved, loaded, and gives the same bits."""
    empty = export(torch.nn.Identity(), {"x": torch.ones(1)}, fn=lambda model, x: x.sum())
    program = empty.apply(_AddCalls(_one_dtype_of_each_set(op)))
    with tempfile.TemporaryDirectory() as folder:
        program.save(path := Path(folder, "samples.sgp"))
        torch.testing.assert_close(_outputs(load(path)), _outputs(program), rtol=0, atol=0)


def _outputs(program: Program) -> dict[str, Tensor]:
    body, context = program._body, Context(_CPU, mesh=Mesh(_AXES))
    given = body.values | body.example
    values = {node: given[name] for name, node in body.placeholders().items()}
    with _seeded(_CPU):
        for node in body.graph.nodes:
            if node not in values and not is_bind(node):
                values[node] = evaluation.call(node, values.__getitem__, context)
    return {name: values[node] for name, node in body.table(Table.OUTPUTS).items()}
