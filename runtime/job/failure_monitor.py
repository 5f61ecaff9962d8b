"""The thread that learns of other ranks' failures, finds the first cause and unblocks this rank."""

import atexit
import itertools
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress

import torch
import torch.distributed as dist

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.schedules import Action, Kind, Transfer
from stagecut.runtime.job.failure_caller import Caller
from stagecut.runtime.job.failure_log import FailureLog, Report
from stagecut.runtime.job.host_messages import hang_up, is_cut_off
from stagecut.runtime.job.mesh import Mesh

_TICK_SECONDS = 0.5
_ANSWER_SECONDS = 2.0
_LAST_RESORT_SECONDS = 20.0
_MOST_RANKS_SHOWN = 16
_WORK = {
    Kind.FORWARD: "forward",
    Kind.BACKWARD: "backward",
    Kind.INPUT_GRAD: "input gradients",
    Kind.WEIGHT_GRAD: "weight gradients",
}

Note = tuple[object, int | None]


class JobStopped(StagecutError):
    """Another rank, or an earlier call, has failed."""

    def __str__(self) -> str:
        return f"The job has stopped and must be started again. First cause: {super().__str__()}"


def describe(error: BaseException) -> str:
    frames = "".join(traceback.format_tb(error.__traceback__, limit=-6))
    summary = "".join(traceback.format_exception_only(error)).strip()
    return f"raised {summary[:4000]}\n{frames}".rstrip()


def _in_words(action: object) -> str:
    if isinstance(action, Action):
        return f"{action}, the {_WORK[action.kind]} of piece {action.piece} on microbatch {action.microbatch}"
    if isinstance(action, Transfer):
        what = "gradients" if action.backward else "values"
        pieces = f"pieces {action.source} and {action.target}"
        return f"the transfer of microbatch {action.microbatch}'s {what} between {pieces}"
    return str(action)


