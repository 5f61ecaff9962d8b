"""Trains a shrunken copy of every transformers architecture in each layout, against the untouched model.

python tools/sweep.py                        # all that build/sweep.jsonl does not hold yet
python tools/sweep.py 'tensor:*'             # those of them that match LAYOUT:TASK/MODEL_TYPE
python tools/sweep.py --again 'causal/gpt*'  # these, in every layout, whether they ran or not
python tools/sweep.py --publish              # and write the results to docs/models.csv and docs/models.md
"""

import argparse
import contextlib
import fnmatch
import gc
import json
import multiprocessing
import os
import resource
import sys
import time
import warnings
import zlib
from collections import Counter
from pathlib import Path

import torch
import transformers

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from tools.sweep_check import CRASHED, STAGES, UNTRAINABLE, WRONG, Outcome, check
from tools.sweep_models import architectures
from tools.sweep_results import NOT_RUN, ROOT, Check, Results, checks_of, publish, published

_MAX_BYTES, _MAX_CPU_SECONDS, _MAX_SECONDS = 8 * 2**30, 40, 300


def check_apart(name: str) -> Outcome:
    """The check in two stages, in a forked process, with limits on its time and memory."""
    reader, writer = multiprocessing.Pipe(duplex=False)
    died = "it ran out of time or memory"

    def child() -> None:
        resource.setrlimit(resource.RLIMIT_DATA, (_MAX_BYTES, _MAX_BYTES))
        resource.setrlimit(resource.RLIMIT_CPU, (_MAX_CPU_SECONDS, _MAX_CPU_SECONDS))
        writer.send(check(name, [STAGES], None, lambda: writer.send(Outcome(CRASHED, died)))[STAGES])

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


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("names", nargs="*", default=["*"], help="globs of [LAYOUT:]TASK/MODEL_TYPE, or of [LAYOUT:]STATUS")
    add("--again", action="store_true", help="also those that have a result")
    add("--results", type=Path, default=ROOT / "build" / "sweep.jsonl")
    add("--seconds", type=float, default=float("inf"), help="start no architecture after this long")
    add("--publish", action="store_true", help="write the results; published ones stay where none is newer")
    return parser.parse_args()


def main() -> int:
    args, start = _arguments(), time.monotonic()
    os.environ.update(HF_HUB_OFFLINE="1", TRANSFORMERS_VERBOSITY="critical", PYTHONWARNINGS="ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    args.results.parent.mkdir(exist_ok=True)
    args.results.touch()
    rows = map(json.loads, args.results.read_text().splitlines())
    done = {Check(name, layout): Outcome(*outcome) for name, layout, *outcome in rows}
    version, earlier = published()
    results: Results = (earlier if version == transformers.__version__ else {}) | done

    def wanted(name: str) -> list[str]:
        def is_named(each: Check) -> bool:
            keys = [name, results[each].status if each in results else NOT_RUN]
            keys += [f"{each.layout}:{key}" for key in keys]
            return any(fnmatch.filter(keys, glob) for glob in args.names)

        return [
            each.layout
            for each in checks_of(name, results)
            if is_named(each) and (args.again or each not in done)
        ]

    def record(name: str, outcomes: dict[str, Outcome]) -> None:
        for layout, outcome in outcomes.items():
            results[Check(name, layout)] = outcome
            print(
                f"{layout}:{name}", *filter(None, (outcome.status, outcome.kept, outcome.detail)), flush=True
            )
            with args.results.open("a") as file:
                print(json.dumps([name, layout, *outcome]), file=file)

    # In this order a sweep that is cut short has the causal models, and a fair sample of the others.
    names = sorted(
        filter(wanted, architectures()), key=lambda name: ("causal/" not in name, zlib.crc32(name.encode()))
    )
    # The forks inherit the imports and caches of a first run.
    check("causal/llama", [STAGES])
    for name in names:
        if time.monotonic() - start > args.seconds:
            break
        gc.collect()
        gc.freeze()
        if STAGES in wanted(name):
            record(name, {STAGES: check_apart(name)})
        if layouts := [each for each in wanted(name) if each != STAGES]:
            record(name, check(name, layouts))
    checks = [each for name in architectures() for each in checks_of(name, results)]
    counts = Counter(results[each].status if each in results else NOT_RUN for each in checks)
    print(", ".join(f"{count} {status}" for status, count in counts.items()))
    if args.publish:
        publish(checks, results)
    return int(WRONG in counts or CRASHED in counts)


if __name__ == "__main__":
    sys.exit(main())
