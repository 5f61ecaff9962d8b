"""Joins the job and arranges its ranks along named axes."""

import atexit
import math
import os
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.model.axes import CONTEXT, DATA, EXPERT, REPLICA, STAGE, Axis, MeshShape
from stagecut.compiler.private.tensors import mesh_of_one_process
from stagecut.runtime.job import host_messages, hypercube
from stagecut.runtime.job.agreement import any_rank, barrier

_LEAVE_SECONDS = 5.0
_LAZY = "TORCH_GLOO_LAZY_INIT"
_Groups = dict[Hashable, dist.ProcessGroup | None]
#: The groups on the device, for as long as the job's default group lives. A later mesh uses them again, since
#: none can be closed with its mesh: NCCL would wait for the other ranks, and DTensor's caches keep it alive.
_JOB_GROUPS: weakref.WeakKeyDictionary[object, _Groups] = weakref.WeakKeyDictionary()


def default_device_type() -> str:
    """CUDA where there are GPUs, unless the job was started on Gloo alone."""
    on_gloo = dist.is_initialized() and dist.get_backend() == "gloo"
    return "cuda" if torch.cuda.is_available() and not on_gloo else "cpu"


def pick_device(requested: torch.device | str | None = None) -> torch.device:
    """This rank's device. A GPU also becomes the current one."""
    device = torch.device(default_device_type() if requested is None else requested)
    if device.type != "cuda":
        return device
    if device.index is None:
        # A launcher may show each process only its own GPU, or leave the choice to set_device.
        chosen = "LOCAL_RANK" not in os.environ or torch.cuda.device_count() == 1
        is_set = chosen and torch.cuda.is_available()
        device = torch.device(
            "cuda", torch.cuda.current_device() if is_set else int(os.environ.get("LOCAL_RANK", 0))
        )
    if device.index >= torch.cuda.device_count():
        raise StagecutError(
            f"This rank needs {device}, but the host has {torch.cuda.device_count()} GPU(s). "
            "Start at most one process per GPU, or pass device='cpu'."
        )
    torch.cuda.set_device(device)
    return device


def join_job(device: torch.device, timeout: timedelta) -> int:
    """Starts the process group if a launcher set one up and nobody has yet. Returns the world size."""
    if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timeout)
        if device.type == "cuda":
            _leave_at_exit(device, timeout)
    return dist.get_world_size() if dist.is_initialized() else 1


def _leave_at_exit(device: torch.device, timeout: timedelta) -> None:
    """NCCL must finish its work before the process ends. After an uncaught error it might never.

    Destroying it also waits for the node's other ranks, which may go on for long, so that has a deadline.
    """
    asked, idle = threading.Event(), threading.Event()

    def destroy() -> None:
        asked.wait()
        try:
            torch.cuda.set_device(device)
            torch.cuda.synchronize()
        finally:
            idle.set()
        dist.destroy_process_group()

    def leave() -> None:
        # A forked child has no such thread.
        if thread.is_alive() and dist.is_initialized() and not hasattr(sys, "last_value"):
            asked.set()
            idle.wait(timeout.total_seconds())
            thread.join(_LEAVE_SECONDS)

    # Some Pythons start no thread at exit.
    thread = threading.Thread(target=destroy, name="stagecut-exit", daemon=True)
    thread.start()
    atexit.register(leave)


def new_host_group(timeout: timedelta) -> dist.ProcessGroup | None:
    """All ranks on Gloo, each connected only to its neighbours in the hypercube."""
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return None
    # Lazy Gloo connects two ranks on their first message. Only Linux has it, and `new_group` has no option.
    before = os.environ.get(_LAZY)
    os.environ[_LAZY] = str(int(sys.platform == "linux"))
    try:
        group = dist.new_group(backend="gloo", timeout=timeout)
    finally:
        del os.environ[_LAZY]
        if before is not None:
            os.environ[_LAZY] = before
    barrier(group)
    return group


