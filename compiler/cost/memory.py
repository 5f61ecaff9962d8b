"""The memory that a rank needs for its parameters and all that goes with them."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from stagecut.compiler.cost.work import expert_degrees
from stagecut.compiler.ir.ir import IR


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
    #: The largest single tensor among `updated`.
    largest: float = 0.0

    @property
    def held(self) -> float:
        return self.parameters + self.gradients + self.optimizer


def combined(footprints: Iterable[Footprint]) -> Footprint:
    *sums, sizes = zip(Footprint(), *footprints, strict=True)
    return Footprint._make([*map(sum, sums), max(sizes)])


def footprints(ir: IR, replicas: int) -> dict[str, Footprint]:
    target, skeleton, degrees = ir.target, ir.setting.skeleton, expert_degrees(ir)
    level = target.zero if replicas > 1 else 0
    result = {}
    for name, spec in skeleton.parameters.items():
        degree = degrees.get(name, 1)
        count, copies = math.prod(spec.shape) / degree, max(1, replicas // degree)
        working = count * ir.setting.dtypes.get(name, spec.dtype).itemsize
        master = count * 4 if name in ir.setting.dtypes and skeleton.is_trainable(name) else working
        own = master / copies if level else master
        weights = own if level == 3 else working + own * (working != master)
        gathered = working * (copies > 1)
        if not skeleton.is_trainable(name):
            result[name] = Footprint(weights, gathered=gathered)
            continue
        # Level 1 sums whole gradients over the microbatches, and only then reduces them to its part.
        gradients = own + master * (level == 1 and copies > 1)
        is_block_matrix = len(spec.shape) > 1 and any(part.isdecimal() for part in name.split("."))
        moments = {"sgd": 0, "adamw": 2, "muon": 1 if is_block_matrix else 2}[target.optimizer]
        result[name] = Footprint(weights, gradients, moments * own, own, gathered, master * (copies > 1), own)
    return result


def stage_memory(ir: IR, level: int, whole: Footprint, units: list[Footprint], activations: int) -> Memory:
    """`units` are the stage's groups, of which ZeRO has two at a time whole."""
    parameters, gradients = whole.parameters, whole.gradients
    if level == 3:
        parameters += sum(sorted(unit.gathered for unit in units)[-2:])
    if level >= 2:
        gradients += 2 * max((unit.reduced for unit in units), default=0)
    # The optimizer's temporaries come when the activations have gone. On CUDA it updates all weights at once.
    scratch = whole.updated if ir.target.device == "cuda" else 2 * whole.largest
    held = [round(each) for each in (parameters, gradients, whole.optimizer)]
    peak = sum(held) + max(activations, round(scratch) if whole.optimizer else 0)
    return Memory._make([*held, activations, peak])
