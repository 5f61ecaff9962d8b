"""Notices the weights that meet fp32 values where the user's code has switched autocast off."""

from collections.abc import Callable
from typing import Any

import torch

from stagecut.compiler.lowering.trace import Trace
from stagecut.compiler.private.tensors import storage_id


def entering_autocast(trace: Trace) -> Callable[[Any], None]:
    """Gives what to call once the region has begun."""
    is_users = trace.scribe.script.authors.is_own(trace.frame.origin.module_class.__module__)
    device_type = trace.fake_model.device.type
    return lambda _: trace.asks_for_fp32.append(is_users and not torch.is_autocast_enabled(device_type))


def leaving_autocast(trace: Trace) -> None:
    del trace.asks_for_fp32[-1:]


def note_use_in_fp32(trace: Trace, name: str, inputs: list[torch.Tensor]) -> None:
    """A weight that meets only bf16 there must stay in it, since nothing would cast between the two."""
    if not any(trace.asks_for_fp32[-1:]):
        return
    names = [trace.state_storages.get(storage_id(each)) for each in inputs]
    has_fp32 = any(each.dtype == torch.float32 for each in inputs)
    if has_fp32 and name == "bfloat16":  # The cast of a layer's input.
        entry = trace.fake_model.skeleton.entries.get(trace.frame.origin.path)
        names = [*entry.parameters.values()] if entry else []
    if has_fp32 or name == "float":
        trace.scribe.lessons.exact.update(filter(None, names))
