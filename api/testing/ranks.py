"""Runs a function on several local processes that form one Gloo job."""

import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any

import torch
import torch.distributed as dist

from stagecut.compiler.errors import StagecutError, require_count

#: How long the others may take to report after a rank has failed. A death takes longer to notice.
_GRACE_SECONDS, _GRACE_AFTER_DEATH = 2.0, 15.0
_DIED = "the process died"


class RankFailure(StagecutError):
    """A rank raised, died or ran out of time. `failures` has each one's report, earliest first."""

    def __init__(self, failures: dict[int, str]) -> None:
        super().__init__("\n".join(f"rank {rank}: {report}" for rank, report in failures.items()))
        self.failures = failures


class RankPool:
    """Rank processes that are kept between calls, since importing torch takes longer than most tests.

    `preload` names modules to import once for all of them. The first pool of a process decides it.
    """

    def __init__(self, preload: Sequence[str] = ()) -> None:
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(["stagecut", "torch._dynamo", *preload])
        self._workers: list[tuple[Any, Connection]] = []

    def run(self, ranks: int, function: Callable[..., Any], *args: Any, timeout: float = 300) -> list[Any]:
        """Calls `function(*args)` on each rank and returns the results by rank.

        The function must be importable. Each call gets a new process group.
        """
        require_count("ranks", ranks)
        job = pickle.dumps((function, args))
        while len(self._workers) < ranks:
            ours, theirs = self._context.Pipe()
            process = self._context.Process(target=_serve, args=(theirs,), daemon=True)
            process.start()
            theirs.close()
            self._workers.append((process, ours))
        with tempfile.TemporaryDirectory() as folder:
            try:
                for rank in range(ranks):
                    self._workers[rank][1].send((rank, ranks, os.path.join(folder, "store"), job))
                return self._collect(ranks, timeout)
            except BaseException:
                self.close()
                raise

    def _collect(self, ranks: int, timeout: float) -> list[Any]:
        pending: dict[Any, int] = {self._workers[rank][1]: rank for rank in range(ranks)}
        results: dict[int, Any] = {}
        failures: dict[int, str] = {}
        deadline = time.monotonic() + timeout
        while pending and (ready := wait(list(pending), max(0.0, deadline - time.monotonic()))):
            for connection in [each for each in pending if each in ready]:
                rank = pending.pop(connection)
                try:
                    succeeded, value = pickle.loads(connection.recv_bytes())
                except (EOFError, ConnectionError):
                    succeeded, value = False, _DIED
                (results if succeeded else failures)[rank] = value
            if failures:
                grace = _GRACE_AFTER_DEATH if _DIED in failures.values() else _GRACE_SECONDS
                deadline = min(deadline, time.monotonic() + grace)
        if failures or pending:
            raise RankFailure(failures or dict.fromkeys(pending.values(), f"no result after {timeout} s"))
        return [results[rank] for rank in range(ranks)]

    def close(self) -> None:
        for process, connection in self._workers:
            process.kill()
            process.join()
            connection.close()
        self._workers = []

    def __enter__(self) -> "RankPool":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def run_on_ranks(ranks: int, function: Callable[..., Any], *args: Any, timeout: float = 300) -> list[Any]:
    """`RankPool.run` on processes that end afterwards."""
    with RankPool() as pool:
        return pool.run(ranks, function, *args, timeout=timeout)


def _serve(connection: Connection) -> None:
    torch.set_num_threads(1)
    while True:
        try:
            rank, ranks, store_path, job = connection.recv()
        except EOFError:
            return
        try:
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
            store = dist.FileStore(store_path, ranks)
            dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks)
            everyone = dist.new_group()
            function, args = pickle.loads(job)
            # Plain pickle copies tensors; torch's reducers would share memory with this process.
            reply = pickle.dumps((True, function(*args)))
            dist.barrier(everyone)
            dist.destroy_process_group()
        except BaseException:
            reply = pickle.dumps((False, traceback.format_exc()))
        connection.send_bytes(reply)
