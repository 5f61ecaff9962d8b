"""The typical machines that costs are estimated for."""

from collections.abc import Mapping
from typing import NamedTuple

import torch


class Machine(NamedTuple):
    """Rates per second, and the seconds that starting an action or a transfer takes."""

    #: FLOPs of matrix products, by the dtype that they compute in.
    rates: Mapping[torch.dtype, float]
    #: The rate for an fp32 product that torch may round to TF32.
    tf32: float
    memory_bytes: float
    network_bytes: float
    #: Between the ranks of one host, and how many those are.
    host_bytes: float
    ranks_per_host: int
    overhead: float
    #: FLOPs that take as long as a kernel takes to read or write one byte, roughly.
    flops_per_byte: float
    #: How many keys fused attention takes at once. It can only skip such a block whole.
    attention_block: int

    @property
    def flops(self) -> float:
        """The best rate. A `Cost` counts all work as the FLOPs that take as long at this one."""
        return max(self.rates.values())

    def product(self, flops: float, dtype: torch.dtype, convolution: bool = False) -> float:
        """The cost of a product of that many FLOPs."""
        backend = torch.backends.cudnn.conv if convolution else torch.backends.cuda.matmul  # type: ignore[attr-defined]
        if dtype == torch.float32 and backend.fp32_precision == "tf32":
            return flops * self.flops / self.tf32
        return flops * self.flops / self.rates.get(dtype, self.rates[torch.float32])

    def elementwise(self, nbytes: float) -> float:
        """The cost of a kernel that reads and writes that many bytes."""
        return 2.0 * self.flops_per_byte * nbytes


MACHINES = {
    # A core without 16-bit arithmetic, which converts such operands as it goes.
    "cpu": Machine(
        rates={torch.float32: 8e10, torch.float64: 4e10, torch.bfloat16: 4e10, torch.float16: 4e10},
        tf32=8e10,
        memory_bytes=1e10,
        network_bytes=1.4e9,
        host_bytes=1.4e9,
        ranks_per_host=8,
        overhead=3e-4,
        flops_per_byte=8.0,
        attention_block=512,
    ),
    "cuda": Machine(
        rates={torch.float32: 4e13, torch.float64: 4e13, torch.bfloat16: 4e14, torch.float16: 4e14},
        tf32=2e14,
        memory_bytes=3e12,
        network_bytes=5e10,
        host_bytes=2e11,
        ranks_per_host=8,
        overhead=1e-4,
        flops_per_byte=100.0,
        attention_block=128,
    ),
}
