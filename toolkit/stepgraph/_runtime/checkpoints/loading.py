"""Loads a checkpoint: every rank reads and checks its share, before any state changes."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from stepgraph._ir.body import Body
from stepgraph._ir.errors import StepgraphError, listing
from stepgraph._ir.parallel.mesh import DATA
from stepgraph._ir.parallel.placement import Partial, Shard, Varying
from stepgraph._ir.state.encodings import Packed, copy_into, unpacked
from stepgraph._ir.state.variables import Kind, Variable, flatten
from stepgraph._runtime.distributed.communicator import Communicator

from ..randomness import restore_random_state
from ..scope import Scope
from ..storage import Storage
from . import contents
from .digests import digests
from .manifest import RANDOM_STATE, Entry
from .reader import Reader
from .saving import wait_for


def load(
    folder: Path, body: Body, storage: Storage, scope: Scope, communicator: Communicator
) -> Any:
    """Returns the checkpoint's `extra`."""
    doing, staged = f"load({str(folder)!r})", _Staged(body, storage, scope)

    def check_same(reports: list[list[str]]) -> None:
        if any(files != reports[0] for files in reports):
            raise StepgraphError(
                f"The ranks see different checkpoints in {str(folder)!r}.",
                "load from a file system that all the machines share",
            )

    wait_for(folder)
    communicator.agree(doing, scope._checks.finish_saves)
    communicator.agree(doing, lambda: staged.read(folder), check_same)
    if staged.frozen:
        with communicator.together(doing):
            scope._refresh(storage)
            found = digests(storage, staged.frozen)
        communicator.agree(doing, lambda: check_frozen(folder, staged.frozen, found))
    with communicator.together(doing):
        staged.assign()
    return staged.extra


def check_frozen(folder: Path, saved: Mapping[str, str], found: Mapping[str, str]) -> None:
    if changed := [repr(name) for name, digest in saved.items() if found[name] != digest]:
        raise StepgraphError(
            f"The checkpoint in {str(folder)!r} leaves out the frozen tensors, and was trained "
            f"beside other values of {listing(changed)}. Nothing was loaded.",
            "start from the same pretrained weights, in the same dtype",
        )


