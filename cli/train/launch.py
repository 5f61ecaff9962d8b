"""Starts a job's ranks on this host, passes signals on to them, and leaves none behind."""

import multiprocessing
import os
import signal
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from stagecut import StagecutError
from stagecut.cli.train.signals import StopRequest

T = TypeVar("T")
#: How long the other ranks get to report, or to exit, once one has failed or all are done.
_GRACE_SECONDS = 5.0


def launch(ranks: int, timeout: float, function: Callable[..., T], *args: Any) -> tuple[T, int]:
    """Returns rank 0's result and the signal that this process had, or 0. Raises the first failure."""
    if 0 < (gpus := torch.cuda.device_count()) < ranks:
        raise StagecutError(
            f"The layout needs {ranks} processes, but this host has {gpus} GPU(s). Use fewer stages or "
            "replicas, torchrun on several hosts, or CUDA_VISIBLE_DEVICES= to train on the CPU."
        )
    context = multiprocessing.get_context("spawn")
    processes: list[Any] = []
    pipes: list[Any] = []

    def pass_on() -> None:
        for process in processes:
            process.terminate()

    with tempfile.TemporaryDirectory() as folder, StopRequest(pass_on) as stop:
        try:
            for rank in range(ranks):
                ours, theirs = context.Pipe(duplex=False)
                job = (theirs, rank, ranks, os.path.join(folder, "store"), timeout, function, args)
                process = context.Process(target=_run_rank, args=job, name=f"stagecut-rank-{rank}")
                process.start()
                theirs.close()
                processes.append(process)
                pipes.append(ours)
            if stop.signal:
                pass_on()
            results, failures = _collect(pipes)
            for process in processes if not failures else ():
                process.join(_GRACE_SECONDS)
        finally:
            for process in processes:
                process.kill()
                process.join()
    for rank, failure in failures.items():
        if failure is None and stop.signal:
            raise KeyboardInterrupt  # The ranks had not begun to train, so there was nothing to save.
        raise failure or StagecutError(
            f"Rank {rank} died with exit code {processes[rank].exitcode}: killed, crashed or out of memory. "
            "The same command resumes from the last checkpoint, if there is one."
        )
    return results[0], stop.signal


def _collect(pipes: list[Any]) -> tuple[dict[int, Any], dict[int, BaseException | None]]:
    """The results, and the failures in the order that they came. A rank that died has None."""
    results: dict[int, Any] = {}
    failures: dict[int, BaseException | None] = {}
    pending, deadline = list(pipes), None
    while pending and (ready := wait(pending, deadline and max(0.0, deadline - time.monotonic()))):
        for pipe in [each for each in pending if each in ready]:
            pending.remove(pipe)
            try:
                succeeded, value = pipe.recv()
            except (EOFError, ConnectionError):
                succeeded, value = False, None
            (results if succeeded else failures)[pipes.index(pipe)] = value
        if failures and deadline is None:
            deadline = time.monotonic() + _GRACE_SECONDS
    return results, failures


def _run_rank(
    pipe: Connection,
    rank: int,
    ranks: int,
    store: str,
    timeout: float,
    function: Callable[..., Any],
    args: Any,
) -> None:
    # Ctrl-C reaches the parent too, which passes it on as SIGTERM.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // ranks))
    try:
        if torch.cuda.is_available():
            torch.cuda.set_device(rank)
        dist.init_process_group(
            "nccl" if torch.cuda.is_available() else "gloo",
            store=dist.FileStore(store, ranks),
            rank=rank,
            world_size=ranks,
            timeout=timedelta(seconds=timeout),
        )
        result = function(*args)
        dist.destroy_process_group()
        pipe.send((True, result))
    except (StagecutError, ModuleNotFoundError, BrokenPipeError) as error:
        failure = StagecutError(str(error)) if isinstance(error, StagecutError) else error
        failure.add_note(f"On rank {rank}:\n{traceback.format_exc()}")
        pipe.send((False, failure))
    except Exception:
        pipe.send((False, RuntimeError(f"Rank {rank} failed.\n{traceback.format_exc()}")))


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
