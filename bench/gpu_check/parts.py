"""A part of the check: processes that run together until a deadline, and record results as they go."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

from bench.gpu_check.checkout import ROOT

_RECORDS = "STAGECUT_GPU_CHECK_RECORDS"


def record(**fields):
    """Called in a part's process. What it has recorded survives a crash or the deadline."""
    with open(os.environ[_RECORDS], "a", encoding="utf-8") as file:
        print(json.dumps(fields), file=file)


def claim(name):
    """Whether this is the first of the check's processes to ask for that name."""
    try:
        Path(os.environ[_RECORDS]).with_name(name).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


@dataclass
class Part:
    name: str
    #: For each process, a module and its arguments.
    commands: list[list[str]]
    status: str = "not run"
    seconds: float = 0.0
    records: list[dict] = field(default_factory=list)
    #: What each process that did not succeed printed.
    outputs: list[str] = field(default_factory=list)

    @property
    def passed(self):
        return self.status == "passed"

    def run(self, folder, environment, deadline):
        start, processes = time.monotonic(), {}
        self.status = "interrupted"
        try:
            for index, command in enumerate(self.commands):
                log = folder / f"{self.name}-{index}.log"
                log.with_suffix(".jsonl").touch()
                with open(log, "wb") as output:
                    processes[log] = subprocess.Popen(
                        [sys.executable, "-u", "-X", "faulthandler", "-m", *command],
                        cwd=ROOT,
                        env=environment | {_RECORDS: str(log.with_suffix(".jsonl"))},
                        stdin=subprocess.DEVNULL,
                        stdout=output,
                        stderr=output,
                        start_new_session=True,
                    )
            for process in processes.values():
                process.wait(max(0, deadline - time.monotonic()))
            self.status = "failed" if any(each.returncode for each in processes.values()) else "passed"
        except subprocess.TimeoutExpired:
            self.status = "timed out"
        finally:
            self.seconds = time.monotonic() - start
            codes = {log: process.poll() for log, process in processes.items()}
            _end(processes.values())
            for log, code in codes.items():
                self._read(log, code)

    def _read(self, log, code):
        whole_lines = log.with_suffix(".jsonl").read_text(encoding="utf-8").split("\n")[:-1]
        self.records += map(json.loads, whole_lines)
        if code != 0:
            ending = "stopped" if code is None else f"exit status {code}"
            self.outputs.append(f"{log.read_text(encoding='utf-8', errors='replace')}\n[{ending}]")


def _end(processes):
    """Also ends their ranks, which may hold the GPU after the process has gone."""
    stuck = [process for process in processes if process.poll() is None]
    for process in stuck:
        process.send_signal(signal.SIGABRT)  # Python's fault handler prints where it is.
    # A launcher's ranks are in other process groups, and it needs a moment to pass SIGTERM on.
    for number in (signal.SIGTERM, signal.SIGKILL):
        time.sleep(1 if stuck else 0)
        for process in processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, number)
    for process in processes:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(1)
