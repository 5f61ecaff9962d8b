"""`stagecut plan`: shows how a model would be cut, and writes the plan as JSON or as a page."""

import argparse
import html
import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

import stagecut as sc
from stagecut.cli.attention import FLASH, FLEX, require_runnable
from stagecut.cli.main import console
from stagecut.cli.models import task_of
from stagecut.cli.options import Layout, add_layout_arguments, count, layout_from
from stagecut.cli.plan.launching import command_for, positions_of
from stagecut.cli.plan.showing import show
from stagecut.cli.searching import add_cluster_arguments, comparison, find_layouts, refusal_lines
from stagecut.cli.subject import Subject, add_subject_arguments
from stagecut.compiler import printable
from stagecut.compiler.plan.comparison import render_comparison
from stagecut.compiler.plan.text import fits, source_of_times
from stagecut.compiler.structure import tensors_in

_LENGTH = 512
_STDOUT = "-"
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
    group = parser.add_argument_group("what to predict for")
    add_cluster_arguments(group)
    add = group.add_argument
    add("--nodes", type=count, metavar="N", help="of the cluster (default: 1)")
    add(
        "--global-batch",
        type=count,
        metavar="N",
        help="rows in a step: search for the cluster's best layouts",
    )
    add("--lora-rank", type=count, metavar="N", help="train only a LoRA adapter of this rank")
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
    cluster = _cluster(args)
    device = cluster.device if cluster else args.device or ("cuda" if torch.cuda.is_available() else "cpu")
    if args.global_batch:
        assert cluster is not None
        return _search(args, cluster)
    layout, notes = layout_from(args, default_stages=2, world=cluster.world_size if cluster else 0).on(device)
    layout = replace(layout, cluster=cluster)
    require_runnable(args.attention, device, layout.precision)
    with console(stderr=True).status("Planning"):
        subject, job = _subject(args, notes), {"optimizer": args.optimizer, "device": device}
        plan = layout.compiled(lambda each: _compile(args, subject, each, each.target(**job)))[1].plan
    if cluster and not fits(plan.to_dict()):
        notes.append("This layout does not fit. Add --global-batch to search for one that does.")
    return _report(args, plan, notes, plan._repr_html_, [])


def _cluster(args: argparse.Namespace) -> sc.Cluster | None:
    if args.cluster is None:
        for name in ("nodes", "gpus_per_node", "global_batch"):
            if getattr(args, name):
                raise sc.StagecutError(
                    f"--{name.replace('_', '-')} needs a cluster. Add --cluster H100-80GB, say."
                )
        return None
    cluster = sc.Cluster(args.cluster, args.nodes, args.gpus_per_node)
    if args.device not in (None, cluster.device):
        raise sc.StagecutError(f"--cluster {args.cluster} is for {cluster.device}. Drop --device.")
    return cluster


def _search(args: argparse.Namespace, cluster: sc.Cluster) -> int:
    require_runnable(args.attention, cluster.device, None if args.precision == "fp32" else "bf16")
    notes: list[str] = []
    with console(stderr=True).status("Searching"):
        subject = _subject(args, notes)
        model, example = _model_and_example(args, subject)
        has_tokens = any(each.ndim > 1 and not each.is_floating_point() for each in tensors_in(example))
        if has_tokens and not (args.length or args.example):
            raise sc.StagecutError("The best layout depends on a row's tokens. Give --length or --example.")
        options = {"optimizer": args.optimizer, **subject.compile_options()}
        found = find_layouts(args, model, cluster, example, args.global_batch, **options)
    choice, program = found.layouts[0]
    command = command_for(args, subject.config, cluster, choice, found.budget)
    labelled = [(str(each.choice), each.program.plan) for each in found.layouts]
    lead = [f"The fastest layouts that fit, {source_of_times(program.plan.to_dict())}:", comparison(found)]
    lead += [*refusal_lines(found), "", "To run the first:", *map(printable, command.split("\n")), ""]
    return _report(args, program.plan, notes, lambda: render_comparison(labelled, command), lead)


def _report(
    args: argparse.Namespace, plan: sc.Plan, notes: list[str], page: Callable[[], str], lead: Sequence[object]
) -> int:
    for note in notes:
        console(stderr=True).print(note, soft_wrap=True)
    data, output = plan.to_dict(), console()
    if args.json is not None:
        _write(args.json, json.dumps(data, indent=2) + "\n")
    if args.html is not None:
        _write(args.html, _PAGE.format(title=html.escape(data["model"]), body=page()))
    if _STDOUT not in (args.json, args.html):
        for each in lead:
            output.print(each, soft_wrap=isinstance(each, str))
        show(output, plan.format(args.detail), data)
    return 0


def _subject(args: argparse.Namespace, notes: list[str]) -> Subject:
    subject = Subject.from_arguments(args)
    if subject.attention in (FLASH, FLEX) and subject.config and not torch.cuda.is_available():
        notes.append(
            f"attention: {subject.attention} cannot be traced without a GPU, so sdpa stands in for it. "
            "Both are priced as a flash kernel, but for sdpa a sliding window is a dense mask."
        )
        return replace(subject, attention="sdpa")
    return subject


def _model_and_example(args: argparse.Namespace, subject: Subject) -> tuple[torch.nn.Module, Any]:
    model = subject.build("meta")
    if args.lora_rank:
        if subject.config is None:
            raise sc.StagecutError("--lora-rank is for transformers models. Add the adapter in your factory.")
        from stagecut.cli.train.lora import with_lora
        from stagecut.cli.train.options import TrainOptions

        options = TrainOptions(model=args.model, data="none", preview=True, lora_rank=args.lora_rank)
        model = with_lora(model, subject.task or task_of(subject.config), options)
    positions = positions_of(subject.config)
    if 0 < positions < (subject.length or 0):
        # Not a refusal: rotary and relative positions go on past the config's number.
        console(stderr=True).print(
            f"warning: --length {subject.length} is over the model's {positions} positions."
        )
    return model, subject.microbatch(model, 1, positions if 0 < positions < _LENGTH else _LENGTH)


def _compile(args: argparse.Namespace, subject: Subject, layout: Layout, target: sc.Target) -> sc.Program:
    model, example = _model_and_example(args, subject)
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
