"""CUDA devices and NCCL for a CPU build of torch. docs/gpus.md says what they do and do not show.

Nothing here imports torch, since the device has to be set up first.
"""

import ctypes
import importlib.machinery
import os
import sys
from pathlib import Path

from tests.emulated_cuda import build

#: Names the compiled library. A process that inherits it has the device too.
LIBRARY_VARIABLE = "STAGECUT_EMULATED_CUDA"
_DEFAULT_DEVICES = "0,1,2,3"


def is_possible():
    """A GPU build of torch has taken the names that the emulation needs."""
    return not any(
        (build.torch_folder() / "lib" / f"libtorch_{name}.so").exists() for name in ("cuda", "hip")
    )


def is_active():
    return LIBRARY_VARIABLE in os.environ


def activate():
    """Gives the device to this process and to every Python process that it starts."""
    if is_active():
        return
    if "torch" in sys.modules:
        raise RuntimeError("torch was imported before the emulated CUDA device was set up.")
    here = Path(__file__).parent
    paths = [str(here / "startup"), str(here.parents[1]), os.environ.get("PYTHONPATH")]
    os.environ[LIBRARY_VARIABLE] = str(build.library_path())
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    load_with_torch()


def load_with_torch():
    """CUDA_VISIBLE_DEVICES sets how many devices there are, as it would on a large host."""
    sys.meta_path.insert(0, _TorchFinder())


class _TorchFinder:
    def find_spec(self, name, path=None, target=None):
        devices = os.environ.get("CUDA_VISIBLE_DEVICES", _DEFAULT_DEVICES)
        if name != "torch" or not devices:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        spec.loader = _TorchLoader(name, spec.origin)
        spec.loader.devices = len(devices.split(","))
        return spec


class _TorchLoader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module):
        library = ctypes.CDLL(os.environ[LIBRARY_VARIABLE])
        library.set_device_count(self.devices)
        super().exec_module(module)

        from tests.emulated_cuda import nccl, torch_cuda

        torch_cuda.install(library, self.devices)
        nccl.install(library)
