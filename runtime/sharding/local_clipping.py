"""Refuses torch's own clipping where it would take one rank's gradients for the whole model's."""

import itertools
import sys
import traceback
from typing import Any

import torch

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.torch_calls import users_line

#: Enough for a few generators in between. Each `zero_grad` asks once for every weight of another rank.
_DEPTH = 8


def being_clipped() -> Any:
    """The `parameters` of the `clip_grad_norm_` that is running, or None."""
    for frame, _ in itertools.islice(traceback.walk_stack(sys._getframe()), _DEPTH):
        if frame.f_code.co_name == "clip_grad_norm_" and frame.f_globals is vars(torch.nn.utils.clip_grad):
            return frame.f_locals["parameters"]
    return None


def refuse_clipping(absent: str) -> None:
    raise StagecutError(
        f"torch's clip_grad_norm_ ({users_line()}) would leave out {absent} on another rank, so each "
        "rank would clip by a norm of its own. Use pipe.clip_grad_norm_."
    )
