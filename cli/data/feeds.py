"""Which rows a step takes. A feed is an endless run of rows that depends on the data and the seed alone."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, Protocol

import numpy as np

from stagecut.cli.data.corpus import Corpus
from stagecut.cli.data.rows import Example


class Feed(Protocol):
    def rows(self, positions: range) -> list[Example]:
        """Each call goes on where the one before ended, or from the restored state."""

    def state(self) -> Any:
        """What a checkpoint must hold beside the step's number, as JSON values."""

    def restore(self, state: Any) -> None: ...


class Order:
    """An endless run of shuffled epochs. It depends on the seed alone, so a step's number finds its rows."""

    def __init__(self, rows: int, seed: int) -> None:
        self._rows, self._seed = rows, seed
        self._epoch, self._shuffled = -1, np.arange(0)

    def __getitem__(self, position: int) -> int:
        epoch, offset = divmod(position, self._rows)
        if epoch != self._epoch:
            self._epoch = epoch
            self._shuffled = np.random.default_rng([self._seed, epoch]).permutation(self._rows)
        return int(self._shuffled[offset])


class Shuffled:
    def __init__(self, corpus: Corpus, seed: int) -> None:
        self._corpus, self._order = corpus, Order(len(corpus), seed)

    def rows(self, positions: range) -> list[Example]:
        return self._corpus.take([self._order[position] for position in positions])

    def state(self) -> None:
        return None

    def restore(self, state: None) -> None:
        pass


class Mixture:
    """Takes turns among feeds, so that each has its share of any run of rows."""

    def __init__(self, feeds: Sequence[Feed], weights: Sequence[float]) -> None:
        self._feeds = feeds
        self._shares = [Fraction(each) / sum(map(Fraction, weights)) for each in weights]

    def rows(self, positions: range) -> list[Example]:
        # Row k of a feed is due at (k + 1/2) / share. All that are due by this time are before the start.
        time = max(0, positions.start - len(self._feeds))
        counts = [math.ceil(time * share - Fraction(1, 2)) for share in self._shares]
        self._turns(counts, positions.start)
        starts, turns = list(counts), self._turns(counts, positions.stop)
        rows = [iter(feed.rows(range(a, b))) for feed, a, b in zip(self._feeds, starts, counts, strict=True)]
        return [next(rows[turn]) for turn in turns]

    def _turns(self, counts: list[int], total: int) -> list[int]:
        """Advances the feeds' counts until they add up to `total`."""
        turns = []
        for _ in range(sum(counts), total):
            turn = min(range(len(counts)), key=lambda at: (2 * counts[at] + 1) / self._shares[at])
            counts[turn] += 1
            turns.append(turn)
        return turns

    def state(self) -> list[Any]:
        return [feed.state() for feed in self._feeds]

    def restore(self, state: list[Any]) -> None:
        for feed, own in zip(self._feeds, state, strict=True):
            feed.restore(own)
