"""The DTensor that the training loop gets for a weight, for its gradient, and for all that follows from them.

A plain one drops a write to some rows, gives each shard the same draws, and reads one rank's term of a sum.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable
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
    tree_map_only,
)
from stagecut.compiler.structure import tensors_in
from stagecut.compiler.torch_calls import has_tag, is_in_place, use_of, users_line
from stagecut.runtime.sharding.gathered_calls import (
    VIEW,
    View,
    is_copy,
    laid_out_like,
    on_whole_tensors,
    replicated,
    view_of,
    whole_of,
    write_to_whole,
)
from stagecut.runtime.sharding.kinds_of_calls import NUMBERS, VIEWS, gives_a_view, is_elementwise
from stagecut.runtime.sharding.slices import PART, Slice, assign, followed, mark, part_of
from stagecut.runtime.sharding.valueless import WITHOUT_VALUES
from stagecut.runtime.sharding.weight_classes import add_class

#: On a weight whose `data` has been assigned, the shard that it got its values from.
_COPIED_FROM = "_stagecut_copied_from"
#: These change no values.
_LEFT_TO_TORCH = WITHOUT_VALUES | {
    "requires_grad_", "detach_", "share_memory_", "squeeze_", "unsqueeze_", "t_", "transpose_", "resize_",
    "data", "backward",
}  # fmt: skip
_READS = NUMBERS | {"tolist", "numpy", "__array__", "__format__"}


class ShardedTensor(DTensor):
    """What no rank can do by itself is done to the gathered tensors, and so is collective."""

    __slots__ = ()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if len(types) > 1 and not all(
            each is torch.Tensor or issubclass(each, DTensor | Slice) for each in types
        ):
            return NotImplemented  # The other class may have to refuse the call.
        use, kwargs = use_of(func), kwargs or {}
        with no_subclass_torch_function():
            if use in _LEFT_TO_TORCH or func is torch.autograd.grad or torch.compiler.is_compiling():
                return func(*args, **kwargs)
            return followed(use, func, args, kwargs, lambda: _adopted(_call(use, func, args, kwargs)))

    @staticmethod
    def __tensor_unflatten__(*args: Any) -> Any:
        """For `torch.compile`."""
        return _adopted(DTensor.__tensor_unflatten__(*args))

    def detach(self) -> torch.Tensor:
        """`Module.to` and `nn.Parameter` need it to have the same class."""
        with no_subclass_torch_function():
            return self._alias(super().detach(), type(self))

    @property  # type: ignore[override]
    def data(self) -> torch.Tensor:
        return self._alias(torch.Tensor.data.__get__(self), ShardedTensor)  # type: ignore[attr-defined]

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        """torch would change only the wrapper. A weight's memory stays, so its old values move out."""
        assign(self, value)
        is_weight = is_marked_as_parameter(self)
        if is_weight and (value.shape, value.dtype) != (self.shape, self.dtype):
            raise StagecutError(
                f"A sharded weight keeps its shape and dtype, {tuple(self.shape)} and {self.dtype}. Make "
                "such an edit before `compile`."
            )
        with torch.no_grad(), no_subclass_torch_function():
            new = laid_out_like(value, self)
            if not is_weight:
                torch.Tensor.data.__set__(self, new)  # type: ignore[attr-defined]
                vars(self).pop(VIEW, None)
                adopt_part(self, new)
            elif not local_of(new).is_set_to(old := local_of(self)):
                values, shard = local_of(new).clone(), old.data
                old.data = old.clone()
                set_local(self, shard.copy_(values))
                vars(self)[_COPIED_FROM] = weakref.ref(local_of(new))

    def _alias(self, alias: torch.Tensor, kind: type) -> torch.Tensor:
        """All have one object for the shard, through which they can be given the old values."""
        if not isinstance(alias, DTensor):
            return alias  # A rehearsal has answered the call.
        set_local(alias, local_of(self))
        alias.__class__ = kind
        vars(alias).update((tag, vars(self)[tag]) for tag in (VIEW, PART) if tag in vars(self))
        return alias

    def full_tensor(self, **options: Any) -> torch.Tensor:
        """Of a slice, that is still the slice."""
        with no_subclass_torch_function():
            whole = super().full_tensor(**options)
        mark(whole, (part := part_of(self)) and part._replace(is_stored=False))
        return whole

    def __copy__(self) -> torch.Tensor:
        return self.detach().requires_grad_(self.requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        copied = memo[id(self)] = self.detach().clone().requires_grad_(self.requires_grad)
        vars(copied).update(self._tags())
        add_class(copied, ShardedTensor, type(self))
        return copied

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A file gets a plain DTensor, which `torch.load` knows, without the rest of its bucket."""
        local = local_of(self)
        local = local.clone() if local.untyped_storage().nbytes() > local.nbytes else local
        plain = distributed_like(local, self).requires_grad_(self.requires_grad)
        vars(plain).update(self._tags())
        return plain.__reduce_ex__(protocol)

    def _tags(self) -> dict[str, Any]:
        return {name: each for name, each in vars(self).items() if name not in (VIEW, PART, _COPIED_FROM)}


def refuse_ties(model: torch.nn.Module, weights: list[Any]) -> None:
    """Before a step. In the plain model `a.data = b.data` ties two weights until one is assigned again."""
    assigned = [each for each in weights if _COPIED_FROM in vars(each)]
    shards = {id(local_of(each)): each for each in weights if isinstance(each, DTensor)} if assigned else {}
    for weight in assigned:
        source = shards.get(id(vars(weight)[_COPIED_FROM]()))
        if source is not None and (source.requires_grad or weight.requires_grad):
            names = {id(each): name for name, each in model.named_parameters()}
            raise StagecutError(
                f"{names[id(weight)]} was given the `data` of {names[id(source)]}. That ties them in the "
                "plain model, but sharded weights keep their own memory. To copy the values, assign a "
                "`.clone()`. To tie them, make them one parameter before `compile`."
            )
        if source is None:
            del vars(weight)[_COPIED_FROM]


def _call(use: str, func: Any, args: Any, kwargs: Any) -> Any:
    if use == "grad":
        return func(args[0], *(each if each is None else laid_out_like(each, args[0]) for each in args[1:]))
    if "_foreach" in use or use.startswith("_fused"):
        result = func(*args, **kwargs)
        for each in filter(is_copy, args[0]) if is_in_place(use) else ():
            write_to_whole(torch.Tensor.copy_, (each, each), {})
        return result
    if use in _READS and not (use == "__format__" and args[0].ndim):
        return _read(use, func, args, kwargs)
    if str(getattr(func, "__module__", "")).startswith("torch.distributed"):
        return func(*args, **kwargs)
    if is_in_place(use):
        return _write(use, func, args, kwargs)
    is_view = use in VIEWS or (use == "__getitem__" and gives_a_view(args[1]))
    if is_view and args and isinstance(args[0], DTensor):
        return _viewed(args[0], lambda each: func(each, *args[1:], **kwargs))
    written = args[:1] if kwargs.get("inplace") else tensors_in(kwargs["out"]) if "out" in kwargs else ()
    # DTensor may leave a tensor that it writes to with other rows than it had.
    is_safe = not written or (is_elementwise(use) and all(_is_alike(each, args) for each in written))
    if is_safe and not has_tag(use, torch.Tag.nondeterministic_seeded):
        with contextlib.suppress(RuntimeError):
            return _on_shards(func, args, kwargs)
    return on_whole_tensors(func, args, kwargs, reads_values=not use.endswith("_like"))


def _is_alike(out: Any, operands: Any) -> bool:
    layouts = {each.placements for each in operands if isinstance(each, DTensor)}
    return isinstance(out, DTensor) and not is_copy(out) and layouts == {out.placements}


def _read(use: str, func: Any, args: Any, kwargs: Any) -> Any:
    """Every rank asks a question that steers the loop. A number may be for the log of one rank alone."""
    if args[0].dtype != torch.bool and not all(each.is_replicate() for each in args[0].placements):
        raise StagecutError(
            f"{use} ({users_line()}) reads what follows from a sharded weight or gradient, and would get "
            "only this rank's part. Call `.full_tensor()` on it first, on every replica."
        )
    return func(whole_of(args[0]), *args[1:], **kwargs)


def _on_shards(func: Any, args: Any, kwargs: Any) -> Any:
    """It fails alike on every rank if DTensor has no rule for the call."""
    tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor) and each.ndim]
    like = next((each for each in args if isinstance(each, DTensor)), None)
    if like is not None and not all(isinstance(each, DTensor) for each in tensors):
        args, kwargs = replicated((args, kwargs), like)
    return func(*args, **kwargs)


def _write(use: str, func: Any, args: Any, kwargs: Any) -> Any:
    if not args:
        # The functions of `nn.init` pass it by its name, and need no `no_grad`.
        with torch.no_grad():
            return _write(use, func, (kwargs.pop(next(iter(kwargs))),), kwargs)
    if not isinstance(args[0], DTensor):
        args, kwargs = tree_map_only(DTensor, whole_of, (args, kwargs))
        return func(*args, **kwargs)
    if args[0].requires_grad and torch.is_grad_enabled():
        if view_of(args[0]).base.is_leaf:
            raise StagecutError(f"{use} writes to a weight that trains ({users_line()}). Use no_grad.")
        return _on_shards(func, args, kwargs)  # Autograd must see it.
    if is_elementwise(use) and not is_copy(args[0]):
        with contextlib.suppress(RuntimeError):
            return _on_shards(func, args, kwargs)
    return write_to_whole(func, args, kwargs)


def _adopted(result: Any) -> Any:
    for each in result if isinstance(result, list | tuple) else (result,):
        if type(each) is DTensor:
            each.__class__ = ShardedTensor
    return result


def _viewed(source: DTensor, take: Callable[[Any], Any]) -> Any:
    """`take(source)`. A view of sharded rows is a gathered copy, so each keeps the way to it."""
    base, outer = view_of(source)
    try:
        result = take(source)
    except RuntimeError:
        result = on_whole_tensors(take, (source,), {})

    def of(place: int, whole: torch.Tensor) -> torch.Tensor:
        return tensors_in(take(outer(whole)))[place]

    for place, part in enumerate(tensors_in(result)):
        if part is not source:
            vars(part)[VIEW] = View(base, functools.partial(of, place))
    return result


allow_foreach(ShardedTensor)
