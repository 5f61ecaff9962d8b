"""Watches the kernels behind each torch call, to learn its cost and effects."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from stagecut.compiler.graph.nodes import Cost
from stagecut.compiler.hardware.attention_cost import (
    Attention,
    Kernel,
    attention_cost,
    cuda_kernel,
    from_flash_attn,
)
from stagecut.compiler.hardware.machines import Machine
from stagecut.compiler.lowering.shortcuts import quick_result, tensors_among
from stagecut.compiler.private.dispatch import TorchDispatchMode, schema_of
from stagecut.compiler.private.tensors import storage_id
from stagecut.compiler.structure import tensors_in

_PRODUCTS = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1}
_READS_VALUES = frozenset({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape})
_NO_TRAFFIC = ("empty", "detach", "_unsafe_view", "lift_fresh")
_SDPA_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
_FLEX_ARGUMENTS = ("query", "key", "value", "score_mod", "block_mask")


@dataclass
class Observed:
    cost: Cost = field(default_factory=Cost)
    random: bool = False
    #: A kernel read a number or a size from a tensor's values, which a fake made from a number can answer.
    reads_number: bool = False
    fused_attention: bool = False
    written: set[int] = field(default_factory=set)
    #: The storages that `cost` counts as saved.
    saved: list[int] = field(default_factory=list)


class KernelObserver(TorchDispatchMode):
    """Prices kernels for `machine`, which the tensors need not be on."""

    def __init__(self, parameter_storages: set[int], machine: Machine) -> None:
        super().__init__()
        self.observed = Observed()
        self._parameters = parameter_storages
        self._device_type, self.machine = machine.device, machine
        self._saved: dict[int, Any] = {}
        #: Hears of each operator of `torch.distributed`, with its arguments by name.
        self.on_communication: Callable[[Any, dict[str, Any]], None] = lambda operator, named: None

    def take(self) -> Observed:
        observed, self.observed = self.observed, Observed()
        return observed

    def count_saved(self, tensor: torch.Tensor) -> None:
        """A pack hook. It keeps nothing, so a tensor that outlives its call is held by the model."""
        key = storage_id(tensor)
        if key not in self._parameters and key not in self._saved and key != id(tensor):
            self._saved[key] = tensor.untyped_storage()
            self.observed.saved.append(key)
            self.observed.cost += Cost(saved_bytes=self._saved[key].nbytes())

    def is_saved(self, tensor: torch.Tensor) -> bool:
        return storage_id(tensor) in self._saved

    def reprice(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        """After attention or dropout, counts the device's kernel in place of those that ran."""
        kernel: Kernel
        if func is torch.nn.functional.dropout and self._device_type == "cuda":
            return self._reprice_dropout(args, kwargs, result)
        if func is torch.nn.functional.scaled_dot_product_attention and self._device_type == "cuda":
            call = _attention(dict(zip(_SDPA_ARGUMENTS, args, strict=False)) | kwargs, result.dtype)
            # A build of torch may lack the fused kernels, which shows when the call is traced on its GPU.
            has_fused = self.observed.fused_attention or torch.backends.cuda.is_flash_attention_available()
            kernel = cuda_kernel(call) if has_fused or not result.is_cuda else "math"
        elif getattr(func, "__name__", "") == "flex_attention":
            named = dict(zip(_FLEX_ARGUMENTS, args, strict=False)) | kwargs
            result = tensors_among([result])[0]
            # Which blocks a mask skips depends on its values. Most that are trained with are causal.
            call = _attention(named, result.dtype)._replace(is_causal=named.get("block_mask") is not None)
            kernel = "flash"
        else:
            return
        self._replace(attention_cost(call, kernel, self.machine, result.requires_grad))
        if kernel != "math" and result.requires_grad:
            for tensor in tensors_among([call.query, call.key, call.value, call.mask, result]):
                if tensor.dtype == call.dtype:
                    self.count_saved(tensor)
                elif tensor is not call.mask:  # Autocast made a copy.
                    self.observed.cost += Cost(saved_bytes=tensor.numel() * call.dtype.itemsize)

    def _reprice_dropout(self, args: Any, kwargs: Any, result: torch.Tensor) -> None:
        """Out of place it is one kernel, which keeps a byte for each element. A CPU runs three."""
        if self.observed.random and result is not (args[0] if args else kwargs["input"]):
            elements, trains = result.numel(), result.requires_grad
            traffic = self.machine.elementwise(elements * (result.element_size() + 0.5))
            self._replace(Cost(traffic, traffic * trains, saved_bytes=elements * trains))

    def _replace(self, cost: Cost) -> None:
        while self.observed.saved:
            del self._saved[self.observed.saved.pop()]
        self.observed.cost = cost

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_kernel = not (func.namespace == "prim" or func.is_view)
        named = by_name(func, args, kwargs) if is_kernel else {}
        if is_kernel:
            # Also if fake tensors cannot run it.
            self.observed.written.update(map(storage_id, written_by(func, named)))
        if "c10d" in func.namespace:
            self.on_communication(func, named)
            for each in tensors_in(args):
                each.constant = None  # type: ignore[attr-defined]  # Or the real kernel runs, on this rank alone.
        result = quick_result(func, args, kwargs or {})
        if result is None:
            result = func(*args, **(kwargs or {}))
        if not is_kernel:
            return result
        name = func.overloadpacket.__name__
        self.observed.reads_number |= not _READS_VALUES.isdisjoint(func.tags)
        self.observed.random |= is_random(func, named)
        if attention := _fused_attention(func, named):
            self.observed.fused_attention = True
            trains = any(each.requires_grad for each in tensors_among(args))
            kernel: Kernel = "flash" if attention.mask is None or self._device_type == "cpu" else "efficient"
            cost = attention_cost(attention, kernel, self.machine, trains)
            self.observed.cost += replace(cost, saved_bytes=0)  # The pack hook sees what it keeps.
        elif not name.startswith(_NO_TRAFFIC):
            self.observed.cost += self._cost(name, args, tensors_among([result]))
        return result

    def _cost(self, name: str, args: Any, results: list[torch.Tensor]) -> Cost:
        machine = self.machine
        if name in _PRODUCTS:
            left, right = args[_PRODUCTS[name] :][:2]
            (rows, inner), columns, count = left.shape[-2:], right.shape[-1], math.prod(left.shape[:-2])
            shapes = (rows, inner, columns), (rows, columns, inner), (inner, rows, columns)
            costs = [machine.matmul(*shape, left.dtype, count) for shape in shapes]
            return self._product(2.0 * count * rows * inner * columns, costs, left, right)
        if name == "convolution":
            positions = (args[0] if args[6] else results[0]).numel()
            flops = 2.0 * positions * math.prod(args[1].shape[1:])
            return self._product(
                flops, [machine.product(flops, args[0].dtype, convolution=True)] * 3, *args[:2]
            )
        differentiable = any(tensor.requires_grad for tensor in tensors_among(args))
        traffic = machine.elementwise(sum(each.numel() * each.element_size() for each in results))
        return Cost(traffic, 1.5 * traffic * differentiable)

    def _product(self, flops: float, costs: list[float], *operands: torch.Tensor) -> Cost:
        """`costs` are those of the product, and of the gradient of each operand."""
        backward = [0.0, 0.0]
        for cost, operand in zip(costs[1:], operands, strict=True):
            backward[storage_id(operand) in self._parameters] += cost * operand.requires_grad
        trained = sum(operand.requires_grad for operand in operands)
        return Cost(costs[0], backward[0], backward[1], model_flops=flops * (1 + trained))


