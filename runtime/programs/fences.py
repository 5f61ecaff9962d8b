"""Keeps the user's code that no recording shows away from weights and gradients that it would get wrong.

A weight of another piece gets another class while a piece runs, which costs the piece's own calls nothing.
"""

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import nn

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.execution.uncounted_writes import DataWatch
from stagecut.compiler.model.former_weights import current
from stagecut.compiler.private.dispatch import no_subclass_torch_function
from stagecut.compiler.private.tensors import run_backward
from stagecut.compiler.structure import tensors_in
from stagecut.compiler.torch_calls import is_users_call, use_of, users_line
from stagecut.runtime.sharding.valueless import SIZES, WITHOUT_VALUES, Released
from stagecut.runtime.sharding.weight_classes import add_class

_FENCE = "_stagecut_fence"
#: These would come at another time than in the plain model, even if this rank has the weight.
_OUT_OF_ORDER = frozenset({"grad", "requires_grad_", "register_hook", "register_post_accumulate_grad_hook"})
_SAME_IN_A_SLICE = WITHOUT_VALUES - SIZES


class _Fenced(nn.Parameter):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with no_subclass_torch_function():
            use = use_of(func)
            if use in ("device", "is_cpu", "is_cuda") and args[0].is_meta:
                # As in `next(model.parameters()).device`.
                return getattr(torch.empty(0, device=vars(args[0])[_FENCE][1]), use)
            for weight in tensors_in((args, kwargs)) if use not in WITHOUT_VALUES else ():
                is_refused = is_users_call() if use in _OUT_OF_ORDER else weight.is_meta
                if isinstance(weight, _Fenced) and is_refused:
                    raise _refusal(vars(weight)[_FENCE][0], use)
            return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def fenced(model: nn.Module, names: Collection[str], device: torch.device) -> Iterator[None]:
    weights = {name: model.get_parameter(name) for name in names}
    kinds = {name: type(each) for name, each in weights.items() if not isinstance(each, _Fenced | Released)}
    for name in kinds:
        add_class(weights[name], _Fenced)
        vars(weights[name])[_FENCE] = name, device
    try:
        yield
    finally:
        for name, kind in kinds.items():
            if isinstance(weights[name], _Fenced):  # ZeRO-3 may have released it meanwhile.
                weights[name].__class__ = kind
            del vars(weights[name])[_FENCE]


class PartsOnly(DataWatch):
    """Goes around the user's code, or a backward pass, on a rank that has only parts of some weights.

    It refuses any use of the `slices`. If `is_sharded`, ZeRO has copied the weights and takes `.grad` away.
    """

    def __init__(self, model: nn.Module, slices: Collection[str], is_sharded: bool) -> None:
        super().__init__()
        self._slices = {id(model.get_parameter(name)): name for name in slices}
        self._is_sharded, self._has_begun = is_sharded, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.autograd.backward and not (self._has_begun or is_users_call()):
            self._has_begun = True
            with self:
                run_backward(*args, **kwargs)
            return self.mark_written() if self._is_sharded else None
        use = use_of(func)
        is_gradient = use == "grad" and bool(args) and isinstance(args[0], nn.Parameter)
        if self._is_sharded and is_gradient and is_users_call():
            raise StagecutError(
                f"A hook or a backward uses a weight's `.grad` ({users_line()}), but with ZeRO that is set "
                "only as a step ends. Do that after train_step. pipe.clip_grad_norm_ clips all gradients."
            )
        for tensor in tensors_in((args, kwargs)) if self._slices and use not in _SAME_IN_A_SLICE else ():
            if (name := self._slices.get(id(current(tensor)))) and is_users_call():
                raise StagecutError(
                    f"A hook, a backward or a branch that lowering did not take uses {name} "
                    f"({users_line()}), of which this rank has only a slice. Read it in `forward`."
                )
        return super().__torch_function__(func, types, args, kwargs)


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
