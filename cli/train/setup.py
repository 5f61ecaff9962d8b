"""Everything that a rank prepares before the first step."""

import math
import warnings
from dataclasses import replace
from pathlib import Path

import torch

import stagecut as sc
from stagecut.cli.options import Layout
from stagecut.cli.train.folder import COMMIT, DATE, MODEL, Run
from stagecut.cli.train.model import Trainee
from stagecut.cli.train.options import TrainOptions, flag
from stagecut.cli.train.work import Work

_FIXED = (
    *("from_scratch", "lora_rank", "lora_alpha", "lora_dropout", "lora_targets"),
    *("batch_size", "optimizer", "weight_decay", "seed", "eval_fraction", "stream", "data_weights"),
)
_ADJUSTABLE = ("warmup", "decay", "clip", "revision", "attention")


def describe_run(options: TrainOptions, layout: Layout, trainee: Trainee, work: Work, version: int) -> Run:
    fixed = {
        MODEL: trainee.name,
        COMMIT: trainee.commit,
        DATE: work.collator.encoder.today.isoformat(),
        "--max-length": work.collator.encoder.max_length,
        "--pack": options.pack,
        "the checksum of the tokenised data": work.checksum,
    }
    adjustable = {
        "--steps": work.steps,
        "--lr": options.peak_rate(),
        "--precision": layout.precision or "fp32",
    }
    return Run(
        fixed | {flag(name): getattr(options, name) for name in _FIXED},
        adjustable | {flag(name): getattr(options, name) for name in _ADJUSTABLE},
        repr(replace(layout, folder=None)),
        version=version,
    )


def start_pipeline(
    options: TrainOptions,
    layout: Layout,
    trainee: Trainee,
    work: Work,
    device: torch.device,
    planned: Path | None,
) -> sc.Pipeline:
    """`planned` is a checkpoint whose placement to keep, since another one would round differently."""
    rows = math.ceil(options.batch_size / layout.replicas / (layout.microbatches or layout.stages))
    example = work.collator.batch([work.longest] * rows).inputs

    def compile_for(each: Layout) -> sc.Program:
        world_size = 1 if options.in_process else each.processes
        target = each.target(optimizer=options.optimizer, world_size=world_size, device=device.type)
        return sc.compile(trainee.model, each.passes(), example=example, target=target)

    fitted, program = layout.compiled(compile_for)
    if fitted.processes != layout.processes and not options.in_process:
        raise sc.StagecutError(
            f"The passes add the axes {fitted.axes}, but the ranks were counted for {layout.axes}. "
            "Give each pass an attribute `mesh_axes` that lists those which it adds."
        )
    more = layout.pipeline_options()
    if planned and not layout.is_pinned:  # A plan file may have been edited since.
        more["plan"] = planned
    with warnings.catch_warnings():
        if options.lora_rank:
            # The adapter is expected to be new. Anything more that the checkpoint lacks changes the count.
            added = sum(each.requires_grad for each in trainee.model.parameters())
            warnings.filterwarnings(
                "ignore", rf".* lacks {added} tensor\(s\), which the model's initialiser made"
            )
        return sc.Pipeline(
            program,
            weights=None if options.from_scratch else trainee.name,
            revision=None if options.from_scratch else trainee.commit,
            device=device,
            seed=options.seed if options.from_scratch or options.lora_rank else None,
            timeout=options.timeout,
            **more,
        )
