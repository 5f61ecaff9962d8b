"""The memory that a rank needs for its parameters and all that goes with them."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from stagecut.compiler.cost.work import held_elements
from stagecut.compiler.ir.ir import IR
from stagecut.compiler.model.axes import MeshShape
from stagecut.compiler.model.layouts import Zero


class Memory(NamedTuple):
    """Bytes on one rank."""

    parameters: int
    gradients: int
    optimizer: int
    activations: int
    peak: int


class Footprint(NamedTuple):
    """The bytes that a set of parameters takes on one rank. Sets without a common member add up."""

    parameters: float = 0.0
    gradients: float = 0.0
    optimizer: float = 0.0
    #: The trained weights that the optimizer updates here.
    updated: float = 0.0
    #: Whole weights and whole gradients that go over the network when replicas gather or sum them.
    gathered: float = 0.0
    reduced: float = 0.0
    #: Gradients that the ranks of an added axis sum once a step.
    shared: float = 0.0
    #: The largest single tensor among `updated`.
    largest: float = 0.0

    @property
    def held(self) -> float:
        return self.parameters + self.gradients + self.optimizer


def combined(footprints: Iterable[Footprint]) -> Footprint:
    *sums, sizes = zip(Footprint(), *footprints, strict=True)
    return Footprint._make([*map(sum, sums), max(sizes)])


def footprints(ir: IR, mesh: MeshShape) -> dict[str, Footprint]:
    target, skeleton, zero = ir.target, ir.setting.skeleton, Zero.of(ir.target.zero, mesh.zero_ranks)
    result = {}
    for name, layout in ir.layouts.items():
        count, trained = held_elements(ir, name), skeleton.is_trainable(name)
        copies = math.prod(map(mesh.size, layout.zero_axes))
        is_split = zero.optimizer and copies > 1 and layout.zero_dim is not None
        working = count * layout.compute_dtype.itemsize
        master = count * layout.master_dtype(trained).itemsize
        own = master / copies if is_split else master
        weights = own if is_split and zero.weights else working + own * (working != master)
        gathered = working * (copies > 1)
        if not trained:
            result[name] = Footprint(weights, gathered=gathered)
            continue
        # Level 1 sums whole gradients over the microbatches, and only then reduces them to its part.
        gradients = own + master * (is_split and not zero.gradients)
        is_block_matrix = len(layout.shape) > 1 and any(part.isdecimal() for part in name.split("."))
        moments = {"sgd": 0, "adamw": 2, "muon": 1 if is_block_matrix else 2}[target.optimizer]
        reduced, shared = master * (copies > 1), own * layout.has_shared_rows
        result[name] = Footprint(weights, gradients, moments * own, own, gathered, reduced, shared, own)
    return result


def stage_memory(ir: IR, zero: Zero, whole: Footprint, units: list[Footprint], activations: int) -> Memory:
    """`units` are the stage's groups, of which ZeRO has two at a time whole."""
    parameters, gradients = whole.parameters, whole.gradients
    if zero.weights:
        parameters += sum(sorted(unit.gathered for unit in units)[-2:])
    if zero.gradients:
        gradients += 2 * max((unit.reduced for unit in units), default=0)
    # The optimizer's temporaries come when the activations have gone. On CUDA it updates all weights at once.
    scratch = whole.updated if ir.target.device == "cuda" else 2 * whole.largest
    held = [round(each) for each in (parameters, gradients, whole.optimizer)]
    peak = sum(held) + max(activations, round(scratch) if whole.optimizer else 0)
    return Memory._make([*held, activations, peak])
