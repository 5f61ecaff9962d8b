"""Trains a shrunken copy of every transformers architecture, against the untouched model.

python tools/sweep.py                  # all that build/sweep.jsonl does not hold yet
python tools/sweep.py 'causal/gpt*'    # these, again
python tools/sweep.py --publish        # and rewrite the results in docs/models.md
"""

import argparse
import contextlib
import fnmatch
import gc
import json
import multiprocessing
import os
import re
import resource
import sys
import textwrap
import time
import warnings
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from stagecut.testing import RankPool
from tools.sweep_check import (
    BY_SPLIT,
    CRASHED,
    EXPERT_DEGREE,
    IN_FP64,
    MATCHES,
    REFUSED,
    STATUSES,
    UNTRAINABLE,
    WRONG,
    Outcome,
    check,
)
from tools.sweep_models import EXPERTS, TASKS, architectures

ROOT = Path(__file__).resolve().parent.parent
PAGE = ROOT / "docs" / "models.md"
_RESULTS_HEADING = "## Results\n"
_MAX_BYTES, _MAX_CPU_SECONDS, _MAX_SECONDS = 8 * 2**30, 40, 300
_PROCESSES = dict.fromkeys(TASKS, 1) | {EXPERTS: EXPERT_DEGREE}


def check_apart(name: str) -> Outcome:
    """`check` in a forked process, with limits on its time and memory."""
    reader, writer = multiprocessing.Pipe(duplex=False)
    died = "it ran out of time or memory"

    def child() -> None:
        resource.setrlimit(resource.RLIMIT_DATA, (_MAX_BYTES, _MAX_BYTES))
        resource.setrlimit(resource.RLIMIT_CPU, (_MAX_CPU_SECONDS, _MAX_CPU_SECONDS))
        writer.send(check(name, lambda: writer.send(Outcome(CRASHED, died))))

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    writer.close()
    outcome = Outcome(UNTRAINABLE, died)
    with reader, contextlib.suppress(EOFError):
        while reader.poll(_MAX_SECONDS):
            outcome = reader.recv()
    process.kill()
    process.join()
    return outcome


def report(results: dict[str, Outcome]) -> str:
    import transformers

    def having(status: str, task: str = "") -> list[str]:
        names = [name for name, each in results.items() if each.status == status]
        return [name for name in names if task in ("", name.partition("/")[0])]

    lines = [f"transformers {transformers.__version__}, torch {torch.__version__.split('+')[0]}, CPU.", ""]
    lines += [f"| Task | Processes | {' | '.join(map(str.capitalize, STATUSES))} |", "|---" * 7 + "|"]
    for task in (*_PROCESSES, ""):
        counts = " | ".join(str(len(having(each, task))) for each in STATUSES)
        lines.append(f"| {task or 'all'} | {_PROCESSES.get(task, '')} | {counts} |")
    left_out, matched, refused = (len(having(each)) for each in (UNTRAINABLE, MATCHES, REFUSED))
    summary = f"Of the {len(results) - left_out} that train unsplit, {matched} match. Refused: {refused}."
    lines += ["", f"{summary} Left out, and listed at the end: {left_out}."]
    lines += ["", f"### {MATCHES.capitalize()}"]
    for task in _PROCESSES:
        kinds = [name.split("/")[1] + _marks(results[name].detail) for name in having(MATCHES, task)]
        lines += ["", textwrap.fill(f"**{task}**: {', '.join(kinds)}", 110, break_on_hyphens=False)]
    for status in filter(having, STATUSES[1:]):
        lines += ["", f"### {status.capitalize()}", "", "| Architecture | Cause |", "|---|---|"]
        for name in having(status):
            cause = textwrap.shorten(results[name].detail, 100 if status == UNTRAINABLE else 300)
            lines.append(f"| {name} | `{re.sub('[`|]', '', cause)}` |")
    return "\n".join(lines) + "\n"


def _marks(detail: str) -> str:
    return "†" * (BY_SPLIT in detail) + "‡" * (IN_FP64 in detail)


def published(page: str) -> tuple[str, dict[str, str]]:
    """The version of transformers and each architecture's status, as `report` wrote them."""
    head, *sections = page.partition(_RESULTS_HEADING)[2].split("\n### ")
    statuses = {}
    for section in sections:
        status, _, body = section.partition("\n")
        names = re.findall(r"^\| ([\w-]+/\S+) \|", body, re.MULTILINE)
        for task, kinds in re.findall(r"^\*\*([\w-]+)\*\*:((?:.+\n)+)", body, re.MULTILINE):
            names += [f"{task}/{kind}" for kind in re.findall(r"[\w.-]+", kinds)]
        statuses |= dict.fromkeys(names, status.lower())
    return head.split()[1].rstrip(","), statuses


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", help="globs of TASK/MODEL_TYPE, or statuses, to run again")
    parser.add_argument("--results", type=Path, default=ROOT / "build" / "sweep.jsonl")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no check after this long")
    parser.add_argument("--publish", action="store_true", help="rewrite the results in docs/models.md")
    args, start = parser.parse_args(), time.monotonic()
    os.environ.update(HF_HUB_OFFLINE="1", TRANSFORMERS_VERBOSITY="critical")
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    args.results.parent.mkdir(exist_ok=True)
    args.results.touch()
    rows = map(json.loads, args.results.read_text().splitlines())
    results, names = {name: Outcome(*outcome) for name, *outcome in rows}, architectures()

    def is_wanted(name: str) -> bool:
        keys = (name, results[name].status) if name in results else (name,)
        return any(fnmatch.filter(keys, each) for each in args.names) if args.names else name not in results

    if wanted := list(filter(is_wanted, names)):
        # The forks inherit the imports and caches of a first run.
        check("causal/llama")
        gc.freeze()
    with RankPool(preload=["transformers.modeling_layers", "transformers.modeling_utils"]) as ranks:
        for name in wanted:
            if (began := time.monotonic()) - start > args.seconds:
                break
            outcome = check(name, ranks=ranks) if name.startswith(EXPERTS) else check_apart(name)
            results[name] = outcome
            print(f"{name} ({time.monotonic() - began:.1f} s): {outcome.status} {outcome.detail}", flush=True)
            with args.results.open("a") as file:
                print(json.dumps([name, *outcome]), file=file)
    found = [results[name].status if name in results else "not run" for name in names]
    print(", ".join(f"{found.count(status)} {status}" for status in (*STATUSES, "not run")))
    if args.publish:
        if "not run" in found:
            parser.error("--publish needs a result for every architecture. Run the sweep to its end.")
        intro = PAGE.read_text().partition(_RESULTS_HEADING)[0]
        PAGE.write_text(f"{intro}{_RESULTS_HEADING}\n{report({name: results[name] for name in names})}")
    return int(WRONG in found or CRASHED in found)


if __name__ == "__main__":
    sys.exit(main())
