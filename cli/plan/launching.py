"""The command that trains a layout which the search found."""

import argparse
import os
import shlex
from typing import Any

from stagecut import Cluster
from stagecut.cli.models import is_factory
from stagecut.cli.searching import flags_of
from stagecut.searching.choices import Choice

_KEPT = ("revision", "trust_remote_code", "attention", "lora_rank", "config", "precision", "cluster")
#: Leaving these out says the same.
_DEFAULTS = {"tensor": 1, "context": 1, "experts": 1, "zero": 0, "optimizer": "adamw"}


def command_for(args: argparse.Namespace, cluster: Cluster, choice: Choice, budget: int) -> str:
    """Words in capitals are for the user to fill in."""
    if is_factory(args.model) or args.example or args.loss or args.task or args.optimizer == "sgd":
        fixed = ", ".join(f"{name}={value!r}" for name, value in choice._asdict().items())
        return (
            "# `stagecut train` does not take this model or these options. In your script, under torchrun:\n"
            f"program = sc.search(model, cluster={cluster}, example=example, "
            f"global_batch={args.global_batch}, {fixed})[0]"
        )
    launcher = "stagecut"
    if cluster.nodes > 1:
        launcher = (
            f"torchrun --nnodes {cluster.nodes} --nproc-per-node {cluster.gpus_per_node} --rdzv-backend c10d "
            "--rdzv-endpoint FIRST_HOST:29500 \\\n    -m stagecut.cli"
        )
    job = {
        "from_scratch": os.path.isfile(args.model),
        "batch_size": args.global_batch,
        "max_length": args.length,
    }
    job |= {name: getattr(args, name) for name in ("optimizer", *_KEPT)}
    job["gpus_per_node"] = args.gpus_per_node if cluster.nodes == 1 else None
    start = f"{launcher} train {shlex.quote(args.model)} --data DATA --output FOLDER"
    return f"{start} {_written(job)} \\\n    {_written(flags_of(choice, budget))}"


def _written(options: dict[str, Any]) -> str:
    words = []
    for name, value in options.items():
        if value is not None and value is not False and value != _DEFAULTS.get(name):
            words += [f"--{name.replace('_', '-')}", *[str(value)] * (value is not True)]
    return shlex.join(words)
