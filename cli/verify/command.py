"""`stagecut verify`: runs a layout on local processes and compares it with the untouched model."""

import argparse
import math
import os
import re
from dataclasses import replace

import torch
from rich.console import Console
from rich.table import Table
from rich.text import Text

from stagecut import StagecutError
from stagecut.cli.attention import require_runnable
from stagecut.cli.main import console
from stagecut.cli.options import Layout, add_layout_arguments, count, layout_from
from stagecut.cli.subject import Subject, add_subject_arguments
from stagecut.cli.verify.trial import LENGTH, ROWS, Difference, Trial
from stagecut.compiler import printable
from stagecut.compiler.plan.text import added_axes
from stagecut.testing import RankFailure, run_on_ranks, shrink_config
from stagecut.testing.compare import ATOL, RTOL, plain_loss

MISMATCH = 1
_MAX_PROCESSES = 64
_MOST_LISTED = 10
#: Model-sized buffers at the peak: on each rank the gathered gradients and weights, on one the reference too.
_COPIES_ON_EACH, _COPIES_ON_ONE = 4, 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_subject_arguments(parser, ROWS, str(LENGTH))
    add_layout_arguments(parser)
    add = parser.add_argument_group("the check").add_argument
    add("--device", choices=("cpu", "cuda"), default="cpu", help="ranks share GPUs if need be (default: cpu)")
    add("--shrink", action="store_true", help="use a small model of the same structure")
    add("--steps", type=count, default=3, metavar="N", help="SGD steps to compare (default: 3)")
    add("--seed", type=int, default=0, metavar="N", help="for the weights and inputs (default: 0)")
    add("--timeout", type=count, default=1800, metavar="SECONDS", help="for the whole run (default: 1800)")
    parser.epilog = "Two stages by default. Exits with 0 on a match, 1 on a mismatch and 2 on a refusal."


def run(args: argparse.Namespace) -> int:
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise StagecutError("verify starts its own processes. Run it without torchrun.")
    if not 0 <= args.seed < 2**63:
        raise StagecutError(f"--seed {args.seed} is not valid. Use a whole number from 0 to 2**63 - 1.")
    if args.device == "cuda" and not torch.cuda.is_available():
        raise StagecutError("--device cuda needs a GPU, and torch sees none. Drop it to check on the CPU.")
    layout, notes = layout_from(args, default_stages=2).on(args.device)
    require_runnable(args.attention, args.device, layout.precision)
    _require_few_processes(layout)
    subject = Subject.from_arguments(args)
    subject = _shrunk(subject, layout) if args.shrink else subject
    trial = Trial(subject, layout, args.steps, args.seed, args.device)
    output = console()
    with console(stderr=True).status("Compiling"):
        trial, heading = _check_before_starting(trial, args.shrink, notes)
    output.print(heading)
    with console(stderr=True).status(f"Training on {trial.layout.processes} process(es)"):
        differences = _run_trial(trial, args.timeout)
    return _report(output, differences, layout.precision)


def _require_few_processes(layout: Layout) -> None:
    if layout.processes > _MAX_PROCESSES:
        raise StagecutError(
            f"The layout needs {layout.processes} processes, and verify starts at most {_MAX_PROCESSES}. "
            "Lower --stages, --replicas, --context or --tensor."
        )


def _shrunk(subject: Subject, layout: Layout) -> Subject:
    if subject.config is None:
        raise StagecutError(f"--shrink needs a config, but {subject.spec} is a factory. Have it build less.")
    if layout.plan is not None:
        raise StagecutError(
            "--plan places the layers of the whole model, and --shrink removes some. Drop one."
        )
    options = dict(layout.entries)
    chunks = options.get("StageAssignment", {}).get("chunks") or 2
    degree = options.get("ExpertPartition", {}).get("degree", 1)
    layers = max(4, layout.stages * chunks)
    return replace(subject, config=shrink_config(subject.config, layers=layers, expert_degree=degree))


