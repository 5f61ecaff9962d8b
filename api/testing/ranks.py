"""Runs a function on several local processes that form one job, on Gloo or on NCCL."""

import faulthandler
import os
import pickle
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from stagecut.compiler.errors import StagecutError, require_choice, require_count
from stagecut.runtime.job.local_ranks import LocalRanks, join_local_job, pack_reply

#: How long a rank that has run out of time gets to write where it is.
_STACK_SECONDS = 0.5
_DIED = "the process died"
#: torch's caches keep some groups of ended jobs alive, and each one's thread wakes a hundred times a second.
_CALLS_PER_PROCESS = 40
#: NCCL refuses two ranks on one GPU of one host, so each poses as a host and they talk through sockets.
_SHARED_GPU = {
    "NCCL_NET": "Socket",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_P2P_DISABLE": "1",
    "NCCL_SHM_DISABLE": "1",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_MNNVL_ENABLE": "0",
}


class RankFailure(StagecutError):
    """A rank raised, died or ran out of time. `failures` has each one's report, earliest first."""

    def __init__(self, failures: dict[int, str]) -> None:
        super().__init__("\n".join(f"rank {rank}: {report}" for rank, report in failures.items()))
        self.failures = failures


class RankPool:
    """Rank processes that are kept between calls, since importing torch takes longer than most tests.

    `preload` names modules to import once for all of them. The first pool of a process decides it.
    With `device="cuda"` the default group is NCCL and each rank has its GPU set. Ranks share GPUs
    if there are too few, which is correct but slow.
    """

    def __init__(self, preload: Sequence[str] = (), *, device: str = "cpu") -> None:
        require_choice("device", device, ["cpu", "cuda"])
        self._gpus = torch.cuda.device_count() if device == "cuda" else 0
        if device == "cuda" and not self._gpus:
            raise StagecutError("device='cuda' needs a GPU, and torch sees none. Use device='cpu'.")
        self._shares_gpus, self._calls = self._gpus == 1, 0
        # An import may start the CUDA driver, which does not survive a fork.
        forks = not (self._gpus and torch.backends.cuda.is_built())
        self._local = LocalRanks("forkserver" if forks else "spawn")
        if forks:
            self._local.context.set_forkserver_preload(["stagecut", "torch._dynamo", *preload])

    def run(self, ranks: int, function: Callable[..., Any], *args: Any, timeout: float = 300) -> list[Any]:
        """Calls `function(*args)` on each rank and returns the results by rank.

        The function must be importable. Each call gets a new process group.
        """
        require_count("ranks", ranks)
        job = pickle.dumps((function, args))
        if 0 < self._gpus < ranks and not self._shares_gpus:
            # NCCL reads its settings once in a process.
            self.close()
            self._shares_gpus = True
        if self._calls == _CALLS_PER_PROCESS:
            self.close()
        self._calls += 1
        while (rank := len(self._local.processes)) < ranks:
            gpu = rank % self._gpus if self._gpus else None
            variables = gpu_sharing_variables(rank) if self._shares_gpus else {}
            self._local.start(_serve, gpu, variables, daemon=True)
        with tempfile.TemporaryDirectory() as folder:
            try:
                for rank in range(ranks):
                    self._local.connections[rank].send((rank, ranks, folder, job, time.monotonic() + timeout))
                return self._collect(ranks, folder, timeout)
            except BaseException:
                self.close()
                raise

    def _collect(self, ranks: int, folder: str, timeout: float) -> list[Any]:
        results, failures = self._local.collect(ranks, timeout)
        if failures:
            raise RankFailure({rank: report or _DIED for rank, report in failures.items()})
        if late := [rank for rank in range(ranks) if rank not in results]:
            error = RankFailure(dict.fromkeys(late, f"no result after {timeout} s"))
            time.sleep(_STACK_SECONDS)
            for rank in late:
                if (stacks := _stacks_file(folder, rank)).exists():
                    error.add_note(f"Rank {rank}'s threads: {stacks.read_text(errors='replace')}")
            raise error
        return [results[rank] for rank in range(ranks)]

    def close(self) -> None:
        self._local.close()
        self._calls = 0

    def __enter__(self) -> "RankPool":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def run_on_ranks(
    ranks: int, function: Callable[..., Any], *args: Any, timeout: float = 300, device: str = "cpu"
) -> list[Any]:
    """`RankPool.run` on processes that end afterwards."""
    with RankPool(device=device) as pool:
        return pool.run(ranks, function, *args, timeout=timeout)


def gpu_sharing_variables(rank: int) -> dict[str, str]:
    """The environment in which NCCL lets this rank share a GPU with others."""
    return {**_SHARED_GPU, "NCCL_HOSTID": f"rank-{rank}"}


def _stacks_file(folder: str, rank: int) -> Path:
    return Path(folder, f"stacks-{rank}")


def _serve(connection: Connection, gpu: int | None, variables: dict[str, str]) -> None:
    os.environ.update(variables)
    torch.set_num_threads(1)
    while True:
        try:
            rank, ranks, folder, job, deadline = connection.recv()
        except EOFError:
            return
        stacks = _stacks_file(folder, rank).open("w")
        faulthandler.dump_traceback_later(max(deadline - time.monotonic(), 1e-3), file=stacks)
        try:
            join_local_job(rank, ranks, folder, gpu)
            everyone = dist.new_group(backend="gloo")
            function, args = pickle.loads(job)
            reply = pack_reply(True, function(*args))
            dist.barrier(everyone)
            dist.destroy_process_group()
        except BaseException:
            reply = pack_reply(False, traceback.format_exc())
        faulthandler.cancel_dump_traceback_later()
        stacks.close()
        connection.send_bytes(reply)
