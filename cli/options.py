"""The layout options that every command shares, and the passes and job that they describe."""

import argparse
import inspect
import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from pathlib import Path
from typing import Any

import torch

import stagecut.passes
from stagecut import Cluster, StagecutError, Target
from stagecut.cli.config_file import nearest
from stagecut.cli.models import import_object
from stagecut.cli.text_files import read_text
from stagecut.compiler.model.axes import (
    CONTEXT,
    DATA,
    TENSOR,
    Axis,
    MeshError,
    MeshShape,
    added,
    ranks_per_stage_replica,
    with_axis,
)
from stagecut.compiler.plan_file import read_plan
from stagecut.compiler.program import Program

_ASSIGNMENT, _PARTITION, _FUSED = "StageAssignment", "ExpertPartition", "FusedLoss"
_TENSOR, _CONTEXT, _OFFLOAD = "TensorParallel", "ContextParallel", "Offload"
_ASSIGNMENT_FLAGS = ("stages", "chunks", "cuts", "balance", "memory")
_JOB_FLAGS = ("microbatches", "schedule", "zero", "precision", "offload_optimizer")
#: Those that a plan was made for. It pins the schedule itself.
_PLANNED_FLAGS = tuple(name for name in _JOB_FLAGS if name != "schedule")

#: A built-in pass's name or an import path, with its options.
PassEntry = tuple[str, dict[str, Any]]


def count(text: str) -> int:
    """An argparse type: a whole number of at least 1."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def add_layout_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("layout (processes = stages x replicas x context x tensor)").add_argument
    add("--stages", type=count, metavar="N", help="pipeline stages")
    add("--replicas", type=count, metavar="N", help="data replicas (default: as many as --experts, or 1)")
    add("--experts", type=count, metavar="N", help="divide each MoE layer's experts over N of the replicas")
    add("--tensor", type=count, metavar="N", help="divide each block's matrices over N ranks")
    add(
        "--sequence-parallel",
        action=argparse.BooleanOptionalAction,
        help="with --tensor, also divide norms and residuals by tokens",
    )
    add("--context", type=count, metavar="N", help="divide each row's tokens over N ranks")
    add("--chunks", type=count, metavar="N", help="pieces of the model on each stage (default: planned)")
    add("--cuts", nargs="+", metavar="MODULE", help="the module that begins each piece but the first")
    add("--balance", metavar="BY", help="even out compute (default), measured, parameters or blocks")
    add("--microbatches", type=count, metavar="N", help="for each replica and step (default: one per stage)")
    add("--schedule", metavar="NAME", help="auto (default), gpipe, 1f1b, zb1p, interleaved, zbv or dualpipev")
    add(
        "--zero",
        type=int,
        choices=(0, 1, 2, 3),
        help="shard over the replicas: 1 optimizer state, 2 gradients too, 3 parameters too (default: 0)",
    )
    add(
        "--precision",
        choices=("fp32", "bf16"),
        help="bf16 keeps fp32 weights (default: bf16 on CUDA, else fp32)",
    )
    add(
        "--offload-activations",
        action=argparse.BooleanOptionalAction,
        help="keep the blocks' activations in the host's memory until the backward pass",
    )
    add(
        "--offload-optimizer",
        action=argparse.BooleanOptionalAction,
        help="keep master weights and optimizer state in the host's memory, and step there",
    )
    add(
        "--fused-loss",
        action=argparse.BooleanOptionalAction,
        help="compute the head and its loss in chunks, without whole logits",
    )
    add("--memory", metavar="SIZE", help="the most that one rank may use, such as 80GiB")
    add("--plan", metavar="FILE", help="pin the placement: a file from `plan --json`, or a checkpoint")
    add("--config", metavar="FILE.toml", help="read the pass list and any option from it; flags override")
    parser.set_defaults(passes=None)


@dataclass(frozen=True)
class Layout:
    """How a job is laid out. It is plain data, so that it can be sent to the ranks."""

    stages: int
    replicas: int
    entries: tuple[PassEntry, ...]
    microbatches: int | None = None
    schedule: str | None = None
    zero: int | None = None
    precision: str | None = None
    plan: str | None = None
    #: Where users' passes are looked for, besides the working folder.
    folder: str | None = None
    #: False if `plan` is a checkpoint that gives way to other options. A run's folder stores the repr.
    is_pinned: bool = field(default=False, repr=False)
    #: No option or plan chose `precision`, so `on` does.
    is_precision_open: bool = field(default=False, repr=False)
    #: No file listed the passes, so `FuseKernels` joins them. It moves nothing, and stays out of the repr.
    fuses_kernels: bool = field(default=False, repr=False)
    offload_optimizer: bool | None = field(default=None, repr=False)
    #: What the passes add to the mesh.
    axes: tuple[Axis, ...] = field(default=(), repr=False)
    #: The machines whose rates to plan with.
    cluster: Cluster | None = field(default=None, repr=False)

    def on(self, device: str) -> tuple["Layout", list[str]]:
        """The layout with that device's default precision, and on CUDA a line that tells of it."""
        if not (self.is_precision_open and device == "cuda"):
            return self, []
        if torch.cuda.is_available() and not torch.cuda.is_bf16_supported(including_emulation=False):
            return self, ["precision: fp32, since this GPU has no bf16 arithmetic."]
        note = "precision: bf16, the default on CUDA. Pass --precision fp32 for fp32."
        return replace(self, precision="bf16", is_precision_open=False), [note]

    @property
    def processes(self) -> int:
        return self.stages * self.replicas * ranks_per_stage_replica(self.axes)

    def compiled(self, compile_for: Callable[["Layout"], Program]) -> tuple["Layout", Program]:
        """The layout with the axes that the passes add, whether they declare them or not, and its program."""
        try:
            program = compile_for(self)
            fitted = replace(self, axes=added(program.ir.axes))
            if fitted.processes == self.processes:
                return fitted, program
        except MeshError as error:
            fitted = replace(self, axes=added(error.axes))
            if fitted.processes == self.processes:
                raise
        return fitted, compile_for(fitted)

    def passes(self) -> list[Any]:
        passes = [_build_pass(name, options, self.folder) for name, options in self.entries]
        return [*passes[:2], stagecut.passes.FuseKernels(), *passes[2:]] if self.fuses_kernels else passes

    def pipeline_options(self) -> dict[str, Any]:
        """Keyword arguments for `Pipeline`."""
        options = {name: value for name in _JOB_FLAGS if (value := getattr(self, name)) is not None}
        if self.plan is not None:
            # As a checkpoint's it would give way to any other optimizer or device, such as verify's.
            options["plan"] = replace(read_plan(self.plan), is_checkpoint=not self.is_pinned)
        return options

    def target(self, **more: Any) -> Target:
        """The job to compile for. `more` has other fields of `Target`."""
        target = Target(**{"world_size": self.processes, **self.pipeline_options(), **more})
        return replace(target, cluster=self.cluster and self.cluster._with_ranks(target.world_size))


