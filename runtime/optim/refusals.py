"""Refuses an optimizer that would go wrong, without any error, on this layout."""

import sys
import traceback

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.placement import Placement
from stagecut.runtime.mesh import Mesh


def refuse_lbfgs(placement: Placement, mesh: Mesh) -> None:
    """A pipeline never sees its optimizer, but LBFGS runs each training step from inside its own `step`."""
    divided = mesh.stages > 1 or any(layer.members and layer.degree > 1 for layer in placement.experts)
    if mesh.alone or not divided:
        return
    callers = traceback.walk_stack(sys._getframe())
    if any(frame.f_code.co_qualname == "LBFGS.step" for frame, _ in callers):
        raise StagecutError(
            "LBFGS needs the whole model's gradient, and each rank holds only some of the parameters. "
            "Use one stage and no expert partition, or an element-wise optimizer such as AdamW."
        )
