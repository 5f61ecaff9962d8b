"""What a group takes for one microbatch, once its kernels, its host's calls and its transfers overlap."""

import math
from collections import defaultdict
from statistics import NormalDist
from typing import NamedTuple

from stagecut.compiler.cost.memory import Footprint
from stagecut.compiler.cost.network import Network
from stagecut.compiler.cost.workload import Load, Seconds
from stagecut.compiler.hardware.machines import Machine
from stagecut.compiler.model.axes import EXPERT
from stagecut.compiler.model.layouts import Zero

COMPUTE, RECOMPUTATION, HOST, REPLICAS = "compute", "recomputation", "host", "data traffic"
OFFLOAD = "offload"
#: The share of a block's weight gradients that is computed while its all-reduces run.
_BESIDE_SUMS = 0.5
#: No router is even. This is the assumed standard deviation of an expert's tokens, as a share of their mean.
_ROUTER_SPREAD = 0.3


class Work(NamedTuple):
    forward: float
    input_grad: float
    weight_grad: float
    #: Bytes held until the backward, from then until the weight gradients, and only while it runs.
    saved: int
    deferred: int
    transient: int
    #: What recomputing it would take off `saved`. Zero if it may not be recomputed, or already is.
    droppable: int
    #: Bytes held on the host until the backward. They are not among `saved`.
    offloaded: int
    #: What its seconds are spent on.
    causes: dict[str, float]

    @property
    def seconds(self) -> float:
        return self.forward + self.input_grad + self.weight_grad


def work_of(
    load: Load, unit: Footprint, machine: Machine, network: Network, zero: Zero, is_split: bool
) -> Work:
    """`unit` has the group's weights, and `is_split` says that W is an action of its own."""
    causes: dict[str, float] = defaultdict(float)
    device, host = list(load.seconds), [each * machine.operation_seconds for each in load.operations]
    device[1] += machine.memory_seconds(3 * load.gradients)
    causes[COMPUTE], causes[RECOMPUTATION] = sum(device) - load.repeated, load.repeated
    cover = _BESIDE_SUMS * load.seconds.weight_grad * (machine.overlaps and not is_split)
    for message, count in load.messages:
        # One without bytes carries the experts' counts, for which the device and the host wait on each other.
        seconds = count * (network.seconds(message) + machine.overhead * (machine.overlaps > message.nbytes))
        if message.backward and message.transfer == "all-reduce":
            seconds, cover = max(0.0, seconds - cover), max(0.0, cover - seconds)
        device[message.backward] += seconds
        host[message.backward] += count * machine.overhead
        causes[f"{message.axis.name} traffic"] += seconds
    if degree := next((each.axis.size for each, _ in load.messages if each.axis.name == EXPERT), 0):
        excess = _busiest_excess(load.experts, degree)
        device = [own + excess * routed for own, routed in zip(device, load.routed, strict=True)]
        causes[f"{EXPERT} traffic"] += excess * sum(load.routed)
    gather = (unit.gather_seconds + unit.latency) * (zero.weights and unit.gathered > 0)
    reduce = (unit.reduce_seconds + unit.latency) * (zero.gradients and unit.reduced > 0)
    # A gradient is reduced once it is whole, which is after W. F and I gather the weights.
    sent = Seconds(gather, gather + reduce * (not is_split), reduce * is_split)
    if machine.overlaps:
        host = [own + machine.overhead * bool(each) for own, each in zip(host, sent, strict=True)]
        busy = _slower(Seconds(*device), Seconds(*host), is_split)
        # What outlasts W goes on beside the next forward, where that leaves the network free.
        spare = max(0.0, busy.forward - gather) * is_split
        whole = _slower(busy, sent._replace(weight_grad=sent.weight_grad - spare), is_split)
    else:
        busy = Seconds(*map(sum, zip(device, host, strict=True)))
        whole = Seconds(*map(sum, zip(busy, sent, strict=True)))
    causes[HOST], causes[REPLICAS] = sum(busy) - sum(device), sum(whole) - sum(busy)
    # A block's activations travel beside its neighbour, which is taken to be like it.
    away, copy = load.offloaded, machine.host_seconds(load.offloaded)
    slowed = _slower(whole, Seconds(copy, copy, 0.0), is_split)
    causes[OFFLOAD] = sum(slowed) - sum(whole)
    droppable = 0 if away else load.droppable
    transient = load.transient + int(load.largest_gradient) + away
    return Work(*slowed, load.saved - away, load.deferred, transient, droppable, away, causes)


def _busiest_excess(experts: int, ranks: int) -> float:
    """All ranks wait for the one with the most tokens. It has this share more than the mean."""
    largest = NormalDist().inv_cdf((ranks - 0.375) / (ranks + 0.25))  # Blom's estimate, of that many draws.
    return largest * _ROUTER_SPREAD * math.sqrt(ranks / max(experts, ranks))


def _slower(own: Seconds, beside: Seconds, is_split: bool) -> Seconds:
    """Of two things that run at the same time. In a whole backward either half hides the other's excess."""
    if is_split:
        return Seconds(*map(max, own, beside))
    input_grad = max(own.input_grad, beside.input_grad + beside.weight_grad - own.weight_grad)
    return Seconds(max(own.forward, beside.forward), input_grad, own.weight_grad)
