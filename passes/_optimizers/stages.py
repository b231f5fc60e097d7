"""Finds, for FuseOptimizer, the run of known gradient ops that leads to the updates."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from stepgraph.ir import info, is_bind, operand
from stepgraph.ops import accumulate, all_reduce, any_nonfinite, global_norm, scale

from .updates import Update

_NORM_OPS = (global_norm, any_nonfinite)


@dataclass(frozen=True)
class Stage:
    """The gradients of all the parameters at one point: a node for each, by parameter."""

    nodes: dict[str, Node]

    @property
    def sample(self) -> Node:
        return next(iter(self.nodes.values()))

    def previous(self) -> Stage:
        return Stage({name: operand(node) for name, node in self.nodes.items()})

    def norms(self) -> list[Node]:
        """The ops that measure exactly these gradients, all together."""
        everyone = list(self.nodes.values())
        return [u for u in self.sample.users if u.target in _NORM_OPS and u.args[0] == everyone]

    def is_uniform(self) -> bool:
        """Whether one op that works on buckets can stand for all these nodes."""
        signatures = {_signature(node) for node in self.nodes.values()}
        return len(signatures) == 1 and None not in signatures


def _signature(node: Node) -> Any:
    if node.target is scale:
        return node.target, node.args[1], info(node).role
    if node.target is all_reduce:
        return node.target, node.args[2], info(node).role
    return node.target if node.target is accumulate else None


def find_stages(updates: Mapping[str, Update]) -> list[Stage]:
    """The gradients that fusing starts from, then each stage that it replaces, in order.

    It reaches back until it meets another pass's ops, or a stage that one of them reads.
    """
    readers = {node for update in updates.values() for node in update.nodes}
    stages = [Stage({name: update.gradient for name, update in updates.items()})]
    while stages[0].is_uniform() and not _read_by_others(stages[0], readers):
        readers = set(stages[0].nodes.values())
        stages.insert(0, stages[0].previous())
    return stages


def _read_by_others(stage: Stage, readers: set[Node]) -> bool:
    known = {*stage.norms(), *readers}
    users = (user for node in stage.nodes.values() for user in node.users)
    return not all(user in known or is_bind(user) for user in users)
