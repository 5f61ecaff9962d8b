"""`num_items_in_batch`: what a model divides its summed loss by, in place of taking a mean.

A step weighs each microbatch's loss by its share, so each microbatch is given that share of the count. The
sums then add up, and the terms that are means, or a model that ignores the count, still get their mean.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.model.objective import count_rows
from stagecut.runtime.batches import Microbatch
from stagecut.runtime.job.agreement import AgreedError

_NAME = "num_items_in_batch"


class Stated(NamedTuple):
    """The counts in one replica's batch."""

    #: None stands for a microbatch without one.
    values: frozenset[float | None]
    #: Whether each is the number of targets that it came with.
    are_own: bool


def with_count_as_input(value: Any, named: Any, weight: float | None) -> Microbatch:
    """Makes the count a tensor of its own, so that no value of it needs another program."""
    count = named.get(_NAME) if isinstance(named, dict) else None
    if count is None:
        return Microbatch(value, weight)
    try:
        number = float(count)
    except (TypeError, ValueError, RuntimeError):
        raise StagecutError(f"{_NAME} is {count!r}. Pass one number, or leave it out.") from None
    tensor = torch.full(getattr(count, "shape", ()), number, dtype=torch.float32, device="cpu")
    if isinstance(value, dict):
        value = value | {_NAME: tensor}
    else:
        value = tuple(tensor if name == _NAME else item for name, item in named.items())
    return Microbatch(value, weight, tensor)


def stated_in(batches: Sequence[Sequence[Microbatch]]) -> Stated:
    """Each of `batches` came with one count: it is a batch's microbatches, or a ready-made one."""
    counts = [None if (count := each[0].item_count) is None else float(count) for each in batches]
    # A count that was taken before the labels' shift has up to one more for each row.
    are_own = all(
        count is None or 0 <= count - _weight(each) <= sum(count_rows(part.value) for part in each)
        for count, each in zip(counts, batches, strict=True)
    )
    return Stated(frozenset(counts), are_own)


def share_out(batches: Sequence[Sequence[Microbatch]], everywhere: Sequence[Stated], total: float) -> bool:
    """Sets each microbatch's count, from all replicas' and their `total` weight. Says whether any has one."""
    values = frozenset().union(*(each.values for each in everywhere))
    numbers = sorted(each for each in values if each is not None)
    if not numbers:
        return False
    covers_step = len(values) == 1 and numbers[0] >= total
    are_own = not covers_step and all(each.are_own for each in everywhere)
    if len(values) > 1 and not are_own:
        other = "missing" if None in values else f"{numbers[-1]:g}"
        raise AgreedError(
            f"{_NAME} is {numbers[0]:g} in one part of the step and {other} in another. Pass one count for "
            "all replicas and microbatches together, or leave it out to get the mean over all targets."
        )
    for batch in batches:
        whole = _weight(batch) if are_own else total
        for each in batch:
            if each.item_count is not None:
                each.item_count.fill_(float(each.item_count) * each.weight / whole)
    return True


def _weight(batch: Sequence[Microbatch]) -> float:
    return sum(each.weight for each in batch)
