"""The thread that calls the pipeline, as the monitor's thread sees it between two calls."""

import ctypes
import sys
import threading
import traceback

import torch


class Caller:
    """A call returns once its work is queued on the GPU, so the wait for that work comes outside it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._thread = threading.get_ident()
        self._end: torch.cuda.Event | None = None

    def end_call(self) -> None:
        """Runs on the calling thread, and waits for nothing."""
        self._thread = threading.get_ident()
        if self._device.type == "cuda":
            end = torch.cuda.Event()
            end.record(torch.cuda.current_stream(self._device))
            self._end = end

    def gpu_is_behind(self) -> bool:
        """Whether the GPU has yet to finish the last call."""
        end = self._end
        try:
            return end is not None and not end.query()
        except RuntimeError:  # The GPU has failed, which the caller is told at its next use of it.
            return False

    def is_leaving(self) -> bool:
        """Whether it is destroying the job's groups, which on NCCL waits for the node's other ranks."""
        top = sys._current_frames().get(self._thread)
        return top is not None and any(
            frame.f_code.co_name == "destroy_process_group"
            and frame.f_locals.get("group") in (None, torch.distributed.group.WORLD)
            for frame, _ in traceback.walk_stack(top)
        )

    def interrupt(self, kind: type[Exception], text: str) -> None:
        """Raises `kind(text)` there as soon as it runs Python again, much as Ctrl-C would."""
        # Python takes only a class, and calls it without arguments.
        members = {"__init__": lambda error: kind.__init__(error, text), "__module__": kind.__module__}
        filled = type(kind.__name__, (kind,), members)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self._thread), ctypes.py_object(filled))
