"""Shapes that values decide. One that Python gets to see needs a guard, or makes its module a leaf."""

from typing import Any

import torch

from stagecut.compiler.lowering.arguments import leaves
from stagecut.compiler.lowering.expressions import Guard
from stagecut.compiler.lowering.script import Line
from stagecut.compiler.lowering.trace import Trace, source_line

SIZE_READS = {
    "shape",
    "size",
    "numel",
    "nelement",
    "stride",
    "__len__",
    "unbind",
    "nbytes",
}
#: Their arguments alone say how many results they have.
_SECTIONS = ("tensor_split", "hsplit", "vsplit", "dsplit")
_RESHAPE_IN_PLACE = ("resize_as_", "set_")
_RANK_READS = ("dim", "ndim", "ndimension")
_SHAPED_BY_FIRST = (
    "index_add",
    "index_put",
    "index_copy",
    "index_fill",
    "scatter",
    "masked_scatter",
    "set_item",
)


class DynamicShapes:
    """Hears of each torch call of one recording."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        #: Whether values have decided how many dimensions a tensor has, as in `nonzero().squeeze()`.
        self._has_squeezed = False

    def before(self, line: Line, name: str, inputs: list[torch.Tensor], layout: Any) -> None:
        trace = self.trace
        if (
            name in ("squeeze", "squeeze_")
            and trace.tracked(inputs[0]).dynamic
            and not _drops_ones(inputs[0], layout)
        ):
            self._has_squeezed = True
            if inputs[0].numel() == 1:
                self._fix_shape(inputs[0])
        reads_size = name in SIZE_READS or (name.endswith(("split", "chunk")) and name not in _SECTIONS)
        if name == "is_contiguous" and line.parent:
            reads_size = name in line.parent.call.names and "contiguous" not in line.parent.call.names
        if (reads_size or (self._has_squeezed and name in _RANK_READS)) and inputs:
            self._fix_shape(inputs[0])
        for tensor in inputs if name == "is_same_size" else ():
            self._fix_shape(tensor)

    def after(self, line: Line, name: str, kwargs: Any, dynamic: tuple[Guard | None, ...]) -> None:
        trace = self.trace
        if dynamic and (kwargs.get("out") is not None or name in _RESHAPE_IN_PLACE):
            trace.frame.give_up(
                f"it gives a tensor a shape that depends on values, in place ({line.site[1]})"
            )
            trace.frame.guesses += 1

    def inherited(self, name: str, inputs: list[torch.Tensor]) -> tuple[Guard | None, ...]:
        shaping = inputs[:1] if name.startswith(_SHAPED_BY_FIRST) else inputs
        return tuple(
            dict.fromkeys(guard for tensor in shaping for guard in self.trace.tracked(tensor).dynamic)
        )

    def _fix_shape(self, tensor: torch.Tensor) -> None:
        """Python code is about to see this shape, so it must hold on every run."""
        tracked = self.trace.tracked(tensor)
        if not tracked.dynamic or self.trace.unguarded:
            return
        if None in tracked.dynamic:
            self.trace.frame.give_up(f"it reads a size that depends on tensor values ({source_line()})")
            self.trace.frame.guesses += 1
            return
        for guard in filter(None, tracked.dynamic):
            self.trace.fix_shapes(guard)
        tracked.dynamic = ()


def _drops_ones(tensor: torch.Tensor, layout: Any) -> bool:
    """Whether a `squeeze` names only dimensions that have size 1 whatever the values, as `nonzero`'s last."""
    dims = [each for each in leaves(layout) if isinstance(each, int)]
    return bool(dims) and tensor.numel() > 1 and all(tensor.shape[each] == 1 for each in dims)
