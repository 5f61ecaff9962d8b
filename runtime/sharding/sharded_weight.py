"""The DTensors that the training loop gets. A plain one would drop some edits, and could not make others."""

import functools
from collections.abc import Callable
from types import EllipsisType
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor, Replicate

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
    tree_map_only,
)
from stagecut.compiler.structure import tensors_in
from stagecut.runtime.sharding.weight_classes import add_class
from stagecut.runtime.torch_calls import is_in_place

_VIEW = "_stagecut_view"
#: In the plain model these give views.
_VIEWS = (
    "narrow", "select", "chunk", "split", "tensor_split", "unbind", "diagonal", "view", "reshape", "flatten",
    "unflatten", "squeeze", "unsqueeze", "t", "transpose", "permute", "view_as", "reshape_as",
)  # fmt: skip
#: These change no values.
_KEEP_VALUES = {"requires_grad_", "detach_", "share_memory_", "rename_"}
#: A DTensor does these right where its rows are, as it does those that torch tags as pointwise.
_ELEMENTWISE = {"copy_", "zero_", "fill_", "__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__"}


class _View(NamedTuple):
    weight: DTensor
    #: Takes the same view of the whole weight.
    of: Callable[[torch.Tensor], torch.Tensor]


class _Editable(DTensor):
    """An edit that no rank can make by itself is made on the gathered weight."""

    __slots__ = ()

    def __getitem__(self, index: Any) -> torch.Tensor:
        if _gives_a_view(index):
            return _viewed(self, lambda each: torch.Tensor.__getitem__(each, index))
        return super().__getitem__(_replicated(index, self))

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        copied = memo[id(self)] = self.detach().clone().requires_grad_(self.requires_grad)
        vars(copied).update(_tags(self))
        add_class(copied, ShardedWeight, type(self))
        return copied

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A file gets a plain DTensor, which `torch.load` knows, without the rest of its bucket."""
        plain = distributed_like(local_of(self).clone(), self).requires_grad_(self.requires_grad)
        vars(plain).update(_tags(self))
        return plain.__reduce_ex__(protocol)


class ShardedWeight(_Editable):
    """It has no `__torch_function__`, which an optimizer would pay for in every call."""

    __slots__ = ()

    def detach(self) -> torch.Tensor:
        """`Module.to` and `nn.Parameter` need it to have the same class."""
        return self._alias(super().detach(), type(self))

    @property  # type: ignore[override]
    def data(self) -> torch.Tensor:
        return self._alias(torch.Tensor.data.__get__(self), _Part)  # type: ignore[attr-defined]

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        """torch would change only the wrapper. The shard's memory stays, so the old values move out."""
        if isinstance(value, DTensor) and not is_marked_as_parameter(self):
            torch.Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
            return adopt_part(self, value)  # An alias leaves the weight as it is.
        if (value.shape, value.dtype) != (self.shape, self.dtype):
            raise StagecutError(
                f"A sharded weight keeps its shape and dtype, {tuple(self.shape)} and {self.dtype}. Make "
                "such an edit before `compile`."
            )
        with torch.no_grad():
            new, old = _own_rows(value, self), local_of(self)
            if not new.is_set_to(old):
                new, shard = new.clone(), old.data
                old.data = old.clone()
                set_local(self, shard.copy_(new))

    def _alias(self, alias: torch.Tensor, kind: type) -> torch.Tensor:
        """All have one object for the shard, through which they can be given the old values."""
        set_local(alias, local_of(self))
        alias.__class__ = kind
        return alias


class _Part(_Editable):
    """The `data` of a sharded weight, or a view of it."""

    __slots__ = ()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        with no_subclass_torch_function():
            if isinstance(out := kwargs.get("out"), cls):
                return out.copy_(cls.__torch_function__(func, types, args, kwargs | {"out": None}))
            if name in ("__get__", "detach", *_VIEWS) and isinstance(args[0], cls):
                return _viewed(args[0], lambda each: func(each, *args[1:], **kwargs))
            if name.startswith("_foreach") and is_in_place(name):
                _refuse_copies(args[0])
            elif args and isinstance(args[0], cls) and is_in_place(name) and name not in _KEEP_VALUES:
                return _write(args[0], func, args[1:], kwargs)
            like = next(each for each in tensors_in((args, kwargs)) if isinstance(each, cls))
            args, kwargs = (args, kwargs) if is_in_place(name) else _replicated((args, kwargs), like)
            return func(*args, **kwargs)


