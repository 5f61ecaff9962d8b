"""Runs a job's ranks on this host, and passes signals on to them."""

import functools
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch

from stagecut import StagecutError
from stagecut.cli.train.signals import StopRequest
from stagecut.runtime.job.local_ranks import LocalRanks

T = TypeVar("T")


def launch(ranks: int, timeout: float, function: Callable[..., T], *args: Any) -> tuple[T, int]:
    """Returns rank 0's result and the signal that this process had, or 0. Raises the first failure."""
    if 0 < (gpus := torch.cuda.device_count()) < ranks:
        raise StagecutError(
            f"The layout needs {ranks} processes, but this host has {gpus} GPU(s). Use fewer stages or "
            "replicas, torchrun on several hosts, or CUDA_VISIBLE_DEVICES= to train on the CPU."
        )
    local = LocalRanks("spawn")
    with StopRequest(local.terminate) as stop, local:
        results, failures = local.run_once(
            ranks,
            functools.partial(function, *args),
            on_gpus=torch.cuda.is_available(),
            timeout=timedelta(seconds=timeout),
            # Ranks that were started after a signal came have not had it.
            on_start=lambda: local.terminate() if stop.signal else None,
        )
        for rank, failure in failures.items():
            if failure is None and stop.signal:
                raise KeyboardInterrupt  # The ranks had not begun to train, so there was nothing to save.
            raise failure or StagecutError(
                f"Rank {rank} died with exit code {local.processes[rank].exitcode}: killed, crashed or out "
                "of memory. The same command resumes from the last checkpoint, if there is one."
            )
    return results[0], stop.signal
