"""Everything that a rank prepares before the first step."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

import stagecut as sc
from stagecut.cli.data.batches import Collator
from stagecut.cli.data.corpus import Corpus, load_corpus
from stagecut.cli.options import Layout
from stagecut.cli.train.folder import COMMIT, MODEL, Run
from stagecut.cli.train.model import Trainee
from stagecut.cli.train.options import TrainOptions, flag

_FIXED = (
    *("from_scratch", "lora_rank", "lora_alpha", "lora_dropout", "lora_targets"),
    *("batch_size", "optimizer", "weight_decay", "seed", "eval_fraction"),
)
_ADJUSTABLE = ("warmup", "decay", "clip", "revision", "attention")


@dataclass(frozen=True)
class Prepared:
    training: Corpus
    evaluation: Corpus | None
    collator: Collator
    #: How many rows the whole run trains on, counting each epoch's again.
    rows: int
    steps: int


def load_work(options: TrainOptions, trainee: Trainee, show_progress: bool) -> Prepared:
    reading, encoder = options.reading(), trainee.encoder
    evaluation = None
    with _datasets_progress(show_progress):
        training = load_corpus(_names(options.data), reading, encoder)
        if options.eval_fraction:
            training, evaluation = training.hold_out(options.eval_fraction, options.seed)
        elif options.eval_data or options.eval_split:
            names = _names(options.eval_data or options.data)
            if options.eval_split and (files := [name for name in names if Path(name).is_file()]):
                raise sc.StagecutError(
                    f"--eval-split is for data sets, and {files[0]} is a file. Use --eval-data."
                )
            evaluation = load_corpus(
                names, replace(reading, split=options.eval_split or reading.split), encoder
            )
    epoch_rows = max(1, round((options.epochs or 1) * len(training)))
    rows = options.steps * options.batch_size if options.steps else epoch_rows
    steps = math.ceil(rows / options.batch_size)
    if options.warmup and options.warmup > steps:
        raise sc.StagecutError(f"--warmup {options.warmup} is longer than the run's {steps} steps. Lower it.")
    if options.trace_step and options.trace_step > steps:
        raise sc.StagecutError(
            f"--trace-step {options.trace_step} is past the run's {steps} steps. Lower it."
        )
    return Prepared(training, evaluation, Collator(encoder, options.pad_multiple), rows, steps)


def _names(given: Any) -> list[str]:
    return [str(name) for name in given]


@contextmanager
def _datasets_progress(shown: bool) -> Iterator[None]:
    import datasets

    hide = not shown and not datasets.are_progress_bars_disabled()
    if hide:
        datasets.disable_progress_bars()
    try:
        yield
    finally:
        if hide:
            datasets.enable_progress_bars()


def describe_run(options: TrainOptions, layout: Layout, trainee: Trainee, work: Prepared) -> Run:
    fixed = {
        MODEL: trainee.name,
        COMMIT: trainee.commit,
        "--max-length": trainee.encoder.max_length,
        "--pack": options.pack,
        "the checksum of the tokenised data": work.training.checksum,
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
    )


def start_pipeline(
    options: TrainOptions,
    layout: Layout,
    trainee: Trainee,
    work: Prepared,
    device: torch.device,
    planned: Path | None,
) -> sc.Pipeline:
    """`planned` is a checkpoint whose placement to keep, since another one would round differently."""
    rows = math.ceil(options.batch_size / layout.replicas / (layout.microbatches or layout.stages))
    example = work.collator.batch([work.training.longest()] * rows).inputs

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
