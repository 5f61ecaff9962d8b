"""Parameter objects that a Pipeline had to replace, and that the user's lists and closures still have."""

import copy
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.private.modules import parameters_of
from stagecut.compiler.private.tensors import tree_map_only

_SITE, _OTHER_IDS = "_stagecut_site", "_stagecut_other_ids"


class _Former(nn.Parameter):
    """It passes every use on to the parameter that its module has at the time."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, current, (args, kwargs or {}))
        name = getattr(func, "__name__", "")
        # The class of that one may have its own way.
        if name in ("__get__", "__set__"):
            return (getattr if name == "__get__" else setattr)(args[0], func.__self__.__name__, *args[1:])
        if func is getattr(torch.Tensor, name, None):
            func = getattr(type(args[0]), name)
        return func(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(current(self), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(current(self), name, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return copy.deepcopy(current(self), memo)

    @property  # type: ignore[misc]
    def grad(self) -> None:  # type: ignore[override]
        """No optimizer may idle on it."""
        if not current(self).is_meta:
            raise StagecutError(
                "This parameter was replaced when the Pipeline took the model over, so it gets no gradient. "
                "Build the optimizer from pipe.parameters()."
            )


def retire(weight: nn.Parameter, module: nn.Module, key: str) -> None:
    """Frees its memory. From now on it stands for that parameter of the module."""
    weight.data = weight.new_empty(0)
    weight.__dict__ = {_SITE: (module, key)}
    weight.__class__ = _Former


def current(value: Any) -> Any:
    """The value itself, unless it is a former parameter."""
    if type(value) is not _Former:
        return value
    module, key = vars(value)[_SITE]
    return parameters_of(module)[key]


def note_other_ids(weight: nn.Parameter, ids: set[int]) -> None:
    """Those of the objects that stand for it, other than the one that the modules have in a step."""
    vars(weight).pop(_OTHER_IDS, None)  # It may be a copy of one that another Pipeline has had.
    if ids:
        vars(weight)[_OTHER_IDS] = tuple(ids)


def refuse_tables_by_identity(model: nn.Module, keys: Iterable[Any]) -> None:
    """`keys` are the values by which the model's code may tell a weight."""
    ids = {key if type(key) is int else id(key() if isinstance(key, weakref.ref) else key) for key in keys}
    for name, weight in model.named_parameters() if ids else ():
        if not ids.isdisjoint(vars(weight).get(_OTHER_IDS, ())):
            raise StagecutError(
                f"The model's code can tell {name} by its identity, in a set, a dict or a list, but with "
                "ZeRO or bf16 a step has another object. Use the weights' names, or set an attribute on it."
            )
