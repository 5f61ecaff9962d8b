"""The first part: is there a GPU, and what software drives it?"""

import importlib.metadata
import platform
import sys

from bench.gpu_check.parts import record
from tests import emulated_cuda


def find_gpu():
    """Call it before importing torch."""
    if emulated_cuda.is_possible():
        emulated_cuda.activate()
    import torch

    if not torch.cuda.is_available():
        sys.exit("torch sees no GPU. With its CPU build, and CUDA_VISIBLE_DEVICES unset, one is emulated.")


def main():
    versions = {name: importlib.metadata.version(name) for name in ("torch", "transformers", "pytest")}
    record(Python=platform.python_version(), **versions)
    find_gpu()
    import torch

    gpu = torch.cuda.get_device_properties(0)
    record(device=f"{torch.cuda.device_count()} x {gpu.name}")
    if not emulated_cuda.is_active():
        nccl = ".".join(map(str, torch.cuda.nccl.version()))
        record(memory=f"{gpu.total_memory / 2**30:.0f} GiB", CUDA=torch.version.cuda, NCCL=nccl)


if __name__ == "__main__":
    main()
