"""`train --auto`: searches for the layout, times the best few if asked, and trains with the fastest."""

import argparse
import gc
import os
import statistics
import time
from dataclasses import replace
from datetime import timedelta

import torch
import torch.distributed as dist

from stagecut import Cluster, StagecutError
from stagecut.cli.main import console
from stagecut.cli.options import Layout, layout_from
from stagecut.cli.searching import comparison, find_layouts, flags_of, refusal_lines
from stagecut.cli.train.choices import Choices, agreed_choices
from stagecut.cli.train.folder import RunFolder
from stagecut.cli.train.launch import launch
from stagecut.cli.train.loop import TrainResult, is_first_rank, train_on_this_rank
from stagecut.cli.train.model import load_trainee
from stagecut.cli.train.optimizer import build_optimizer
from stagecut.cli.train.options import TrainOptions
from stagecut.cli.train.setup import start_pipeline
from stagecut.cli.train.work import Work, load_work
from stagecut.compiler.hardware.presets import PRESETS
from stagecut.runtime.job.agreement import together
from stagecut.runtime.job.mesh import new_host_group

#: After one that lowers the model and makes the optimizer's state.
_TIMED_STEPS = 3


def cluster_at_hand(args: argparse.Namespace) -> Cluster:
    """The rates of --cluster or of this kind of GPU, for the launcher's processes or else this host's."""
    gpus = torch.cuda.device_count()
    named = Cluster(args.cluster or (_preset_for(torch.cuda.get_device_properties(0)) if gpus else "CPU"))
    if (named.device == "cuda") != bool(gpus):
        raise StagecutError(
            f"--cluster {args.cluster} is for {named.device}, but this host has {gpus} GPU(s). Name these "
            "machines, or measure them with `stagecut calibrate`."
        )
    world = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 0))
    local = int(os.environ.get("LOCAL_WORLD_SIZE", world))
    per_node = args.gpus_per_node or local or gpus or (named.gpus_per_node if args.cluster else 1)
    return Cluster._of(named.machine._replace(ranks_per_node=per_node), 1)._with_ranks(world or per_node)


def _preset_for(gpu: object) -> str:
    name, memory = str(getattr(gpu, "name", "")), getattr(gpu, "total_memory", 0)
    for preset, machine in PRESETS.items():
        is_named = preset.partition("-")[0] in name.replace(" ", "") and "PCIE" not in name.upper()
        if is_named and abs(memory / machine.memory - 1) < 0.03:
            return preset
    raise StagecutError(f"No preset is for {name}. Run `stagecut calibrate`, and give its file as --cluster.")


def train_automatically(options: TrainOptions, args: argparse.Namespace) -> TrainResult:
    if options.in_process:
        raise StagecutError("--auto divides the model over processes, and --in-process has one. Drop either.")
    cluster = cluster_at_hand(args)
    RunFolder(options.output).read()
    if dist.is_initialized() or "WORLD_SIZE" in os.environ or cluster.world_size == 1:
        return _on_this_rank(options, args, cluster)
    result, signal = launch(cluster.world_size, options.timeout, _on_this_rank, options, args, cluster)
    return replace(result, signal=result.signal and (signal or result.signal))


def _on_this_rank(options: TrainOptions, args: argparse.Namespace, cluster: Cluster) -> TrainResult:
    joined, first = dist.is_initialized(), is_first_rank()
    precision = None if args.precision == "fp32" else args.precision
    open_layout = Layout(1, 1, (), precision=precision, is_precision_open=not args.precision)
    device, choices = agreed_choices(options, open_layout, RunFolder(options.output))
    trainee = load_trainee(options, choices.commit, choices.format, choices.today)
    work = load_work(options, trainee.collator, show_progress=False)

    def search() -> tuple[None, list[tuple[str, Layout]]]:
        if not first:
            return None, []
        asked = argparse.Namespace(**vars(args) | {"precision": choices.precision or "fp32"})
        example = work.collator.batch([work.longest]).inputs
        found = find_layouts(
            asked, trainee.model, cluster, example, options.batch_size, optimizer=options.optimizer
        )
        console().print(comparison(found), *refusal_lines(found), sep="\n")
        flags = [(str(choice), vars(args) | flags_of(choice, found.budget)) for choice, _ in found.layouts]
        return None, [
            (label, replace(layout_from(argparse.Namespace(**each)), cluster=cluster))
            for label, each in flags
        ]

    group = new_host_group(timedelta(seconds=options.timeout))
    layouts = together(search, group)[1][0][: args.time_layouts or 1]
    if group:
        dist.destroy_process_group(group)
    seconds = [0.0]
    if len(layouts) > 1:
        seconds = [_step_seconds(options, layout, choices, work, device) for _, layout in layouts]
    label, layout = layouts[seconds.index(min(seconds))]
    if first:
        timed = ", ".join(f"{each:.3g} s" for each in seconds)
        console().print(f"a step of each took {timed}\n" * (len(layouts) > 1) + f"layout: {label}\n")
    result = train_on_this_rank(options, layout)
    if not joined and dist.is_initialized():
        dist.destroy_process_group()
    return result


def _step_seconds(
    options: TrainOptions, layout: Layout, choices: Choices, work: Work, device: torch.device
) -> float:
    """On the slowest rank, with the run's own weights and a batch of its longest row. Nothing is kept."""
    trainee = load_trainee(options, choices.commit, choices.format, choices.today)
    pipe = start_pipeline(options, replace(layout, precision=choices.precision), trainee, work, device, None)
    optimizer, rows = build_optimizer(pipe, options), [work.longest] * options.batch_size
    batch = work.collator.batch(rows, pipe.data_rank, pipe.data_size, layout.microbatches or 1).inputs
    seconds = []
    for _ in range(1 + _TIMED_STEPS):
        start = time.perf_counter()
        pipe.train_step(batch)
        optimizer.step()
        pipe.zero_grad()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        seconds.append(max(pipe.gather(time.perf_counter() - start)))
    del pipe, optimizer, trainee
    gc.collect()  # The next layout needs the memory.
    return statistics.median(seconds[1:])
