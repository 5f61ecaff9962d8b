"""The list of bad news that all ranks share, kept in the process group's store."""

import json
import os
import secrets
from dataclasses import asdict, dataclass
from datetime import timedelta
from typing import Any, Literal

import torch
import torch.distributed as dist


@dataclass(frozen=True)
class Entry:
    """`cause`: why the job is over. `left`: a rank has closed. `status`: a rank's answer to a roll call."""

    kind: Literal["cause", "left", "status"]
    rank: int
    text: str
    #: How many collective calls the rank has begun.
    calls: int = 0
    #: The rank that it waits for.
    awaited: int | None = None
    timed_out: bool = False


class FailureLog:
    """Entries in the order in which they reached the store. If the store is lost, this rank's own go on."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.entries: list[Entry] = []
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
        name = torch.tensor(secrets.randbits(62), device="cpu")
        if group.rank() == 0:
            self._store.set(f"stagecut/failures/{int(name)}", "\n")
        dist.broadcast(name, group=group, group_src=0)
        self._key = f"stagecut/failures/{int(name)}"
        self._store.set_timeout(timedelta(seconds=10))

    def sync(self, entry: Entry | None = None) -> None:
        """Adds the entry, if any, and reads what the others have added."""
        self.lost |= self._path is not None and not os.path.exists(self._path)
        if not self.lost:
            try:
                if entry is not None:
                    self._store.append(self._key, json.dumps(asdict(entry)) + "\n")
                lines = self._store.get(self._key).splitlines()[1:]
                self.entries += [Entry(**json.loads(line)) for line in lines[len(self.entries) :]]
                return
            except RuntimeError:
                self.lost = True
        if entry is not None:
            self.entries.append(entry)

    def of_kind(self, kind: str) -> list[Entry]:
        return [entry for entry in self.entries if entry.kind == kind]

    def heard_from(self) -> set[int]:
        return {entry.rank for entry in self.entries}

    def close(self) -> None:
        self.lost, self._store = True, None
