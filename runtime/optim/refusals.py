"""Refuses an optimizer that would go wrong, without any error, on this layout."""

import functools
import sys
import traceback
from collections.abc import Mapping

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.model.placement import Placement
from stagecut.runtime.job.mesh import Mesh
from stagecut.runtime.sharding.shard import Shard

_PART_OF = "_stagecut_part_of"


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


def refuse_adafactor(shards: Mapping[str, Shard]) -> None:
    """From now on, for the parameters that are divided among ranks."""
    for name, shard in shards.items():
        if any(spread.is_shard() for spread in getattr(shard.parameter, "placements", ())):
            setattr(shard.parameter, _PART_OF, name)
            _watch_optimizers()


@functools.cache
def _watch_optimizers() -> None:
    """The hook has no state, and passes over all other parameters."""
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    # transformers has a class of the same name, and need not be installed.
    makers = {
        kind.__module__.partition(".")[0] for kind in type(optimizer).__mro__ if kind.__name__ == "Adafactor"
    }
    for group in optimizer.param_groups if makers & {"torch", "transformers"} else ():
        for parameter in group["params"]:
            if parameter.requires_grad and hasattr(parameter, _PART_OF):
                raise StagecutError(
                    f"Adafactor sizes its step by the norm of all of {getattr(parameter, _PART_OF)}, "
                    "and would see only this rank's part. Use zero=0 and give partitioned experts to another "
                    "optimizer, or use an element-wise one such as AdamW."
                )
