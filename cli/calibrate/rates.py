"""Measures a machine's rates, with all ranks busy at once as they are in a step."""

import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

from stagecut import Cluster
from stagecut.compiler.hardware.cluster import RATES
from stagecut.compiler.hardware.presets import MACHINES

#: Work is made larger until one call takes this long, and is then timed for `_SECONDS` or `_ROUNDS` calls.
_LONG_ENOUGH, _SECONDS, _ROUNDS = 0.01, 0.2, 5
_MOST_SIDE, _MOST_ELEMENTS = 8192, 1 << 27
#: More than a processor's caches hold.
_LEAST_ELEMENTS = 1 << 23
_HEADS, _HEAD_WIDTH = 8, 128
_CHAIN = 64

Work = Callable[[], object]


def measure_cluster(device: torch.device, per_node: int) -> tuple[Cluster, list[str]]:
    """Collective. Also returns the rates that it could not measure."""
    bench, on_gpu = _Bench(device), device.type == "cuda"
    rates = bench.products() | bench.memory(per_node) | bench.host() | bench.links(per_node)
    rates["attention_efficiency"] = min(1.0, max(0.01, bench.attention() / rates[bench.usual]))
    rates |= {"efficiency": 1.0, "bandwidth_efficiency": 1.0}
    preset = MACHINES[device.type]
    assumed = [name for name in RATES if name not in rates]
    rates |= {
        name: getattr(preset, name) * preset.bandwidth_efficiency for name in assumed if "bandwidth" in name
    }
    name = f"{torch.cuda.get_device_name(device) if on_gpu else 'CPU'} as measured"
    rounded: dict[str, Any] = {key: float(f"{rate:.3g}") for key, rate in rates.items()}
    machine = preset._replace(name=name, ranks_per_node=per_node, **rounded)
    return Cluster._of(machine, bench.world // per_node), assumed


class _Bench:
    def __init__(self, device: torch.device) -> None:
        self._device, self._on_gpu = device, device.type == "cuda"
        self.world = dist.get_world_size() if dist.is_initialized() else 1
        self._dtype = torch.bfloat16 if self._on_gpu else torch.float32
        self.usual = "bf16_flops" if self._on_gpu else "fp32_flops"

    def products(self) -> dict[str, float]:
        dtypes = {"bf16_flops": torch.bfloat16, "fp32_flops": torch.float32, "fp64_flops": torch.float64}
        found = {name: self._product_rate(dtype) for name, dtype in dtypes.items()}
        rates = {name: rate for name, (rate, _) in found.items()}
        rates["tf32_flops"] = rates["fp32_flops"]
        if self._on_gpu:
            matmul = torch.backends.cuda.matmul
            before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
            rates["tf32_flops"] = self._product_rate(torch.float32)[0]
            matmul.fp32_precision = before
        rate, side = found[self.usual]
        rows, weight = self._random(side // 16, side), self._random(side, side)
        seconds = self._seconds(lambda: functional.linear(rows, weight))
        return rates | {"idle_elements": max(0.0, seconds * rate / (2 * side) - rows.numel())}

    def _product_rate(self, dtype: torch.dtype) -> tuple[float, int]:
        def product(side: int) -> Work:
            rows, weight = self._random(side, side, dtype=dtype), self._random(side, side, dtype=dtype)
            return lambda: functional.linear(rows, weight)

        side, seconds = self._grown(product, 128, _MOST_SIDE)
        return 2 * side**3 / seconds, side

    def attention(self) -> float:
        """Its FLOPs per second, forward and backward, as the cost model counts them."""

        def attend(length: int) -> Work:
            query, key, value = (self._random(1, _HEADS, length, _HEAD_WIDTH).requires_grad_() for _ in "qkv")
            return lambda: functional.scaled_dot_product_attention(query, key, value).sum().backward()

        length, seconds = self._grown(attend, 256, 2 * _MOST_SIDE)
        return 3.5 * 4 * _HEADS * _HEAD_WIDTH * length**2 / seconds

    def memory(self, per_node: int) -> dict[str, float]:
        def scale(elements: int) -> Work:
            values = torch.ones(elements, device=self._device)
            results = torch.empty_like(values)
            return lambda: torch.mul(values, 2, out=results)

        elements, seconds = self._grown(scale, _LEAST_ELEMENTS, _MOST_ELEMENTS)
        host = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / per_node
        rates = {"memory_bandwidth": 8 * elements / seconds, "memory": host, "host_memory": host}
        if not self._on_gpu:
            return rates | {"host_bandwidth": rates["memory_bandwidth"]}
        there, here = torch.ones(elements, device=self._device), torch.empty(elements, pin_memory=True)
        seconds = self._seconds(lambda: here.copy_(there, non_blocking=True))
        memory = torch.cuda.get_device_properties(self._device).total_memory
        return rates | {"memory": memory, "host_bandwidth": 4 * elements / seconds}

    def host(self) -> dict[str, float]:
        """From small layers, each of which is one torch call forward and one backward."""
        layers = (each for _ in range(_CHAIN // 2) for each in (nn.Linear(8, 8, bias=False), nn.Tanh()))
        chain, rows = nn.Sequential(*layers).to(self._device, self._dtype), self._random(8, 8)
        return {"operation_seconds": self._seconds(lambda: chain(rows).sum().backward()) / (2 * _CHAIN)}

    def links(self, per_node: int) -> dict[str, float]:
        """Inside each node, and between the ranks that have the same place on every node."""
        ranks, rates = range(self.world), {}
        inside = [list(ranks[first : first + per_node]) for first in ranks[::per_node]]
        across = [list(ranks[place::per_node]) for place in range(per_node)]
        for name, groups in (("node", inside), ("network", across)):
            if (size := len(groups[0])) > 1:
                group = dist.new_subgroups_by_enumeration(groups)[0]

                def summing(elements: int, group: Any = group) -> Work:
                    values = torch.zeros(elements, device=self._device)
                    return lambda: dist.all_reduce(values, group=group)

                least = self._seconds(summing(size))
                elements, seconds = self._grown(summing, _LEAST_ELEMENTS // 4, _MOST_ELEMENTS)
                rates[f"{name}_bandwidth"] = (
                    2 * (1 - 1 / size) * 4 * elements / max(seconds - least, seconds / 2)
                )
                rates[f"{name}_latency"] = least / (2 * (size - 1))
        return rates

    def _random(self, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        """Zeros would draw less power, and so run faster than real values."""
        return torch.randn(shape, device=self._device).to(dtype or self._dtype)

    def _grown(self, make: Callable[[int], Work], size: int, most: int) -> tuple[int, float]:
        while True:
            work = make(size)
            work()
            if size >= most or self._once(work, 1) >= _LONG_ENOUGH:
                return size, self._seconds(work)
            size *= 2

    def _seconds(self, work: Work) -> float:
        """Of one call among many, since the host runs ahead of a GPU."""
        work()
        calls = min(200, max(1, round(_SECONDS / _ROUNDS / self._once(work, 1))))
        return statistics.median(self._once(work, calls) for _ in range(_ROUNDS))

    def _once(self, work: Work, calls: int) -> float:
        """The slowest rank's time, so that all ranks decide alike."""
        self._slowest(0.0)
        start = time.perf_counter()
        for _ in range(calls):
            work()
        if self._on_gpu:
            torch.cuda.synchronize(self._device)
        return self._slowest(time.perf_counter() - start) / calls

    def _slowest(self, seconds: float) -> float:
        shared = torch.tensor(seconds, dtype=torch.float64, device=self._device)
        if self.world > 1:
            dist.all_reduce(shared, dist.ReduceOp.MAX)
        return shared.item()
