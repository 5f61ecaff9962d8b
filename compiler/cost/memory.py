"""The memory that a rank needs for its parameters and all that goes with them, and the time to move it."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from stagecut.compiler.cost.network import Network
from stagecut.compiler.cost.workload import Weight
from stagecut.compiler.model.axes import MeshShape
from stagecut.compiler.model.layouts import Zero
from stagecut.compiler.target import Target

#: How often an update reads or writes a tensor of the weight's size, with clipping and clearing gradients.
_UPDATE_PASSES = {"sgd": 7, "adamw": 24, "muon": 16}
#: The torch calls that an update makes for each tensor.
_UPDATE_OPERATIONS = 4
_NEWTON_SCHULZ_STEPS = 5


class Memory(NamedTuple):
    """Bytes on one rank."""

    parameters: int
    gradients: int
    optimizer: int
    activations: int
    peak: int
    #: What is offloaded. It is not part of `peak`.
    host: int


class Footprint(NamedTuple):
    """What a set of parameters takes on one rank. Sets without a common member add up."""

    parameters: float = 0.0
    gradients: float = 0.0
    optimizer: float = 0.0
    #: On the host: an offloaded optimizer's weights, gradients and state.
    host: float = 0.0
    #: The trained weights that the optimizer updates here.
    updated: float = 0.0
    #: Whole weights and whole gradients that go over the network when replicas gather or sum them.
    gathered: float = 0.0
    reduced: float = 0.0
    #: Seconds to take those once round the replicas, and the trained ones among the gathered.
    gather_seconds: float = 0.0
    reduce_seconds: float = 0.0
    regather_seconds: float = 0.0
    #: Seconds for the gradients that the ranks of an added axis sum once a step.
    share_seconds: float = 0.0
    update_seconds: float = 0.0
    #: The last two do not add up: the largest tensor among `updated`, and the latency of the longest ring.
    largest: float = 0.0
    latency: float = 0.0

    @property
    def held(self) -> float:
        return self.parameters + self.gradients + self.optimizer


def combined(footprints: Iterable[Footprint]) -> Footprint:
    *sums, sizes, latencies = zip(Footprint(), *footprints, strict=True)
    return Footprint._make([*map(sum, sums), max(sizes), max(latencies)])


def footprint_of(weight: Weight, target: Target, mesh: MeshShape, network: Network) -> Footprint:
    machine, zero = target.machine, Zero.of(target.zero, mesh.zero_ranks)
    copies = math.prod(map(mesh.size, weight.zero_axes))
    is_split = zero.optimizer and copies > 1 and weight.can_split
    working, master = weight.elements * weight.working_size, weight.elements * weight.master_size
    own = master / copies if is_split else master
    on_host = weight.trained and target.steps_on_host
    if on_host:
        weights = working / copies if is_split and zero.weights else working
    else:
        weights = own if is_split and zero.weights else working + own * (working != master)
    latency, per_byte = network.ring(weight.zero_axes)
    per_byte *= 1 - 1 / copies
    frozen = Footprint(
        weights, gathered=working * (copies > 1), gather_seconds=working * per_byte, latency=latency
    )
    if not weight.trained:
        return frozen
    rule = "adamw" if target.optimizer == "muon" and not weight.matrix_side else target.optimizer
    update = (
        machine.memory_seconds(_UPDATE_PASSES[rule] * own) + _UPDATE_OPERATIONS * machine.operation_seconds
    )
    if on_host:  # Gradients come down, and new weights go up.
        update = machine.host_seconds(
            (_UPDATE_PASSES[rule] + 1 + weight.working_size / weight.master_size) * own
        )
    state = {"sgd": 0, "adamw": 2, "muon": 1}[rule] * own
    if rule == "muon":
        flops = _NEWTON_SCHULZ_STEPS * 6 * weight.matrix_side * own / weight.master_size
        update += flops / (machine.bf16_flops * machine.efficiency)
    return frozen._replace(
        # Level 1 sums whole gradients over the microbatches, and only then reduces them to its part.
        gradients=own + master * (is_split and not zero.gradients),
        optimizer=0.0 if on_host else state,
        host=2 * own + state if on_host else 0.0,
        updated=own,
        reduced=master * (copies > 1),
        reduce_seconds=master * per_byte,
        regather_seconds=frozen.gather_seconds,
        share_seconds=own * network.ring(weight.shared_on).seconds_per_byte if weight.shared_on else 0.0,
        update_seconds=update,
        largest=own,
    )


def stage_memory(
    target: Target, zero: Zero, whole: Footprint, units: list[Footprint], activations: int, offloaded: int
) -> Memory:
    """`units` are the stage's groups, of which ZeRO has two at a time whole."""
    parameters, gradients = whole.parameters, whole.gradients
    if zero.weights:
        parameters += sum(sorted(unit.gathered for unit in units)[-2:])
    if zero.gradients:
        gradients += 2 * max((unit.reduced for unit in units), default=0)
    # The optimizer's temporaries come when the activations have gone. On CUDA it updates all weights at once.
    scratch = whole.updated if target.device == "cuda" else 2 * whole.largest
    held = [round(each) for each in (parameters, gradients, whole.optimizer)]
    peak = sum(held) + max(activations, round(scratch) if whole.optimizer else 0)
    host = whole.host + 2 * whole.largest if whole.host else 0
    return Memory._make([*held, activations, peak, round(host) + offloaded])