class _Staged:
    """This rank's share of a checkpoint, in the host's memory."""

    def __init__(self, body: Body, storage: Storage, scope: Scope) -> None:
        self._body, self._storage, self._scope = body, storage, scope
        self._mesh = storage.context.mesh
        self._pieces: dict[str, Tensor | Packed] = {}
        self._random: dict[str, Tensor] = {}
        self._merged_runs = 0
        self.extra: Any = None
        self.frozen: dict[str, str] = {}  # the digests that the variables left out must have

    def read(self, folder: Path) -> list[str]:
        """Returns what identifies the checkpoint."""
        reader, mesh = Reader(folder), self._mesh
        manifest = reader.manifest
        reader.check_sizes(sorted(manifest.files)[mesh.world_rank :: mesh.world_size])
        self._check_window(reader)
        for name, entry in self._match(reader).items():
            self._pieces[name] = self._piece(reader, entry, self._body.variables[name])
        for name, entry in manifest.tensors.items():
            if name.startswith(RANDOM_STATE):
                state = reader.whole(entry, mesh.world_rank % entry.replicas)
                self._random[name.removeprefix(RANDOM_STATE)] = state
        self.extra = manifest.extra
        return sorted(manifest.files)[:1]

    def assign(self) -> None:
        storage, variables = self._storage, self._body.variables
        for name, values in self._pieces.items():
            copy_into(storage.piece(name)[1], values)
        changed = set(self._pieces)
        codes = {variable.graph_name for variable in variables.values() if variable.quantization}
        for name, variable in variables.items():
            fresh = contents.belongs_to_window(variable) or variable.kind is Kind.REPORT
            is_cast = variable.kind is Kind.COPY and variable.source and name not in codes
            if name in self._pieces or not (fresh or is_cast):
                continue
            if variable.source:
                storage.write(name, storage.read(variable.source))
            else:
                unpacked(storage.piece(name)[1]).fill_(variable.fill)  # these are never packed
            if fresh:
                changed.add(name)
        scope = self._scope
        scope._stale[storage] -= changed
        scope._last_writer = None  # `_wrote` takes a streak of calls to have the same names
        scope._wrote(storage, changed)
        scope._last_writer = None
        if self._body.every > 1:  # otherwise any merge in progress is another executor's
            scope._merged_runs = self._merged_runs
        restore_random_state(storage.context.device, self._random)

    def _check_window(self, reader: Reader) -> None:
        manifest, body = reader.manifest, self._body
        if not manifest.merged_runs or not (body.trains() or body.every > 1):
            return
        ranks = self._mesh.size(DATA)
        if (manifest.merge_steps, manifest.data_ranks) != (body.every, ranks):
            raise StepgraphError(
                f"The checkpoint holds half a merge: {manifest.merged_runs} of "
                f"{manifest.merge_steps} runs, on {manifest.data_ranks} data ranks. That cannot "
                f"carry over to a merge of {body.every} on {ranks}.",
                "load it as it was saved, call flush(), and save again",
            )
        self._merged_runs = manifest.merged_runs

    def _match(self, reader: Reader) -> dict[str, Entry]:
        """The entry for each variable. Tied tensors answer to any of their names."""
        body, stored = self._body, reader.manifest.tensors
        entries = {key: e for name, e in stored.items() for key in (*e.variable.keys, name)}
        wanted = contents.kept(body, mid_merge=self._merged_runs > 0)
        found = {
            name: entries[key]
            for name, variable in wanted.items()
            for key in (*variable.keys, name)
            if key in entries
        }
        used, optional = {entry.variable.name for entry in found.values()}, contents.optional(body)
        left_out = reader.manifest.frozen
        aliases = {key: name for name, frozen in left_out.items() for key in (*frozen.keys, name)}
        for name, variable in wanted.items():
            for key in aliases.keys() & {*variable.keys, name}:
                self.frozen[name] = left_out[aliases[key]].digest
                used.add(aliases[key])
        missing = [n for n in wanted if not (n in found or n in optional or n in self.frozen)]
        surplus = [name for name, e in stored.items() if name not in used and not e.optional]
        if not body.trains():
            # It has no use for an optimizer's state, unless its scope is shared with one that has.
            surplus = [n for n in surplus if stored[n].variable.keys or n in self._scope]
        surplus += [name for name in left_out if name not in used]
        for names, where in (
            (missing, "The checkpoint lacks {}, which the program needs."),
            (surplus, "The checkpoint holds {}, which the program has no place for."),
        ):
            if names:
                raise StepgraphError(
                    where.format(listing(map(repr, names))),
                    "load it with the model and the defining passes that saved it; to take only "
                    "the weights, load it into the forward program and use its state_dict()",
                )
        return found

    def _piece(self, reader: Reader, entry: Entry, variable: Variable) -> Tensor | Packed:
        saved, mesh, name = entry.variable, self._mesh, variable.name
        converts = saved.type.dtype.is_floating_point and variable.type.dtype.is_floating_point
        if saved.whole_shape != variable.whole_shape or not (
            converts or saved.type.dtype == variable.type.dtype
        ):
            raise StepgraphError(
                f"{name!r} is {saved.type.dtype} {list(saved.whole_shape)} in the checkpoint, but "
                f"{variable.type.dtype} {list(variable.whole_shape)} in the program.",
                "load it into a program of the model that was saved",
            )
        replica = self._replica(entry, variable)
        start, piece = self._storage.piece(name)
        axis = variable.placements.axis_of(Shard)
        parts, part = mesh.size(axis), mesh.rank(axis)
        is_cut_alike = saved.placements == variable.placements.only(Shard) and entry.parts == parts
        is_held_alike = (saved.order, saved.quantization) == (variable.order, variable.quantization)
        if is_cut_alike and is_held_alike:
            return reader.range(entry, replica, part, start, len(piece))
        if not len(piece):
            return torch.empty(0)
        # It was cut or ordered in another way: go through the whole tensor, one at a time.
        own = self._storage.part_of(name, reader.whole(entry, replica))
        own = variable.quantization.quantize(own) if variable.quantization else own
        return flatten(own, variable.order)[start : start + len(piece)].clone()

    def _replica(self, entry: Entry, variable: Variable) -> int:
        axis = self._storage.placements[variable.name].axis_of(Partial, Varying)
        if entry.replicas == self._mesh.size(axis):
            return self._mesh.rank(axis)
        # An expert's partial sum covers its whole group, and so depends on the group's size.
        is_partial_sum = variable.kind is Kind.WINDOW and axis is not None
        if is_partial_sum or (
            variable.kind in (Kind.STATE, Kind.WINDOW) and entry.replicas_differ()
        ):
            raise StepgraphError(
                f"Each of {entry.replicas} ranks saved its own value of {variable.name!r}, and "
                f"these cannot carry over to a program that keeps {self._mesh.size(axis)}.",
                "resume with the same passes on as many ranks, or give it one value on all ranks "
                "before saving",
            )
        return 0  # such as batch-norm statistics: each rank's are an estimate of the same thing
