"""`stagecut train`: its flags, which are the fields of `TrainOptions`."""

import argparse
from dataclasses import fields, replace
from typing import Any

from stagecut import StagecutError
from stagecut.cli.models import add_model_arguments
from stagecut.cli.options import add_layout_arguments, count, layout_from
from stagecut.cli.searching import add_cluster_arguments
from stagecut.cli.train.auto import cluster_at_hand, train_automatically
from stagecut.cli.train.options import TrainOptions, flag
from stagecut.cli.train.run import train

_EXAMPLE = (
    "example: stagecut train distilbert/distilgpt2 --data notes.txt --stages 2 --steps 100 --output out. "
    "One stage by default. Ctrl-C saves a checkpoint, and the same command goes on from it."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _EXAMPLE
    add_model_arguments(parser, "a hub name or folder, or a config.json with --from-scratch")
    groups: dict[str, Any] = {}
    for option in (each for each in fields(TrainOptions) if each.metadata):
        rules = option.metadata
        if rules["group"] not in groups:
            groups[rules["group"]] = parser.add_argument_group(rules["group"])
        how: dict[str, Any] = {"action": "store_true"}
        if rules["kind"] is not bool:
            how = {"type": rules["kind"], "choices": rules.get("choices")}
            how["metavar"] = None if how["choices"] else {int: "N", float: "X", str: "NAME"}[rules["kind"]]
        if rules.get("many"):
            how |= {"action": "extend", "nargs": "+"}
        text = rules["help"] + (
            f" (default: {option.default})" if option.default or option.name == "seed" else ""
        )
        groups[rules["group"]].add_argument(flag(option.name), default=None, help=text, **how)
    add_layout_arguments(parser)
    group = parser.add_argument_group("choosing the layout")
    group.add_argument("--auto", action="store_true", help="search for it, keeping the layout flags given")
    group.add_argument("--time-layouts", type=count, metavar="N", help="with --auto, time the best N first")
    add_cluster_arguments(group)


def run(args: argparse.Namespace) -> int:
    given = {each.name: getattr(args, each.name) for each in fields(TrainOptions)}
    options = TrainOptions(**{name: value for name, value in given.items() if value is not None})
    if args.time_layouts and not args.auto:
        raise StagecutError("--time-layouts has no layouts to time. Add --auto.")
    if args.gpus_per_node and not (args.auto or args.cluster):
        raise StagecutError("--gpus-per-node describes a cluster. Add --auto or --cluster.")
    if args.auto and not options.preview:
        result = train_automatically(options, args)
    else:
        result = train(options, replace(layout_from(args), cluster=args.cluster and cluster_at_hand(args)))
    return 128 + result.signal if result.signal else 0
