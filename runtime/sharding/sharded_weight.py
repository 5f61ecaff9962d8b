"""The DTensors that users get as parameters. A plain one loses some writes without a word."""

import functools
from collections.abc import Callable
from types import EllipsisType
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.private.dispatch import no_subclass_torch_function
from stagecut.compiler.private.tensors import (
    adopt_part,
    allow_foreach,
    distributed_like,
    is_marked_as_parameter,
    local_of,
    set_local,
    storage_id,
)
from stagecut.compiler.structure import tensors_in
from stagecut.runtime.sharding.weight_classes import add_class
from stagecut.runtime.torch_calls import is_in_place

_IS_COPY = "_stagecut_is_copy"
#: In the plain model these give views.
_VIEWS = (
    "narrow", "select", "chunk", "split", "tensor_split", "unbind", "diagonal", "view", "reshape", "flatten",
    "unflatten", "squeeze", "unsqueeze", "t", "transpose", "permute",
)  # fmt: skip


class _Indexed(DTensor):
    """Rows of the sharded dimension are gathered, so that a write to them would be lost."""

    __slots__ = ()

    def __getitem__(self, index: Any) -> torch.Tensor:
        part = super().__getitem__(index)
        return _part_of(self, part) if _gives_a_view(index) else part

    def __setitem__(self, index: Any, value: Any) -> None:
        _refuse_if_copy(self[index] if _gives_a_view(index) else self)
        super().__setitem__(index, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        copied = memo[id(self)] = self.detach().clone().requires_grad_(self.requires_grad)
        vars(copied).update({name: each for name, each in vars(self).items() if name != _IS_COPY})
        add_class(copied, ShardedWeight, type(self))
        return copied

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A file gets a plain DTensor, which `torch.load` knows, without the rest of its bucket."""
        plain = distributed_like(local_of(self).clone(), self).requires_grad_(self.requires_grad)
        vars(plain).update(vars(self))
        return plain.__reduce_ex__(protocol)


class ShardedWeight(_Indexed):
    """It has no `__torch_function__`, which an optimizer would pay for in every call."""

    __slots__ = ()

    def detach(self) -> torch.Tensor:
        """`Module.to` and `nn.Parameter` need it to have the same class."""
        alias = self._alias(super().detach())
        alias.__class__ = type(self)
        return alias

    @property  # type: ignore[override]
    def data(self) -> torch.Tensor:
        return _part_of(self, self._alias(torch.Tensor.data.__get__(self)))  # type: ignore[attr-defined]

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        """torch would change only the wrapper. The shard's memory stays, so the old values move out."""
        if isinstance(value, DTensor) and not is_marked_as_parameter(self):
            torch.Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
            return adopt_part(self, value)  # An alias leaves the weight as it is.
        if not isinstance(value, DTensor) or (value.shape, value.dtype) != (self.shape, self.dtype):
            raise StagecutError(
                "A sharded weight keeps its shape and dtype, and its `data` takes only a DTensor. To give it "
                "whole values, assign `distribute_tensor(values, weight.device_mesh, weight.placements)`."
            )
        with torch.no_grad():
            new, old = local_of(value.redistribute(placements=self.placements)), local_of(self)
            if not new.is_set_to(old):
                new, shard = new.clone(), old.data
                old.data = old.clone()
                set_local(self, shard.copy_(new))

    def _alias(self, alias: torch.Tensor) -> torch.Tensor:
        """All have one object for the shard, through which they can be given the old values."""
        set_local(alias, local_of(self))
        return alias


class _Part(_Indexed):
    """The `data` of a sharded weight, or some of its rows."""

    __slots__ = ()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        with no_subclass_torch_function():
            subject = args[0] if args else kwargs.get("tensor")
            for each in tensors_in([subject if is_in_place(name) else None, kwargs.get("out")]):
                _refuse_if_copy(each)
            result = func(*args, **kwargs)
            is_view = isinstance(subject, cls) and (name in _VIEWS or name in ("__get__", "detach"))
            return _part_of(subject, result) if is_view else result


def _watched(name: str) -> Callable[..., Any]:
    @functools.wraps(method := getattr(torch.Tensor, name))
    def view(self: ShardedWeight, *args: Any, **kwargs: Any) -> Any:
        return _part_of(self, method(self, *args, **kwargs))

    return view


def _gives_a_view(index: Any) -> bool:
    items = index if isinstance(index, tuple) else (index,)
    return all(isinstance(each, int | slice | EllipsisType | None) for each in items)


def _part_of(whole: Any, result: Any) -> Any:
    for part in (each for each in tensors_in(result) if type(each) is DTensor):
        if _IS_COPY in vars(whole) or storage_id(local_of(part)) != storage_id(local_of(whole)):
            vars(part)[_IS_COPY] = True
        part.__class__ = _Part
    return result


def _refuse_if_copy(tensor: torch.Tensor) -> None:
    if _IS_COPY in vars(tensor):
        raise StagecutError(
            "These rows of a sharded weight are a gathered copy, so a write to them would be lost. Edit "
            "`whole = weight.full_tensor()`, and then assign "
            "`weight.data = distribute_tensor(whole, weight.device_mesh, weight.placements)`."
        )


for _name in _VIEWS:
    setattr(ShardedWeight, _name, _watched(_name))
allow_foreach(ShardedWeight)
