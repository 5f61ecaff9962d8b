"""Reads and tokenises data as training needs it, in memory that does not grow with the data.

A *shard* is a file, or a part of a hub data set. Each epoch goes through the shards in a new order, and
shuffles a *window* of records at a time. A window is tokenised a *block* at a time.
"""

import itertools
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from stagecut.cli.data.records import Record
from stagecut.cli.data.remarks import Remarks
from stagecut.cli.data.rows import Example, checksum_of
from stagecut.cli.data.sources import Source
from stagecut.cli.data.tokens import Encoder

WINDOW_RECORDS, _WINDOW_CHARACTERS = 10_000, 2**26
#: A block has the text of about 64 full rows, so that packing leaves little room.
_BLOCK_CHARACTERS_PER_TOKEN, _MOST_BLOCK_CHARACTERS = 256, 2**23


class _Place(NamedTuple):
    epoch: int = 0
    #: Where the window begins: a place in the epoch's order of shards, and a record of that shard.
    shard: int = 0
    record: int = 0
    #: The block's first record in the shuffled window, the rows that were taken from it, and their checksum.
    block: int = 0
    taken: int = 0
    checksum: str = ""


class _Read(NamedTuple):
    shard: int
    number: int
    record: Record
    characters: int


class Stream:
    def __init__(self, sources: Sequence[Source], encoder: Encoder, seed: int, remarks: Remarks) -> None:
        self._shards = [(source, number) for source in sources for number in range(source.shards)]
        self._encoder, self._seed, self._remarks = encoder, seed, remarks
        self._name = sources[0].name
        self.restore(_Place()._asdict())

    def rows(self, positions: range) -> list[Example]:
        return list(itertools.islice(self._rows, len(positions)))

    def state(self) -> dict[str, Any]:
        return self._place._asdict()

    def restore(self, state: dict[str, Any]) -> None:
        self._place = _Place(**state)
        self._rows = self._endless(self._place)

    def _endless(self, start: _Place) -> Iterator[Example]:
        while True:
            reads = self._reads(start)
            is_empty = not start.checksum
            while window := _up_to(itertools.islice(reads, WINDOW_RECORDS), _WINDOW_CHARACTERS):
                for row in self._window(
                    window, start._replace(shard=window[0].shard, record=window[0].number)
                ):
                    is_empty = False
                    yield row
                window.clear()
                start = _Place(start.epoch)
            if is_empty:
                raise self._encoder.nothing_to_learn(self._name)
            start = _Place(start.epoch + 1)

    def _reads(self, start: _Place) -> Iterator[_Read]:
        order = np.random.default_rng([self._seed, start.epoch]).permutation(len(self._shards))
        for shard in range(start.shard, len(order)):
            source, part = self._shards[order[shard]]
            skipped = start.record if shard == start.shard else 0
            for number, record in itertools.islice(enumerate(source.records(part)), skipped, None):
                yield _Read(shard, number, record, len(repr(record)))

    def _window(self, window: list[_Read], place: _Place) -> Iterator[Example]:
        seed = [self._seed, place.epoch, place.shard, place.record]
        order = np.random.default_rng(seed).permutation(len(window))
        rest = (window[at] for at in order[place.block :])
        size = min(_BLOCK_CHARACTERS_PER_TOKEN * self._encoder.max_length, _MOST_BLOCK_CHARACTERS)
        while block := _up_to(rest, size):
            rows = list(self._encoder.rows((each.record for each in block), self._remarks))
            checksum = checksum_of(rows)
            if place.checksum not in ("", checksum):
                warnings.warn(
                    f"The data has changed from {window[0].record.where} on, so the rows are not those of an "
                    f"unbroken run. Up to {WINDOW_RECORDS:,} records may be repeated or left out.",
                    stacklevel=2,
                )
            shuffled = np.random.default_rng([*seed, place.block]).permutation(len(rows))
            for taken, at in enumerate(shuffled[place.taken :], place.taken + 1):
                self._place = place._replace(taken=taken, checksum=checksum)
                yield rows[at]
            place = place._replace(block=place.block + len(block), taken=0, checksum="")


def _up_to(reads: Iterable[_Read], characters: int) -> list[_Read]:
    taken = []
    for read in reads:
        taken.append(read)
        if (characters := characters - read.characters) <= 0:
            break
    return taken
