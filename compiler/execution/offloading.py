"""Keeps what a call saves for the backward pass in pinned host memory.

A call's tensors leave while the next call runs, and come back while the backward of that next call runs. So
the device holds those of two calls at a time.

All device memory is taken and freed on the stream that computes, and only after that stream has been told to
wait for the copy that uses it. `record_stream` would keep each block from reuse for as long as the host
runs ahead of the device.
"""

import functools
import weakref
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.private.dispatch import uncompiled
from stagecut.compiler.private.modules import buffers_of, parameters_of
from stagecut.compiler.private.tensors import storage_id, version_of
from stagecut.compiler.structure import tensors_in

#: torch rounds pinned memory up to a power of two, so a large tensor travels as pages of this size.
PAGE_BYTES = 16 << 20
_SMALLEST_BYTES = 4096


class Offloader:
    """Has a stream for each direction, and knows which call came before which."""

    def __init__(self) -> None:
        self._stream = functools.cache(lambda device, outward: torch.cuda.Stream(device))
        #: The call that left last, and the same if it is part of the running forward.
        self._leaving: Callable[[], _Saves | None] = _nothing
        self._previous: Callable[[], _Saves | None] = _nothing

    def begin_forward(self) -> None:
        self._previous = _nothing

    def offloaded(
        self,
        function: Callable[..., Any],
        holders: Iterable[nn.Module],
        prepare: Callable[[Tensor], Tensor],
    ) -> Callable[..., Any]:
        """`holders` have the weights that it reads. `prepare` detaches a tensor to save, or copies it."""
        tables = [table for each in holders for table in (parameters_of(each), buffers_of(each))]

        def run(*args: Any, **kwargs: Any) -> Any:
            # Moving these would free nothing. Every block gets the same masks and rotary tables.
            staying = [each for table in tables for each in table.values() if each is not None]
            staying += [
                each
                for each in tensors_in((args, kwargs))
                if not each.requires_grad or isinstance(each, nn.Parameter)
            ]
            saves = _Saves()
            pack = functools.partial(saves.add, set(map(storage_id, staying)), prepare)
            with torch.autograd.graph.saved_tensors_hooks(uncompiled(pack), self._unpack):
                result = function(*args, **kwargs)
            self._send(saves)
            return result

        return run

    def _send(self, saves: "_Saves") -> None:
        if saves.device is not None:
            self._settle()
            saves.send(self._stream(saves.device, True), self._previous)
            self._leaving = self._previous = weakref.ref(saves)

    def _settle(self) -> None:
        leaving, self._leaving = self._leaving(), _nothing
        if leaving is not None:
            leaving.release()

    def _unpack(self, saved: "_Saved") -> Tensor:
        saves = saved.owner
        if saves is not None and saves.is_sent and not saves.is_reached:
            saves.is_reached = True
            if self._leaving() is not saves:
                self._settle()
            for each in filter(None, (saves, saves.previous())):
                each.fetch(self._stream(each.device, False))
            saves.wait_for_fetch()
        return saved.value()


@dataclass(eq=False)
class _Memory:
    """One storage, as bytes. Several saved tensors may view it."""

    on_device: Tensor | None
    pages: tuple[Tensor, ...] = ()


class _Saved:
    """One tensor. Hooks turn off autograd's check for writes in place, so it has its own."""

    def __init__(self, tensor: Tensor, owner: "_Saves | None" = None, memory: _Memory | None = None) -> None:
        self.owner, self.memory = owner, memory
        self._tensor: Tensor | None = tensor
        self._version, self._was_written = version_of(tensor), False

    def release(self) -> None:
        tensor, self._tensor = self._tensor, None
        assert tensor is not None
        self._was_written = version_of(tensor) != self._version
        self._dtype, self._view = tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride())

    def value(self) -> Tensor:
        if self._was_written if self._tensor is None else version_of(self._tensor) != self._version:
            raise StagecutError(
                "A tensor that an offloaded call needs for its gradient has been modified by an inplace "
                "operation, which autograd refuses without Offload too. Write to a clone of it."
            )
        if self._tensor is not None:
            return self._tensor
        fetched = self.memory.on_device if self.memory else None
        assert fetched is not None
        return fetched.new_empty(0, dtype=self._dtype).set_(fetched.untyped_storage(), *self._view)


