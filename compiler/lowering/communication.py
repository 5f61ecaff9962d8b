"""Notices when the model's own code calls `torch.distributed`, which no rehearsal or graph may repeat."""

import inspect
from types import CodeType, FrameType

import torch.distributed as dist

from stagecut.compiler.lowering.trace import Trace

_NAMES = """all_reduce all_gather all_gather_into_tensor all_gather_single all_gather_object all_to_all
    all_to_all_single broadcast broadcast_object_list gather gather_object reduce reduce_scatter
    reduce_scatter_tensor reduce_scatter_single scatter scatter_object_list send recv isend irecv"""
COMMUNICATES: frozenset[CodeType] = frozenset(
    inspect.unwrap(getattr(dist, name)).__code__ for name in _NAMES.split() if hasattr(dist, name)
)
_PAIRWISE = ("send", "recv")


def note_communication(trace: Trace, frame: FrameType) -> None:
    """One of `COMMUNICATES` is about to run."""
    name, source = frame.f_code.co_name, trace.own_line()
    trace.frame.give_up(f"it calls torch.distributed.{name} ({source})")
    group = frame.f_locals.get("group") or dist.group.WORLD
    if isinstance(group, dist.ProcessGroup) and not name.endswith(_PAIRWISE):
        trace.scribe.script.collectives[f"{name} ({source})"] = dist.get_process_group_ranks(group)
