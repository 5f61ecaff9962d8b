"""The bindings under `torch.cuda` that a CPU build lacks. They are wrapped, since Dynamo hashes them."""

import contextlib
import ctypes
import time
from types import SimpleNamespace

import torch

# It has an H100's features, so that libraries take the paths that they would take there.
_PROPERTIES = SimpleNamespace(
    name="emulated CUDA device",
    major=9,
    minor=0,
    total_memory=80 << 30,
    multi_processor_count=132,
    memory_clock_rate=2_619_000,
    memory_bus_width=5120,
)


def install(library, count):
    library.register_kernels()
    _install_devices(library, count)
    _install_streams(library)
    _install_memory(library)
    torch.cuda.default_generators = tuple(torch.Generator() for _ in range(count))
    for index, generator in enumerate(torch.cuda.default_generators):
        generator.manual_seed(torch.initial_seed() + 1)
        library.set_generator(index, ctypes.c_void_p(generator._cdata))


def _install_devices(library, count):
    def exchange(index):
        if index >= count:
            raise RuntimeError("CUDA error: invalid device ordinal")
        if index < 0:
            return -1
        before = library.get_device()
        library.set_device(index)
        return before

    vars(torch._C).update(
        _cuda_getDeviceCount=lambda: count,
        _cuda_getDevice=lambda: library.get_device(),
        _cuda_setDevice=exchange,
    )
    vars(torch.cuda).update(
        _initialized=True,
        _device_count_nvml=lambda: count,
        _exchange_device=exchange,
        _maybe_exchange_device=lambda index: exchange(index),
        _get_device_properties=lambda index: _PROPERTIES,
        is_bf16_supported=lambda including_emulation=True: True,
    )


def _install_streams(library):
    class Event:
        def __init__(self, enable_timing=False, blocking=False, interprocess=False):
            self._is_timed, self._moment = enable_timing, None

        def record(self, stream=None):
            self._moment = time.perf_counter()

        def wait(self, stream=None):
            pass

        def query(self):
            library.finish_copies()
            return True

        def synchronize(self):
            library.wait_unchecked(b"Event.synchronize")

        def elapsed_time(self, end):
            if not (self._is_timed and end._is_timed):
                raise ValueError("Both events must be created with argument 'enable_timing=True'.")
            return (end._moment - self._moment) * 1e3

    class Stream(torch.Stream):
        def __new__(cls, device=None, priority=0):
            return super().__new__(cls, torch.device("cuda", torch.cuda._get_device_index(device, True)))

        def wait_event(self, event):
            pass

        def record_event(self, event=None):
            event = event or Event()
            event.record()
            return event

    vars(torch._C).update(
        _cuda_synchronize=lambda: library.wait_unchecked(b"synchronize"),
        _cuda_set_sync_debug_mode=lambda mode: library.set_sync_debug_mode(mode),
        _cuda_get_sync_debug_mode=lambda: library.get_sync_debug_mode(),
        _cuda_getCurrentRawStream=lambda index: 0,
    )
    vars(torch.cuda).update(
        Event=Event,
        Stream=Stream,
        current_stream=lambda device=None: Stream(device),
        default_stream=lambda device=None: Stream(device),
        set_stream=lambda stream: None,
        stream=lambda stream: contextlib.nullcontext(),
    )
    torch.cuda.graphs._cuda_isCurrentStreamCapturing = lambda: False


def _install_memory(library):
    library.memory_in_use.restype = library.peak_memory.restype = ctypes.c_int64

    def statistics(index):
        usage = {"all": {"current": library.memory_in_use(index), "peak": library.peak_memory(index)}}
        return {"allocated_bytes": usage, "reserved_bytes": usage}

    def free_and_total(device=None):
        return _PROPERTIES.total_memory - torch.cuda.memory_allocated(device), _PROPERTIES.total_memory

    resize_on_host, clone_on_host = torch.UntypedStorage.resize_, torch.UntypedStorage.clone

    def clone(storage):
        if storage.device.type != "cuda":
            return clone_on_host(storage)
        with torch._C._DisableTorchDispatch():
            as_bytes = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            return as_bytes.clone().untyped_storage()

    def resize(storage, size):
        if storage.device.type != "cuda":
            return resize_on_host(storage, size)
        library.resize_storage(ctypes.c_void_p(storage._cdata), ctypes.c_size_t(size))
        return storage

    vars(torch._C).update(
        _cuda_memoryStats=statistics,
        _cuda_resetPeakMemoryStats=lambda index: library.reset_peak_memory(index),
        _cuda_emptyCache=lambda: None,
    )
    torch.cuda.mem_get_info = free_and_total
    torch.UntypedStorage.resize_, torch.UntypedStorage.clone = resize, clone
