"""The options that name a cluster, and the search that `plan` and `train --auto` share."""

import argparse
from dataclasses import fields
from typing import Any

from rich.table import Table
from torch import nn

from stagecut import Cluster, StagecutError
from stagecut.cli.options import count, listed_passes
from stagecut.compiler import printable
from stagecut.compiler.hardware.presets import PRESETS
from stagecut.compiler.plan.comparison import COLUMNS, row_of
from stagecut.searching.choices import Choice, Fixed
from stagecut.searching.finder import Findings, find

#: The choices whose flags have other names.
_FLAGS = {"sequence": "sequence_parallel"}


def add_cluster_arguments(group: Any) -> None:
    names = ", ".join(PRESETS)
    group.add_argument("--cluster", metavar="NAME", help=f"{names}, or a file from `stagecut calibrate`")
    group.add_argument("--gpus-per-node", type=count, metavar="N", help="processes on each node")


def find_layouts(
    args: argparse.Namespace, model: nn.Module, cluster: Cluster, example: Any, batch: int, **options: Any
) -> Findings:
    """Every layout flag that is given fixes its choice."""
    for name in ("cuts", "balance", "plan"):
        if getattr(args, name):
            raise StagecutError(f"--{name} places the blocks, and so does the search. Drop one of them.")
    options |= {each.name: getattr(args, _FLAGS.get(each.name, each.name), None) for each in fields(Fixed)}
    precision = {None: "auto", "fp32": None}.get(args.precision, args.precision)
    options |= {"passes": listed_passes(args), "precision": precision, "memory": args.memory}
    return find(model, cluster, example, batch, **options)


def flags_of(choice: Choice, budget: int) -> dict[str, Any]:
    """The layout options that ask for it. The rows of a microbatch follow from the batch."""
    flags = {_FLAGS.get(name, name): value for name, value in choice._asdict().items() if name != "rows"}
    return flags | {"memory": str(budget)}


def comparison(findings: Findings) -> Table:
    table = Table(*COLUMNS, box=None, pad_edge=False)
    for column in table.columns[1:4]:
        column.justify, column.no_wrap = "right", True
    for place, (choice, program) in enumerate(findings.layouts, 1):
        table.add_row(*row_of(place, str(choice), program.plan.to_dict()))
    return table


def refusal_lines(findings: Findings) -> list[str]:
    return [printable(f"left out: {each.splitlines()[0]}") for each in findings.refusals]
