"""Makes one plan that all ranks share, before any weight moves."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist
from torch import nn

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.program import Compilation
from stagecut.compiler.structure import map_tensors
from stagecut.compiler.target import Target
from stagecut.runtime.agreement import gather_objects, together
from stagecut.runtime.batches import digest
from stagecut.runtime.failures import AgreedError

T = TypeVar("T")
_TAKEN = "_taken_by_pipeline"


def refuse_if_taken(model: nn.Module) -> None:
    if any(_TAKEN in vars(module) for module in model.modules()):
        raise StagecutError(
            "A Pipeline has taken this model over and may have freed weights that other ranks hold. "
            "Use that Pipeline, or build the model again."
        )


def mark_taken(model: nn.Module) -> None:
    vars(model)[_TAKEN] = True


def on_all_ranks(work: Callable[[], T], group: dist.ProcessGroup | None) -> T:
    """Runs `work` here; if it raises on any rank, all raise."""
    return together(lambda: (work(), ()), 0, group)[0]


def shared_plan(
    original: Compilation, make_target: Callable[[], Target], world_size: int, timeout: timedelta
) -> Compilation:
    group = dist.new_group(backend="gloo", timeout=timeout) if world_size > 1 else None
    try:
        # Replicas may have compiled on their own first microbatches, which would balance differently.
        examples = [map_tensors(lambda each: each if each.is_meta else each.cpu(), original.example)]
        if group:
            dist.broadcast_object_list(examples, 0, group=group)

        def plan() -> tuple[Compilation, list[float]]:
            refuse_if_taken(original.model)
            compilation = original.for_target(make_target(), examples[0])
            compilation.check_fits()
            return compilation, [digest(_essentials(compilation))]

        compilation, digests = together(plan, 1, group)
        if any(each != digests[0] for each in digests):
            raise AgreedError(_first_difference(gather_objects(_essentials(compilation), group)))
        return compilation
    finally:
        if group:
            dist.destroy_process_group(group)


def _essentials(compilation: Compilation) -> dict[str, Any]:
    placement, target = compilation.placement, compilation.target
    groups = compilation.plan.to_dict()["groups"]
    return {
        **{
            name: getattr(target, name)
            for name in ("microbatches", "schedule", "zero", "precision", "device")
        },
        "the number of stages": placement.stages,
        "the expert degree": placement.expert_degree,
        "the schedule": compilation.ir.schedule,
        **{name: (each.shape, each.dtype) for name, each in placement.parameters.items()},
        **{f"the piece of group {each['index']} ({each['path']})": each["piece"] for each in groups},
        "the estimated costs": compilation.costs,
    }


def _first_difference(plans: list[dict[str, Any]]) -> str:
    rank, other = next((rank, plan) for rank, plan in enumerate(plans) if repr(plan) != repr(plans[0]))
    key = next(
        (key for key in plans[0] | other if plans[0].get(key) != other.get(key)), "the order of parameters"
    )
    return (
        f"The ranks have different plans: {key} is {plans[0].get(key)} on rank 0 and {other.get(key)} on rank "
        f"{rank}. Build the same model, and use the same passes and options, on every rank."
    )
