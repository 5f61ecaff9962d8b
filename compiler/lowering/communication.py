"""Notices when the model's own code calls `torch.distributed`, which no rehearsal or graph may repeat."""

from types import FrameType
from typing import Any

import torch.distributed as dist

from stagecut.compiler.lowering.script import Collective
from stagecut.compiler.lowering.trace import Trace
from stagecut.compiler.private.dispatch import group_of_collective, reduction_of

COUNTS_RANKS = dist.get_world_size.__code__


def note_communication(trace: Trace, operator: Any, named: dict[str, Any]) -> None:
    """Every function and method that communicates ends in an operator."""
    if "barrier" in operator.__name__:
        return
    name, source = operator.__name__.partition(".")[0].strip("_"), trace.own_line()
    trace.frame.give_up(f"it calls torch.distributed's {name} ({source})")
    group = group_of_collective(named)
    if group is not None and not name.startswith(("send", "recv")):
        ranks = tuple(dist.get_process_group_ranks(group))
        counts = name != "broadcast" and reduction_of(named) not in ("max", "min", "avg")
        trace.scribe.script.collectives[Collective(name, source, ranks, counts)] = None


def note_count_of_ranks(trace: Trace, frame: FrameType) -> None:
    """`get_world_size` is about to run."""
    caller, group = frame.f_back, frame.f_locals["group"] or dist.group.WORLD
    is_users = caller is not None and trace.scribe.script.authors.is_own(caller.f_globals.get("__name__"))
    if is_users and isinstance(group, dist.ProcessGroup):
        ranks = tuple(dist.get_process_group_ranks(group))
        trace.scribe.script.collectives[Collective(COUNTS_RANKS.co_name, trace.own_line(), ranks)] = None
