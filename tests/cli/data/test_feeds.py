"""Streams and mixtures: the rows depend on the data and the seed alone, and any place can be found again."""

import collections
import json
import tracemalloc
from unittest import mock

import datasets
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stagecut import StagecutError
from stagecut.cli.data import stream
from stagecut.cli.data.feeds import Mixture
from stagecut.cli.data.reading import Reading
from stagecut.cli.data.remarks import Remarks
from stagecut.cli.data.sources import open_sources
from stagecut.cli.data.stream import Stream
from stagecut.cli.data.tokens import Encoder
from tests.cli.data.test_tokens import cache  # noqa: F401
from tests.support.language import letter_tokenizer

TOKENIZER = letter_tokenizer()
WORDS = ["".join(chr(97 + int(digit)) for digit in str(number)) for number in range(90, 130)]


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    for number in range(3):
        lines = (json.dumps({"text": word}) + "\n" for word in WORDS[number::3])
        (folder / f"train-{number}.jsonl").write_text("".join(lines))
    return folder


@pytest.fixture(autouse=True, scope="module")
def small_windows():
    with mock.patch.multiple(stream, WINDOW_RECORDS=9, _BLOCK_CHARACTERS_PER_TOKEN=8):
        yield


def streamed(name, seed=0, pack=False):
    sources = open_sources([str(name)], Reading(stream=True))
    return Stream(sources, Encoder(TOKENIZER, 8, 64, pack=pack), seed, Remarks())


def words(feed, count):
    return [TOKENIZER.decode(row.input_ids[:-1]) for row in feed.rows(range(count))]


def test_each_epoch_has_every_record_once_in_a_new_order(shards):
    feed = streamed(shards / "*.jsonl")
    first, second = words(feed, 40), words(feed, 40)
    assert sorted(first) == sorted(second) == sorted(WORDS)
    assert first != second
    assert words(streamed(shards / "*.jsonl", seed=1), 40) != first


@given(st.lists(st.integers(0, 45), min_size=1, max_size=3), st.integers(0, 9), st.booleans())
def test_a_stream_resumes_exactly(shards, counts, seed, pack):
    expected, rows, state = streamed(shards / "*.jsonl", seed, pack).rows(range(sum(counts) + 5)), [], None
    for count in [*counts, 5]:
        feed = streamed(shards / "*.jsonl", seed, pack)
        if state:
            feed.restore(json.loads(state))
        rows += feed.rows(range(count))
        state = json.dumps(feed.state())
    assert rows == expected


def test_a_hub_data_set_is_streamed_and_resumed_from_its_shard(shards, monkeypatch):
    load, shard, opened = datasets.load_dataset, datasets.IterableDataset.shard, []
    monkeypatch.setattr(
        datasets, "load_dataset", lambda name, *rest, **more: load(str(shards), *rest, **more)
    )
    monkeypatch.setattr(
        datasets.IterableDataset, "shard", lambda *args: opened.append(args[2]) or shard(*args)
    )
    feed, resumed = streamed("team/words"), streamed("team/words")
    first = words(feed, 38)
    resumed.restore(feed.state())
    opened.clear()
    last = words(resumed, 2)
    assert len(opened) == 1
    assert last == words(feed, 2)
    assert sorted(first + last) == sorted(WORDS)


def test_a_stream_says_that_its_data_has_changed(tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(WORDS))
    feed = streamed(tmp_path / "a.txt")
    words(feed, 20)
    (tmp_path / "a.txt").write_text("\n".join(WORDS[1:]))
    feed.restore(feed.state())
    with pytest.warns(UserWarning, match=r"has changed from .*a.txt, line 19 on"):
        words(feed, 1)


def test_a_stream_with_nothing_to_learn_ends(tmp_path):
    (tmp_path / "a.csv").write_text("prompt,completion\naaaaaaaaa,b\n")
    with pytest.raises(StagecutError, match="has a token to learn"):
        words(streamed(tmp_path / "a.csv"), 1)


def test_memory_stays_flat_at_ten_times_the_data(tmp_path):
    def peak(records):
        (tmp_path / "a.jsonl").write_text((json.dumps({"input_ids": [3] * 8}) + "\n") * records)
        feed = streamed(tmp_path / "a.jsonl")
        tracemalloc.start()
        try:
            for _ in range(records // 10):
                feed.rows(range(10))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    with mock.patch.object(stream, "WINDOW_RECORDS", 100):
        assert peak(2000) < 1.5 * peak(200)


class Counting:
    def __init__(self, name):
        self.name = name

    def rows(self, positions):
        return [(self.name, position) for position in positions]


@given(st.lists(st.floats(0.01, 100), min_size=1, max_size=4), st.integers(0, 60))
def test_a_mixture_keeps_its_shares_and_finds_any_place_again(weights, start):
    mixture = Mixture([Counting(index) for index in range(len(weights))], weights)
    rows = mixture.rows(range(start + 9))
    assert mixture.rows(range(start, start + 9)) == rows[start:]
    counts = collections.Counter(name for name, _ in rows)
    for name, weight in enumerate(weights):
        assert [position for each, position in rows if each == name] == list(range(counts[name]))
        assert abs(counts[name] - len(rows) * weight / sum(weights)) <= len(weights) / 2
