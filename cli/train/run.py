"""`train`: fine-tunes a language model, from Python as `stagecut train` does from a shell."""

import argparse
import os
from pathlib import Path
from typing import Any

import torch.distributed as dist

from stagecut import StagecutError
from stagecut.cli.config_file import nearest
from stagecut.cli.data.sources import open_sources
from stagecut.cli.options import Layout, add_layout_arguments, layout_from
from stagecut.cli.train.folder import RunFolder
from stagecut.cli.train.launch import launch
from stagecut.cli.train.loop import TrainResult, is_first_rank, train_on_this_rank
from stagecut.cli.train.options import TrainOptions
from stagecut.cli.train.preview import preview


def train(options: TrainOptions, layout: Layout | None = None, **layout_options: Any) -> TrainResult:
    """Starts or resumes the run in `options.output`.

    The layout's keywords are the command's flags, such as `stages=2, zero=1`. Under torchrun this process
    is one rank. Otherwise it starts the ranks, so a script calls it under `if __name__ == "__main__":`.
    """
    if layout is not None and layout_options:
        raise StagecutError(f"layout= and {', '.join(layout_options)} both set the layout. Give one of them.")
    layout = layout or _layout(layout_options)
    if options.preview:
        return preview(options, is_first_rank())
    least = layout.replicas * (layout.microbatches or 1)
    if options.batch_size < least:
        raise StagecutError(
            f"--batch-size {options.batch_size} cannot fill {layout.replicas} replica(s) x "
            f"{layout.microbatches or 1} microbatch(es). Use at least {least}."
        )
    world = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 0))
    if options.in_process and max(world, layout.replicas) > 1:
        raise StagecutError("--in-process runs one replica, without a launcher. Drop it, or the others.")
    if world and world != layout.processes and not options.in_process:
        raise StagecutError(
            f"The job has {world} processes, but the layout needs {layout.processes}. Match them."
        )
    # What can be refused before the ranks spend seconds on their imports.
    RunFolder(options.output).read()
    for name in (*options.data, *options.eval_data):  # type: ignore[misc]
        if Path(name).is_file():
            open_sources([str(name)], options.reading())
    if world or options.in_process or layout.processes == 1:
        return train_on_this_rank(options, layout)
    result, signal = launch(layout.processes, options.timeout, train_on_this_rank, options, layout)
    if result.signal and signal:
        result.signal = signal  # The ranks get SIGTERM for either.
    return result


def _layout(keywords: dict[str, Any]) -> Layout:
    parser = argparse.ArgumentParser()
    add_layout_arguments(parser)
    defaults = vars(parser.parse_args([]))
    valid = defaults.keys() - {"config"}
    for name in keywords.keys() - valid:
        raise StagecutError(
            f"train() has no layout option {name!r}. The nearest is {nearest(name, valid)!r}."
        )
    return layout_from(argparse.Namespace(**defaults | keywords))
