"""The class of a tensor that the model has kept, on the ranks that do not compute it."""

from typing import Any

import torch

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.private.dispatch import no_subclass_torch_function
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
            result = func(*args, **kwargs)
            for each in tensors_in(result):
                if type(each) is torch.Tensor and each.is_meta:
                    each.__class__ = cls
            return result
