"""The plan: what each stage holds, in the model's own names."""

import copy
from collections.abc import Iterator
from typing import Any

from stagecut.compiler.collectives.traffic import messages_in, totals
from stagecut.compiler.cost.estimates import Estimator, Prediction, layout_of
from stagecut.compiler.cost.throughput import throughput
from stagecut.compiler.cost.workload import MEASURED, exchanged
from stagecut.compiler.errors import StagecutError, require_choice
from stagecut.compiler.graph.groups import Group
from stagecut.compiler.graph.nodes import info, is_graph_call, move_path, specs
from stagecut.compiler.ir.cutting import OPTIONS, RECOMPUTED
from stagecut.compiler.ir.ir import IR
from stagecut.compiler.ir.printing import format_nodes
from stagecut.compiler.model.axes import DATA, STAGE, size_of
from stagecut.compiler.model.layouts import ParameterLayout
from stagecut.compiler.model.overrides import MIN_DEFERRED_ELEMENTS
from stagecut.compiler.model.placement import Placement
from stagecut.compiler.partition.pieces import Piece, spec_of
from stagecut.compiler.plan.text import format_plan
from stagecut.compiler.plan_file import JOB_FIELDS, PLAN_VERSION, SavedPlan, checksums
from stagecut.compiler.schedules import SPLIT_BACKWARD, parse_schedule
from stagecut.compiler.target import Target


class Plan:
    def __init__(self, ir: IR, pieces: list[Piece], placement: Placement) -> None:
        _refuse_dropped_options(ir)
        self._ir, self._groups = ir, ir.groups()
        estimator = Estimator(ir, self._groups, placement.stages)
        layout = layout_of(ir, self._groups)
        self._costs, self._prediction = estimator.costs(layout)[0], estimator.predict(layout)
        self._data = _describe(estimator, self._prediction, pieces, placement)

    def to_dict(self) -> dict[str, Any]:
        """The whole plan as plain data that `json` can write. Edit it and give it back as `plan=`."""
        return {**copy.deepcopy(self._data), "checksums": checksums(self._data)}

    def _choices(self) -> dict[str, Any]:
        """What a checkpoint keeps: a short plan file, without what other passes recompute."""
        data, decisions = self._data, self._ir.decisions
        own = {path for path, _ in decisions.get(RECOMPUTED, ())}
        return {
            **{
                name: data[name]
                for name in ("version", "model", "parameters", "schedule", "mesh", "modes", *JOB_FIELDS)
            },
            "options": decisions.get(OPTIONS),
            "stages": [
                {"pieces": each["pieces"], "recomputed": [path for path in each["recomputed"] if path in own]}
                for each in data["stages"]
            ],
            "groups": [{"path": each["path"], "piece": each["piece"]} for each in data["groups"]],
        }

    def timeline(self) -> list[list[dict[str, Any]]]:
        """For each stage, its actions in one predicted step, with their start and end in seconds."""
        return [
            [
                {
                    "action": str(action),
                    "kind": action.kind.value,
                    "piece": action.piece,
                    "microbatch": action.microbatch,
                    "start": start,
                    "end": end,
                }
                for action, start, end in spans
            ]
            for spans in self._prediction.simulation.timeline
        ]

    def format(self, detail: str = "stages") -> str:
        """`"stages"` folds runs of blocks, `"groups"` lists each group, and `"ops"` what is inside each."""
        require_choice("detail", detail, ("stages", "groups", "ops"))
        inside = [self._inside(group) for group in self._groups] if detail == "ops" else None
        return format_plan(self._data, detail != "stages", inside)

    def _inside(self, group: Group) -> list[str]:
        lines = []
        for node in group.nodes:
            lines += format_nodes([node])
            is_shown = node is group.anchor and group.is_block and not is_graph_call(node)
            if is_shown and (body := self._ir.inside(node)):
                inner = [each for each in body.nodes if each.op not in ("placeholder", "output")]
                lines += [f"    {line}" for line in format_nodes(inner)]
        return lines

    def __str__(self) -> str:
        return self.format()

    __repr__ = __str__

    def _repr_html_(self) -> str:
        from stagecut.compiler.plan.html import render

        return render(self)


