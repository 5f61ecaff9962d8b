"""Sorts the torch calls that the training loop makes on divided weights, by their names."""

from types import EllipsisType
from typing import Any

import torch

from stagecut.compiler.torch_calls import has_tag

#: In the plain model these give views.
VIEWS = frozenset({
    "narrow", "select", "chunk", "split", "tensor_split", "unbind", "diagonal", "view", "reshape", "flatten",
    "unflatten", "ravel", "squeeze", "unsqueeze", "t", "transpose", "permute", "movedim", "view_as",
    "reshape_as", "T", "mT",
})  # fmt: skip
#: These give one Python number.
NUMBERS = frozenset({"item", "__bool__", "__float__", "__int__", "__index__"})
#: Besides those that torch tags as pointwise.
_ELEMENTWISE = frozenset({
    "copy", "zero", "fill", "multiply", "divide", "subtract", "negative", "absolute", "fix", "clip",
    "constant", "zeros", "ones", "masked_fill", "where", "invert", "and", "or", "xor", "floordiv", "mod",
    "rdiv", "rtruediv", "truediv", "rpow", "radd", "rmul",
})  # fmt: skip


def is_elementwise(use: str) -> bool:
    name = use.strip("_")
    is_operator = use.startswith("__i") and use not in NUMBERS and use != "__iter__"
    return is_operator or name in _ELEMENTWISE or has_tag(name, torch.Tag.pointwise)


def gives_a_view(index: Any) -> bool:
    items = index if isinstance(index, tuple) else (index,)
    return all(isinstance(each, int | slice | EllipsisType | None) for each in items)