def _check_before_starting(trial: Trial, is_shrunk: bool, notes: list[str]) -> tuple[Trial, str]:
    """Raises here, once, what every rank would raise. Returns the trial to run, and its description."""
    size = sum(each.numel() for each in trial.subject.build("meta").parameters())
    needed = 4 * size * (_COPIES_ON_EACH * trial.layout.processes + _COPIES_ON_ONE)
    available = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > available:
        raise StagecutError(
            f"Checking {size:,} parameters on {trial.layout.processes} processes takes about "
            f"{needed / 2**30:,.0f} GiB, and this machine has {available / 2**30:,.0f} GiB. "
            + (
                "Use fewer processes."
                if is_shrunk
                else "Pass --shrink for a small model of the same structure."
            )
        )
    layout, program = trial.layout.compiled(lambda each: replace(trial, layout=each).compile(trial.model()))
    if layout.processes != trial.layout.processes:
        _require_few_processes(layout)
        return _check_before_starting(replace(trial, layout=layout), is_shrunk, notes)
    plan = program.plan.to_dict()
    _require_repeatable(trial.in_fp32())
    mesh = [f"{len(plan['stages'])} stage(s)", f"{trial.layout.replicas} replica(s)", *added_axes(plan)]
    options = [" x ".join(mesh)]
    options += [f"expert degree {layer['degree']}" for layer in plan["experts"][:1]]
    options += [
        f"{plan['microbatches']} microbatch(es)",
        f"schedule {plan['schedule']}",
        f"zero {plan['zero']}",
    ]
    options += ["offloaded activations"] * any(stage["offloaded"] for stage in plan["stages"])
    options += ["offloaded optimizer"] * plan["offload_optimizer"]
    if trial.device == "cuda":
        torch.cuda.empty_cache()  # The ranks need the room.
        gpus = min(torch.cuda.device_count(), trial.layout.processes)
        verb = "share" if gpus < trial.layout.processes else "on"
        options.append(f"{trial.layout.processes} rank(s) {verb} {gpus} x {torch.cuda.get_device_name()}")
    title = (
        f"{plan['model']}{', shrunk to' if is_shrunk else ':'} {size:,} parameters, "
        f"{trial.steps} SGD step(s) in {'bf16 and again in ' * bool(plan['precision'])}fp32 with dropout off"
    )
    # A match says nothing about a pass or a plan that did not apply, and only the notes tell.
    lines = (title, ", ".join(options), *notes, *plan["notes"])
    return trial, "".join(f"{printable(line)}\n" for line in lines)


def _require_repeatable(trial: Trial) -> None:
    model = trial.model().to(trial.device)
    loss, keys = trial.subject.compile_options()["loss"], trial.subject.loss_keys
    try:
        with torch.no_grad():
            first, second = (
                float(plain_loss(model, trial.placed(trial.microbatch(model, 0)), loss, keys))
                for _ in range(2)
            )
    except Exception as error:
        raise StagecutError(
            f"The untouched model gives no loss for the inputs ({type(error).__name__}: {error}). "
            "Change --length, or pass --example or --loss."
        ) from error
    if not abs(first - second) <= ATOL:
        raise StagecutError(
            f"The untouched model gives the losses {first} and {second} for the same inputs, so nothing "
            "can be compared with it. Build it in a module:factory, with no randomness and a finite loss."
        )


def _run_trial(trial: Trial, timeout: int) -> list[Difference]:
    try:
        return run_on_ranks(trial.layout.processes, trial.run, timeout=timeout, device=trial.device)[0]
    except RankFailure as failure:
        rank, report = next(iter(failure.failures.items()))
        # The message follows the last traceback's indented lines.
        last = report.rpartition("Traceback (most recent call last):\n")[2]
        cause = re.sub(r"\A( .*\n)*(stagecut\.[\w.]+: )?", "", last)
        raise StagecutError(f"Rank {rank} failed: {cause}") from failure


def _report(output: Console, differences: list[Difference], precision: str | None) -> int:
    worst_first = sorted(differences, key=lambda each: each.excess, reverse=True)
    table = Table("", "compared", "worst", "step", "difference", "x tolerance", "", box=None, pad_edge=False)
    table.columns[2].overflow = "fold"
    for run, kind in dict.fromkeys((each.precision, each.kind) for each in differences):
        alike = [each for each in worst_first if (each.precision, each.kind) == (run, kind)]
        worst, wrong = alike[0], {each.name for each in alike if each.excess > 1}
        verdict = Text(f"{len(wrong)} differ", "bold red") if wrong else Text("ok", "green")
        compared = str(len({each.name for each in alike}))
        name = printable(worst.name) or "-"
        label = f"{run} {kind}" if precision else kind
        table.add_row(label, compared, name, str(worst.step), _amount(worst), f"{worst.excess:.3g}", verdict)
    output.print(table)
    tolerance = f"rtol {RTOL:g}, atol {ATOL:g}" + " in fp32, and its own rounding in bf16" * bool(precision)
    if worst_first[0].excess <= 1:
        output.print(f"\nMATCH: the layout trains as the untouched model does ({tolerance}).", style="green")
        return 0
    output.print(f"\nMISMATCH: the layout differs from the untouched model ({tolerance}).", style="bold red")
    # The run in fp32 comes first, and says more exactly where a fault is.
    first = next(each for each in differences if each.excess > 1)
    place = "gradients", first.precision, first.step
    gradients = [
        each for each in worst_first if (each.kind, each.precision, each.step) == place and each.excess > 1
    ]
    if gradients:
        output.print(
            f"{len(gradients)} gradient(s) differ in step {first.step} in {first.precision}, the worst first:"
        )
    for each in gradients[:_MOST_LISTED]:
        times = f", {each.excess:.3g} x tolerance" if math.isfinite(each.excess) else ""
        output.print(f"  {printable(each.name)}: {_amount(each)}{times}", soft_wrap=True)
    return MISMATCH


def _amount(difference: Difference) -> str:
    return difference.largest if isinstance(difference.largest, str) else f"{difference.largest:.2e}"
