"""Starts a job's ranks as processes of this host, collects their replies, and leaves none behind."""

import multiprocessing
import os
import pickle
import signal
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple, Self

import torch
import torch.distributed as dist

from stagecut.compiler.errors import StagecutError

#: How long the others may take to report after a rank has failed. A death takes longer to notice.
_GRACE_SECONDS, _GRACE_AFTER_DEATH = 2.0, 15.0
#: How long a rank that has done its work may take to exit.
_EXIT_SECONDS = 5.0


class Replies(NamedTuple):
    results: dict[int, Any]
    #: What each rank that failed had to say, the earliest first. One that died has None.
    failures: dict[int, Any]


class LocalRanks:
    """Processes by rank, each with a connection to this one."""

    def __init__(self, start_method: str) -> None:
        self.context: Any = multiprocessing.get_context(start_method)
        self.processes: list[Any] = []
        self.connections: list[Connection] = []

    def start(self, target: Callable[..., None], *args: Any, daemon: bool = False) -> None:
        """Adds a rank that runs `target(connection, *args)`."""
        ours, theirs = self.context.Pipe()
        name = f"stagecut-rank-{len(self.processes)}"
        process = self.context.Process(target=target, args=(theirs, *args), name=name, daemon=daemon)
        process.start()
        theirs.close()
        self.processes.append(process)
        self.connections.append(ours)

    def run_once(
        self,
        ranks: int,
        work: Callable[[], Any],
        *,
        on_gpus: bool,
        timeout: timedelta | None = None,
        on_start: Callable[[], None] = lambda: None,
    ) -> Replies:
        """Runs `work` on new ranks of one process group, which then exit. A failure is an exception."""
        with tempfile.TemporaryDirectory() as folder:
            for rank in range(ranks):
                self.start(_run_once, rank, ranks, folder, rank if on_gpus else None, timeout, work)
            on_start()
            replies = self.collect(ranks)
            for process in () if replies.failures else self.processes:
                process.join(_EXIT_SECONDS)
            self._kill()
        return replies

    def collect(self, ranks: int, seconds: float | None = None) -> Replies:
        """A reply from each of the first `ranks`, but for those that run out of time."""
        pending: dict[Any, int] = {self.connections[rank]: rank for rank in range(ranks)}
        results, failures = replies = Replies({}, {})
        deadlines = [] if seconds is None else [time.monotonic() + seconds]
        while pending:
            left = max(0.0, min(deadlines) - time.monotonic()) if deadlines else None
            if not (ready := wait(list(pending), left)):
                break
            for connection in [each for each in pending if each in ready]:
                try:
                    succeeded, value = pickle.loads(connection.recv_bytes())
                except (EOFError, ConnectionError):
                    succeeded, value = False, None
                (results if succeeded else failures)[pending.pop(connection)] = value
            if failures:
                grace = _GRACE_AFTER_DEATH if None in failures.values() else _GRACE_SECONDS
                deadlines.append(time.monotonic() + grace)
        return replies

    def terminate(self) -> None:
        """Sends each rank SIGTERM."""
        for process in self.processes:
            process.terminate()

    def close(self) -> None:
        self._kill()
        for connection in self.connections:
            connection.close()
        self.processes, self.connections = [], []

    def _kill(self) -> None:
        for process in self.processes:
            process.kill()
            process.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def join_local_job(
    rank: int, ranks: int, folder: str, gpu: int | None, timeout: timedelta | None = None
) -> None:
    """Makes the default process group, through a file in `folder`: NCCL with a GPU, and else Gloo."""
    # A Pipeline takes the GPU that LOCAL_RANK names.
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank if gpu is None else gpu), WORLD_SIZE=str(ranks))
    if gpu is not None:
        torch.cuda.set_device(gpu)
    backend, store = "gloo" if gpu is None else "nccl", dist.FileStore(os.path.join(folder, "store"), ranks)
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=timeout)


def pack_reply(succeeded: bool, value: Any) -> bytes:
    """For `connection.send_bytes`. Plain pickle copies tensors, where torch's reducers would share memory."""
    return pickle.dumps((succeeded, value))


def _run_once(
    connection: Connection,
    rank: int,
    ranks: int,
    folder: str,
    gpu: int | None,
    timeout: timedelta | None,
    work: Callable[[], Any],
) -> None:
    # Ctrl-C reaches the parent too, which decides what follows.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // ranks))
    try:
        join_local_job(rank, ranks, folder, gpu, timeout)
        reply = pack_reply(True, work())
        dist.destroy_process_group()
    except (StagecutError, ModuleNotFoundError, BrokenPipeError) as error:
        failure = StagecutError(str(error)) if isinstance(error, StagecutError) else error
        failure.add_note(f"On rank {rank}:\n{traceback.format_exc()}")
        reply = pack_reply(False, failure)
    except Exception:
        reply = pack_reply(False, RuntimeError(f"Rank {rank} failed.\n{traceback.format_exc()}"))
    connection.send_bytes(reply)


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
