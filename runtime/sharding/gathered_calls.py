"""Makes a torch call on the whole values of DTensors, and gives each rank its rows of the result."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from stagecut.compiler.private.tensors import adopt_part, local_of, storage_id, tree_map_only, version_of
from stagecut.compiler.structure import tensors_in

#: Under this name a view has its `View`.
VIEW = "_stagecut_view"


class View(NamedTuple):
    base: DTensor
    #: Takes the same view of the whole base.
    of: Callable[[Tensor], Tensor]


def view_of(tensor: DTensor) -> View:
    return vars(tensor).get(VIEW) or View(tensor, lambda whole: whole)


def is_copy(tensor: Tensor) -> bool:
    """Whether it stands for a view, but has memory of its own."""
    view = vars(tensor).get(VIEW)
    return view is not None and storage_id(local_of(tensor)) != storage_id(local_of(view.base))


def is_term(tensor: DTensor) -> bool:
    """Whether the ranks have yet to reduce it."""
    return any(each.is_partial() for each in tensor.placements)


def whole_of(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def replicated(values: Any, like: DTensor) -> Any:
    """A plain tensor counts as the same on every rank."""

    def convert(tensor: Tensor) -> Tensor:
        is_plain = not isinstance(tensor, DTensor) and tensor.device == like.device
        return DTensor.from_local(tensor, like.device_mesh, _everywhere(like)) if is_plain else tensor

    return tree_map_only(Tensor, convert, values)


def laid_out_like(value: Tensor, like: DTensor) -> Any:
    """If it has the same shape."""
    value = replicated(value if isinstance(value, DTensor) else value.to(like.device), like)
    placements: Any = getattr(value, "placements", None)
    if value.shape != like.shape or is_term(like) or placements == like.placements:
        return value
    return value.redistribute(placements=like.placements)  # type: ignore[attr-defined]


def on_whole_tensors(function: Any, args: Any, kwargs: Any, reads_values: bool = True) -> Any:
    like = next(each for each in tensors_in((args, kwargs)) if isinstance(each, DTensor))
    gathered: list[tuple[DTensor, Tensor, int]] = []

    def gather(tensor: DTensor) -> Tensor:
        whole = whole_of(tensor) if reads_values else _unfilled(tensor)
        gathered.append((tensor, whole, version_of(whole)))
        return whole

    def laid_out(result: Tensor) -> Tensor:
        return laid_out_like(result, like) if result.device == like.device else result  # type: ignore[no-any-return]

    args, kwargs = tree_map_only(DTensor, gather, (args, kwargs))
    result = function(*args, **kwargs)
    for tensor, whole, version in gathered:
        if version_of(whole) != version:
            write_to_whole(Tensor.copy_, (tensor, whole), {})
    return tree_map_only(Tensor, laid_out, result)


@torch.no_grad()
def write_to_whole(function: Any, args: Any, kwargs: Any) -> Tensor:
    """The function writes to its first argument."""
    target, (base, view) = args[0], view_of(args[0])
    others, kwargs = tree_map_only(DTensor, whole_of, (args[1:], kwargs))
    whole = whole_of(base).clone()
    function(part := view(whole), *others, **kwargs)
    _store(whole, base)
    if is_copy(target):
        _store(part, target)
    torch.autograd.graph.increment_version(base)
    return target  # type: ignore[no-any-return]


def _store(whole: Tensor, target: DTensor) -> None:
    if is_term(target):
        adopt_part(target, replicated(whole, target))
    else:
        local_of(target).copy_(local_of(laid_out_like(whole, target)))


def _unfilled(tensor: DTensor) -> Tensor:
    return local_of(tensor).new_empty(()).expand(tensor.shape)


def _everywhere(like: DTensor) -> list[Replicate]:
    return [Replicate()] * like.device_mesh.ndim
