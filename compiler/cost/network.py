"""Which links each group of ranks uses, and how long a transfer takes on them."""

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from stagecut.compiler.collectives.traffic import Message
from stagecut.compiler.hardware.machines import Machine
from stagecut.compiler.model.axes import DATA, EXPERT, REPLICA, MeshShape


class Route(NamedTuple):
    latency: float = 0.0
    seconds_per_byte: float = 0.0

    def seconds(self, nbytes: float) -> float:
        return self.latency + nbytes * self.seconds_per_byte


class Network:
    """Ranks fill the nodes in their order, and each has its own share of its node's network ports."""

    def __init__(self, machine: Machine, mesh: MeshShape) -> None:
        self._machine, self._width = machine, mesh.ranks_per_stage
        names = [part for name in mesh.sizes for part in ((REPLICA, EXPERT) if name == DATA else (name,))]
        self._names, self._sizes = names, tuple(map(mesh.size, names))
        self._inside = 1 / (machine.node_bandwidth * machine.bandwidth_efficiency)
        self._outside = 1 / (machine.network_bandwidth * machine.bandwidth_efficiency)

    def ring(self, axes: Iterable[str]) -> Route:
        """Once round the ranks that differ on these axes, by the bytes that each sends.

        The members on one node each lead a ring out of it, so their ports add up.
        """
        ranks, nodes, fewest = self._spread(axes)
        if nodes == 1:
            return Route((ranks - 1) * self._machine.node_latency, self._inside)
        latency = (ranks - nodes) * self._machine.node_latency + (nodes - 1) * self._machine.network_latency
        return Route(latency, max(self._inside * (ranks > nodes), self._outside / fewest))

    def all_to_all(self, axis: str) -> Route:
        """What is for other nodes leaves by the rank's own port."""
        ranks, nodes, fewest = self._spread([axis])
        near = (fewest - 1) / max(1, ranks - 1)
        latency = self._machine.node_latency if nodes == 1 else self._machine.network_latency
        return Route(latency, max(near * self._inside, (1 - near) * self._outside))

    def between(self, stage: int, other: int) -> Route:
        """From each rank of a stage to its like in another."""
        first, last = min(stage, other) * self._width, (max(stage, other) + 1) * self._width - 1
        if first // self._machine.ranks_per_node == last // self._machine.ranks_per_node:
            return Route(self._machine.node_latency, self._inside)
        return Route(self._machine.network_latency, self._outside)

    def seconds(self, message: Message) -> float:
        """With the copy that puts the tensor in the order for sending."""
        axis, transfer, nbytes = message.axis.name, message.transfer, message.nbytes
        route = self.all_to_all(axis) if transfer == "all-to-all" else self.ring([axis])
        if transfer == "reduce-scatter" and self._machine.device == "cpu":
            transfer, nbytes = "all-reduce", 2 * nbytes  # Gloo sums the whole, and keeps a part.
        rounds = 2 if transfer == "all-reduce" else 1
        return rounds * route.seconds(nbytes / rounds) + self._machine.memory_seconds(2 * nbytes / rounds)

    def _spread(self, axes: Iterable[str]) -> tuple[int, int, int]:
        places = tuple(sorted(map(self._names.index, axes)))
        return _spread(self._sizes, places, self._machine.ranks_per_node)


@functools.lru_cache(maxsize=4096)
def _spread(sizes: tuple[int, ...], places: tuple[int, ...], per_node: int) -> tuple[int, int, int]:
    """A group's ranks, and of the worst placed one its nodes and the fewest ranks that it has on one."""
    ranks = math.prod(sizes[place] for place in places)
    nodes = np.arange(math.prod(sizes)).reshape(sizes) // per_node
    groups = np.moveaxis(nodes, places, range(-len(places), 0)).reshape(-1, ranks)
    begins = np.diff(groups, axis=1, prepend=-1) != 0
    runs = np.diff(np.flatnonzero(begins), append=begins.size)
    return ranks, int(begins.sum(axis=1).max()), int(runs.min())
