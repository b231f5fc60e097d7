"""One call of the model, or of its program, and the sketches of what it gives."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.fx import Node

from stepgraph._compat import flex_attention
from stepgraph._compat.interception import TorchPatches
from stepgraph._compat.patches import Patches
from stepgraph._compat.writes import version
from stepgraph._ir.context import Context
from stepgraph._ir.nodes import info
from stepgraph._ir.state.variables import Kind

from ..tracer.conversion import Boundary, Converted
from ..tracer.interception import first_tensor
from ..tracer.state import same_bits
from ..tracer.tracing import Tracer, named_outputs
from .forward import Forward
from .sketches import Sketch, on_host

OUTPUT, STATE, GRADIENT, BOUNDARY = "output", "state", "gradient", "boundary"
Key = tuple[str, Any]  # one of those, and a name or a Boundary
_SAMPLES = 1024


@dataclass
class Results:
    sketches: dict[Key, Sketch] = field(default_factory=dict)
    has_gradients: bool = False


class Sides:
    def __init__(self, tracer: Tracer, converted: Converted, device: torch.device) -> None:
        self._tracer, self._converted, self._device = tracer, converted, device
        self._values, self._held = converted.body.values, converted.held
        self._forward = Forward(converted.body)
        self._as_exported = {name: held.tensor.detach() for name, held in self._held.items()}
        self._versions = {name: version(held.tensor) for name, held in self._held.items()}
        self._trained = {name for name, held in self._held.items() if held.trainable}
        variables = converted.body.variables.values()
        self._variables = {v.name for v in variables if v.kind is not Kind.CONSTANT}
        self.differentiates = True

    def written_state(self) -> dict[str, Tensor]:
        """A copy of what the next call starts from, and will change."""
        current = {name: self._held[name].current() for name in self._forward.writes}
        return {n: x.detach().to("cpu", copy=True) for n, x in current.items() if x is not None}

    def program(
        self,
        feeds: Mapping[str, Tensor],
        sizes: Mapping[str, int],
        state: Mapping[str, Tensor],
        perturb: Callable[[Node, Any], Any] | None,
        *,
        boundaries: bool,
    ) -> Results:
        """With `perturb` and `boundaries`, it sketches what modules are given and return too."""
        results, given = Results(), {**self._values, **self._as_exported, **state, **feeds}
        trained = self._trained if self.differentiates else ()
        leaves = {n: given[n].to(self._device).detach().requires_grad_() for n in trained}
        sites = dict(self._converted.boundaries) if boundaries else {}

        def read(name: str) -> Tensor:
            x = leaves.get(name, given[name])
            return x.to(self._device, non_blocking=x.is_cpu)

        def after(node: Node, value: Any) -> Any:
            value = perturb(node, value) if perturb else value
            for boundary in sites.pop(info(node).site, ()):
                results.sketches[BOUNDARY, boundary] = Sketch.of(value)
            return value

        context = Context(self._device, sizes)
        outputs, writes = self._forward.run(read, context, after if perturb else None)
        results.sketches |= {(STATE, name): Sketch.of(x) for name, x in writes.items()}
        _finish(results, outputs, leaves)
        return results

    def model(self, feeds: Mapping[str, Tensor], *, boundaries: bool) -> Results:
        results = Results()
        with Patches() as patches, self._tracer.around.following_code():
            flex_attention.spell_out(patches)
            with self._sketching_boundaries(results) if boundaries else ExitStack():
                outputs = named_outputs(self._tracer.run(feeds, self.differentiates))
            current = {name: held.current() for name, held in self._held.items()}
            # An attribute that only the real call replaces is a cache; the outputs tell of it.
            state = {
                name: x
                for name, x in current.items()
                if x is self._held[name].tensor or (x is not None and name in self._variables)
            }
            for name in self._changed(state):
                results.sketches[STATE, name] = Sketch.of(state[name])
            _finish(results, outputs, {name: self._held[name].tensor for name in self._trained})
        return results

    def unwritten(self, name: str) -> Sketch:
        return Sketch.of(self._values[name])

    def restore_tensors(self) -> None:
        for name, held in self._held.items():
            tensor, exported = held.tensor, self._as_exported[name]
            if not (tensor.dtype == exported.dtype and tensor.is_set_to(exported)):
                tensor.data = exported
            if held.kind is Kind.PARAMETER and tensor.requires_grad != (name in self._trained):
                tensor.requires_grad = name in self._trained
        for name in self._changed({name: held.tensor for name, held in self._held.items()}):
            self._held[name].tensor.data.copy_(self._values[name], non_blocking=True)
            self._versions[name] = version(self._held[name].tensor)

    def _changed(self, tensors: Mapping[str, Tensor]) -> list[str]:
        """A write through `.data` leaves the version as it is, so some elements are compared."""
        changed, quiet = list[str](), list[str]()
        for name, x in tensors.items():
            if x is self._held[name].tensor and version(x) == self._versions[name]:
                (changed if name in self._forward.writes else quiet).append(name)
            elif name in self._forward.writes or not same_bits(x, self._values[name]):
                changed.append(name)
        samples = zip(quiet, on_host([_sample(tensors[name]) for name in quiet]), strict=True)
        return changed + [n for n, x in samples if not same_bits(x, _sample(self._values[n]))]

    @contextmanager
    def _sketching_boundaries(self, results: Results) -> Iterator[None]:
        paths = {id(module): path for path, module in self._tracer.model.named_modules()}
        calls = Counter[tuple[str, str]]()

        def note(module: nn.Module, side: str, value: Any) -> None:
            if (path := paths.get(id(module))) is not None:
                calls[path, side] += 1
                boundary: Boundary = (path, side, calls[path, side])
                if (tensor := first_tensor(value)) is not None and not tensor.is_nested:
                    results.sketches[BOUNDARY, boundary] = Sketch.of(tensor)

        def call(original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            note(module, "given", (*args, *kwargs.values()))
            result = original(module, *args, **kwargs)
            note(module, "returned", result)
            return result

        with TorchPatches() as patches:
            patches.module_calls(call)
            yield


def _sample(tensor: Tensor) -> Tensor:
    return tensor.detach().reshape(-1)[:: tensor.numel() // _SAMPLES | 1].contiguous()


def _finish(results: Results, outputs: dict[str, Tensor], leaves: Mapping[str, Tensor]) -> None:
    """Sketch the outputs, and each gradient as it arrives. None is kept, or reaches `.grad`."""
    results.sketches |= {(OUTPUT, name): Sketch.of(x) for name, x in outputs.items()}
    has_loss = any(x.requires_grad and x.numel() == 1 for x in outputs.values())
    seeded = {n: x for n, x in outputs.items() if x.requires_grad and (x.numel() == 1) == has_loss}
    roots = [get_gradient_edge(x) for x in seeded.values()]
    cotangents = [_cotangent(name, x) for name, x in seeded.items()]
    outputs.clear()
    seeded.clear()

    def take(key: Key, gradients: tuple[Tensor | None]) -> tuple[None]:
        if gradients[0] is not None:  # a reentrant checkpoint brings it in parts
            new, earlier = Sketch.of(gradients[0]), results.sketches.get(key)
            results.sketches[key] = earlier + new if earlier else new
        return (None,)

    accumulators = {n: get_gradient_edge(x).node for n, x in leaves.items() if x.requires_grad}
    with ExitStack() as hooks:
        for name, node in accumulators.items():
            hooks.enter_context(node.register_prehook(functools.partial(take, (GRADIENT, name))))
        try:
            if roots:
                torch.autograd.backward(roots, cotangents)
            results.has_gradients = True
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:  # a model that is only evaluated need not have a backward
            results.has_gradients = False
    numbers = on_host([sketch.numbers for sketch in results.sketches.values()])
    for (key, sketch), moved in zip(results.sketches.items(), numbers, strict=True):
        results.sketches[key] = Sketch(sketch.dtype, sketch.shape, moved)


def _cotangent(name: str, output: Tensor) -> Tensor:
    """Fixed numbers that follow no pattern. A sum would hide what a softmax or a norm does."""
    steps = torch.arange(output.numel(), dtype=torch.float32, device=output.device)
    numbers = steps.add_(sum(name.encode())).mul_(2.4).cos_().mul_(0.75).add_(0.25)
    numbers = numbers.abs().add(0.5) if output.numel() == 1 else numbers
    return numbers.view(output.shape).to(output.dtype)