def by_name(kernel: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    return dict(zip((each.name for each in schema_of(kernel).arguments), args, strict=False)) | (kwargs or {})


def is_random(kernel: Any, named: dict[str, Any]) -> bool:
    may_draw = "attention" not in kernel.__name__ or bool(named.get("dropout_p"))
    return may_draw and torch.Tag.nondeterministic_seeded in kernel.tags


def written_by(kernel: Any, named: dict[str, Any]) -> list[torch.Tensor]:
    names = [
        each.name for each in schema_of(kernel).arguments if each.alias_info and each.alias_info.is_write
    ]
    if (named.get("training") and "batch_norm" in kernel.__name__) or "update_stats" in kernel.__name__:
        names += ["running_mean", "running_var"]
    if kernel.namespace == "c10d" and kernel.overloadpacket.__name__.endswith("_"):
        return tensors_in(next(iter(named.values())))  # Their schemas do not say so.
    return tensors_among(map(named.get, names))


def _attention(named: dict[str, Any], dtype: torch.dtype) -> Attention:
    mask = named.get("attn_mask", named.get("attn_bias"))
    is_causal, dropout = bool(named.get("is_causal")), named.get("dropout_p", 0.0)
    return Attention(named["query"], named["key"], named["value"], dtype, mask, is_causal, dropout)


def _fused_attention(func: Any, named: dict[str, Any]) -> Attention | None:
    if func.__name__.startswith("_scaled_dot_product"):
        return _attention(named, named["query"].dtype)
    return from_flash_attn(named) if "flash" in func.namespace else None
