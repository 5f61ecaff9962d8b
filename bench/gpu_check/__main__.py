"""Runs the parts in turn. It imports no torch, so that whatever happens to them it can write the report."""

import argparse
import os
import resource
import signal
import sys
import tempfile
import time
from pathlib import Path

from bench.gpu_check import report
from bench.gpu_check.checkout import ROOT, environment_for_checkout
from bench.gpu_check.parts import Part
from tests import emulated_cuda

#: Kept back for ending the last part and writing the report.
_MARGIN_SECONDS = 10
#: If the time runs out, these matter most.
_FIRST_FILES = ("test_device.py", "test_training.py")


def parse_arguments():
    parser = argparse.ArgumentParser(prog="make gpu-check ARGS=", description="Checks stagecut on a GPU.")
    add = parser.add_argument
    add("--output", type=Path, default=ROOT / "build/gpu-check.md", help="the report's file")
    add("--minutes", type=float, default=8, help="the time for everything (default: 8)")
    add("--tests", nargs="+", type=Path, help="test files (default: all of tests/gpu)")
    add("--download", action="store_true", help="also run the tests that fetch a pretrained model")
    arguments = parser.parse_args()
    if not _MARGIN_SECONDS < arguments.minutes * 60 < float("inf"):
        parser.error(f"--minutes must be a finite time of more than {_MARGIN_SECONDS} seconds")
    if arguments.output.is_dir():
        parser.error(f"--output takes a file, and {arguments.output} is a folder")
    if missing := [str(each) for each in arguments.tests or () if not each.is_file()]:
        parser.error(f"--tests takes files, and these are none: {', '.join(missing)}")
    return arguments


def pytest_commands(files, download):
    """A few processes share the tests, since most of a test's time goes to starting ranks and groups."""
    count = min(5, max(2, len(os.sched_getaffinity(0)) // 3))
    files = sorted(files, key=lambda each: (each.name not in _FIRST_FILES, each))
    options = ["-p", "bench.gpu_check.outcomes", "-p", "no:cacheprovider", "--tb=short"]
    options += ["--continue-on-collection-errors", *([] if download else ["-m", "not download"])]
    return [["pytest", *options, *(str(each.resolve()) for each in files)]] * count


def main():
    arguments = parse_arguments()
    seconds = arguments.minutes * 60 - _MARGIN_SECONDS
    end = time.monotonic() + seconds
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    # A process that is aborted would take minutes to dump its memory.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    files = arguments.tests or list((ROOT / "tests/gpu").glob("test_*.py"))
    device = Part("device", [["bench.gpu_check.device"]])
    tests = Part("tests", pytest_commands(files, arguments.download))
    benchmarks = [Part(name, [["bench.gpu_check.benchmark", name]]) for name in ("Llama", "MoE")]
    is_emulated = emulated_cuda.is_possible()
    # A part may use what earlier ones left, but not what is kept for later ones.
    kept = seconds * (0.08 if is_emulated else 0.14)
    deadlines = [end - 2 * kept, end - 2 * kept, end - kept, end]

    def write_report():
        text = report.render(device, tests, benchmarks, is_emulated)
        arguments.output.parent.mkdir(parents=True, exist_ok=True)
        arguments.output.write_text(text, encoding="utf-8")
        return text

    parts = [device, tests, *benchmarks]
    with tempfile.TemporaryDirectory(prefix="gpu-check-", ignore_cleanup_errors=True) as folder:
        environment = environment_for_checkout(Path(folder)) | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        if not arguments.download:
            environment["HF_HUB_OFFLINE"] = "1"
        try:
            for part, deadline in zip(parts, deadlines, strict=True):
                write_report()
                print(f"gpu-check: {part.name}, at most {deadline - time.monotonic():.0f} s", flush=True)
                part.run(Path(folder), environment, deadline)
                if not device.passed:
                    break
        finally:
            print(f"\n{write_report()}\nThis report is in {arguments.output}")
    return 0 if all(part.passed for part in parts) else 1


if __name__ == "__main__":
    sys.exit(main())
