"""Schedules as data: what each stage does, in order."""

import enum
from dataclasses import dataclass
from typing import NamedTuple


class Kind(enum.Enum):
    FORWARD = "F"
    BACKWARD = "B"
    INPUT_GRAD = "I"
    WEIGHT_GRAD = "W"


class Action(NamedTuple):
    kind: Kind
    piece: int
    microbatch: int

    def __str__(self) -> str:
        return f"{self.piece}{self.kind.value}{self.microbatch}"


@dataclass(frozen=True)
class Schedule:
    name: str
    microbatches: int
    #: The stage of each piece.
    piece_stages: tuple[int, ...]
    #: Each stage's actions.
    orders: tuple[tuple[Action, ...], ...]


class Link(NamedTuple):
    """Values go from one piece to a later one, not always the next."""

    source: int
    target: int
    #: Whether gradients come back.
    differentiable: bool


class Transfer(NamedTuple):
    """One microbatch's values on a link, or with `backward` their gradients from target to source."""

    source: int
    target: int
    microbatch: int
    backward: bool


class Exchange(NamedTuple):
    """Transfers that a stage posts as one batch, without waiting for them."""

    sends: tuple[Transfer, ...]
    receives: tuple[Transfer, ...]
