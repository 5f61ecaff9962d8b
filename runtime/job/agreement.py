"""Small exchanges between hosts, by which ranks agree on a call before any of them starts it.

Each takes the hops of `hypercube`. Gloo's own collectives are rings or stars, and must not run on the host
group. A group of None stands for a job of one rank.
"""

import operator
import pickle
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from stagecut.compiler.errors import StagecutError
from stagecut.runtime.job import host_messages, hypercube

T = TypeVar("T")
S = TypeVar("S")

#: The public call that is running. It goes with every exchange, so ranks in different calls find out.
current_call: ContextVar[str] = ContextVar("current_call", default="no call")


class AgreedError(StagecutError):
    """A refusal that all ranks raise at the same point. The job can go on after it."""


def combine(value: T, merge: Callable[[T, T], T], host_group: dist.ProcessGroup | None) -> T:
    """Merges all ranks' values. Neither their order nor a value that comes twice may matter to `merge`."""
    return value if host_group is None else _exchange(value, merge, host_group)


def any_rank(flags: Sequence[bool], host_group: dist.ProcessGroup | None) -> list[bool]:
    """For each flag, whether some rank has it set."""
    if host_group is None or not flags:
        return list(flags)
    votes = _exchange(int.from_bytes(bytes(flags)), operator.or_, host_group)
    return list(map(bool, votes.to_bytes(len(flags))))


def barrier(host_group: dist.ProcessGroup | None) -> None:
    combine(0, operator.or_, host_group)


def gather_objects(value: T, host_group: dist.ProcessGroup | None) -> list[T]:
    return together(lambda: (None, value), host_group)[1]


def on_all_ranks(work: Callable[[], T], host_group: dist.ProcessGroup | None) -> T:
    """Runs `work` here; if it raises on any rank, all raise."""
    return together(lambda: (work(), None), host_group, to_first=True)[0]


def together(
    work: Callable[[], tuple[T, S]], host_group: dist.ProcessGroup | None, *, to_first: bool = False
) -> tuple[T, list[S]]:
    """Runs `work`, which returns a result to keep and one to share, and gathers the shared ones by rank.

    If it raises on any rank, all raise, and the job can go on. With `to_first` only rank 0 gathers.
    """
    if host_group is None:
        kept, shared = work()
        return kept, [shared]
    rank, failure = host_group.rank(), None
    try:
        kept, shared = work()
        own = {rank: pickle.dumps(shared)}
    except Exception as error:
        failure, own = error, {}
    everyone = _exchange(own, operator.or_, host_group, failure, to_first)
    if to_first and rank:
        return kept, []
    return kept, [pickle.loads(everyone[each]) for each in range(len(everyone))]


def broadcast_from_first(tensor: torch.Tensor, host_group: dist.ProcessGroup) -> None:
    """Overwrites a contiguous CPU tensor with rank 0's."""
    rank = host_group.rank()
    if not tensor.numel():
        return
    if rank:
        host_messages.receive(tensor, hypercube.parent(rank), host_group).wait()
    children = hypercube.children(rank, host_group.size())
    for work in [host_messages.send(tensor, child, host_group) for child in children]:
        work.wait()


def _exchange(
    value: Any,
    merge: Callable[[Any, Any], Any],
    group: dist.ProcessGroup,
    failure: Exception | None = None,
    to_first: bool = False,
) -> Any:
    """With `to_first` the values are dicts, which move to lower ranks only."""
    rank, call = group.rank(), current_call.get()
    # The first rank that is in each call with each outcome.
    states = {(call, None if failure is None else _describe(failure)): rank}
    for hop in hypercube.hops(rank, group.size()):
        withheld = to_first and hop.peer > rank
        answer = host_messages.swap((states, {} if withheld else value), hop, group)
        if to_first and not withheld:
            value = {}
        if hop.receives:
            for state, first in answer[0].items():
                states[state] = min(first, states.get(state, first))
            if len(states) == 1:
                value = merge(value, answer[1])
    if len(states) > 1 or failure is not None:
        raise AgreedError(_complaint(states)) from failure
    return value


def _complaint(states: dict[tuple[str, str | None], int]) -> str:
    ordered = sorted((rank, call, report) for (call, report), rank in states.items())
    calls = {call: rank for rank, call, _ in reversed(ordered)}
    if len(calls) > 1:
        listed = ", ".join(
            f"rank {calls[call]} is in {call}" for call in sorted(calls, key=calls.__getitem__)
        )
        return f"The ranks made different calls: {listed}. Every rank must make the same ones, in one order."
    rank, report = next((rank, report) for rank, _, report in ordered if report is not None)
    return report if len(states) == 1 else f"On rank {rank}: {report}"


def _describe(error: Exception) -> str:
    is_ours = type(error).__module__.startswith("stagecut")
    return str(error) if is_ours else f"{type(error).__name__}: {error}"
