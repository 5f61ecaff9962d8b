"""Result shapes of the commonest kernels, worked out directly.

Fake tensors run Python decompositions that take a millisecond or more for each new shape, which
would be most of the cost of a new sequence length. Anything unusual is left to them.
"""

import contextlib
import itertools
import math
from typing import Any

import torch

from stagecut.compiler.private.dispatch import FakeTensor, in_kernel_invocation_manager, no_torch_dispatch

aten = torch.ops.aten
_ELEMENTWISE = {
    aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.mul.Scalar, aten.div.Tensor, aten.neg.default,
    aten.pow.Tensor_Scalar, aten.rsqrt.default, aten.tanh.default, aten.silu.default, aten.gelu.default,
    aten.relu.default, aten.sigmoid.default, aten._softmax.default, aten._log_softmax.default,
    aten._safe_softmax.default,
}  # fmt: skip
_VIEWS = {
    aten.view.default, aten._unsafe_view.default, aten.t.default, aten.transpose.int, aten.permute.default,
    aten.expand.default, aten.slice.Tensor, aten.select.int, aten.unsqueeze.default, aten.alias.default,
    aten.detach.default, aten.split.Tensor,
}  # fmt: skip
#: What masks and positions are made with. On small tensors of whole numbers, the real kernel is quickest.
_ON_WHOLE_NUMBERS = {
    aten.index.Tensor, aten.add.Tensor, aten.sub.Tensor, aten.bitwise_and.Tensor, aten.bitwise_or.Tensor,
    aten.eq.Tensor, aten.le.Tensor, aten.gt.Tensor, aten.ne.Scalar, aten.cumsum.default, aten.cat.default,
    aten.constant_pad_nd.default,
}  # fmt: skip
_MOST_REAL_ELEMENTS = 1 << 18


def quick_result(func: Any, args: Any, kwargs: Any) -> Any:
    """What the kernel would return, or None if this is not a plain case."""
    tensors = tensors_among(args)
    if not tensors or not all(type(each) is FakeTensor and each.constant is None for each in tensors):
        return None
    first: Any = tensors[0]
    if func is torch.ops.prim.device.default:
        return first.fake_device
    if any(each.fake_device != first.fake_device for each in tensors):  # type: ignore[attr-defined]
        return None
    real = _on_zeros(func, args, kwargs, tensors) if func in _ON_WHOLE_NUMBERS else None
    with in_kernel_invocation_manager(first.fake_mode):
        if real is not None:
            results = [torch.empty_strided(real.shape, real.stride(), dtype=real.dtype, device="meta")]
        elif func in _VIEWS:
            results = tensors_among([func(*args, **kwargs)])
        elif shapes := _result_shapes(func, args, kwargs, tensors):
            results = [torch.empty(shape, dtype=first.dtype, device="meta") for shape in shapes]
        else:
            return None
        fakes = tuple(FakeTensor(first.fake_mode, result, first.fake_device) for result in results)
    if func is aten.split.Tensor:
        return list(fakes)
    return fakes if len(fakes) > 1 else fakes[0]


def tensors_among(values: Any) -> list[torch.Tensor]:
    flat = [item for value in values for item in (value if isinstance(value, list | tuple) else [value])]
    return [item for item in flat if isinstance(item, torch.Tensor)]


def _on_zeros(func: Any, args: Any, kwargs: Any, tensors: list[torch.Tensor]) -> torch.Tensor | None:
    if any(each.dtype not in (torch.long, torch.bool) or each.layout != torch.strided for each in tensors):
        return None
    if func is aten.index.Tensor and [each.dtype for each in tensors[1:]] != [torch.long] * args[0].ndim:
        return None
    broadcast = map(max, itertools.zip_longest(*(each.shape[::-1] for each in tensors), fillvalue=1))
    if math.prod(broadcast) > _MOST_REAL_ELEMENTS:
        return None

    def zeros(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return list(map(zeros, value)) if isinstance(value, list) else value
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="cpu").zero_()

    # A call that fails here fails on fake tensors too, which know how to report it.
    with no_torch_dispatch(), contextlib.suppress(RuntimeError, IndexError):
        return func(*map(zeros, args), **kwargs)  # type: ignore[no-any-return]
    return None


def _result_shapes(func: Any, args: Any, kwargs: Any, tensors: list[torch.Tensor]) -> list[Any] | None:
    first = tensors[0]
    if first.layout != torch.strided:
        return None
    if func is aten.clone.default:
        packed = first.is_contiguous() or kwargs.get("memory_format") is torch.contiguous_format
        return (
            [first.shape]
            if packed and kwargs.get("memory_format") in (None, torch.contiguous_format)
            else None
        )
    if kwargs or not first.is_floating_point():
        return None
    if func is aten.embedding.default and first.ndim == 2 and args[1].dtype == torch.long:
        return [(*args[1].shape, first.shape[1])]
    if func is aten.nll_loss_forward.default and args[2] is None and args[3] and args[1].dtype == torch.long:
        return [(), ()] if first.ndim == 2 and args[1].shape == first.shape[:1] else None
    if any(each.dtype != first.dtype for each in tensors):
        return None
    if func in _ELEMENTWISE:
        plain = all(
            type(each) in (int, float) or each is False for each in args if not isinstance(each, torch.Tensor)
        )
        return [first.shape] if plain and all(_fills(each, first) for each in tensors) else None
    if func in (aten.mm.default, aten.addmm.default, aten.bmm.default):
        left, right = tensors[-2:]
        rank = 3 if func is aten.bmm.default else 2
        fits = left.ndim == right.ndim == rank and right.shape[:-1] == (*left.shape[:-2], left.shape[-1])
        biased = len(tensors) == 2 or first.shape == right.shape[1:]
        return [(*left.shape[:-1], right.shape[-1])] if fits and biased else None
    if func is aten.native_layer_norm.default and first.dtype == torch.float32 and first.is_contiguous():
        statistics = (*first.shape[:-1], 1)
        fits = all(
            each == first.shape[-1:] for each in (tuple(args[1]), *(weight.shape for weight in tensors[1:]))
        )
        return [first.shape, statistics, statistics] if fits else None
    return None


def _fills(tensor: torch.Tensor, result: torch.Tensor) -> bool:
    return tensor.shape == result.shape and tensor.is_contiguous()
