"""torch's transformer layers have a path for inference, which they never take while they are recorded."""

import inspect
import warnings
from typing import Any

import torch
from torch import nn

from stagecut.compiler.errors import Reason
from stagecut.compiler.lowering.frames import Frame
from stagecut.compiler.lowering.trace import Trace

_FIX = "Call torch.backends.mha.set_fastpath_enabled(False), and the plain model computes the same."


def mind_fast_path(trace: Trace, module: nn.Module, frame: Frame, args: Any, kwargs: Any) -> None:
    """As a call begins. That path gives padded places zeros, and takes any mask for one of booleans."""
    if module.training or not isinstance(module, nn.TransformerEncoder | nn.TransformerEncoderLayer):
        return
    with trace.paused():
        trains = any(each.requires_grad for each in (*frame.inputs, *module.parameters()))
        if (trains and frame.context.grad) or not _may_differ(module, args, kwargs):
            return
        cause = f"in eval mode torch's fast path for it treats masks otherwise ({frame.origin.source})"
        lessons, is_encoder = trace.scribe.lessons, isinstance(module, nn.TransformerEncoder)
        if any(each.context.grad for each in trace.frames()) and not (is_encoder and lessons.opens_state):
            lessons.closed_state |= is_encoder
            frame.give_up(Reason.of(cause, _FIX))
        elif is_encoder:
            # A cut may need it open, and a model nearly always masks those places itself.
            warnings.warn(
                f"{frame.origin.path} may lack zeros at padded places: {cause}. {_FIX}", stacklevel=1
            )


def _may_differ(module: nn.Module, args: Any, kwargs: Any) -> bool:
    if not torch.backends.mha.get_fastpath_enabled():
        return False
    given = dict(zip(inspect.signature(module.forward).parameters, args, strict=False)) | kwargs
    if isinstance(module, nn.TransformerEncoder):
        return getattr(module, "use_nested_tensor", False) and given.get("src_key_padding_mask") is not None
    return given.get("src_mask") is not None and given["src_mask"].is_floating_point()