def _refuse_dropped_options(ir: IR) -> None:
    target, fix = ir.target, "Add StageAssignment() to the passes."
    if target.plan is not None and OPTIONS not in ir.decisions:
        raise StagecutError(f"plan= was given, but no pass places the groups by it. {fix}")
    if target.plan is not None and not target.plan.is_checkpoint:
        _refuse_dropped_axes(ir, target.plan)
    if isinstance(target.schedule, str):
        if target.schedule not in ("auto", ir.schedule):
            raise StagecutError(
                f"schedule={target.schedule!r} was asked for, but the passes left {ir.schedule}. {fix}"
            )
        return
    order = parse_schedule(target.schedule)
    if order.piece_stages != ir.piece_stages:
        raise StagecutError(
            f"Your schedule has pieces on stages {list(order.piece_stages)}, but the passes put them on "
            f"{list(ir.piece_stages)}. {fix}"
        )
    if (target.microbatches or 0) > order.microbatches:
        raise StagecutError(
            f"microbatches={target.microbatches}, but your schedule orders {order.microbatches}. Drop "
            "microbatches=, or extend the schedule."
        )


def _refuse_dropped_axes(ir: IR, saved: SavedPlan) -> None:
    """The cuts, and what is recomputed, were chosen for work that is divided in that way."""
    for name, size in saved.fields.get("mesh", {}).items():
        if name not in (STAGE, DATA) and size != 1 and size_of(ir.axes, name) == 1:
            raise StagecutError(
                f"Cannot follow {saved.source}: it divides the model over {size} ranks of the axis {name}, "
                "and no pass of this job does. A plan adds no passes: list those that it was made with."
            )
    if any(saved.fields.get("stages.offloaded", ())) and not any(group.is_offloaded for group in ir.groups()):
        raise StagecutError(
            f"Cannot follow {saved.source}: it offloads activations, and no pass of this job does. A plan "
            "adds no passes: list Offload()."
        )
    for mode in sorted(set(saved.fields.get("modes", ())) - ir.modes):
        raise StagecutError(
            f"Cannot follow {saved.source}: it was made in the mode {mode}, and this job's passes are not. "
            "Give them the options that it was made with, or make a new plan."
        )


def _describe(
    estimator: Estimator, prediction: Prediction, pieces: list[Piece], placement: Placement
) -> dict[str, Any]:
    ir, groups, width = estimator.ir, estimator.groups, estimator.mesh.ranks_per_stage
    target, total = ir.target, sum(work.seconds for work in estimator.work) or 1.0
    shares = [work.seconds / total for work in estimator.work]
    stages = []
    for stage in range(placement.stages):
        own = [group for group in groups if ir.piece_stages[group.piece] == stage]
        stages.append(
            {
                "index": stage,
                "pieces": [piece for piece, holder in enumerate(ir.piece_stages) if holder == stage],
                "modules": [group.path for group in own],
                "parameters": ir.size_of(
                    name for name, holders in placement.holders.items() if stage in holders
                ),
                "compute_share": sum(shares[group.index] for group in own),
                "ranks": [*range(stage * width, (stage + 1) * width)] if target.world_size > 1 else [0],
                "memory": prediction.memory[stage]._asdict(),
                "recomputed": [group.path for group in own if group.is_recomputed],
                "offloaded": [group.path for group in own if group.is_offloaded],
            }
        )
    inputs = ir.graph.find_nodes(op="placeholder")
    return {
        "version": PLAN_VERSION,
        "model": type(ir.modules[""]).__name__,
        "parameters": ir.size_of(placement.parameters),
        "microbatch": {
            "assumed": ir.assumed,
            "rows": next((spec_of(node).shape[0] for node in inputs if spec_of(node).shape), 1),
            "tensors": [[node.name, str(spec_of(node))] for node in inputs],
        },
        "world_size": target.world_size,
        "mesh": estimator.mesh.sizes,
        "modes": sorted(ir.modes),
        "microbatches": estimator.microbatches,
        "schedule": ir.schedule,
        "zero": target.zero,
        "precision": target.precision,
        "optimizer": target.optimizer,
        "offload_optimizer": target.offload_optimizer,
        "device": target.device,
        "cluster": target.cluster and {**target.cluster.to_dict(), "usable_memory": ir.machine.usable_memory},
        "prediction": {
            "step_seconds": prediction.seconds,
            **throughput(ir, estimator.mesh, estimator.microbatches, prediction.seconds),
            "seconds": estimator.causes(layout_of(ir, groups), prediction),
            "idle_share": prediction.simulation.idle_share,
            "measured": MEASURED in ir.decisions,
        },
        "stages": stages,
        "groups": [
            {
                "index": group.index,
                "path": group.path,
                "class": group.class_name,
                "piece": group.piece,
                "stage": ir.piece_stages[group.piece],
                "parameters": ir.size_of(group.parameters),
                "compute_share": shares[group.index],
            }
            for group in groups
        ],
        "transfers": [
            {
                "source_piece": piece.index,
                "target_piece": receiver,
                "tensors": [_describe_tensor(node) for node in nodes],
            }
            for piece in pieces
            for receiver, nodes in piece.sends.items()
        ],
        "tied": [
            {"names": list(each.aliases), "stages": list(placement.holders[name])}
            for name, each in placement.parameters.items()
            if len(each.aliases) > 1 or len(placement.holders[name]) > 1
        ],
        "experts": [
            {
                "path": layer.path,
                "count": layer.count,
                "degree": layer.degree,
                "stages": list(placement.holders[layer.parameters[0]]),
            }
            for layer in placement.experts
        ],
        "layouts": [row for name, each in placement.layouts.items() for row in _describe_layout(name, each)],
        "collectives": totals(messages_in([node for piece in pieces for node in piece.nodes], exchanged(ir))),
        "leaves": [{"path": path, "reason": reason} for path, reason in untraceable_modules(ir).items()],
        "overrides": ir.overrides.describe(ir.graph, ir.setting.skeleton),
        "notes": [*ir.notes, *_schedule_notes(estimator), *_optimizer_notes(target)],
    }


