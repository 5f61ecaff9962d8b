"""A process's memory, as Linux or the GPU's allocator counts it."""

import ctypes
import re
from pathlib import Path

import torch

from bench.settings import DEVICE

_M_MMAP_THRESHOLD = -3
_RESET_OWN_PEAK = "5"


def follow_live_memory():
    """Makes glibc hand every tensor back when it is freed. Otherwise it keeps some, by chance."""
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 16 << 10)


def _status_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def in_use():
    if DEVICE == "cuda":
        return torch.cuda.memory_allocated()
    ctypes.CDLL(None).malloc_trim(0)
    return _status_bytes("VmRSS")


def peak_during(step, device=DEVICE):
    """The most memory that a step adds to what the process held before it."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - before
    Path("/proc/self/clear_refs").write_text(_RESET_OWN_PEAK)
    before = _status_bytes("VmRSS")
    step()
    return _status_bytes("VmHWM") - before
