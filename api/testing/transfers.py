"""Records the transfers that torch starts and waits for, and whether compute came between the two.

A TorchDispatchMode would see the same, but torch and stagecut choose other kernels while one is active.
So transfers are seen by a kernel that only passes them on, and compute by the profiler.
"""

import bisect
import contextlib
import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch.autograd import profiler
from torch.utils._pytree import tree_leaves

from stagecut.compiler.errors import StagecutError
from stagecut.runtime.job.host_messages import PROBE_TAG

#: torch's operators by kind, each with the argument that holds what this rank gives.
_OPERATORS = {
    "all_reduce": {"allreduce_": "tensors", "allreduce_coalesced_": "tensors"},
    "all_gather": {
        "allgather_": "input_tensors",
        "_allgather_base_": "input_tensor",
        "allgather_coalesced_": "input_list",
        "allgather_into_tensor_coalesced_": "inputs",
    },
    "reduce_scatter": {
        "reduce_scatter_": "input_tensors",
        "_reduce_scatter_base_": "input_tensor",
        "reduce_scatter_tensor_coalesced_": "inputs",
    },
    "all_to_all": {"alltoall_": "input_tensors", "alltoall_base_": "input"},
    "broadcast": {"broadcast_": "tensors"},
    "reduce": {"reduce_": "tensors"},
    "gather": {"gather_": "input_tensors"},
    "scatter": {"scatter_": "input_tensors"},
    "send": {"send": "tensors"},
    "receive": {"recv_": "tensors", "recv_any_source_": "tensors"},
    "barrier": {"barrier": "tensor"},
}
#: Copies, casts and additions do not count, or packing the next transfer would pass for overlap.
_COMPUTE = re.compile(r"\w+::\w*(mm_?$|mm_v\d$|convolution|attention|attn)")
_START, _WAIT = "stagecut: start of transfer ", "stagecut: wait for transfer "


@dataclass(frozen=True)
class CountedTransfer:
    kind: str
    device: str
    #: What must leave this rank at the least. A backend may send more.
    bytes_sent: int
    #: Whether a matrix product, a convolution or attention was launched between its start and its wait.
    overlapped: bool


@contextlib.contextmanager
def watch_transfers() -> Iterator[list[CountedTransfer]]:
    """Gives a list that holds the transfers of all threads once the block has ended."""
    if torch.autograd._profiler_enabled():
        raise StagecutError("A step cannot be counted while torch's profiler runs. Profile another step.")
    log, transfers = _Log(), list[CountedTransfer]()
    with log.recording(), profiler.profile(use_kineto=True) as profile:
        yield transfers
    assert profile.kineto_results is not None
    transfers += log.transfers([(each.start_ns(), each.name()) for each in profile.kineto_results.events()])


class _Log:
    def __init__(self) -> None:
        self._started: list[tuple[str, str, int]] = []
        #: The transfers that each handle stands for, until it is waited for.
        self._pending: dict[dist.Work, list[int]] = {}
        #: The first transfer of the latest batch. NCCL gives one handle for a whole batch, at its end.
        self._batch_start = 0

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        wait = dist.Work.wait
        start_batch, end_batch = dist.ProcessGroup._start_coalescing, dist.ProcessGroup._end_coalescing

        def noted_wait(work: dist.Work, *args: Any, **kwargs: Any) -> bool:
            for index in self._pending.pop(work, []):
                _mark(f"{_WAIT}{index}")
            return wait(work, *args, **kwargs)

        def noted_start(*args: Any, **kwargs: Any) -> None:
            self._batch_start = len(self._started)
            start_batch(*args, **kwargs)

        def noted_end(*args: Any, **kwargs: Any) -> dist.Work:
            work = end_batch(*args, **kwargs)
            self._pending[work] = list(range(self._batch_start, len(self._started)))
            return work

        with (
            mock.patch.object(dist.Work, "wait", noted_wait),
            mock.patch.object(dist.ProcessGroup, "_start_coalescing", noted_start),
            mock.patch.object(dist.ProcessGroup, "_end_coalescing", noted_end),
            torch.library._scoped_library("c10d", "IMPL") as library,
        ):
            for kind, operators in _OPERATORS.items():
                for name, given in operators.items():
                    kernel = functools.partial(
                        self._start, kind, getattr(torch.ops.c10d, name).default, given
                    )
                    # Every call passes this key, whatever its device, and c10d has no kernels there.
                    library.impl(name, kernel, "ADInplaceOrView", with_keyset=True)
            yield

    def _start(self, kind: str, operator: Any, given: str, keys: Any, *args: Any) -> Any:
        result = operator.redispatch(keys & torch._C._after_ADInplaceOrView_keyset, *args)
        named = dict(zip((each.name for each in operator._schema.arguments), args, strict=False))
        if named.get("tag") == PROBE_TAG:  # The failure monitor asks by the clock, and nothing is ever sent.
            return result
        index, tensor = len(self._started), tree_leaves(args)[0]
        self._started.append((kind, tensor.device.type, _bytes_sent(kind, named[given], named)))
        _mark(f"{_START}{index}")
        if named.get("async_op", True):
            work = dist.Work.unbox(result[-1] if isinstance(result, tuple) else result)
            if work is not None:
                self._pending[work] = [index]
        return result

    def transfers(self, events: list[tuple[int, str]]) -> Iterator[CountedTransfer]:
        times = {name: time for time, name in sorted(events, reverse=True)}
        is_compute = functools.cache(_COMPUTE.match)
        compute = sorted(time for time, name in events if is_compute(name))
        for index, facts in enumerate(self._started):
            # A blocking call has no wait of its own.
            start = times.get(f"{_START}{index}", 0)
            end = times.get(f"{_WAIT}{index}", start) if start else 0
            yield CountedTransfer(*facts, bisect.bisect(compute, start) < bisect.bisect(compute, end))


def _mark(name: str) -> None:
    with profiler.record_function(name):
        pass


def _bytes_sent(kind: str, given: Any, arguments: dict[str, Any]) -> int:
    group = dist.ProcessGroup.unbox(arguments["process_group"])
    rank, ranks = group.rank(), group.size()
    sizes = [each.nbytes for each in tree_leaves(given)]
    total, is_root = sum(sizes), arguments.get("root_rank") == rank
    has_part_for_each = "input_tensors" in arguments and len(sizes) == ranks
    shares = arguments.get("input_split_sizes") or (sizes if has_part_for_each else [1] * ranks)
    for_others = total - total * shares[rank] // max(1, sum(shares))
    return {
        "all_reduce": 2 * total * (ranks - 1) // ranks,
        "all_gather": total * (ranks - 1),
        "reduce_scatter": for_others,
        "all_to_all": for_others,
        "scatter": for_others,
        "broadcast": total if is_root and ranks > 1 else 0,
        "reduce": 0 if is_root else total,
        "gather": 0 if is_root else total,
        "send": total,
    }.get(kind, 0)
