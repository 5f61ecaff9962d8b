"""Makes one plan that all ranks share, before any weight moves."""

import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from stagecut.compiler.cost.workload import MEASURED
from stagecut.compiler.plan_file import JOB_FIELDS
from stagecut.compiler.program import Compilation
from stagecut.compiler.structure import map_tensors
from stagecut.compiler.target import Measuring, Target
from stagecut.runtime.backward.weight_gradients import WeightGradients
from stagecut.runtime.batches import digest
from stagecut.runtime.job.agreement import AgreedError, combine, gather_objects, on_all_ranks, together
from stagecut.runtime.job.mesh import new_host_group
from stagecut.runtime.model.taken_model import refuse_if_taken


def shared_plan(
    original: Compilation, make_target: Callable[[], Target], world_size: int, timeout: timedelta
) -> Compilation:
    group = new_host_group(timeout) if world_size > 1 else None
    try:
        on_cpu = on_all_ranks(make_target, group).device == "cpu"
        # Replicas may have compiled on their own first microbatches, which would balance differently.
        example = map_tensors(lambda each: each if each.is_meta else each.cpu(), original.example)

        def compile_with(example: Any, measuring: Measuring) -> Compilation:
            refuse_if_taken(original.model)
            compilation = original.for_target(replace(make_target(), _measuring=measuring), example)
            compilation.check_fits()
            return compilation

        # No two timings are the same, so all ranks plan with rank 0's. CPU ranks slow each other down in
        # a step, so there the others run the same work beside it.
        is_first = group is None or group.rank() == 0
        measures = MEASURED in original.ir.decisions and (is_first or on_cpu)
        first = on_all_ranks(
            lambda: compile_with(example, Measuring(WeightGradients)) if measures else None, group
        )
        own = (example, tuple(first.ir.decisions[MEASURED]) if first else ())
        shared: Any = gather_objects(own if is_first else None, group)[0]

        def plan() -> tuple[Compilation, int]:
            compilation = (first if is_first else None) or compile_with(
                shared[0], Measuring(seconds=shared[1])
            )
            return compilation, digest(_essentials(compilation))

        compilation, digests = together(plan, group)
        if any(each != digests[0] for each in digests):
            raise AgreedError(_first_difference(gather_objects(_essentials(compilation), group)))
        if compilation.ir.substitutions.change_the_model:
            _require_same_sources(compilation.ir.substitutions.sources(), group)
        return compilation
    finally:
        if group:
            dist.destroy_process_group(group)


def _essentials(compilation: Compilation) -> dict[str, Any]:
    placement, target = compilation.placement, compilation.target
    choices = compilation.plan._choices()
    return {
        **{
            name: getattr(target, name)
            for name in ("microbatches", "schedule", "zero", "precision", "offload_optimizer", "device")
        },
        "the number of stages": placement.stages,
        "the expert degree": placement.expert_degree,
        "the axes": placement.axes,
        "the schedule": compilation.ir.schedule,
        **placement.layouts,
        **{
            f"the piece of group {index} ({each['path']})": each["piece"]
            for index, each in enumerate(choices["groups"])
        },
        "what is recomputed": [each["recomputed"] for each in choices["stages"]],
        "the estimated costs": compilation.costs,
    }


def _first_difference(plans: list[dict[str, Any]]) -> str:
    rank, other = next((rank, plan) for rank, plan in enumerate(plans) if repr(plan) != repr(plans[0]))
    key = next(
        (key for key in plans[0] | other if plans[0].get(key) != other.get(key)), "the order of parameters"
    )
    return (
        f"The ranks have different plans: {key} is {plans[0].get(key)} on rank 0 and {other.get(key)} "
        f"on rank {rank}. Build the same model, and use the same passes and options, on every rank."
    )


def _require_same_sources(sources: dict[str, Any], group: dist.ProcessGroup | None) -> None:
    """Every rank would get the first one's values, and the sum of gradients that belong to different ones."""
    found = combine({(name, digest(facts)) for name, facts in sources.items()}, set.union, group)
    for name, count in sorted(Counter(name for name, _ in found).items()):
        if count > 1:
            raise AgreedError(
                f"A pass makes {name} from other values on each rank, but ranks that hold a tensor hold the "
                "same one. Make it alike on all, and draw any random values with torch inside `make`. To "
                "divide weights among ranks, use zero=3 or ExpertPartition."
            )


def warn_if_planned_differently(saved: dict[str, Any], current: dict[str, Any], folder: object) -> None:
    """Another plan gives the same gradients, but draws other dropout masks and rounds sums differently."""
    saved = {"offload_optimizer": False} | saved
    is_same_job = all(saved.get(name) == current[name] for name in (*JOB_FIELDS, "options"))
    is_same_job &= saved.get("mesh", current["mesh"]) == current["mesh"]
    is_same_job &= len(saved.get("stages", ())) == len(current["stages"])
    if is_same_job and any(saved.get(name) != current[name] for name in ("schedule", "stages", "groups")):
        warnings.warn(
            f"The checkpoint in {folder} was saved by the same job under another plan (schedule "
            f"{saved.get('schedule')} then, {current['schedule']} now, or other cuts), so this run will not "
            f"repeat it bit for bit. Pass plan={str(folder)!r} to Pipeline to keep that plan.",
            stacklevel=3,
        )