class _Saves:
    """Those of one call. Autograd alone keeps them alive, so each is freed once its node has run."""

    def __init__(self) -> None:
        self._tensors: weakref.WeakSet[_Saved] = weakref.WeakSet()
        self._memories: weakref.WeakValueDictionary[tuple[int, int], _Memory] = weakref.WeakValueDictionary()
        self.device: torch.device | None = None
        self.previous: Callable[[], _Saves | None] = _nothing
        self.is_sent = self.is_reached = self._is_away = False
        self._wait_for_send: Callable[[], Any] = _nothing
        self.wait_for_fetch: Callable[[], Any] = _nothing

    def add(self, staying: Collection[int], prepare: Callable[[Tensor], Tensor], tensor: Tensor) -> _Saved:
        moves = _can_move(tensor) and storage_id(tensor) not in staying
        tensor = prepare(tensor)
        if not moves or self.device not in (None, tensor.device):
            return _Saved(tensor)
        self.device = tensor.device
        key = storage_id(tensor), tensor.untyped_storage().nbytes()
        memory = self._memories.get(key)
        if memory is None:
            memory = _Memory(tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()))
            self._memories[key] = memory
        self._tensors.add(saved := _Saved(tensor, self, memory))
        return saved

    def send(self, stream: torch.cuda.Stream, previous: "Callable[[], _Saves | None]") -> None:
        self.is_sent, self.previous = True, previous
        pairs: list[tuple[Tensor, Tensor]] = []
        for memory in self._memories.values():
            assert memory.on_device is not None
            parts = memory.on_device.split(PAGE_BYTES)
            memory.pages = tuple(torch.empty_like(each, device="cpu", pin_memory=True) for each in parts)
            pairs += zip(memory.pages, parts, strict=True)
        self._wait_for_send = self._start(stream, pairs)

    def release(self) -> None:
        """Frees the device's copies, unless the backward has come for them already."""
        self._wait_for_send()
        if not self.is_reached:
            self._is_away = True
            for saved in self._tensors:
                saved.release()
            for memory in self._memories.values():
                memory.on_device = None

    def fetch(self, stream: torch.cuda.Stream) -> None:
        if not self._is_away:
            return
        self._is_away = False
        pairs: list[tuple[Tensor, Tensor]] = []
        for memory in self._memories.values():
            pages, memory.pages = memory.pages, ()
            memory.on_device = torch.empty(sum(map(len, pages)), dtype=torch.uint8, device=self.device)
            pairs += zip(memory.on_device.split(PAGE_BYTES), pages, strict=True)
        self.wait_for_fetch = self._start(stream, pairs)

    def _start(self, side: torch.cuda.Stream, pairs: list[tuple[Tensor, Tensor]]) -> Callable[[], Any]:
        """Copies beside the computation. Calling the result, or dropping this, makes that wait for it."""
        computing = torch.cuda.current_stream(self.device)
        side.wait_stream(computing)
        with torch.cuda.stream(side):
            for target, source in pairs:
                target.copy_(source, non_blocking=True)
        # torch itself keeps pinned memory from reuse until its copies are done.
        in_use = [each for pair in pairs for each in pair if each.is_cuda]
        return weakref.finalize(self, _wait, computing, side.record_event(), in_use)


def _wait(stream: torch.cuda.Stream, event: torch.cuda.Event, in_use: list[Tensor]) -> None:
    stream.wait_event(event)


def _nothing() -> None:
    return None


def _can_move(tensor: Tensor) -> bool:
    """Whether it is worth a copy, and its bytes and strides say all about it."""
    if type(tensor) is not Tensor or not tensor.is_cuda or tensor.layout is not torch.strided:
        return False
    is_special = tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg()
    return not is_special and tensor.untyped_storage().nbytes() >= _SMALLEST_BYTES
