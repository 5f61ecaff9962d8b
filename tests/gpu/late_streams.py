"""Side streams for the emulated device, whose copies happen as late as CUDA may let them."""

import contextlib
import weakref
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class _Borrowed:
    """Device memory as a queued kernel has it: nothing keeps it from being freed."""

    def __init__(self, tensor):
        self._pinned = tensor if tensor.is_pinned() else None
        self._storage = weakref.ref(tensor.untyped_storage())
        self._view = tensor.storage_offset(), tensor.shape

    def tensor(self):
        if (storage := self._storage()) is None or not storage.nbytes():
            return None
        return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage, *self._view)


class _Side(TorchDispatchMode):
    def __init__(self, log):
        super().__init__()
        self._log, self._queued, self._follows_computation = log, [], False

    def wait_stream(self, stream):
        self._follows_computation = True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func is torch.ops.aten.copy_.default, f"{func} would take or use memory on a side stream"
        assert self._follows_computation, "a copy could overtake the kernels before it"
        target, source, non_blocking = args
        assert non_blocking
        assert target.is_pinned() or source.is_pinned()
        self._queued.append((_Borrowed(target), _Borrowed(source)))
        return target

    def record_event(self):
        copies, self._queued, self._follows_computation = self._queued, [], False
        direction = "in" if copies and copies[0][0].tensor().is_cuda else "out"
        self._log.append(f"start {direction}")

        def happen():
            for pair in copies:
                target, source = (each.tensor() for each in pair)
                if target is None or source is None:
                    self._log.append("freed too early")
                else:
                    target.copy_(source)
            self._log.append(f"wait {direction}")

        return happen


@contextlib.contextmanager
def late_streams():
    """Yields a log. A copy on a side stream happens only when the computing stream waits for its event."""
    log = []
    with (
        mock.patch.object(type(torch.cuda.current_stream()), "wait_event", lambda self, event: event()),
        mock.patch.object(torch.cuda, "Stream", side_effect=lambda device: _Side(log)),
        mock.patch.object(torch.cuda, "stream", lambda side: side),
    ):
        yield log
    assert "freed too early" not in log
