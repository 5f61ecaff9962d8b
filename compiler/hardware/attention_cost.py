"""Which kernel an attention call runs on a device, and what that kernel costs."""

import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from stagecut.compiler.graph.nodes import Cost
from stagecut.compiler.hardware.machines import Machine

Kernel = Literal["flash", "efficient", "math"]

_HALVES = (torch.bfloat16, torch.float16)
_MAX_FLASH_WIDTH = 256
#: The memory-efficient kernel's rate, as a share of the flash kernel's.
_EFFICIENT_SPEED = 0.53
#: A fused backward makes the scores again, and then four gradients of their size. The forward is two.
_FUSED_BACKWARD = 2.5
#: How often the math kernel goes over its scores, to mask them, for the softmax and for rows without a key.
_SCORE_PASSES = 3


class Attention(NamedTuple):
    """One call. Its tensors are [..., heads, tokens, width], and only their shapes matter."""

    query: Tensor
    key: Tensor
    value: Tensor
    dtype: torch.dtype
    mask: Tensor | None = None
    is_causal: bool = False
    dropout: float = 0.0
    #: The most keys that one query sees, if fewer than all.
    reach: int | None = None


def from_flash_attn(arguments: Mapping[str, Any]) -> Attention | None:
    """The call of a forward operator of the flash-attn library, from its arguments by name."""
    tensors = [arguments.get(name) for name in "qkv"]
    if not all(isinstance(each, Tensor) and each.ndim >= 3 for each in tensors):
        return None
    query, key, value = (each.transpose(-3, -2) for each in tensors)  # type: ignore[union-attr]
    is_causal = bool(arguments.get("causal") or arguments.get("is_causal"))
    # Packed rows are one run of tokens, in which a query sees only its own sequence.
    longest = arguments.get("max_seqlen_k") or key.shape[-2]
    window = arguments.get("window_size_left", -1)
    return Attention(
        query,
        key.narrow(-2, 0, min(int(longest), key.shape[-2])),
        value,
        query.dtype,
        is_causal=is_causal,
        reach=None if window < 0 else window * (2 - is_causal) + 1,
    )


def cuda_kernel(call: Attention) -> Kernel:
    """What `scaled_dot_product_attention` chooses. cuDNN's kernel counts as the one that it stands in for."""
    query, key, value, enabled = call.query, call.key, call.value, torch.backends.cuda
    if {query.ndim, key.ndim, value.ndim} != {4}:
        return "math"
    widths = {query.shape[-1], value.shape[-1]}
    if (
        (enabled.flash_sdp_enabled() or enabled.cudnn_sdp_enabled())
        and call.dtype in _HALVES
        and call.mask is None
        and len(widths) == 1
        and max(widths) <= _MAX_FLASH_WIDTH
        and (query.shape[-2] == key.shape[-2] or not call.is_causal)
    ):
        return "flash"
    if (
        enabled.mem_efficient_sdp_enabled()
        and call.dtype in (*_HALVES, torch.float32)
        and query.shape[:2] == key.shape[:2]
        and not any(width * call.dtype.itemsize % 16 for width in widths)
    ):
        return "efficient"
    return "math"


def attention_cost(call: Attention, kernel: Kernel, machine: Machine, trains: bool) -> Cost:
    """Its saved bytes leave out the inputs and result that a fused kernel keeps, which others may share."""
    query, keys = call.query, call.key.shape[-2]
    rows, widths = math.prod(query.shape[:-1]), query.shape[-1] + call.value.shape[-1]
    needed = min(keys / (1 + call.is_causal), call.reach or keys)
    flops = 2.0 * rows * needed * widths * (1 + 2 * trains)
    if kernel == "math":
        # It computes in fp32 at least, on keys and values that are repeated for each query head.
        dtype = torch.promote_types(call.dtype, torch.float32)
        scores = rows * keys * dtype.itemsize
        operands = (query.numel() + math.prod(query.shape[:-2]) * keys * widths) * dtype.itemsize
        products = machine.product(2.0 * rows * keys * widths, dtype)
        traffic = machine.elementwise(scores * (_SCORE_PASSES + bool(call.dropout)))
        # Dropout keeps its result, and a byte of mask for each score.
        saved = operands + scores + (scores + rows * keys) * bool(call.dropout)
        return Cost(
            products + traffic, (2 * products + traffic / 2) * trains, 0.0, saved * trains, model_flops=flops
        )
    seen: float = keys
    if call.is_causal:
        blocks = math.ceil(keys / machine.attention_block)
        seen = keys * (blocks + 1) / (2 * blocks)
    if call.reach is not None:
        seen = min(seen, call.reach + machine.attention_block)
    speed = machine.attention_efficiency * (_EFFICIENT_SPEED if kernel == "efficient" else 1.0)
    forward = machine.product(2.0 * rows * seen * widths, call.dtype) / speed
    # Each row keeps the logarithm of its softmax's sum. A mask of booleans becomes one of numbers, each time.
    converted = call.mask.numel() if call.mask is not None and call.mask.dtype != call.dtype else 0
    saved = 4 * rows + converted * call.dtype.itemsize
    return Cost(forward, _FUSED_BACKWARD * forward * trains, 0.0, saved * trains, model_flops=flops)
