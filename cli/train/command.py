"""`stagecut train`: its flags, which are the fields of `TrainOptions`."""

import argparse
from dataclasses import fields
from typing import Any

from stagecut.cli.models import add_model_arguments
from stagecut.cli.options import add_layout_arguments, layout_from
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


def run(args: argparse.Namespace) -> int:
    given = {each.name: getattr(args, each.name) for each in fields(TrainOptions)}
    options = TrainOptions(**{name: value for name, value in given.items() if value is not None})
    result = train(options, layout_from(args))
    return 128 + result.signal if result.signal else 0
