"""Joins the job and arranges its ranks as stages x data replicas."""

import atexit
import os
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Hashable, Iterable
from contextlib import suppress
from datetime import timedelta

import torch
import torch.distributed as dist

from stagecut.compiler.errors import StagecutError
from stagecut.runtime.job import host_messages, hypercube
from stagecut.runtime.job.agreement import any_rank, barrier

_LEAVE_SECONDS = 5.0
_LAZY = "TORCH_GLOO_LAZY_INIT"
_Groups = dict[Hashable, dist.ProcessGroup | None]
#: The groups on the device, for as long as the job's default group lives. A later mesh uses them again, since
#: none can be closed with its mesh: NCCL would wait for the other ranks, and DTensor's caches keep it alive.
_JOB_GROUPS: weakref.WeakKeyDictionary[object, _Groups] = weakref.WeakKeyDictionary()


def pick_device(requested: torch.device | str | None = None) -> torch.device:
    """This rank's GPU where there are GPUs, unless the job was started on Gloo alone."""
    if requested is None:
        on_gloo = dist.is_initialized() and dist.get_backend() == "gloo"
        requested = "cuda" if torch.cuda.is_available() and not on_gloo else "cpu"
    device = torch.device(requested)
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

    rank = stage * replicas + data_rank, and data_rank = expert_replica * expert_degree + expert_rank,
    so the ranks that talk most are neighbours. A tensor-parallel axis would go last. A group of one
    rank is None. A job of one process runs every stage and every expert itself.
    """

    def __init__(self, stages: int, expert_degree: int, device: torch.device, timeout: timedelta) -> None:
        self.device, self.timeout = device, timeout
        self.world_size = dist.get_world_size() if dist.is_initialized() else 1
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        self.alone = self.world_size == 1
        self.stages = stages
        self.replicas = 1 if self.alone else self.world_size // stages
        self.expert_degree = 1 if self.alone else expert_degree
        self.stage, self.data_rank = divmod(self.rank, self.replicas)
        self.expert_replica, self.expert_rank = divmod(self.data_rank, self.expert_degree)
        self.local_stages = tuple(range(stages)) if self.alone else (self.stage,)
        #: Every group on the device that was made through this mesh and that this rank is in.
        self.groups: list[dist.ProcessGroup] = []

        #: Ranks by stage, expert replica and expert rank.
        self.grid = torch.arange(self.world_size, device="cpu").view(
            -1, self.replicas // self.expert_degree, self.expert_degree
        )
        by_stage = self.grid.flatten(1)
        #: All ranks, on Gloo: for `agreement`, and for messages to `host_peers` that must not wait for a GPU.
        self.host_group = new_host_group(timeout)
        self.host_peers = hypercube.neighbours(self.rank, self.world_size)
        self._job_groups = {} if self.alone else _JOB_GROUPS.setdefault(dist.group.WORLD, {})
        self._asked_for: Counter[Hashable] = Counter()
        if any_rank([not self._job_groups], self.host_group)[0]:
            self.forget_groups()
        self.world_group = self.new_group([list(range(self.world_size))])
        self.pipeline_group = self.new_group(by_stage.T.tolist())
        self.data_group = self.new_group(by_stage.tolist())
        #: The ranks that exchange tokens, and the ranks that hold the same experts.
        self.expert_group = self.new_group(self.grid.flatten(0, 1).tolist())
        self.expert_replica_group = (
            self.new_group(self.grid.transpose(1, 2).flatten(0, 1).tolist())
            if self.expert_degree > 1
            else self.data_group
        )

    def rank_of(self, stage: int, data_rank: int | None = None) -> int:
        """The rank that runs a stage, by default in this rank's own pipeline."""
        return (
            0 if self.alone else stage * self.replicas + (self.data_rank if data_rank is None else data_rank)
        )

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
        """Frees the host group's sockets and threads. It waits for no other rank."""
        group, self.host_group = self.host_group, None
        if group is not None:
            with suppress(ValueError):  # It has ended with the job.
                dist.destroy_process_group(group)

    def _connect(self, partition: list[list[int]]) -> dist.ProcessGroup | None:
        backend = "nccl" if self.device.type == "cuda" else "gloo"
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