def _tags(tensor: torch.Tensor) -> dict[str, Any]:
    return {name: each for name, each in vars(tensor).items() if name != _VIEW}


def _view_of(tensor: DTensor) -> _View:
    return vars(tensor).get(_VIEW) or _View(tensor, lambda whole: whole)


def _gives_a_view(index: Any) -> bool:
    items = index if isinstance(index, tuple) else (index,)
    return all(isinstance(each, int | slice | EllipsisType | None) for each in items)


def _viewed(source: DTensor, take: Callable[[Any], Any]) -> Any:
    """`take(source)`. A view of sharded rows is a gathered copy, so each keeps the way to it."""
    with no_subclass_torch_function():
        weight, outer = _view_of(source)
        try:
            result = take(source)
        except RuntimeError:  # DTensor does not gather for every view.
            result = take(source.redistribute(placements=[Replicate()] * source.device_mesh.ndim))

    def of(place: int, whole: torch.Tensor) -> torch.Tensor:
        return tensors_in(take(outer(whole)))[place]

    for place, part in enumerate(tensors_in(result)):
        if type(part) is DTensor:
            part.__class__, vars(part)[_VIEW] = _Part, _View(weight, functools.partial(of, place))
    return result


def _is_copy(tensor: torch.Tensor) -> bool:
    view = vars(tensor).get(_VIEW)
    return view is not None and storage_id(local_of(tensor)) != storage_id(local_of(view.weight))


def _refuse_copies(tensors: Any) -> None:
    if any(map(_is_copy, tensors_in(tensors))):
        raise StagecutError(
            "These rows of a sharded weight are a gathered copy, so a foreach function's write to them would "
            "be lost. Write to each in a loop."
        )


def _replicated(values: Any, like: DTensor) -> Any:
    """A plain tensor counts as the same on every rank."""
    mesh = like.device_mesh

    def convert(tensor: torch.Tensor) -> torch.Tensor:
        is_plain = tensor.ndim and not isinstance(tensor, DTensor) and tensor.device == like.device
        return DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim) if is_plain else tensor

    return tree_map_only(torch.Tensor, convert, values)


def _own_rows(value: torch.Tensor, like: DTensor) -> torch.Tensor:
    distributed = value if isinstance(value, DTensor) else _replicated(value.to(like.device), like)
    return local_of(distributed.redistribute(placements=like.placements)) if value.ndim else _whole(value)


def _whole(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


@functools.cache
def _is_elementwise(name: str) -> bool:
    if name in _ELEMENTWISE or name.startswith("__"):
        return name in _ELEMENTWISE
    packet: Any = getattr(torch.ops.aten, name.removesuffix("_"), None)
    overloads = [getattr(packet, each) for each in packet.overloads()] if packet else []
    return any(torch.Tag.pointwise in each.tags for each in overloads)


def _write(target: DTensor, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Collective, unless it goes element by element over tensors that are sharded alike."""
    with no_subclass_torch_function():
        operands = (each for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor))
        is_local = _is_elementwise(method.__name__) and not _is_copy(target)
        if is_local and all(isinstance(each, DTensor) or not each.ndim for each in operands):
            return method(target, *args, **kwargs)
        if target.requires_grad and torch.is_grad_enabled():
            raise StagecutError(f"{method.__name__} writes to a weight that trains. Use `torch.no_grad()`.")
        with torch.no_grad():
            weight, view = _view_of(target)
            whole, (args, kwargs) = _whole(weight).clone(), tree_map_only(DTensor, _whole, (args, kwargs))
            method(view(whole), *args, **kwargs)
            local_of(weight).copy_(_own_rows(whole, weight))
            if _is_copy(target):
                local_of(target).copy_(_own_rows(view(whole), target))
        torch.autograd.graph.increment_version(weight)
        return target


def _as_view(method: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: _viewed(self, lambda each: method(each, *args, **kwargs))


def _as_write(method: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: _write(self, method, args, kwargs)


for _name in set(dir(torch.Tensor)) - _KEEP_VALUES:
    if _name in _VIEWS or (is_in_place(_name) and (_name[0] != "_" or _name[1] == "_")):
        _method = getattr(torch.Tensor, _name)
        _wrap = _as_view if _name in _VIEWS else _as_write
        setattr(_Editable, _name, functools.wraps(_method)(_wrap(_method)))
for _name in ("T", "mT"):
    setattr(ShardedWeight, _name, property(_as_view(getattr(torch.Tensor, _name).__get__)))
allow_foreach(ShardedWeight)
