"""Counts a tensor that several nodes save for the backward pass once, though each is traced by itself."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, fx

from stagecut.compiler.graph.nodes import TensorSpec, info, specs
from stagecut.compiler.graph.primitives import tensor_inputs
from stagecut.compiler.private.tensors import storage_id


def find_saves(
    inputs: Sequence[Tensor], result: Any, saved_bytes: float, is_saved: Callable[[Tensor], bool]
) -> tuple[tuple[int | None, ...], float]:
    """`NodeInfo.saves` of a node that has just been traced."""
    found: dict[int, tuple[int | None, Tensor]] = {}
    for place, tensor in (*enumerate(inputs), (None, result)):
        if isinstance(tensor, Tensor) and is_saved(tensor):
            found.setdefault(storage_id(tensor), (place, tensor))
    known = sum(tensor.untyped_storage().nbytes() for _, tensor in found.values())
    return tuple(place for place, _ in found.values()), max(0.0, saved_bytes - known)


def count_saved_once(node: fx.Node, counted: set[fx.Node]) -> None:
    """Charges the node for what it saves, unless that is a weight or an earlier node has it `counted`."""
    details = info(node)
    if details.saves is None or details.cost_given:
        return
    places, total = details.saves
    inputs = tensor_inputs(node) if places else []
    for owner in (_owner(node if place is None else inputs[place]) for place in places):
        if owner not in counted and owner.op != "get_attr":
            counted.add(owner)
            total += sum(spec.nbytes for spec in specs(owner))
    if total != details.cost.saved_bytes:
        details.cost = replace(details.cost, saved_bytes=total)


def _owner(node: fx.Node) -> fx.Node:
    """The node that made the memory which this one views."""
    while len(aliases := info(node).effects.aliases) == 1 and not info(node).call:
        source = tensor_inputs(node)[aliases[0]]
        is_item = node.target is operator.getitem and not isinstance(info(source).value, TensorSpec)
        if is_item and info(source).call:
            break
        node = source
    return node
