"""Tensors that stand for values on another rank. None of them lets a computation use made-up numbers."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.structure import map_tensors

_PROPERTIES = ("shape", "ndim", "dtype", "device", "layout", "is_cuda", "is_cpu", "is_meta", "requires_grad")
_METHODS = ("size", "dim", "numel", "is_floating_point", "is_complex", "element_size", "__len__")
#: The functions that read no values.
_DESCRIBING = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    *(getattr(Tensor, name) for name in _METHODS),
}
#: What models do to embeddings. Shapes alone decide these results' shapes, and none is a view.
_POINTWISE = {Tensor.add, Tensor.mul, Tensor.to, torch.add, torch.mul, torch.nn.functional.dropout}


@functools.cache
def _one_element(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.zeros((), dtype=dtype, device=device)


class StandIn(Tensor):
    """It has a shape and a device, and takes no memory."""

    is_described = True

    @classmethod
    def shaped(cls, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Self:
        return _one_element(dtype, device).expand(shape).as_subclass(cls)

    def zeros(self) -> Tensor:
        return _one_element(self.dtype, self.device).expand(self.shape)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _DESCRIBING and args[0].is_described:
            return super().__torch_function__(function, types, args, kwargs)
        return cls.compute(function, args, kwargs or {})

    @classmethod
    def compute(cls, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        raise NotImplementedError


class Remote(StandIn):
    """A weight or a block's result. The ranks run the same glue, so they all use it at the same point."""

    fetch: Callable[[], Tensor]
    #: Runs a function on the owner alone, and returns a `Remote`. None means that it cannot.
    on_owner: Callable[[Callable[..., Any], Any, Any], Tensor | None] | None = None

    @classmethod
    def compute(cls, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        on_owner = getattr(args[0], "on_owner", None) if args and function in _POINTWISE else None
        is_pure = "out" not in kwargs and not kwargs.get("training")
        if on_owner and is_pure and (result := on_owner(function, args, kwargs)) is not None:
            return result
        args, kwargs = map_tensors(fetched, (args, kwargs))
        return function(*args, **kwargs)


def fetched(tensor: Tensor) -> Tensor:
    return tensor.fetch() if isinstance(tensor, Remote) else tensor


class Hollow(StandIn):
    """An entry of the cache that another rank keeps. `generate` may measure, reorder and crop it."""

    owner: int

    @classmethod
    def kept_by(cls, owner: int, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Self:
        hollow = cls.shaped(shape, dtype, device)
        hollow.owner = owner
        return hollow

    @classmethod
    def compute(cls, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        subject = args[0] if args else None
        if not isinstance(subject, Hollow) or function.__name__ not in _BOOKKEEPING:
            raise StagecutError(
                "The model reads a layer of its cache that a block on another rank wrote. If blocks share a "
                "layer, keep them on one stage, with no tensor or context axis. If generate copies the cache "
                "for its result, leave out return_dict_in_generate. Or pass use_cache=False."
            )
        args, kwargs = map_tensors(_on_meta, (args, kwargs))
        result = function(*args, **kwargs)
        return cls.kept_by(subject.owner, result.shape, result.dtype, subject.device)


#: What picks rows or positions, or forgets them.
_BOOKKEEPING = {"__getitem__", "index_select", "repeat_interleave", "copy_", "zero_", "clone", "contiguous"}


def _on_meta(tensor: Tensor) -> Tensor:
    if tensor.ndim == 0 and not isinstance(tensor, StandIn):
        return tensor.cpu()  # It may be the end of a slice.
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