def _optimizer_notes(target: Target) -> list[str]:
    if target.steps_on_host:
        return ["The optimizer steps on the host, which has its state and the master weights."]
    return [
        "offload_optimizer moves nothing on a CPU, whose memory is the host's."
    ] * target.offload_optimizer


def _schedule_notes(estimator: Estimator) -> list[str]:
    ir = estimator.ir
    if ir.target.schedule not in SPLIT_BACKWARD or estimator.defers:
        return []
    return [
        f"schedule {ir.schedule} has no weight gradients to put off, since no trained linear layer has "
        f"{MIN_DEFERRED_ELEMENTS} weights or more: its I actions do the whole backward"
    ]


def _describe_layout(name: str, layout: ParameterLayout) -> Iterator[dict[str, Any]]:
    """A row for each added axis on which the weight is not simply replicated."""
    for each in layout.sliced:
        ranges = [[[part.start, part.stop] for part in own] for own in each.ranges]
        yield {"path": name, "axis": each.axis.name, "dim": each.dim, "ranges": ranges}
    for axis in layout.summed:
        yield {"path": name, "axis": axis.name, "dim": None, "ranges": None}


def _describe_tensor(node: Any) -> dict[str, Any]:
    spec = specs(node)[0]
    return {
        "from": info(node).origin.path or "the model",
        "shape": list(spec.shape),
        "dtype": str(spec.dtype).removeprefix("torch."),
        "bytes": spec.nbytes,
        "gradient": spec.requires_grad,
    }


def untraceable_modules(ir: IR) -> dict[str, str]:
    """The outermost modules that lowering had to keep whole, with the reason."""
    # Most bodies are shared, so each is searched once.
    searched: dict[int, dict[str, str]] = {}

    def search(graph: Any) -> dict[str, str]:
        if id(graph) not in searched:
            inside = searched[id(graph)] = {}
            for node in graph.find_nodes(op="call_module"):
                call = info(node).call
                if call and call.opaque:
                    inside[call.path] = call.opaque
                elif call:
                    inside |= {
                        move_path(path, call.body_path, call.path): why
                        for path, why in search(call.body).items()
                    }
        return searched[id(graph)]

    found = search(ir.lowered.graph)
    return {path: reason for path, reason in found.items() if path not in ir.experts}
