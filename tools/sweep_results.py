"""The sweep's published results: a row for each check in docs/models.csv, and the counts in the manual."""

import csv
import re
import textwrap
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import torch
import transformers

from tools.sweep_check import MATCHES, MODES, STAGES, STATUSES, UNTRAINABLE, Outcome
from tools.sweep_models import EXPERTS, TASKS, repeats_another

ROOT = Path(__file__).resolve().parent.parent
PAGE = ROOT / "docs" / "models.md"
NOT_RUN = "not run"
#: A model counts as divided if no rank keeps more than this share of its blocks' weights.
MOST_KEPT = 0.6
_HEADING = "## Results\n"
_COLUMNS = ("architecture", "layout", "status", "kept", "detail")


class Check(NamedTuple):
    architecture: str
    layout: str

    @property
    def task(self) -> str:
        return self.architecture.partition("/")[0]


Results = dict[Check, Outcome]


def checks_of(name: str, results: Results) -> list[Check]:
    """The modes apply once the architecture's first check has shown that it trains unsplit."""
    first = Check(name, EXPERTS if name.startswith(EXPERTS) else STAGES)
    trains = first in results and results[first].status != UNTRAINABLE
    return [first, *(Check(name, mode) for mode in MODES if trains and not repeats_another(name))]


def published(page: Path = PAGE) -> tuple[str, Results]:
    """The version of transformers that was swept, and the results."""
    with page.with_suffix(".csv").open(newline="", encoding="utf-8") as file:
        results = {
            Check(name, layout): Outcome(status, detail, float(kept) if kept else None)
            for name, layout, status, kept, detail in list(csv.reader(file))[1:]
        }
    return re.findall(r"transformers ([^,\s]+),", page.read_text().partition(_HEADING)[2])[0], results


def publish(checks: list[Check], results: Results, page: Path = PAGE) -> None:
    with page.with_suffix(".csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(_COLUMNS)
        for check in filter(results.__contains__, checks):
            status, detail, kept = results[check]
            detail = textwrap.shorten(detail, 100 if status == UNTRAINABLE else 250)
            writer.writerow([*check, status, kept, detail])
    page.write_text(f"{page.read_text().partition(_HEADING)[0]}{_HEADING}\n{_counts(checks, results)}")


def _counts(checks: list[Check], results: Results) -> str:
    columns = (*STATUSES, NOT_RUN)

    def row(layout: str, task: str) -> str:
        own = [each for each in checks if each.layout == layout and task in ("all", each.task)]
        counts = Counter(results[each].status if each in results else NOT_RUN for each in own)
        return f"| {layout} | {task} | {' | '.join(str(counts[status]) for status in columns)} |"

    lines = [
        f"transformers {transformers.__version__}, torch {torch.__version__.split('+')[0]}, CPU. "
        "[models.csv](models.csv) has a row for each check, with the cause of each failure.",
        "",
        f"| Layout | Task | {' | '.join(map(str.capitalize, columns))} |",
        "|---" * (2 + len(columns)) + "|",
        *(row(STAGES, task) for task in TASKS),
        row(EXPERTS, "all"),
        *(row(mode, task) for mode in MODES for task in ("causal", "all")),
    ]
    ran = [
        results[each]
        for each in checks
        if (each.layout, each.task) == ("tensor", "causal") and each in results
    ]
    divided = sum(each.status == MATCHES and (each.kept or 1) <= MOST_KEPT for each in ran)
    summary = (
        f"Of the {len(ran)} causal architectures that ran under `tensor`, {divided} match and keep at most "
        f"{MOST_KEPT} of their blocks' weights on a rank."
    )
    return "\n".join([*lines, "", summary, ""])
