"""`stagecut plan`: shows how a model would be cut, and writes the plan as JSON or as a page."""

import argparse
import html
import itertools
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from rich import box
from rich.bar import Bar
from rich.console import Console
from rich.table import Table
from rich.text import Text

import stagecut as sc
from stagecut.cli.attention import FLASH, FLEX, require_runnable
from stagecut.cli.main import console
from stagecut.cli.options import Layout, add_layout_arguments, layout_from
from stagecut.cli.subject import Subject, add_subject_arguments
from stagecut.compiler import printable
from stagecut.compiler.model.axes import CONTEXT, DATA, STAGE

T = TypeVar("T")

_LENGTH = 512
_STDOUT = "-"
_BAR_WIDTH = 20
_PAGE = """<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}: stagecut plan</title>
</head>
<body style="margin: 0">
{body}
</body>
</html>
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_subject_arguments(parser, 1, f"{_LENGTH}, or the most that the model takes")
    add_layout_arguments(parser)
    add = parser.add_argument_group("what to predict for").add_argument
    add("--optimizer", choices=("adamw", "muon", "sgd"), default="adamw", help="default: adamw")
    add("--device", choices=("cpu", "cuda"), help="default: cuda if this machine has it")
    add = parser.add_argument_group("output").add_argument
    add(
        "--detail",
        choices=("stages", "groups", "ops"),
        default="stages",
        help="fold runs of blocks (default), list each group, or show what is inside each",
    )
    add(
        "--json", nargs="?", const=_STDOUT, metavar="FILE", help="write a plan for --plan (default: print it)"
    )
    add("--html", nargs="?", const="plan.html", metavar="FILE", help="write one page (default: plan.html)")
    parser.epilog = "Two stages by default. No process is started and no weights are read."


def run(args: argparse.Namespace) -> int:
    if args.json is not None and args.json == args.html:
        raise sc.StagecutError(f"--json and --html both write to {args.json}. Give each a file of its own.")
    device = args.device or ("cuda" if torch.cuda.is_available() else "cpu")
    layout, notes = layout_from(args, default_stages=2).on(device)
    require_runnable(args.attention, device, layout.precision)
    errors = console(stderr=True)
    with errors.status("Planning"):
        subject = Subject.from_arguments(args)
        if subject.attention in (FLASH, FLEX) and subject.config and not torch.cuda.is_available():
            notes.append(
                f"attention: {subject.attention} cannot be traced without a GPU, so sdpa stands in for it. "
                "Both are priced as a flash kernel, but for sdpa a sliding window is a dense mask."
            )
            subject = replace(subject, attention="sdpa")
        job = {"optimizer": args.optimizer, "device": device}
        plan = layout.compiled(lambda each: _compile(subject, each, each.target(**job)))[1].plan
    for note in notes:
        errors.print(note, soft_wrap=True)
    data = plan.to_dict()
    if args.json is not None:
        _write(args.json, json.dumps(data, indent=2) + "\n")
    if args.html is not None:
        _write(args.html, _PAGE.format(title=html.escape(data["model"]), body=plan._repr_html_()))
    if _STDOUT not in (args.json, args.html):
        _show(console(), plan.format(args.detail), data)
    return 0


def _compile(subject: Subject, layout: Layout, target: sc.Target) -> sc.Program:
    model = subject.build("meta")
    text_config = subject.config.get_text_config() if subject.config is not None else None
    positions = getattr(text_config, "max_position_embeddings", None) or 0
    if 0 < positions < (subject.length or 0):
        # Not a refusal: rotary and relative positions go on past the config's number.
        console(stderr=True).print(
            f"warning: --length {subject.length} is over the model's {positions} positions."
        )
    example = subject.microbatch(model, 1, positions if 0 < positions < _LENGTH else _LENGTH)
    if not (subject.rows or subject.length or subject.example):
        if any(options.get("memory") for name, options in layout.entries if name == "StageAssignment"):
            raise sc.StagecutError("--memory depends on a microbatch's size. Give --rows and --length too.")
        example = None
    return sc.compile(model, layout.passes(), example=example, target=target, **subject.compile_options())


def _write(path: str, text: str) -> None:
    if path == _STDOUT:
        print(text, end="")
        return
    try:
        Path(path).expanduser().write_text(text, encoding="utf-8")
    except OSError as error:
        raise sc.StagecutError(f"Cannot write {path}: {error.strerror}. Choose another path.") from error
    console(stderr=True).print(f"Wrote {printable(path)}", soft_wrap=True)


def _show(output: Console, formatted: str, data: dict[str, Any]) -> None:
    formatted = formatted.replace("pass example= to set it", "--rows and --length set it")
    text = Text("\n".join(printable(line) for line in formatted.split("\n")))
    text.highlight_regex(
        r"(?m)\A.*|^verdict.*|^stages? [\d, -]*\d|^memory per rank.*|^predicted step", "bold"
    )
    text.highlight_regex(r"(?m)^ +-> .*", "cyan")
    output.print(text, soft_wrap=True)
    if data["mesh"][DATA] * data["mesh"][CONTEXT] > 1:
        output.print("", _owners(data), sep="\n")
    if output.is_terminal:
        output.print("", _balance(data), sep="\n")


def _owners(data: dict[str, Any]) -> Table:
    """Which ranks hold which experts, and over which ranks ZeRO spreads each kind of weight."""
    sharded = ", ".join(("optimizer state", "gradients", "parameters")[: data["zero"]])
    sizes = {name: size for name, size in data["mesh"].items() if name != STAGE}
    places = [dict(zip(sizes, each, strict=True)) for each in itertools.product(*map(range, sizes.values()))]
    # Each index of these axes has weights of its own, which are spread in the same way.
    slicing = [name for name, size in sizes.items() if name not in (DATA, CONTEXT) and size > 1]
    heading = " ".join(["ranks", *(f"at {name} 0" for name in slicing)])
    table = Table("stage", "weights", heading, "held as", box=None, pad_edge=False)
    for stage in _ends(data["stages"]):
        placed = zip(stage["ranks"], places, strict=True)
        replicas = {rank: at[DATA] for rank, at in placed if not any(at[name] for name in slicing)}
        layers = [each for each in data["experts"] if stage["index"] in each["stages"] and each["degree"] > 1]
        holders = {"all but experts" if layers else "all": list(replicas)}
        for layer in layers:
            degree, share = layer["degree"], layer["count"] // layer["degree"]
            for part in _ends(range(degree)):
                span = f"s {part * share}-{(part + 1) * share - 1}" if share > 1 else f" {part}"
                holders[f"expert{span}"] = [rank for rank, at in replicas.items() if at % degree == part]
        for weights, ranks in holders.items():
            how = "whole" if len(ranks) == 1 else f"shards of {sharded}" if sharded else "a copy on each"
            listed = ranks if len(ranks) <= 4 else [*ranks[:2], "...", ranks[-1]]
            table.add_row(str(stage["index"]), weights, ", ".join(map(str, listed)), how)
    if any(
        len(_ends(range(each))) < each
        for each in (len(data["stages"]), *(e["degree"] for e in data["experts"]))
    ):
        table.add_row("...", "the others alike")
    return table


def _ends(items: Sequence[T]) -> Sequence[T]:
    return items if len(items) <= 4 else [items[0], items[-1]]


def _balance(data: dict[str, Any]) -> Table:
    table = Table("stage", "compute", "peak memory", box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    shares = [stage["compute_share"] for stage in data["stages"]]
    peaks = [stage["memory"]["peak"] for stage in data["stages"]]
    for index, (share, peak) in enumerate(zip(shares, peaks, strict=True)):
        compute = Bar(max(shares) or 1, 0, share, width=_BAR_WIDTH, color="blue")
        table.add_row(str(index), compute, Bar(max(peaks) or 1, 0, peak, width=_BAR_WIDTH, color="green"))
    return table
