"""Messages between two hosts on a Gloo group. Peers are ranks of that group."""

import pickle
import struct
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from stagecut.runtime.job.hypercube import Hop

#: Given several interfaces, Gloo picks one by the tag's remainder, and connects each apart. Multiples of
#: this number take that of tag 0, on which pipeline neighbours talk.
_TAG_STEP = 720720
_OBJECT_TAG, _TENSOR_TAG, PROBE_TAG = _TAG_STEP, 2 * _TAG_STEP, 3 * _TAG_STEP
#: Gloo aborts the process if more arrives than was expected. So a first frame of one size holds the length.
_FRAME_BYTES = 4096
_LENGTH = struct.Struct("<Q")


def swap(value: Any, hop: Hop, group: dist.ProcessGroup) -> Any:
    """Sends `value` if the hop sends, and returns the peer's if it receives."""
    works = []
    if hop.receives:
        frame = bytearray(_FRAME_BYTES)
        arrival = group.recv([_tensor(frame)], hop.peer, _OBJECT_TAG)
    if hop.sends:
        content = pickle.dumps(value)
        whole = memoryview(bytearray((_LENGTH.pack(len(content)) + content).ljust(_FRAME_BYTES)))
        parts = filter(None, (whole[:_FRAME_BYTES], whole[_FRAME_BYTES:]))
        works = [group.send([_tensor(part)], hop.peer, _OBJECT_TAG) for part in parts]
    if hop.receives:
        arrival.wait()
        rest = bytearray(max(0, _LENGTH.size + _LENGTH.unpack_from(frame)[0] - _FRAME_BYTES))
        if rest:
            works.append(group.recv([_tensor(rest)], hop.peer, _OBJECT_TAG))
    for work in works:
        work.wait()
    return pickle.loads((frame + rest)[_LENGTH.size :]) if hop.receives else None


def send(tensor: torch.Tensor, peer: int, group: dist.ProcessGroup) -> dist.Work:
    """Starts sending a contiguous tensor of any dtype."""
    return group.send([tensor.view(-1).view(torch.uint8)], peer, _TENSOR_TAG)


def receive(tensor: torch.Tensor, peer: int, group: dist.ProcessGroup) -> dist.Work:
    return group.recv([tensor.view(-1).view(torch.uint8)], peer, _TENSOR_TAG)


def is_cut_off(peer: int, group: dist.ProcessGroup) -> bool:
    """Gloo refuses at once to post a receive on a closed connection. On one not yet made it would block."""
    try:
        _never_answered(peer, group)
    except RuntimeError:
        return True
    return False


def hang_up(peers: list[int], group: dist.ProcessGroup) -> None:
    """Gloo has no abort, but a receive from a connected peer that times out closes all of the group."""
    for peer in peers:
        with suppress(RuntimeError):
            _never_answered(peer, group).wait(timedelta(milliseconds=1))


def _never_answered(peer: int, group: dist.ProcessGroup) -> dist.Work:
    return group.recv([_tensor(bytearray(1))], peer, PROBE_TAG)


def _tensor(memory: bytearray | memoryview) -> torch.Tensor:
    return torch.frombuffer(memory, dtype=torch.uint8)
