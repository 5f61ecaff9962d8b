"""The list of bad news that all ranks share, kept in the process group's store."""

import json
import os
import secrets
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from datetime import timedelta
from typing import Any, Literal

import torch.distributed as dist

from stagecut.runtime.job.agreement import combine

_STORE_SECONDS = 10


@dataclass(frozen=True)
class Report:
    """`cause`: why the job is over. `left`: a rank has closed. `status`: a rank's answer to a roll call."""

    kind: Literal["cause", "left", "status"]
    rank: int
    text: str
    #: How many collective calls the rank has begun.
    calls: int = 0
    #: The rank that it waits for.
    awaited: int | None = None
    timed_out: bool = False
    #: The ranks to which its connection has closed.
    cut_off: Sequence[int] = ()


class FailureLog:
    """Entries in the order in which they reached the store. If the store is lost, this rank's own go on."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.entries: list[Report] = []
        self.lost = False
        # A connection of its own, since a blocked call holds the one that it is on.
        self._store: Any = group.get_group_store().clone()  # type: ignore[attr-defined]
        base = self._store
        while isinstance(base, dist.PrefixStore):
            base = base.underlying_store
        self._path: str | None = getattr(base, "path", None)
        self.ends_with_first_rank = (
            isinstance(base, dist.TCPStore) and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        )
        # A restarted job can meet the store of the one before.
        key = f"stagecut/failures/{secrets.token_hex(8)}" if group.rank() == 0 else ""
        if key:
            self._store.set(key, "\n")
        self._key = combine(key, max, group)
        self._store.set_timeout(timedelta(seconds=_STORE_SECONDS))

    def sync(self, entry: Report | None = None) -> None:
        """Adds the entry, if any, and reads what the others have added."""
        self.lost |= self._path is not None and not os.path.exists(self._path)
        if not self.lost and (content := self._ask_store(entry)) is not None:
            lines = content.splitlines()[1:]
            self.entries += [Report(**json.loads(line)) for line in lines[len(self.entries) :]]
            return
        self.lost = True
        if entry is not None:
            self.entries.append(entry)

    def _ask_store(self, entry: Report | None) -> bytes | None:
        """On a thread of its own: a call to a store whose host has vanished outlasts the store's timeout."""
        store, answers = self._store, []

        def ask() -> None:
            with suppress(RuntimeError):
                if entry is not None:
                    store.append(self._key, json.dumps(asdict(entry)) + "\n")
                answers.append(store.get(self._key))

        thread = threading.Thread(target=ask, name="stagecut-store", daemon=True)
        try:
            thread.start()
        except RuntimeError:  # Some Pythons start no thread at exit.
            ask()
        # In short waits, so that a pause of this process is not taken for the store's silence.
        for _ in range(_STORE_SECONDS):
            if thread.is_alive():
                thread.join(1)
        return answers[0] if answers else None

    def of_kind(self, kind: str) -> list[Report]:
        return [entry for entry in self.entries if entry.kind == kind]

    def heard_from(self) -> set[int]:
        return {entry.rank for entry in self.entries}

    def close(self) -> None:
        self.lost, self._store = True, None
