"""Watches the kernels behind each torch call, to learn its cost and effects."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from stagecut.compiler.lowering.shortcuts import quick_result, tensors_among
from stagecut.compiler.nodes import Cost

#: FLOPs of a matrix product that take as long as moving one byte, roughly, by kind of device.
FLOPS_PER_BYTE = {"cpu": 8.0, "cuda": 100.0}
_PRODUCTS = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1}
_NO_TRAFFIC = ("empty", "detach", "_unsafe_view", "lift_fresh")


def storage_id(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata if torch._C._has_storage(tensor) else id(tensor)


@dataclass
class Observed:
    cost: Cost = field(default_factory=Cost)
    random: bool = False
    written: set[int] = field(default_factory=set)


class KernelObserver(TorchDispatchMode):
    def __init__(self, parameter_storages: set[int], device_type: str) -> None:
        super().__init__()
        self.observed = Observed()
        self._parameters = parameter_storages
        self._flops_per_byte = FLOPS_PER_BYTE[device_type]
        self._saved: dict[int, Any] = {}

    def take(self) -> Observed:
        observed, self.observed = self.observed, Observed()
        return observed

    def count_saved(self, tensor: torch.Tensor) -> None:
        """A pack hook. It keeps nothing, so a tensor that outlives its call is held by the model."""
        key = storage_id(tensor)
        if key not in self._parameters and key not in self._saved and key != id(tensor):
            self._saved[key] = tensor.untyped_storage()
            self.observed.cost += Cost(saved_bytes=self._saved[key].nbytes())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = quick_result(func, args, kwargs or {})
        if result is None:
            result = func(*args, **(kwargs or {}))
        if func.namespace == "prim" or func.is_view:
            return result
        name = func.overloadpacket.__name__
        schema = func._schema
        named = dict(zip((each.name for each in schema.arguments), args, strict=False)) | (kwargs or {})
        written = [
            named.get(each.name) for each in schema.arguments if each.alias_info and each.alias_info.is_write
        ]
        if "batch_norm" in name and named.get("training"):
            written += [named.get("running_mean"), named.get("running_var")]
        self.observed.written.update(map(storage_id, tensors_among(written)))
        self.observed.random |= torch.Tag.nondeterministic_seeded in func.tags
        if not name.startswith(_NO_TRAFFIC):
            self.observed.cost += self._cost(name, args, tensors_among([result]))
        return result

    def _cost(self, name: str, args: Any, results: list[torch.Tensor]) -> Cost:
        inputs = tensors_among(args)
        if name in _PRODUCTS:
            left, right = args[_PRODUCTS[name] :][:2]
            return self._product(2.0 * results[0].numel() * left.shape[-1], left, right)
        if name == "convolution":
            positions = (args[0] if args[6] else results[0]).numel()
            return self._product(2.0 * positions * math.prod(args[1].shape[1:]), args[0], args[1])
        differentiable = any(tensor.requires_grad for tensor in inputs)
        if name.startswith("_scaled_dot_product"):
            query, key, value = inputs[:3]
            flops = 2.0 * math.prod(query.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1])
            return Cost(flops, 2.5 * flops * differentiable)
        traffic = 2.0 * self._flops_per_byte * sum(each.numel() * each.element_size() for each in results)
        return Cost(traffic, 1.5 * traffic * differentiable)

    def _product(self, flops: float, *operands: torch.Tensor) -> Cost:
        weights = [storage_id(operand) in self._parameters for operand in operands if operand.requires_grad]
        return Cost(flops, flops * weights.count(False), flops * weights.count(True))
