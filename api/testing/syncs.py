"""Finds the lines of code at which the host waits for the GPU."""

import contextlib
import inspect
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

_SYNC_WARNING = "called a synchronizing CUDA operation"
_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_MESSENGERS = (__name__, "warnings", "_py_warnings")


@contextlib.contextmanager
def watch_syncs(device: torch.device) -> Iterator[list[str]]:
    """Gives a list that gains a `file:line` for each sync, on any thread.

    torch reports a sync in one of its own backward kernels at the line that started the backward.
    """
    sources: list[str] = []
    if device.type != "cuda":
        yield sources
        return
    show = warnings.showwarning

    def note_or_show(message: Warning | str, *details: Any, **more: Any) -> None:
        if str(message).startswith(_SYNC_WARNING):
            sources.append(_caller())
        else:
            show(message, *details, **more)

    def noted(wait: Callable[..., None]) -> Callable[..., None]:
        def note_and_wait(*args: Any, **kwargs: Any) -> None:
            sources.append(_caller())
            wait(*args, **kwargs)

        return note_and_wait

    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("always", _SYNC_WARNING)
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        warnings.showwarning = note_or_show
        # torch warns of every sync but these.
        for owner in (torch.cuda, torch.cuda.Event, torch.accelerator):
            stack.enter_context(mock.patch.object(owner, "synchronize", noted(owner.synchronize)))
        stack.callback(torch.cuda.set_sync_debug_mode, torch.cuda.get_sync_debug_mode())
        torch.cuda.set_sync_debug_mode("warn")
        yield sources


def _caller() -> str:
    """The innermost line that is not torch's, nor on the way from there to here."""
    frame = inspect.currentframe()
    while frame:
        file = frame.f_code.co_filename
        if not file.startswith(_TORCH_FOLDER) and frame.f_globals.get("__name__") not in _MESSENGERS:
            return f"{file}:{frame.f_lineno}"
        frame = frame.f_back
    return "torch, on autograd's thread"
