"""Lets torch.distributed make groups on the backend in native/nccl.h as it would on NCCL."""

from datetime import timedelta
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d


class _MatchesByName(type):
    def __instancecheck__(cls, backend):
        return isinstance(backend, torch._C._distributed_c10d.Backend) and backend.name() == "nccl"


class ProcessGroupNCCL(metaclass=_MatchesByName):
    Options = SimpleNamespace

    def __new__(cls, store, rank, size, options):
        gloo = dist.ProcessGroupGloo(store, rank, size, timeout=options._timeout)
        carrier = dist.ProcessGroup(store, rank, size)
        carrier._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, gloo)
        torch.ops.emulated_cuda.add_nccl(carrier.boxed(), options._timeout // timedelta(milliseconds=1))
        return carrier._get_backend(torch.device("cuda"))


def install(library):
    library.register_nccl()
    dist.ProcessGroupNCCL = ProcessGroupNCCL
    vars(distributed_c10d).update(
        ProcessGroupNCCL=ProcessGroupNCCL, _NCCL_AVAILABLE=True, default_pg_nccl_timeout=timedelta(minutes=10)
    )
    torch.cuda.nccl.version = lambda: (2, 28, 9)
