"""What a training step does that can be counted, and so gated without a quiet machine."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any
from unittest import mock

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.program import Compilation
from stagecut.pipeline import Pipeline
from stagecut.testing.syncs import watch_syncs
from stagecut.testing.transfers import CountedTransfer, watch_transfers


@dataclass(frozen=True)
class StepCounts:
    """One step on one rank. The totals leave out what a GPU job sends from host to host."""

    device: str
    lowerings: int
    #: The line of code behind each time that the host waited for the GPU.
    sync_sources: tuple[str, ...]
    #: Every collective, send and receive, in the order of their starts.
    transfers: tuple[CountedTransfer, ...]

    @property
    def syncs(self) -> int:
        if self.device == "cpu":
            raise StagecutError("A CPU job has no host syncs to count. Run the pipeline on a CUDA device.")
        return len(self.sync_sources)

    @property
    def collectives(self) -> dict[str, int]:
        """How many of each kind were started, such as `all_reduce` or `send`."""
        return dict(Counter(each.kind for each in self._on_device()))

    @property
    def bytes_sent(self) -> int:
        return sum(each.bytes_sent for each in self._on_device())

    @property
    def overlapped(self) -> float:
        """The share of `bytes_sent` whose transfer has compute between its start and its wait."""
        return _overlapped(self._on_device())

    def _on_device(self) -> list[CountedTransfer]:
        return [each for each in self.transfers if each.device == self.device]

    def __str__(self) -> str:
        lines = [f"lowerings: {self.lowerings}"]
        if self.device != "cpu":
            lines.append(f"host syncs: {self.syncs}")
            lines += [f"  {count} at {source}" for source, count in Counter(self.sync_sources).most_common()]
        lines.append(f"transfers: {_summary(self._on_device())}")
        for kind in sorted(self.collectives):
            lines.append(f"  {kind}: {_summary([each for each in self._on_device() if each.kind == kind])}")
        if others := [each for each in self.transfers if each.device != self.device]:
            lines.append(f"from host to host: {_summary(others)}")
        return "\n".join(lines)


def _overlapped(transfers: Iterable[CountedTransfer]) -> float:
    sizes = [(each.bytes_sent, each.overlapped) for each in transfers]
    return sum(size for size, hidden in sizes if hidden) / max(1, sum(size for size, _ in sizes))


def _summary(transfers: list[CountedTransfer]) -> str:
    sent = sum(each.bytes_sent for each in transfers)
    share = f", {_overlapped(transfers):.0%} overlapped" if sent else ""
    return f"{len(transfers)}, {sent:,} bytes sent{share}"


def count_step(pipe: Pipeline, batch: Any) -> StepCounts:
    """Runs `pipe.train_step(batch)`, so every rank calls it, and returns what this rank did in it.

    It uses torch's profiler, which must not be running already.
    """
    if not isinstance(pipe, Pipeline):
        raise StagecutError(f"count_step takes a stagecut.Pipeline, not a {type(pipe).__name__}.")
    with (
        mock.patch.object(Compilation, "variant", autospec=True, side_effect=Compilation.variant) as lower,
        watch_transfers() as transfers,
        watch_syncs(pipe.device) as sources,
    ):
        pipe.train_step(batch)
    return StepCounts(pipe.device.type, lower.call_count, tuple(sources), tuple(transfers))
