"""Keeps the user's code that no recording shows away from the weights of other pieces.

torch would not always object: a product with a meta tensor returns memory that nothing has filled. A torch
function mode does not reach into a backward pass, so the weights themselves get another class for a while.
"""

import contextlib
import sys
import traceback
from collections.abc import Collection, Iterator
from typing import Any

from torch import nn

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.private.dispatch import no_subclass_torch_function
from stagecut.compiler.python_state.authors import package_of
from stagecut.compiler.structure import tensors_in

_NAME = "_stagecut_fenced"
#: What every rank knows of a weight.
_KNOWN = frozenset(
    {
        "shape", "size", "numel", "nelement", "dim", "ndim", "__len__", "dtype", "element_size", "device",
        "layout", "requires_grad", "is_floating_point", "is_complex", "is_cpu", "is_cuda", "is_meta",
        "is_sparse", "is_leaf", "__hash__", "__repr__",
    }
)  # fmt: skip
#: These would come at another time than in the plain model, even if this rank has the weight.
_OUT_OF_ORDER = frozenset({"grad", "requires_grad_", "register_hook", "register_post_accumulate_grad_hook"})


class _Fenced(nn.Parameter):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with no_subclass_torch_function():
            use = _use_of(func)
            for weight in tensors_in((args, kwargs)) if use not in _KNOWN else ():
                is_refused = type(weight) is cls and (weight.is_meta or use in _OUT_OF_ORDER)
                if is_refused and (where := _users_line()):
                    raise _refusal(vars(weight)[_NAME], use, where)
            return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def fenced(model: nn.Module, names: Collection[str]) -> Iterator[None]:
    weights = {name: each for name in names if type(each := model.get_parameter(name)) is nn.Parameter}
    for name, each in weights.items():
        each.__class__, vars(each)[_NAME] = _Fenced, name
    try:
        yield
    finally:
        for each in weights.values():
            each.__class__ = nn.Parameter
            del vars(each)[_NAME]


def _use_of(func: Any) -> str:
    name: str = getattr(func, "__name__", "")
    if name not in ("__get__", "__set__"):
        return name
    attribute: str = func.__self__.__name__
    return "requires_grad_" if (name, attribute) == ("__set__", "requires_grad") else attribute


def _users_line() -> str | None:
    """None if the runtime itself has made the call."""
    for frame, number in traceback.walk_stack(sys._getframe(2)):
        if (package := package_of(frame.f_globals.get("__name__"))) != "torch":
            return None if package == "stagecut" else f"{frame.f_code.co_filename}:{number}"
    return None


def _refusal(name: str, use: str, where: str) -> StagecutError:
    if use in _OUT_OF_ORDER:
        what = f"uses the gradient of {name}" if use == "grad" else f"freezes {name} or sets a hook on it"
        return StagecutError(
            f"Code that runs in one piece {what} ({where}), which belongs to another. Do that in the "
            "training loop, after the step. pipe.clip_grad_norm_ clips the gradients of all stages."
        )
    return StagecutError(
        f"A hook, a backward or a branch that lowering did not take reads {name} ({where}), which this rank "
        "does not have. Read it in `forward` from the start, and give such a term a factor of zero."
    )