class Monitor:
    """The training thread writes `note`, `depth`, `calls` and `call`, and reads `cause`, without a lock."""

    def __init__(self, mesh: Mesh, group: dist.ProcessGroup) -> None:
        self.note: Note = (None, None)
        self.depth = 0
        self.calls = 0
        self.call = ""
        self.cause: str | None = None
        self.on_gpu = mesh.device.type == "cuda"
        self.caller = Caller(mesh.device)
        self._mesh, self._group, self._world = mesh, group, dist.group.WORLD
        self._turns = itertools.count()
        self._log = FailureLog(group)
        self._process = os.getpid()
        self._lock = threading.RLock()
        self._closing, self._closed = False, threading.Event()
        self._threads = [threading.Thread(target=self._watch, name="stagecut-failures", daemon=True)]
        self._threads[0].start()
        # The last to be registered runs first, so the others are told before this rank waits for NCCL.
        atexit.register(self.close)

    def report(self, error: BaseException) -> None:
        """Tells the job of this rank's own exception."""
        with self._lock:
            self._halt(f"rank {self._mesh.rank} {describe(error)}")
            # The store may end with this process, and a launcher kills the others as soon as it exits.
            self._await_answers()

    def explain(self, timed_out: bool) -> bool:
        """Looks for the reason behind a broken transfer. Returns whether there is one, in `cause`."""
        with self._lock:
            self._read()
            if self.cause is None:
                self._answer(timed_out)
                self._await_answers(until_cause=True)
                self._read()
            if self.cause is None and (verdict := self._verdict(timed_out)):
                self._halt(verdict)
            return self.cause is not None

    def is_ours(self) -> bool:
        """A forked child has a copy, which must not touch the job."""
        return os.getpid() == self._process

    def close(self) -> None:
        if not self.is_ours() or self._closing:
            return
        self._closing, watcher = True, self._threads[0]
        atexit.unregister(self.close)
        # The last call is watched to its end.
        while (
            watcher.is_alive() and watcher is not threading.current_thread() and self.caller.gpu_is_behind()
        ):
            time.sleep(0.05)
        self._closed.set()
        error = sys.exception() or getattr(sys, "last_value", None)
        # Garbage collection can call this on a monitor thread, or inside the lock.
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(_ANSWER_SECONDS)
        self._leave(error)

    def _leave(self, error: BaseException | None) -> None:
        with self._lock:
            text = (
                f"left the job while the others went on; its last call was {self.call}. "
                "All ranks must make the same calls."
            )
            if error is not None:
                text = describe(error)
            self._log.sync(Report("left", self._mesh.rank, text, self.calls))
            # The others need a moment to read this if the store ends here, or a launcher will end them.
            uncaught = self.cause is None and error is not None and error is getattr(sys, "last_value", None)
            if uncaught or (self._log.ends_with_first_rank and self._mesh.rank == 0):
                self._await_answers()
            self._log.close()

    def _watch(self) -> None:
        if self._mesh.device.type == "cuda":
            torch.cuda.set_device(self._mesh.device)  # Or asking after the GPU would take memory on GPU 0.
        seen, since = self.note, time.monotonic()
        while not self._closed.wait(_TICK_SECONDS):
            if dist.group.WORLD is not self._world and not self.depth:
                return
            with self._lock:
                self._read()
            if self.cause is not None:
                return
            if self.note is not seen:
                seen, since = self.note, time.monotonic()
            else:
                self._look_into(time.monotonic() - since)

    def _look_into(self, silence: float) -> None:
        log, limit = self._log, self._mesh.timeout.total_seconds()
        # Not at once after a call: a question to the GPU would break the user's capture of a CUDA graph.
        if self.depth or (silence > _ANSWER_SECONDS and self.caller.gpu_is_behind()):
            # Gloo raises at the timeout. A GPU only keeps waiting.
            stalled = self.on_gpu and silence > limit
            # Once the store has ended in good order, a rank that finishes cannot say so.
            is_ending = log.lost and 0 in log.heard_from()
            if stalled or (not is_ending and self._neighbour_is_gone()):
                self.explain(timed_out=stalled)
        elif self._mesh.rank not in log.heard_from() and self.caller.is_leaving():
            text = "called destroy_process_group, perhaps after an error, while the others went on."
            with self._lock:
                log.sync(Report("left", self._mesh.rank, text, self.calls))

    def _read(self) -> None:
        log = self._log
        log.sync()
        if causes := log.of_kind("cause"):
            self._halt(causes[0].text)
        elif missed := [entry for entry in log.of_kind("left") if entry.calls < self.calls]:
            ours = f"Rank {self._mesh.rank} has called {self.call}."
            self._halt(f"rank {missed[0].rank} {missed[0].text}\n{ours}")
        elif log.of_kind("status"):
            self._answer()
        elif log.ends_with_first_rank and 0 in log.heard_from():
            # It has finished in good order. Asking a store that is gone would print alarming warnings.
            log.close()

    def _answer(self, timed_out: bool = False) -> None:
        if not timed_out and self._mesh.rank in self._log.heard_from():
            return
        action, peer = self.note
        if not self.depth and self.caller.gpu_is_behind():
            text, peer = f"waits for its GPU to finish {self.call}, its call {self.calls}", self._mesh.rank
        elif not self.depth:
            text, peer = f"is outside the pipeline, after {self.calls} call(s)", None
        elif action is None:
            text = f"is in {self.call}, its call {self.calls}"
        elif peer is not None:
            text = f"waits for rank {peer} at {_in_words(action)}"
        else:
            text = f"is at {_in_words(action)}"
        cut_off = self._cut_off()
        self._log.sync(Report("status", self._mesh.rank, text, self.calls, peer, timed_out, cut_off))

    def _await_answers(self, until_cause: bool = False) -> None:
        log, deadline = self._log, time.monotonic() + _ANSWER_SECONDS
        while len(log.heard_from()) < self._mesh.world_size and time.monotonic() < deadline:
            if log.lost or (until_cause and log.of_kind("cause")):
                return
            time.sleep(0.05)
            log.sync()

    def _verdict(self, timed_out: bool) -> str | None:
        log = self._log
        silent = sorted(set(range(self._mesh.world_size)) - {self._mesh.rank} - log.heard_from())
        statuses = {entry.rank: entry for entry in log.of_kind("status")}
        if timed_out or any(entry.timed_out for entry in statuses.values()):
            awaited = {entry.awaited for entry in statuses.values()}
            unheard = ["the job's store"] if log.lost else [f"rank {rank}" for rank in silent]
            lines = [f"{each} does not answer" for each in unheard]
            # Ranks that are calls behind, wait for nobody, or are awaited are the ones holding up the job.
            ordered = sorted(
                statuses.values(), key=lambda e: (e.calls, e.awaited is not None, e.rank not in awaited)
            )
            lines += [f"rank {entry.rank} {entry.text}" for entry in ordered]
            return (
                f"a rank stalled for the timeout of {self._mesh.timeout.total_seconds():g} s. "
                "Raise the timeout if it is only slow.\n  " + "\n  ".join(lines[:_MOST_RANKS_SHOWN])
            )
        # Only its neighbours can tell that a rank has died.
        cut_off = set(self._cut_off()).union(*(entry.cut_off for entry in statuses.values()))
        dead = [rank for rank in silent if rank in cut_off]
        if dead and log.lost:
            # Survivors have begun to hang up too, and cannot say so. The store lives with the first rank.
            first = silent[0] if log.ends_with_first_rank and silent[0] == 0 else dead[0]
            return f"rank {first} died or hung up, and the job's store is gone."
        if dead:
            return (
                f"rank {', '.join(map(str, dead))} died without a report: killed, crashed or out of memory."
            )
        return None

    def _neighbour_is_gone(self) -> bool:
        """Asks after one neighbour in turn, since each question leaves a posted receive behind."""
        left = {entry.rank for entry in self._log.of_kind("left")}
        present = [rank for rank in self._mesh.host_peers if rank not in left]
        return bool(present) and is_cut_off(present[next(self._turns) % len(present)], self._group)

    def _cut_off(self) -> list[int]:
        return [rank for rank in self._mesh.host_peers if is_cut_off(rank, self._group)]

    def _halt(self, cause: str) -> None:
        """Publishes the cause unless another came first, then breaks all transfers of this rank."""
        if self.cause is not None:
            return
        if not self._log.of_kind("cause"):
            self._log.sync(Report("cause", self._mesh.rank, cause))
        self._answer()
        self.cause = self._log.of_kind("cause")[0].text
        if threading.current_thread() is self._threads[0] and self._is_waiting():
            self._start(self._exit_if_stuck)
        # Aborted kernels leave junk in the results of a call that has already returned.
        if not self.depth and self.caller.gpu_is_behind():
            if self._closing:
                print(f"stagecut: {JobStopped(self.cause)}", file=sys.stderr, flush=True)
            else:
                self.caller.interrupt(JobStopped, self.cause)
        groups = list(self._mesh.groups)
        self._mesh.forget_groups()
        # One communicator's abort can wait for another's kernels, so all start together.
        for group in groups:
            if group.name() == "nccl":
                self._start(group.abort)
        hang_up(self._mesh.host_peers, self._group)
        for group in groups:
            if group.name() == "gloo":
                hang_up([peer for peer in range(group.size()) if peer != group.rank()], group)

    def _start(self, work: Callable[[], object]) -> None:
        thread = threading.Thread(target=work, daemon=True)
        with suppress(RuntimeError):  # Some Pythons start no thread at exit.
            thread.start()
            self._threads.append(thread)

    def _is_waiting(self) -> bool:
        return bool(self.depth) or self.caller.gpu_is_behind() or self.caller.is_leaving()

    def _exit_if_stuck(self) -> None:
        if not self._closed.wait(_LAST_RESORT_SECONDS) and self._is_waiting():
            message = f"stagecut: rank {self._mesh.rank} is stuck and exits. {JobStopped(self.cause)}"
            print(message, file=sys.stderr, flush=True)
            os._exit(1)