class Mesh:
    """One rank's place in the job, and its groups.

    Ranks count along `stage`, `data` and the added axes, the last one fastest. `data` is `replica` times
    `expert`. A group of one rank is None. A job of one process runs every index of every axis itself, so
    there all sizes are 1.
    """

    def __init__(
        self,
        stages: int,
        expert_degree: int,
        device: torch.device,
        timeout: timedelta,
        axes: Iterable[Axis] = (),
    ) -> None:
        self.device, self.timeout = device, timeout
        self.world_size = dist.get_world_size() if dist.is_initialized() else 1
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        self.alone = self.world_size == 1
        self.stages = stages
        sizes = MeshShape.of(self.world_size, stages, axes).sizes
        #: The axes of `pipe.mesh`.
        self.sizes = dict.fromkeys(sizes, 1) if self.alone else sizes
        self.replicas = self.sizes[DATA]
        self.zero_ranks = self.replicas * self.sizes[CONTEXT]
        #: How many ranks run one stage for one replica.
        self.width = math.prod(list(self.sizes.values())[2:])
        self.expert_degree = 1 if self.alone else expert_degree
        #: The axes whose ranks pass the same batch through the same stage.
        self.added_axes = tuple(self.sizes)[2:]
        self._dims = (STAGE, REPLICA, EXPERT, *self.added_axes)
        inner = [self.sizes[name] for name in self.added_axes]
        self._grid = torch.arange(self.world_size, device="cpu").view(
            -1, self.replicas // self.expert_degree, self.expert_degree, *inner
        )
        self._lengths = dict(zip(self._dims, self._grid.shape, strict=True)) | {DATA: self.replicas}
        self._strides = {name: math.prod(self._grid.shape[at + 1 :]) for at, name in enumerate(self._dims)}
        self._strides[DATA] = self._strides[EXPERT]
        self.stage, self.data_rank, self.expert_rank = map(self.index, (STAGE, DATA, EXPERT))
        self.local_stages = tuple(range(stages)) if self.alone else (self.stage,)
        #: Every group on the device that was made through this mesh and that this rank is in.
        self.groups: list[dist.ProcessGroup] = []

        #: All ranks, on Gloo: for `agreement`, and for messages to `host_peers` that must not wait for a GPU.
        self.host_group = new_host_group(timeout)
        self._background_group: dist.ProcessGroup | None = None
        self.host_peers = hypercube.neighbours(self.rank, self.world_size)
        self._job_groups = {} if self.alone else _JOB_GROUPS.setdefault(dist.group.WORLD, {})
        self._asked_for: Counter[Hashable] = Counter()
        if any_rank([not self._job_groups], self.host_group)[0]:
            self.forget_groups()
        self.world_group = self.new_group([list(range(self.world_size))])
        self._by_axis = {name: self.new_group(self.partition([name])) for name in (*self.sizes, EXPERT)}
        self.pipeline_group, self.data_group, self.expert_group = map(self.group, (STAGE, DATA, EXPERT))
        self._spanning: _Groups = {}
        self._by_ranks: _Groups = {}
        self._remember([list(range(self.world_size))], self.world_group)
        self._remember(self.partition([DATA]), self.data_group)
        self._by_axis[REPLICA] = self.spanning([REPLICA])
        # After `init_process_group(device_id=)` NCCL makes no group without all ranks, not even one of one.
        if self.world_group is not None and getattr(dist.group.WORLD, "bound_device_id", None):
            self._own_group()

    def size(self, axis: str) -> int:
        return self._lengths[axis]

    def index(self, axis: str, rank: int | None = None) -> int:
        """Where a rank lies along the axis. By default this one."""
        return (self.rank if rank is None else rank) // self._strides[axis] % self._lengths[axis]

    def group(self, axis: str) -> dist.ProcessGroup | None:
        """The ranks that differ from this one only along the axis."""
        return self._by_axis[axis]

    def rank_at(self, indices: Mapping[str, int], rank: int | None = None) -> int:
        """The rank with these indices, which on the other axes lies where `rank`, or this one, does."""
        rank = self.rank if rank is None else rank
        return rank + sum((at - self.index(axis, rank)) * self._strides[axis] for axis, at in indices.items())

    def rank_of(self, stage: int) -> int:
        """The rank that runs a stage in this rank's own pipeline."""
        return 0 if self.alone else self.rank_at({STAGE: stage})

    def first_rank_of(self, stage: int, replica: int = 0) -> int:
        return 0 if self.alone else self.rank_at({STAGE: stage, DATA: replica}, 0)

    def lead_of(self, rank: int) -> int:
        """The first of the ranks that pass the same batch as that one."""
        return self.rank_at({DATA: self.index(DATA, rank)}, 0)

    def partition(self, axes: Collection[str], stages: Sequence[int] | None = None) -> list[list[int]]:
        """The sets of ranks that differ only along those axes, among the ranks of `stages` or of all."""
        grid = self._grid if stages is None or self.alone else self._grid[list(stages)]
        names = {*axes, REPLICA, EXPERT} if DATA in axes else axes
        varying = [at for at, name in enumerate(self._dims) if name in names]
        rows = grid.movedim(varying, list(range(-len(varying), 0)))
        return rows.reshape(-1, math.prod(grid.shape[at] for at in varying)).tolist()

    def spanning(
        self, axes: Collection[str], stages: tuple[int, ...] | None = None, places: tuple[int, ...] = ()
    ) -> dist.ProcessGroup | None:
        """This rank's group of that `partition`. All ranks must ask for it, in the same order.

        With `places`, only the ranks at those places of each set form a group.
        """
        key = tuple(axes), stages, places
        if key not in self._spanning:
            sets = [[ranks[at] for at in places] or ranks for ranks in self.partition(axes, stages)]
            self._spanning[key] = self._shared_group(sets)
        return self._spanning[key]

    def _shared_group(self, partition: list[list[int]]) -> dist.ProcessGroup | None:
        """As `new_group`, but it makes none for ranks that it has given one before."""
        if missing := [ranks for ranks in partition if len(ranks) > 1 and tuple(ranks) not in self._by_ranks]:
            self._remember(missing, self.new_group(missing))
        return next((self._by_ranks.get(tuple(ranks)) for ranks in partition if self.rank in ranks), None)

    def _remember(self, partition: list[list[int]], own: dist.ProcessGroup | None) -> None:
        self._by_ranks |= {tuple(ranks): own if self.rank in ranks else None for ranks in partition}

    @cached_property
    def device_mesh(self) -> DeviceMesh:
        """It waits for no other rank, so one rank alone may ask for it."""
        ranks, names = self._grid.view(*self.sizes.values()), tuple(self.sizes)
        if not dist.is_initialized():
            return mesh_of_one_process(self.device.type, names)
        groups: Any = [self.group(name) or self._own_group() for name in names]
        return DeviceMesh.from_group(groups, self.device.type, ranks, mesh_dim_names=names)

    def _own_group(self) -> dist.ProcessGroup | None:
        """Of this rank alone, since a DeviceMesh needs a group for an axis of size 1 too."""
        key = "alone", self.device.type
        if key not in self._job_groups:
            self._job_groups[key] = dist.new_group(
                [self.rank], backend=self._backend, use_local_synchronization=True
            )
        return self._job_groups[key]

    @property
    def _backend(self) -> str:
        return "nccl" if self.device.type == "cuda" else "gloo"

    def background_group(self) -> dist.ProcessGroup | None:
        """A second host group, for one thread beside the training. All ranks first ask at the same point.

        A failure of the training leaves it open, so that a save which has begun can end.
        """
        self._background_group = self._background_group or new_host_group(self.timeout)
        return self._background_group

    def connect_hosts(self, peers: Iterable[int]) -> None:
        """Adds to `host_peers`. Each of them must add this rank at the same point.

        A first message blocks until the peer posts its own. In rising order no ring of ranks can wait.
        """
        if self.host_group is not None:
            for peer in sorted(set(peers) - {self.rank, *self.host_peers}):
                host_messages.swap(None, hypercube.Hop(peer, True, True), self.host_group)
                self.host_peers = [*self.host_peers, peer]

    def new_group(self, partition: list[list[int]]) -> dist.ProcessGroup | None:
        """One group for each list of ranks; it returns this rank's. All ranks must call it alike."""
        kind = self.device.type, self.timeout, tuple(map(tuple, partition))
        # Two groups of the same ranks stay two, so that neither's transfers queue behind the other's.
        self._asked_for[kind] += 1
        key = kind, self._asked_for[kind]
        if key in self._job_groups:
            mine = self._job_groups[key]
            self.groups += [] if mine is None else [mine]
        else:
            mine = self._job_groups[key] = self._connect(partition)
        return mine

    def forget_groups(self) -> None:
        """No later mesh gets the groups made so far, which a failure has broken."""
        self._job_groups.clear()

    def close(self) -> None:
        """Frees the host groups' sockets and threads. It waits for no other rank."""
        groups = self.host_group, self._background_group
        self.host_group = self._background_group = None
        for group in filter(None, groups):
            with suppress(ValueError):  # It has ended with the job.
                dist.destroy_process_group(group)

    def _connect(self, partition: list[list[int]]) -> dist.ProcessGroup | None:
        backend = self._backend
        # At its timeout NCCL kills the process. The monitor, which says why, has to come first.
        timeout = 2 * self.timeout + timedelta(minutes=1) if backend == "nccl" else self.timeout
        mine = None
        for ranks in partition:
            if len(ranks) > 1:
                group = dist.new_group(ranks, timeout=timeout, backend=backend)
                mine = group if self.rank in ranks else mine
        if mine is not None:
            self.groups.append(mine)
            if backend == "nccl":
                # NCCL connects on first use, which blocks; doing it here keeps one order on all ranks.
                dist.all_reduce(torch.zeros(1, device=self.device), group=mine)
        return mine
