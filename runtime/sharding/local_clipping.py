"""Refuses torch's own clipping where it would take one rank's gradients for the whole model's."""

import functools
import itertools
import sys
import traceback
from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.private.tensors import allow_foreach
from stagecut.compiler.torch_calls import users_line

#: Enough for a few generators in between. Each `zero_grad` asks once for every weight of another rank.
_DEPTH = 8
#: On the weight that `ListWatch` has picked: how many have a gradient here, and one that trains elsewhere.
_AMONG = "_stagecut_among"


def being_clipped(variable: str = "parameters") -> Any:
    """That variable of the `clip_grad_norm_` that is running, or None."""
    for frame, _ in itertools.islice(traceback.walk_stack(sys._getframe()), _DEPTH):
        if frame.f_code.co_name == "clip_grad_norm_" and frame.f_globals is vars(torch.nn.utils.clip_grad):
            return frame.f_locals.get(variable)
    return None


def refuse_clipping(absent: str) -> None:
    raise StagecutError(
        f"torch's clip_grad_norm_ ({users_line()}) would leave out {absent} on another rank, so each "
        "rank would clip by a norm of its own. Use pipe.clip_grad_norm_."
    )


class ListWatch:
    """Catches a list that was made from `pipe.parameters()`, and so has all of this rank's and no others.

    Between steps one weight has a class that looks as its gradient is read. All would slow an optimizer.
    """

    def __init__(self, model: nn.Module, held: Collection[str]) -> None:
        weights = dict(model.named_parameters())
        self._own = [weights.pop(name) for name in held]
        self._others = weights
        self._picked: torch.Tensor | None = None

    def begin(self) -> None:
        self.end()
        absent = next((name for name, each in self._others.items() if each.requires_grad), None)
        with_gradient = [each for each in self._own if each.grad is not None] if absent else []
        if with_gradient:
            self._picked = picked = with_gradient[0]
            vars(picked)[_AMONG] = len(with_gradient), absent
            picked.__class__ = _watching(type(picked))

    def end(self) -> None:
        picked, self._picked = self._picked, None
        if picked is not None:
            vars(picked).pop(_AMONG, None)
            picked.__class__ = vars(type(picked)).get("unwatched", type(picked))


@functools.cache
def _watching(kind: Any) -> type:
    def read(weight: torch.Tensor) -> Any:
        # A generator comes from a module, which may be all of a stage, or from `pipe`, which looks itself.
        if _AMONG in vars(weight) and being_clipped("is_generator") is False:
            count, absent = vars(weight)[_AMONG]
            if sum(kind.grad.__get__(each) is not None for each in being_clipped()) >= count:
                refuse_clipping(absent)
        return kind.grad.__get__(weight)

    members = {"grad": property(read, kind.grad.__set__, kind.grad.__delete__), "unwatched": kind}
    watching = type(kind)(kind.__name__, (kind,), {"__slots__": (), "__module__": __name__, **members})
    allow_foreach(watching)
    return watching  # type: ignore[no-any-return]
