"""What each action costs, for building and simulating schedules."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.schedules.actions import Kind


class PieceCost(NamedTuple):
    """Seconds and bytes for one microbatch in one piece."""

    forward: float
    input_grad: float
    weight_grad: float
    #: Held from the forward until the backward, or its input-gradient half, ends.
    activation_bytes: int = 0
    #: Held from the end of the input-gradient half until the weight-gradient half ends.
    deferred_bytes: int = 0

    def seconds(self) -> dict[Kind, float]:
        return {
            Kind.FORWARD: self.forward,
            Kind.BACKWARD: self.input_grad + self.weight_grad,
            Kind.INPUT_GRAD: self.input_grad,
            Kind.WEIGHT_GRAD: self.weight_grad,
        }


@dataclass(frozen=True)
class Costs:
    pieces: Sequence[PieceCost]
    #: Seconds for one microbatch on the link (source, target), in either direction.
    transfer_seconds: Mapping[tuple[int, int], float] = field(default_factory=dict)
    #: Seconds that each stage works after its last action, reducing gradients for example.
    end_seconds: Sequence[float] = ()

    def __post_init__(self) -> None:
        figures = [figure for piece in self.pieces for figure in piece]
        for figure in (*figures, *self.transfer_seconds.values(), *self.end_seconds):
            if not 0 <= figure < math.inf:
                raise StagecutError(f"A cost of {figure} is not valid. Use finite numbers of at least 0.")

    def __hash__(self) -> int:
        return hash((tuple(self.pieces), frozenset(self.transfer_seconds.items()), tuple(self.end_seconds)))


def costs_or_equal(costs: Costs | None, piece_stages: Sequence[int]) -> Costs:
    """`costs` once it is known to fit the placement; without it, one second for every F, I and W."""
    if costs is None:
        return Costs((PieceCost(1, 1, 1),) * len(piece_stages))
    if len(costs.pieces) != len(piece_stages):
        raise StagecutError(
            f"There are costs for {len(costs.pieces)} pieces, but the schedule has {len(piece_stages)}. "
            "Give one PieceCost for each piece."
        )
    stages = max(piece_stages) + 1
    if costs.end_seconds and len(costs.end_seconds) != stages:
        raise StagecutError(
            f"end_seconds has {len(costs.end_seconds)} entries, but the schedule has {stages} stages. "
            "Give one for each stage, or none."
        )
    return costs
