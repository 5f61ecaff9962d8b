"""Ends the job on every rank, with the first cause, when one rank raises, dies or stalls."""

import re
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist

from stagecut.runtime.job.agreement import AgreedError, current_call
from stagecut.runtime.job.failure_monitor import JobStopped, Monitor
from stagecut.runtime.job.mesh import Mesh

# Gloo raises plain RuntimeErrors.
_TRANSFER = re.compile(r"gloo[/\\]|pair closure|Connection (closed|reset) by peer|NCCL")
_TIMEOUT = re.compile(r"Timed out|timeout", re.IGNORECASE)


class FailureWatch:
    """All ranks make one together, and enter `guard` equally often."""

    def __init__(self, mesh: Mesh) -> None:
        self._monitor = None if mesh.host_group is None else Monitor(mesh, mesh.host_group)
        self._finalizer = None
        if self._monitor is not None:
            self._finalizer = weakref.finalize(self, _close, self._monitor, mesh)
            self._finalizer.atexit = False  # The monitor closes itself then.

    def note(self, action: object, peer: int | None = None) -> None:
        """Records what this rank does next and whom it waits for. `action` is formatted only on a stall.

        Raises if the job is over.
        """
        monitor = self._monitor
        if monitor is not None:
            monitor.note = (action, peer)
            if monitor.cause is not None:
                raise JobStopped(monitor.cause)

    @contextmanager
    def guard(self) -> Iterator[None]:
        """Surrounds a collective call. Guards may nest."""
        monitor = self._monitor
        if monitor is None or monitor.depth:
            yield
            return
        self.note(None)
        monitor.calls += 1
        monitor.call = sys._getframe(2).f_code.co_qualname  # Past this generator and `__enter__`.
        monitor.depth, outer = 1, current_call.set(monitor.call)
        try:
            yield
            monitor.caller.end_call()
        except (AgreedError, JobStopped):
            raise
        except BaseException as error:
            broken = _broken_transfer(error)
            if broken is not None and monitor.explain(timed_out=bool(_TIMEOUT.search(str(broken)))):
                raise JobStopped(monitor.cause) from None
            if monitor.cause is not None:
                error.add_note(str(JobStopped(monitor.cause)))
            monitor.report(error)
            raise
        finally:
            monitor.depth = 0
            current_call.reset(outer)
        # Aborted kernels end without an error and leave junk in their outputs.
        if monitor.on_gpu and monitor.cause is not None:
            raise JobStopped(monitor.cause)

    def close(self) -> None:
        """Stops watching, and closes the mesh. It is not collective. Garbage collection does it too."""
        if self._finalizer is not None:
            self._finalizer()
        if self._monitor is not None and self._monitor.cause is None:
            self._monitor = None


def _close(monitor: Monitor, mesh: Mesh) -> None:
    if monitor.is_ours():
        monitor.close()
        mesh.close()


def _broken_transfer(error: BaseException | None) -> BaseException | None:
    """The communication error that this exception is, or was raised from."""
    while error is not None:
        if isinstance(error, dist.DistError) or (
            isinstance(error, RuntimeError) and _TRANSFER.search(str(error))
        ):
            return error
        error = error.__cause__
    return None
