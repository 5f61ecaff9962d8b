"""Records a branch on values that only raises an error as a node, so that it prevents no cut."""

import sys
import traceback
from types import FrameType

import torch

from stagecut.compiler.graph.nodes import Effects, NodeInfo
from stagecut.compiler.graph.primitives import expect
from stagecut.compiler.lowering.trace import Trace
from stagecut.compiler.python_state.authors import package_of
from stagecut.compiler.python_state.names import is_in_try, truth_that_passes


def record_assertion(trace: Trace, condition: torch.Tensor) -> bool | None:
    """Returns the truth that the code goes on with, or None if the branch is no assertion."""
    scribe, frames = trace.scribe, _callers()
    is_validation = str(frames[0].f_globals.get("__name__")).startswith("torch.distributions.")
    if not (is_validation or scribe.journal.is_users(frames[0].f_code)) or trace.frame.opaque:
        return None
    truth = truth_that_passes(frames[0])
    own = [each for each in frames if scribe.journal.is_users(each.f_code)]
    if truth is None or any(map(is_in_try, own)):
        return None
    if not scribe.lessons.opens_state:
        # A leaf raises the model's own error.
        scribe.lessons.closed_state = True
        return None
    details = NodeInfo(trace.origin(), (), Effects(kept=True), trace.context())
    trace.emit("call_function", expect, (trace.node_for(condition), truth, trace.own_line()), {}, details)
    return truth


def _callers() -> list[FrameType]:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return [each for each in frames if package_of(each.f_globals.get("__name__")) != "stagecut"]
