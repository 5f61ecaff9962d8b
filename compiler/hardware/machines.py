"""The rates of one device and its links, and what a kernel costs at them."""

from typing import NamedTuple

import torch

#: The CUDA context with the libraries' buffers, and the share of the rest that the allocator wastes.
_CONTEXT_BYTES, _WASTE = 2 << 30, 0.05


class Machine(NamedTuple):
    """For one rank, in bytes and seconds. A link's bandwidth is for one direction."""

    name: str
    device: str
    ranks_per_node: int
    #: The peak FLOPs per second of dense matrix products, and the share of it that large ones reach.
    bf16_flops: float
    fp32_flops: float
    tf32_flops: float
    fp64_flops: float
    efficiency: float
    #: The share of a large product's rate that a fused attention kernel reaches.
    attention_efficiency: float
    #: A product takes as long as if its result had this many more elements, since its last tiles leave
    #: most of the device idle.
    idle_elements: float
    memory: float
    memory_bandwidth: float
    node_bandwidth: float
    node_latency: float
    network_bandwidth: float
    network_latency: float
    #: The host's memory for each rank, and the link to it.
    host_memory: float
    host_bandwidth: float
    #: The share of each bandwidth that is reached.
    bandwidth_efficiency: float
    #: The host's time for one torch call, and for starting an action or a transfer.
    operation_seconds: float
    overhead: float

    @property
    def overlaps(self) -> bool:
        """Whether the host, the kernels and the links work at the same time. On a CPU they share cores."""
        return self.device == "cuda"

    @property
    def peak_flops(self) -> float:
        return max(self.bf16_flops, self.fp32_flops)

    @property
    def flops(self) -> float:
        """The best rate. A `Cost` counts all work as the FLOPs that take as long at this one."""
        return self.peak_flops * self.efficiency

    @property
    def attention_block(self) -> int:
        """How many keys fused attention takes at once. It can only skip such a block whole."""
        return 128 if self.device == "cuda" else 512

    @property
    def usable_memory(self) -> int:
        """What is left for tensors."""
        return max(1, int((self.memory - _CONTEXT_BYTES * (self.device == "cuda")) * (1 - _WASTE)))

    def peak_for(self, dtype: torch.dtype, convolution: bool = False) -> float:
        backend = torch.backends.cudnn.conv if convolution else torch.backends.cuda.matmul  # type: ignore[attr-defined]
        if dtype == torch.float32 and backend.fp32_precision == "tf32":
            return self.tf32_flops
        if dtype in (torch.bfloat16, torch.float16):
            return self.bf16_flops
        return self.fp64_flops if dtype == torch.float64 else self.fp32_flops

    def product(self, flops: float, dtype: torch.dtype, convolution: bool = False) -> float:
        """The cost of that many FLOPs of large products."""
        return flops * self.peak_flops / self.peak_for(dtype, convolution)

    def matmul(self, rows: float, inner: float, columns: float, dtype: torch.dtype, count: int = 1) -> float:
        """The cost of `count` products in one kernel. Small and thin ones run at a lower rate."""
        if not count * rows * inner * columns:
            return 0.0
        # A kernel with a small result divides the inner dimension instead.
        results = count * rows * columns
        arithmetic = self.product(2.0 * inner * (results + min(self.idle_elements, 8 * results)), dtype)
        if not self.overlaps:
            return arithmetic
        moved = (count * inner * (rows + columns) + results) * dtype.itemsize
        return max(arithmetic, self.memory_seconds(moved) * self.flops)

    def elementwise(self, nbytes: float) -> float:
        """The cost of a kernel that reads and writes that many bytes."""
        return self.memory_seconds(2.0 * nbytes) * self.flops

    def host_seconds(self, nbytes: float) -> float:
        """To copy that much to or from the host. A rank's share of the host's memory is about as fast."""
        return nbytes / (self.host_bandwidth * self.bandwidth_efficiency)

    def memory_seconds(self, nbytes: float) -> float:
        return nbytes / (self.memory_bandwidth * self.bandwidth_efficiency)
