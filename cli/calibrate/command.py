"""`stagecut calibrate`: measures the machines at hand into a file for --cluster."""

import argparse
import json
import os
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from stagecut import Cluster, StagecutError
from stagecut.cli.calibrate.rates import measure_cluster
from stagecut.cli.main import console
from stagecut.cli.options import count
from stagecut.compiler import printable
from stagecut.runtime.job.local_ranks import LocalRanks
from stagecut.runtime.job.mesh import join_job, pick_device

_PATIENCE = timedelta(minutes=10)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", default="cluster.json", metavar="FILE", help="default: cluster.json")
    parser.add_argument(
        "--gpus-per-node",
        type=count,
        metavar="N",
        help="processes to start (default: one for each GPU, or 2)",
    )
    parser.epilog = "Run it under torchrun on two or more nodes to measure the network between them too."


def run(args: argparse.Namespace) -> int:
    path = Path(args.output).expanduser()
    if not path.parent.is_dir() or path.is_dir():
        raise StagecutError(f"Cannot write {args.output}. Name a file in a folder that exists.")
    is_launched = dist.is_initialized() or "WORLD_SIZE" in os.environ
    if is_launched and args.gpus_per_node:
        raise StagecutError("The launcher has started the processes. Drop --gpus-per-node.")
    cluster, assumed = _on_this_rank() if is_launched else _on_local_ranks(args.gpus_per_node)
    if dist.is_initialized() and dist.get_rank():
        return 0
    text = json.dumps(cluster.to_dict(), indent=2)
    try:
        path.write_text(text + "\n", encoding="utf-8")
    except OSError as error:
        raise StagecutError(f"Cannot write {args.output}: {error.strerror}. Choose another path.") from error
    lines = [text, f"Not measured, and so a preset's: {', '.join(assumed)}. Edit them if you know better."]
    console().print(
        *lines, printable(f"Wrote {args.output}. Give it as --cluster."), sep="\n", soft_wrap=True
    )
    return 0


def _on_this_rank() -> tuple[Cluster, list[str]]:
    device = pick_device()
    world = join_job(device, _PATIENCE)
    return measure_cluster(device, int(os.environ.get("LOCAL_WORLD_SIZE", world)))


def _on_local_ranks(ranks: int | None) -> tuple[Cluster, list[str]]:
    gpus = torch.cuda.device_count()
    if (ranks := ranks or gpus or 2) == 1:
        return _on_this_rank()
    if 0 < gpus < ranks:
        raise StagecutError(f"--gpus-per-node {ranks} is more than this host's {gpus} GPU(s). Lower it.")
    with LocalRanks("spawn") as local:
        results, failures = local.run_once(ranks, _on_this_rank, on_gpus=gpus > 0, timeout=_PATIENCE)
    for rank, failure in failures.items():
        raise failure or StagecutError(
            f"Rank {rank} died while it measured. Free the machine, and run again."
        )
    return results[0]  # type: ignore[no-any-return]
