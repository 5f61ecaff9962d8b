"""Under bf16, lets a product have operands of both bf16 and fp32, as it may under autocast.

Autocast itself would also round the products that are all in fp32, such as that of positions and frequencies.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from stagecut.compiler.structure import map_tensors, tensors_in

_OF_VECTORS = frozenset({"mv", "addmv", "dot", "vdot"})
_ATTENTION = "scaled_dot_product_attention"
#: Their operands must have one dtype.
PRODUCTS = _OF_VECTORS | {
    "linear", "bilinear", "matmul", "__matmul__", "__rmatmul__", "mm", "bmm", "addmm", "baddbmm", "addbmm",
    "einsum", "tensordot", _ATTENTION, *(f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3)),
}  # fmt: skip


def is_mixed(name: str, tensors: Sequence[torch.Tensor]) -> bool:
    """Whether the torch function of that name would refuse them. Attention's mask may have either dtype."""
    operands = tensors[:3] if name == _ATTENTION else tensors if name in PRODUCTS else ()
    return {torch.bfloat16, torch.float32} <= {each.dtype for each in operands}


def in_one_dtype(name: str, arguments: Any) -> Any:
    """bf16, but for a vector's product, which costs little and may be written into an fp32 buffer."""
    dtype = torch.float32 if name in _OF_VECTORS else torch.bfloat16
    return map_tensors(lambda each: each.to(dtype) if each.is_floating_point() else each, arguments)


class MixedProducts(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in PRODUCTS and is_mixed(name, tensors_in((args, kwargs))):
            args, kwargs = in_one_dtype(name, (args, kwargs))
        return func(*args, **(kwargs or {}))


def with_mixed_products(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with MixedProducts():
        return function(*args, **kwargs)
