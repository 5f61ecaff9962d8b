"""Finishes a save on a thread, and sees to it that a failure there is not missed."""

import sys
import threading
from concurrent.futures import Future, wait

import torch.distributed as dist

from stagecut.compiler.errors import StagecutError
from stagecut.runtime.checkpoint.save import Save
from stagecut.runtime.checkpoint.snapshot import SnapshotMemory
from stagecut.runtime.job.agreement import AgreedError, gather_objects
from stagecut.runtime.job.host_messages import hang_up
from stagecut.runtime.job.hypercube import neighbours
from stagecut.runtime.job.mesh import Mesh


class _Outcome(Future[None]):
    #: Whether the caller has been given the result or the error.
    seen = False

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.seen = True
        return error


class BackgroundSaves:
    """Runs one save at a time."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh, self._memory = mesh, SnapshotMemory(mesh.device)
        self._last: _Outcome | None = None

    def start(self, save: Save) -> Future[None]:
        """Collective, after `finish`. Returns once the state is copied."""
        group = self._mesh.background_group()
        save.take_snapshot(self._memory)
        outcome = self._last = _Outcome()
        outcome.set_running_or_notify_cancel()
        # Not a daemon, so the process waits for it at exit.
        threading.Thread(
            target=_write, args=(save, group, outcome), name="stagecut-save", daemon=False
        ).start()
        return outcome

    def finish(self) -> None:
        """Collective. Waits for the last save, and raises its failure unless some rank has been given it."""
        if (last := self._last) is None:
            return
        wait([last])
        error = Future.exception(last)
        outcomes = gather_objects((last.seen, error and str(error)), self._mesh.host_group)
        self._last = None
        unseen = not any(seen for seen, _ in outcomes)
        if unseen and (failures := [failure for _, failure in outcomes if failure]):
            raise AgreedError(f"An earlier save failed, so this call did nothing. {failures[0]}") from error


def _write(save: Save, group: dist.ProcessGroup | None, outcome: Future[None]) -> None:
    try:
        save.write(group)
    except AgreedError as error:
        failure: StagecutError = error
    except Exception as error:
        failure = StagecutError(f"{save.failed} A rank died or stalled, so start the job again: {error}")
        if group is not None:
            # Only a dead rank's neighbours notice it. This tells theirs.
            hang_up(neighbours(group.rank(), group.size()), group)
    else:
        outcome.set_result(None)
        return
    try:
        if group is None or group.rank() == 0:
            # The next call that would raise it may be hours away, or never come.
            print(f"stagecut: {failure}", file=sys.stderr, flush=True)
    finally:
        outcome.set_exception(failure)
