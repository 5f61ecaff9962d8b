"""Moves weights and gradients between the device and an optimizer on the host.

The host's tensors are pageable, and pass through a few pinned pages. Pinning them whole would take up to
twice their size, and a gradient could then be overwritten where it has to be added to.
"""

from collections import deque
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from stagecut.compiler.execution.offloading import PAGE_BYTES

_PAGES_IN_FLIGHT = 4


def to_device(pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    """Copies each second tensor into the first. The host may write to it again as soon as this returns."""
    sent: deque[torch.cuda.Event] = deque()
    for target, source in _pages(pairs):
        if len(sent) == _PAGES_IN_FLIGHT:
            sent.popleft().synchronize()
        target.copy_(_pinned_like(target).copy_(source), non_blocking=True)
        sent.append(torch.cuda.current_stream(target.device).record_event())


def add_on_host(pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    """Adds each second tensor to the first, while the next pages arrive."""
    arriving: deque[tuple[Tensor, Tensor, torch.cuda.Event]] = deque()

    def add_oldest() -> None:
        target, page, event = arriving.popleft()
        event.synchronize()
        target.add_(page)

    for target, source in _pages(pairs):
        if len(arriving) == _PAGES_IN_FLIGHT:
            add_oldest()
        page = _pinned_like(source).copy_(source, non_blocking=True)
        arriving.append((target, page, torch.cuda.current_stream(source.device).record_event()))
    while arriving:
        add_oldest()


def _pinned_like(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)


def _pages(pairs: Iterable[tuple[Tensor, Tensor]]) -> Iterator[tuple[Tensor, Tensor]]:
    for target, source in pairs:
        if target.is_contiguous() and source.is_contiguous():
            target, source = target.view(-1), source.view(-1)
        if target.numel():
            rows = max(1, PAGE_BYTES * len(target) // target.nbytes)
            yield from zip(target.split(rows), source.split(rows), strict=True)
