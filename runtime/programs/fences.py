"""Keeps the user's code that no recording shows away from other pieces' weights, and from ZeRO's gradients.

A weight of another piece gets another class while a piece runs, which costs the piece's own calls nothing.
"""

import contextlib
import sys
import traceback
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import nn

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.execution.uncounted_writes import DataWatch
from stagecut.compiler.private.dispatch import no_subclass_torch_function
from stagecut.compiler.private.tensors import run_backward
from stagecut.compiler.python_state.authors import package_of
from stagecut.compiler.structure import tensors_in
from stagecut.runtime.sharding.valueless import WITHOUT_VALUES, Absent, use_of, users_line

_FENCE = "_stagecut_fence"
#: These would come at another time than in the plain model, even if this rank has the weight.
_OUT_OF_ORDER = frozenset({"grad", "requires_grad_", "register_hook", "register_post_accumulate_grad_hook"})


class _Fenced(nn.Parameter):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with no_subclass_torch_function():
            use = use_of(func)
            if use in ("device", "is_cpu", "is_cuda") and args[0].is_meta:
                # As in `next(model.parameters()).device`.
                return getattr(torch.empty(0, device=vars(args[0])[_FENCE][1]), use)
            for weight in tensors_in((args, kwargs)) if use not in WITHOUT_VALUES else ():
                is_refused = _is_users_call() if use in _OUT_OF_ORDER else weight.is_meta
                if type(weight) is cls and is_refused:
                    raise _refusal(vars(weight)[_FENCE][0], use)
            return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def fenced(model: nn.Module, names: Collection[str], device: torch.device) -> Iterator[None]:
    weights = {name: model.get_parameter(name) for name in names}
    kinds = {name: type(each) for name, each in weights.items() if type(each) in (nn.Parameter, Absent)}
    for name in kinds:
        weights[name].__class__, vars(weights[name])[_FENCE] = _Fenced, (name, device)
    try:
        yield
    finally:
        for name, kind in kinds.items():
            if type(weights[name]) is _Fenced:  # ZeRO-3 may have released it meanwhile.
                weights[name].__class__ = kind
            del vars(weights[name])[_FENCE]


class ShardedBackward(DataWatch):
    """Goes around a backward pass under ZeRO, which has copies of the weights and takes their gradients."""

    def __init__(self) -> None:
        super().__init__()
        self._has_begun = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.autograd.backward and not self._has_begun:
            self._has_begun = True
            with self:
                run_backward(*args, **kwargs)
            return self.mark_written()
        if use_of(func) == "grad" and args and isinstance(args[0], nn.Parameter) and _is_users_call():
            raise StagecutError(
                f"A hook or a backward uses a weight's `.grad` ({users_line()}), but with ZeRO that is set "
                "only as a step ends. Do that after train_step. pipe.clip_grad_norm_ clips all gradients."
            )
        return super().__torch_function__(func, types, args, kwargs)


def _is_users_call() -> bool:
    """Or else the runtime itself has made it. A mode or a class of ours may only have passed it on."""
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        package = package_of(frame.f_globals.get("__name__"))
        if package != "torch" and frame.f_code.co_name != "__torch_function__":
            return package != "stagecut"
    return False


def _refusal(name: str, use: str) -> StagecutError:
    if use in _OUT_OF_ORDER:
        what = f"uses the gradient of {name}" if use == "grad" else f"freezes {name} or sets a hook on it"
        return StagecutError(
            f"Code that runs in one piece {what} ({users_line()}), which belongs to another. Do that in the "
            "training loop, after the step. pipe.clip_grad_norm_ clips the gradients of all stages."
        )
    return StagecutError(
        f"A hook, a backward or a branch that lowering did not take uses {name} ({users_line()}), which this "
        "rank does not have. Read it in `forward` from the start, with a factor of zero, or use it in the "
        "training loop."
    )
