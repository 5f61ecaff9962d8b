"""Decides which rank works on each whole matrix, and when. Every rank computes the same answer."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stagecut.compiler.model.placement import ParameterInfo
from stagecut.runtime.sharding.regions import Selection

#: The elements that a rank handles in one round, unless the largest matrix needs more.
ROUND_ELEMENTS = 1 << 26
_LARGEST_PER_ROUND = 4


class Holding(NamedTuple):
    rank: int
    part: Selection
    #: Whether it has values that no earlier holder has.
    primary: bool


class Matrix(NamedTuple):
    """A parameter, or one expert's slice of a stacked one."""

    name: str
    expert: int | None
    #: As stored. Dimensions after the first are its columns.
    shape: tuple[int, ...]

    @property
    def rows(self) -> int:
        return self.shape[0]

    @property
    def columns(self) -> int:
        return math.prod(self.shape[1:])


@dataclass(frozen=True)
class MatrixTask:
    matrix: Matrix
    owner: int
    #: Each rank's part of the matrix. All of them get their part of the result.
    holders: Mapping[int, Selection]
    #: The holders whose parts the owner puts together.
    sources: tuple[int, ...]


def plan_rounds(
    parameters: Iterable[ParameterInfo], holdings: Mapping[str, Sequence[Holding]]
) -> list[list[MatrixTask]]:
    """One task for each matrix, in rounds that bound the memory of every rank."""
    matrices = [each for info in parameters for each in _matrices(info, holdings[info.name])]
    matrices.sort(key=lambda each: -_cost(each[0]))
    work: Counter[int] = Counter()
    tasks = []
    for matrix, held in matrices:
        owner = min(held, key=lambda holding: work[holding.rank])
        work[owner.rank] += _cost(matrix)
        holders = {holding.rank: holding.part for holding in held}
        tasks.append(MatrixTask(matrix, owner.rank, holders, _sources(matrix, owner, held)))
    return _into_rounds(tasks)


def _matrices(info: ParameterInfo, holdings: Sequence[Holding]) -> Iterator[tuple[Matrix, list[Holding]]]:
    by_expert: defaultdict[int | None, list[Holding]] = defaultdict(list)
    for holding in holdings:
        part = holding.part
        if part.numel and info.stacked:
            inside = holding._replace(part=Selection(part.ranges[1:]))
            for expert in itertools.chain(*part.ranges[0]):
                by_expert[expert].append(inside)
        elif part.numel:
            by_expert[None].append(holding)
    for index, held in by_expert.items():
        yield Matrix(info.name, index, info.shape[1:] if info.stacked else info.shape), held


def _cost(matrix: Matrix) -> int:
    short, long = sorted((matrix.rows, matrix.columns))
    return short * short * (2 * long + short)


def _sources(matrix: Matrix, owner: Holding, held: Sequence[Holding]) -> tuple[int, ...]:
    if owner.part.sizes == matrix.shape:
        return (owner.rank,)
    return tuple(owner.rank if each.part == owner.part else each.rank for each in held if each.primary)


def _into_rounds(tasks: Sequence[MatrixTask]) -> list[list[MatrixTask]]:
    largest = max((math.prod(task.matrix.shape) for task in tasks), default=0)
    budget = max(ROUND_ELEMENTS, _LARGEST_PER_ROUND * largest)
    rounds: defaultdict[int, list[MatrixTask]] = defaultdict(list)
    latest: Counter[int] = Counter()
    used: Counter[tuple[int, int]] = Counter()
    for task in tasks:
        needs = {rank: part.numel for rank, part in task.holders.items()}
        needs[task.owner] = math.prod(task.matrix.shape)
        index = max(latest[rank] for rank in needs)
        if any(used[index, rank] + size > budget for rank, size in needs.items()):
            index += 1
        rounds[index].append(task)
        for rank, size in needs.items():
            latest[rank] = index
            used[index, rank] += size
    return [rounds[index] for index in sorted(rounds)]
