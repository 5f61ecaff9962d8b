"""What passed between the host and the emulated device, and between ranks."""

import contextlib
import ctypes
import os
import sys
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from tests.emulated_cuda import LIBRARY_VARIABLE

_Listener = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_int64)


class Entry(NamedTuple):
    name: str
    #: What was copied, or what this rank put into a transfer.
    bytes: int
    #: The innermost line outside torch.
    where: str


@dataclass
class Record:
    #: Each time the host waited for the device.
    syncs: list[Entry] = field(default_factory=list)
    #: Copies between the host and the device.
    copies: list[Entry] = field(default_factory=list)
    #: NCCL operations.
    transfers: list[Entry] = field(default_factory=list)


@contextlib.contextmanager
def recording():
    """Yields a Record of all threads. A real GPU has none, so tests that use it are marked `emulated`."""
    library, record = ctypes.CDLL(os.environ[LIBRARY_VARIABLE]), Record()
    lists = {b"sync": record.syncs, b"copy": record.copies, b"transfer": record.transfers}
    listener = _Listener(lambda kind, name, size: lists[kind].append(Entry(name.decode(), size, _caller())))
    library.set_listener(listener)
    try:
        yield record
    finally:
        library.set_listener(None)


def _caller():
    hidden = tuple(os.path.dirname(each) + os.sep for each in (torch.__file__, __file__))
    frame = sys._getframe()
    while frame and frame.f_code.co_filename.startswith(hidden):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "the backward"
