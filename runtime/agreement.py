"""Small exchanges between hosts, by which ranks agree on a call before any of them starts it."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from stagecut.runtime.failures import AgreedError

T = TypeVar("T")


def gather_objects(value: T, group: dist.ProcessGroup | None) -> list[T]:
    if group is None:
        return [value]
    gathered: list[Any] = [None] * group.size()
    dist.all_gather_object(gathered, value, group=group)
    return gathered


def any_rank(flags: Sequence[bool], host_group: dist.ProcessGroup | None) -> list[bool]:
    """For each flag, whether some rank has it set."""
    if host_group is None or not flags:
        return list(flags)
    votes = torch.tensor(flags, dtype=torch.uint8, device="cpu")
    dist.all_reduce(votes, dist.ReduceOp.MAX, group=host_group)
    return votes.bool().tolist()


def together(
    work: Callable[[], tuple[T, Sequence[float]]], width: int, group: dist.ProcessGroup | None
) -> tuple[T, list[list[float]]]:
    """Runs `work`, which returns a result and `width` numbers, and gathers every rank's numbers.

    If it raises on any rank, all raise, and the job can go on.
    """
    if group is None:
        result, numbers = work()
        return result, [list(numbers)]
    failure = None
    try:
        result, numbers = work()
    except Exception as error:
        failure, numbers = error, [0.0] * width
    table = torch.empty(group.size(), width + 1, dtype=torch.float64, device="cpu")
    dist.all_gather(
        list(table),
        torch.tensor([failure is not None, *numbers], dtype=torch.float64, device="cpu"),
        group=group,
    )
    rows = table.tolist()
    if any(row[0] for row in rows):
        reports = gather_objects(failure and _describe(failure), group)
        rank, report = next((rank, report) for rank, report in enumerate(reports) if report)
        raise AgreedError(report if len(set(reports)) == 1 else f"On rank {rank}: {report}") from failure
    return result, [row[1:] for row in rows]


def on_all_ranks(work: Callable[[], T], group: dist.ProcessGroup | None) -> T:
    """Runs `work` here; if it raises on any rank, all raise."""
    return together(lambda: (work(), ()), 0, group)[0]


def _describe(error: Exception) -> str:
    is_ours = type(error).__module__.startswith("stagecut")
    return str(error) if is_ours else f"{type(error).__name__}: {error}"
