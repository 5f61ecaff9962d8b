"""A run's output folder: whose it is, which checkpoints it has, and whether a command may go on in it."""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from stagecut import StagecutError

RUN_FILE = "stagecut-run.json"
#: Keys of `Run.fixed`. Older runs have no commit and no date.
MODEL, COMMIT, DATE = "the model", "the model's commit", "the date"
#: A run keeps its format, which also says how its records become rows.
FORMAT = 2
_LOCK_FILE, _NEXT_FILE = ".stagecut-lock", ".stagecut-next"
_LITTER = {_LOCK_FILE, _NEXT_FILE, ".DS_Store", "Thumbs.db", "lost+found"}
_CHECKPOINT = re.compile(r"step-(\d+)")


@dataclass
class Run:
    #: What makes it this run, and what may change when it is resumed. Both are by flag.
    fixed: dict[str, Any]
    adjustable: dict[str, Any]
    layout: str
    #: The steps of the whole checkpoints, ascending.
    checkpoints: list[int] = field(default_factory=list)
    #: The step whose model is in the folder.
    finished: int | None = None
    version: int = FORMAT


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.logs = self.path / "logs"

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step}"

    def read(self) -> Run | None:
        """The run in this folder, or None if it is free. Anything else in it is someone's, and refused."""
        file = self.path / RUN_FILE
        try:
            names = sorted(set(os.listdir(self.path)) - _LITTER) if self.path.exists() else []
            if RUN_FILE in names:
                values = json.loads(file.read_bytes())
                if values["version"] > FORMAT:
                    raise StagecutError(f"{file} is from a newer stagecut. Upgrade to resume this run.")
                return Run(**values)
        except OSError as error:
            raise self._unusable(error) from error
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise StagecutError(
                f"{file} is damaged ({error}). Restore it, or give another --output."
            ) from error
        if names:
            raise StagecutError(
                f"--output {self.path} holds {len(names)} item(s), such as {names[0]}, and no run of "
                "`stagecut train`. Give a new or empty folder."
            )
        return None

    def begun(self) -> Run | None:
        """The run in this folder, if it has saved anything to go on from."""
        run = self.read()
        return run if run and (run.checkpoints or run.finished) else None

    @contextmanager
    def locked(self) -> Iterator[None]:
        lock = FileLock(self.path / _LOCK_FILE)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=0)
        except Timeout as error:
            raise StagecutError(
                f"Another job is training in {self.path}. Stop it, or give another --output."
            ) from error
        except NotImplementedError:
            pass  # Some cluster file systems have no locks.
        except OSError as error:
            raise self._unusable(error) from error
        try:
            yield
        finally:
            lock.release()

    def write(self, run: Run) -> None:
        """Replaces the run file in one step, and then deletes the checkpoints that it does not list."""
        with (self.path / _NEXT_FILE).open("w") as file:
            file.write(json.dumps({"version": run.version} | asdict(run), indent=2) + "\n")
            file.flush()
            os.fsync(file.fileno())
        os.replace(self.path / _NEXT_FILE, self.path / RUN_FILE)
        for each in (self.path / "checkpoints").glob("step-*"):
            if (name := _CHECKPOINT.fullmatch(each.name)) and int(name[1]) not in run.checkpoints:
                shutil.rmtree(each, ignore_errors=True)

    def continued(self, run: Run) -> tuple[Run | None, list[str]]:
        """The earlier run that `run` goes on from, if any, and a phrase for each setting that it changes."""
        earlier = self.begun()
        if earlier is None:
            return None, []
        fix = "Give another --output, or delete this one."
        if different := _changes(earlier.fixed, run.fixed):
            raise StagecutError(f"{self.path} holds another run: {'; '.join(different)}. {fix}")
        changes = _changes(earlier.adjustable, run.adjustable)
        steps, saved = run.adjustable["--steps"], max(earlier.checkpoints, default=0)
        if earlier.finished == steps and not changes:
            return earlier, []
        if earlier.finished and (steps <= earlier.finished or saved < earlier.finished):
            more = f" More than {saved} steps would extend it." if saved >= earlier.finished else ""
            raise StagecutError(f"{self.path} holds a finished run: {'; '.join(changes)}. {fix}{more}")
        if saved > steps:
            raise StagecutError(f"{self.path} is at step {saved}, past the {steps} asked for. Raise --steps.")
        return earlier, changes

    def unwritable(self, error: OSError) -> str:
        return f"Writing to {self.path} failed: {error}. Make room, and run again."

    def _unusable(self, error: OSError) -> StagecutError:
        return StagecutError(f"--output {self.path} cannot be used: {error.strerror}. Give another folder.")


def _changes(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    now = json.loads(json.dumps(now))
    return [
        f"{name} was {before[name]} and is now {value}"
        for name, value in now.items()
        if name in before and before[name] != value
    ]