def layout_from(args: argparse.Namespace, default_stages: int = 1, world: int = 0) -> Layout:
    """Flags come first, then the TOML file, then the plan file, then `world` or torchrun's processes."""
    plan = os.path.expanduser(args.plan) if args.plan else None
    folder = _config_folder(args)
    entries = _entries(args.passes, args.config)
    declared = dict(entries)
    assignment = declared.get(_ASSIGNMENT, {}) | _given(args, _ASSIGNMENT_FLAGS)
    planned = {}
    if plan:
        planned = _saved_job(plan, assignment, args.schedule) if os.path.isdir(plan) else _planned_job(plan)
    partition = declared.get(_PARTITION, {"degree": planned.get("degree", 1)})
    partition = partition | {"degree": args.experts} if args.experts else partition
    # Building the passes checks these values before any arithmetic is done with them.
    _build_pass(_ASSIGNMENT, assignment, folder)
    degree = _build_pass(_PARTITION, partition, folder).degree

    job: dict[str, Any] = {name: planned.get(name) for name in _JOB_FLAGS} | _given(args, _JOB_FLAGS)
    job["is_precision_open"] = not (args.precision or planned)
    job["fuses_kernels"] = args.passes is None
    if job["precision"] == "fp32":
        job["precision"] = None
    counted = "The cluster has" if world else "The launcher started"
    world = world or int(os.environ.get("WORLD_SIZE", 0))
    stages = assignment.get("stages") or planned.get("stages") or _stages_of_cuts(assignment, job["schedule"])
    # A listed pass of the user's own may be what gave the plan its axes.
    _put_axes(entries, args, planned if args.passes is None else {})
    _put_fused_loss(entries, args.fused_loss)
    declaring = [
        _build_pass(name, options, folder)
        for name, options in entries
        if name not in (_ASSIGNMENT, _PARTITION)
    ]
    axes = added(
        reduce(with_axis, (axis for each in declaring for axis in getattr(each, "mesh_axes", ())), ())
    )
    width = ranks_per_stage_replica(axes)
    stages = stages or (max(1, world // ((args.replicas or degree) * width)) if world else default_stages)
    launched = world and MeshShape.of(world, stages, axes).replicas
    replicas = args.replicas or launched or planned.get("replicas") or degree
    if world and world != stages * replicas * width:
        others = "".join(f" x {axis.name} {axis.size}" for axis in axes)
        raise StagecutError(
            f"{counted} {world} processes, but {stages} stages x {replicas} replicas{others} need "
            f"{stages * replicas * width}. Change --stages, --replicas or that count."
        )
    if replicas % degree:
        raise StagecutError(
            f"--experts {degree} does not divide the {replicas} replica(s). "
            f"Give --replicas a multiple of {degree}."
        )

    places_itself = any(
        "stages" in getattr(import_object(name, folder), "gives", ()) for name in declared if ":" in name
    )
    if _ASSIGNMENT in declared or not places_itself or assignment.keys() - {"stages"}:
        _put(entries, _ASSIGNMENT, assignment | {"stages": stages}, len(entries))
    if degree > 1 or _PARTITION in declared:
        names = [name for name, _ in entries]
        _put(entries, _PARTITION, {"degree": degree}, names.index(_ASSIGNMENT) if _ASSIGNMENT in names else 0)
    _put_offload(entries, args.offload_activations, planned.get("offloaded", []))
    layout = Layout(
        stages, replicas, tuple(entries), plan=plan, folder=folder, is_pinned=bool(planned), axes=axes, **job
    )
    layout.passes()
    layout.target()
    return layout


def _given(args: argparse.Namespace, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}


def _stages_of_cuts(assignment: dict[str, Any], schedule: str | None) -> int | None:
    cuts = assignment.get("cuts")
    if cuts is None:
        return None
    chunks = assignment.get("chunks") or (2 if schedule in ("interleaved", "zbv", "dualpipev") else 1)
    return max(1, (2 if isinstance(cuts, str) else len(cuts) + 1) // chunks)


def _put(entries: list[PassEntry], name: str, options: dict[str, Any], position: int) -> None:
    """Overrides the listed pass's options, or adds the pass."""
    for listed, own in entries:
        if listed == name:
            own.update(options)
            return
    entries.insert(position, (name, options))


def _put_axes(entries: list[PassEntry], args: argparse.Namespace, planned: Mapping[str, Any]) -> None:
    """Adds the passes of --tensor and --context, ahead of any that wrap the blocks."""
    mesh, is_planned = planned.get("mesh", {}), f"{TENSOR}:sequence" in planned.get("modes", ())
    sequence = {"sequence": True} if is_planned else {}
    sequence |= {} if args.sequence_parallel is None else {"sequence": args.sequence_parallel}
    for name, axis, more in ((_TENSOR, TENSOR, sequence), (_CONTEXT, CONTEXT, {})):
        names, degree = [listed for listed, _ in entries], getattr(args, axis) or mesh.get(axis)
        if name in names or (degree or 1) > 1:
            earlier = [at for at, each in enumerate(names) if each in ("BlockGrouping", _TENSOR)]
            position = earlier[-1] + 1 if earlier else [*names, _ASSIGNMENT].index(_ASSIGNMENT)
            _put(entries, name, ({"degree": degree} if degree else {}) | more, position)
    if args.sequence_parallel and dict(entries).get(_TENSOR, {}).get("degree", 1) == 1:
        raise StagecutError(
            "--sequence-parallel divides tokens over the ranks of --tensor. Add --tensor 2 or more, or "
            "use --context, which keeps the weights whole."
        )


def _put_offload(entries: list[PassEntry], wanted: bool | None, planned: list[str]) -> None:
    """Adds or removes the pass of --offload-activations. Without the flag, a plan says which blocks."""
    names = [name for name, _ in entries]
    if wanted is False:
        entries[:] = [entry for entry in entries if entry[0] != _OFFLOAD]
    elif (wanted or planned) and _OFFLOAD not in names:
        position = [*names, _ASSIGNMENT].index(_ASSIGNMENT)
        entries.insert(position, (_OFFLOAD, {} if wanted else {"blocks": planned}))


def _put_fused_loss(entries: list[PassEntry], wanted: bool | None) -> None:
    names = [name for name, _ in entries]
    if wanted:
        _put(
            entries, _FUSED, {}, names.index("BlockGrouping") + 1 if "BlockGrouping" in names else len(names)
        )
    elif wanted is False:
        entries[:] = [entry for entry in entries if entry[0] != _FUSED]


def listed_passes(args: argparse.Namespace) -> list[Any] | None:
    """Those of the TOML file, if it has any."""
    if args.passes is None:
        return None
    return [_build_pass(*entry, _config_folder(args)) for entry in _entries(args.passes, args.config)]


def _config_folder(args: argparse.Namespace) -> str | None:
    return str(Path(args.config).expanduser().resolve().parent) if args.config else None


def _entries(declared: Any, path: str | None) -> list[PassEntry]:
    if declared is None:
        return [("LeafFusion", {}), ("BlockGrouping", {})]
    entries = []
    for each in declared if isinstance(declared, list) else [None]:
        options = {"name": each} if isinstance(each, str) else each
        if not isinstance(options, dict) or not isinstance(options.get("name"), str):
            raise StagecutError(
                f"{path} has a pass without a name. Write each as a [[passes]] table with "
                'name = "LeafFusion" or name = "my_module:MyPass", and its options below.'
            )
        rest = {key.replace("-", "_"): value for key, value in options.items() if key != "name"}
        entries.append((options["name"], rest))
    return entries


def _build_pass(name: str, options: dict[str, Any], folder: str | None) -> Any:
    if ":" in name:
        found = import_object(name, folder)
    elif name in stagecut.passes.__all__:
        found = getattr(stagecut.passes, name)
    else:
        raise StagecutError(
            f"{name!r} is not a built-in pass. The nearest is {nearest(name, stagecut.passes.__all__)}. "
            "Name a pass of your own as module:name."
        )
    if not isinstance(found, type) and not options:
        return found
    if not callable(found):
        raise StagecutError(f"The pass {name} is already built, so it takes no options. Name its class.")
    # A function's first argument is the IR.
    parameters = list(inspect.signature(found).parameters.values())[not isinstance(found, type) :]
    valid = [each.name for each in parameters]
    for key in options:
        if key not in valid and not any(each.kind is each.VAR_KEYWORD for each in parameters):
            hint = f"The nearest is {nearest(key, valid)!r}." if valid else "It takes none."
            raise StagecutError(
                f"The pass {name} has no option {key!r}. {hint} The job's own options go above the first "
                "[[passes]] table."
            )
    if not isinstance(found, type):

        def with_options(ir: Any) -> Any:
            return found(ir, **options)

        vars(with_options).update(vars(found))
        with_options.__name__ = name.partition(":")[2]
        return with_options
    try:
        return found(**options)
    except (TypeError, ValueError) as error:
        raise StagecutError(f"The pass {name} cannot be built from {options}: {error}.") from error


def _saved_job(path: str, assignment: dict[str, Any], schedule: str | None) -> dict[str, Any]:
    """The options that a checkpoint was saved with, or none if the given ones ask for another placement."""
    if inside := list(Path(path).glob("checkpoints/step-*")):
        newest = max(inside, key=lambda each: (len(each.name), each.name))
        raise StagecutError(
            f"--plan {path} is a run's folder. Name one of its checkpoints, such as {newest}."
        )
    saved = read_plan(path).fields
    stages = len(saved.get("stages.pieces", ()))
    same_stages = stages and assignment in ({}, {"stages": stages})
    if not same_stages or schedule not in (None, "auto", saved["schedule"]):
        return {}
    job = {name: saved.get(name) for name in _PLANNED_FLAGS}
    return job | _planned_ranks(saved, stages)


def _planned_ranks(plan: Mapping[str, Any], stages: int) -> dict[str, Any]:
    """Plans from before there were axes have no mesh."""
    mesh = plan.get("mesh") or {DATA: plan.get("world_size", 1) // stages}
    sizes = {name: int(mesh[name]) for name in mesh}
    return {"stages": stages, "replicas": sizes[DATA], "mesh": sizes, "modes": list(plan.get("modes", ()))}


def _planned_job(path: str) -> dict[str, Any]:
    """The options that a plan was made for. It pins the schedule itself."""
    try:
        plan = json.loads(read_text(path))
        return _planned_ranks(plan, len(plan["stages"])) | {
            **{name: plan.get(name) for name in _PLANNED_FLAGS},
            "offloaded": [path for stage in plan["stages"] for path in stage.get("offloaded", ())],
            "degree": max((int(layer["degree"]) for layer in plan.get("experts", ())), default=1),
        }
    except (ValueError, TypeError, KeyError, AttributeError, ZeroDivisionError, RecursionError) as error:
        raise StagecutError(
            f"{path} is not a plan ({type(error).__name__}: {error}). Write one with `stagecut plan --json`."
        ) from error
