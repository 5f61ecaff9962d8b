"""The command that trains a layout which the search found."""

import argparse
import os
import shlex
from typing import Any

from stagecut import Cluster
from stagecut.cli.models import TRAINED_TASKS, task_of
from stagecut.cli.searching import flags_of
from stagecut.searching.choices import Choice

_KEPT = ("revision", "trust_remote_code", "attention", "lora_rank", "config", "precision", "cluster")
#: Leaving these out says the same.
_DEFAULTS = {"tensor": 1, "context": 1, "experts": 1, "zero": 0, "optimizer": "adamw"}


def command_for(args: argparse.Namespace, config: Any, cluster: Cluster, choice: Choice, budget: int) -> str:
    """Words in capitals are for the user to fill in. A factory has no `config`."""
    task = config and task_of(config)
    is_custom = args.example or args.loss or args.task not in (None, task) or args.optimizer == "sgd"
    if task not in TRAINED_TASKS or is_custom:
        return _python_for(args, cluster, choice, budget)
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
    if 1 < (positions := positions_of(config)) < args.length:
        start = f"# First raise the config's max_position_embeddings, which is {positions}.\n{start}"
    return f"{start} {_written(job)} \\\n    {_written(flags_of(choice, budget))}"


def positions_of(config: Any) -> int:
    """The most tokens in a row that the config names, or zero."""
    text_config = config.get_text_config() if config is not None else None
    return getattr(text_config, "max_position_embeddings", None) or 0


def _python_for(args: argparse.Namespace, cluster: Cluster, choice: Choice, budget: int) -> str:
    job = {"global_batch": args.global_batch, "optimizer": args.optimizer, "memory": budget}
    job |= {"precision": None if args.precision == "fp32" else args.precision} if args.precision else {}
    keywords = [f"{name}={value!r}" for name, value in (job | choice._asdict()).items()]
    given = {"loss": args.loss, "loss_keys": args.loss_keys, "passes": args.passes}
    keywords += [f"{name}={name}" for name, value in given.items() if value]
    return (
        "# `stagecut train` does not take this model or these options. In your script, under torchrun:\n"
        f"cluster = sc.Cluster({args.cluster!r}, {cluster.nodes}, {cluster.gpus_per_node})\n"
        f"program = sc.search(model, cluster=cluster, example=example, {', '.join(keywords)})[0]"
    )


def _written(options: dict[str, Any]) -> str:
    words = []
    for name, value in options.items():
        if value is not None and value is not False and value != _DEFAULTS.get(name):
            words += [f"--{name.replace('_', '-')}", *[str(value)] * (value is not True)]
    return shlex.join(words)
