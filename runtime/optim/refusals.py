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
from stagecut.runtime.optim.muon import Muon
from stagecut.runtime.optim.trials import is_elementwise, mixes_weights
from stagecut.runtime.sharding.shard import Shard

_PART_OF, _SLICE_OF, _CHECKED = "_stagecut_part_of", "_stagecut_slice_of", "_stagecut_checked"
_ONE_OF_MANY = "_stagecut_one_of_many"
_SCALERS_STEP = torch.amp.GradScaler.step.__code__


def _is_divided(placement: Placement, mesh: Mesh) -> bool:
    """Whether ranks have different parameters, of which not even a DTensor knows."""
    layouts = placement.layouts.values()
    return not mesh.alone and (mesh.stages > 1 or any(each.owner or each.sliced for each in layouts))


def refuse_lbfgs(placement: Placement, mesh: Mesh) -> None:
    """A pipeline never sees its optimizer, but LBFGS runs each training step from inside its own `step`."""
    if not _is_divided(placement, mesh):
        return
    callers = traceback.walk_stack(sys._getframe())
    if any(frame.f_code.co_qualname == "LBFGS.step" for frame, _ in callers):
        raise StagecutError(
            "LBFGS needs the whole model's gradient, and each rank holds only some of the parameters. "
            "Use one stage and no pass that divides weights, or an element-wise optimizer such as AdamW."
        )


def refuse_unfit_optimizers(shards: Mapping[str, Shard], placement: Placement, mesh: Mesh) -> None:
    """From now on, for the parameters that are divided among ranks."""
    is_divided = _is_divided(placement, mesh)
    for name, shard in shards.items():
        if is_divided:
            setattr(shard.parameter, _ONE_OF_MANY, True)
            _watch_optimizers()
        if any(each.is_shard() for each in getattr(shard.parameter, "placements", ())):
            setattr(shard.parameter, _PART_OF, name)
            _watch_optimizers()
        if placement.layouts[name].sliced and not mesh.alone:
            setattr(shard.parameter, _SLICE_OF, name)
            _watch_optimizers()


@functools.cache
def _watch_optimizers() -> None:
    """The hook has no state, and passes over all other parameters."""
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    _refuse_adafactor(optimizer)
    if getattr(optimizer, _CHECKED, 0) != len(optimizer.param_groups):
        _refuse_bitsandbytes(optimizer)
        _refuse_grad_scaler(optimizer)
        _refuse_whole_matrix_rules(optimizer)
        _refuse_whole_model_rules(optimizer)
        setattr(optimizer, _CHECKED, len(optimizer.param_groups))


def _refuse_grad_scaler(optimizer: torch.optim.Optimizer) -> None:
    callers = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    scaler = next((each.f_locals["self"] for each in callers if each.f_code is _SCALERS_STEP), None)
    is_local = scaler and scaler.is_enabled() and type(scaler).unscale_ is torch.amp.GradScaler.unscale_
    parameters = (each for group in optimizer.param_groups for each in group["params"])
    if is_local and any(hasattr(each, _ONE_OF_MANY) for each in parameters):
        raise StagecutError(
            "GradScaler sees only this rank's gradients, so after an overflow some ranks would skip the step "
            "and others take it. Use torch.distributed.fsdp.sharded_grad_scaler.ShardedGradScaler, or bf16."
        )


def _refuse_bitsandbytes(optimizer: torch.optim.Optimizer) -> None:
    if any(kind.__module__.startswith("bitsandbytes.") for kind in type(optimizer).__mro__):
        parameters = (each for group in optimizer.param_groups for each in group["params"])
        if parts := [each for each in parameters if each.requires_grad and hasattr(each, _PART_OF)]:
            raise StagecutError(
                f"bitsandbytes cannot step a DTensor, such as {getattr(parts[0], _PART_OF)}. "
                "Use zero=0 and no partitioned experts, or one of torch's."
            )


def _refuse_whole_matrix_rules(optimizer: torch.optim.Optimizer) -> None:
    """A slice is a tensor of its own, so not even DTensor's operations see the rest of it."""
    for group in () if isinstance(optimizer, Muon) else optimizer.param_groups:
        names = [getattr(each, _SLICE_OF) for each in group["params"] if hasattr(each, _SLICE_OF)]
        if names and not is_elementwise(optimizer, group):
            raise StagecutError(
                f"{type(optimizer).__name__} could not be shown to update each element by itself, and this "
                f"rank holds only a slice of {names[0]}. Use an element-wise optimizer such as AdamW, or "
                "stagecut.Muon. If yours is element-wise, set its attribute `elementwise = True`."
            )


def _refuse_whole_model_rules(optimizer: torch.optim.Optimizer) -> None:
    for group in () if isinstance(optimizer, Muon) else optimizer.param_groups:
        if any(hasattr(each, _ONE_OF_MANY) for each in group["params"]) and mixes_weights(optimizer, group):
            raise StagecutError(
                f"{type(optimizer).__name__} sizes each weight's step by the gradients of all, and this rank "
                "holds only some. If that is its clipping, switch it off and use pipe.clip_grad_norm_. "
                "Otherwise use another optimizer, such as AdamW. If all that it should train is on one rank, "
                "set its attribute `elementwise = True`."
            )


def _refuse_adafactor(optimizer: torch.optim.Optimizer) -> None:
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
