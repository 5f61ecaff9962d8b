"""The class of a tensor that the model has kept, on the ranks that do not compute it."""

from typing import Any

import torch

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.private.dispatch import as_subclass, no_subclass_torch_function, no_torch_dispatch
from stagecut.compiler.private.tensors import tree_map_only
from stagecut.compiler.structure import tensors_in
from stagecut.compiler.torch_calls import is_in_place, use_of, users_line

_SHAPE_ONLY = ("view_as", "expand_as", "reshape_as", "type_as", "to", "is_same_size")


class Elsewhere(torch.Tensor):
    """A meta tensor, as is all that follows from it. torch would compute with one in silence."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not all(each is torch.Tensor or each is cls for each in types):
            return NotImplemented
        with no_subclass_torch_function():
            use, kwargs = use_of(func), kwargs or {}
            written = tensors_in(args[:1] if is_in_place(use) else kwargs.get("out"))
            is_mixed = any(each.ndim and not each.is_meta for each in tensors_in((args, kwargs)))
            if not all(each.is_meta for each in written) or (
                is_mixed and not written and use not in _SHAPE_ONLY
            ):
                raise StagecutError(
                    f"{use} ({users_line()}) is given a tensor that the model kept, and only the stage that "
                    "computes it has its value. Keep it in a buffer, which every stage gets after a step, or "
                    "send it with pipe.gather."
                )
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """`torch.tensor` and its like copy their data without asking `__torch_function__`."""
        with no_torch_dispatch():
            result = func(*args, **(kwargs or {}))
            return tree_map_only(torch.Tensor, _marked, result)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        copied = memo[id(self)] = self.clone()
        vars(copied).update(vars(self))
        return copied


def _marked(tensor: torch.Tensor) -> torch.Tensor:
    return as_subclass(Elsewhere, tensor) if type(tensor) is torch.Tensor and tensor.is_meta else tensor


def mark_as_elsewhere(stand_in: torch.Tensor) -> None:
    if type(stand_in) is torch.Tensor:
        marked = _marked(torch.empty_like(stand_in))
        vars(marked).update(vars(stand_in))
        torch.utils.swap_tensors(stand_in, marked)
