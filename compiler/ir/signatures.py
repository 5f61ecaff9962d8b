"""All that decides what tracing one of torch's own operations gives, so that it is traced once."""

from collections.abc import Hashable
from types import EllipsisType
from typing import Any

import torch
from torch import fx

from stagecut.compiler.collectives.functions import at_indices
from stagecut.compiler.graph.nodes import TensorSpec, info
from stagecut.compiler.graph.primitives import RuntimeDevice
from stagecut.compiler.graph.switches import switches
from stagecut.compiler.ir.patterns import operation_name
from stagecut.compiler.lowering.lower import Setting

_PLAIN = int | float | str | torch.dtype | torch.memory_format | RuntimeDevice | EllipsisType | None


class _Unusual(Exception):
    pass


def circumstances(setting: Setting) -> Hashable:
    """What a trace depends on besides its node."""
    backends: Any = torch.backends
    rounding = backends.cuda.matmul.fp32_precision, backends.cudnn.conv.fp32_precision
    return setting.device, repr(setting.priced_for), switches(), rounding


def signature(node: fx.Node) -> Hashable | None:
    """None for other code than torch's, and for inputs that their specs do not describe in full."""
    if node.op not in ("call_function", "call_method") or info(node).call:
        return None
    if not isinstance(operation_name(node.target), str):
        return None
    places: dict[Any, int] = {}

    def describe(value: Any) -> Any:
        if isinstance(value, fx.Node):
            details = info(value)
            is_buffer = value.op == "get_attr" and not details.weight
            if is_buffer or not isinstance(details.value, TensorSpec) or details.value.dynamic:
                raise _Unusual
            place = places.setdefault(value.target if details.weight else value, len(places))
            return place, details.weight, details.value
        if isinstance(value, slice):
            return slice, describe((value.start, value.stop, value.step))
        if isinstance(value, list | tuple):
            return type(value), *map(describe, value)
        if not isinstance(value, _PLAIN):
            raise _Unusual
        return type(value), value

    args, kwargs = at_indices((node.args, node.kwargs), {})
    try:
        return node.target, info(node).context, describe((args, tuple(kwargs.items())))
    except _Unusual:
        return None
