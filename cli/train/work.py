"""The data of a run, and how many steps it makes."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from stagecut import StagecutError
from stagecut.cli.data.batches import Collator
from stagecut.cli.data.corpus import Corpus, load_corpus
from stagecut.cli.data.feeds import Feed, Mixture, Shuffled
from stagecut.cli.data.remarks import Remarks
from stagecut.cli.data.rows import Example, checksum_of
from stagecut.cli.data.sources import Source, described, open_sources
from stagecut.cli.data.stream import Stream
from stagecut.cli.data.tokens import Encoder
from stagecut.cli.train.options import TrainOptions

#: How many of a stream's first records stand for it, in the plan and when a run is resumed.
_SAMPLE_RECORDS = 256


@dataclass(frozen=True)
class Work:
    training: Feed
    #: Empty without evaluation.
    evaluation: list[Iterable[Example]]
    collator: Collator
    #: How many rows the whole run trains on, counting each epoch's again.
    rows: int
    steps: int
    longest: Example
    checksum: str
    #: The tokens that end what is learnt.
    stops: list[int]
    #: What to tell the user at the start, and what streams find later.
    notes: list[str]
    remarks: Remarks
    #: The tokens of --sample-prompts.
    prompts: list[list[int]]


class _Part(NamedTuple):
    """The data that has one weight."""

    feed: Feed
    #: None for a stream.
    rows: int | None
    longest: Example
    checksum: str
    notes: Sequence[str]
    held_out: Corpus | None = None


def load_work(options: TrainOptions, collator: Collator, show_progress: bool) -> Work:
    encoder, names, remarks = collator.encoder, _names(options.data), Remarks()
    groups = [[name] for name in names] if options.data_weights else [names]
    with nullcontext() if options.stream else _datasets_progress(show_progress):
        sources = [open_sources(group, options.reading()) for group in groups]
        parts = [
            _streamed(each, encoder, options, remarks) if options.stream else _cached(each, encoder, options)
            for each in sources
        ]
        evaluation, evaluation_notes = _evaluation(options, encoder, parts)
    epoch = sum(part.rows or 0 for part in parts)
    rows = (
        options.steps * options.batch_size if options.steps else max(1, round((options.epochs or 1) * epoch))
    )
    steps = math.ceil(rows / options.batch_size)
    if options.warmup and options.warmup > steps:
        raise StagecutError(f"--warmup {options.warmup} is longer than the run's {steps} steps. Lower it.")
    if options.trace_step and options.trace_step > steps:
        raise StagecutError(f"--trace-step {options.trace_step} is past the run's {steps} steps. Lower it.")
    notes = [f"data: {note}" for note in _notes(parts, options.data_weights, rows)]
    notes += [f"evaluation: {note}" for note in evaluation_notes]
    epochs = f": {rows / epoch:.3g} epoch(s)" if epoch and not options.data_weights else ""
    notes.append(f"{steps:,} step(s) of {options.batch_size} row(s){epochs}")
    feeds = [part.feed for part in parts]
    has_chats = any(encoder.is_chat(source.first) for source in itertools.chain(*sources))
    return Work(
        Mixture(feeds, options.data_weights) if options.data_weights else feeds[0],
        evaluation,
        collator,
        rows,
        steps,
        max((part.longest for part in parts), key=encoder.length),
        "+".join(part.checksum for part in parts),
        encoder.end_tokens(has_chats),
        notes,
        remarks,
        [encoder.prompt(text, like=sources[0][0].first) for text in options.sample_prompts],
    )


def _cached(sources: list[Source], encoder: Encoder, options: TrainOptions) -> _Part:
    corpus, held = load_corpus(sources, encoder), None
    if options.eval_fraction:
        corpus, held = corpus.hold_out(options.eval_fraction, options.seed)
    return _Part(
        Shuffled(corpus, options.seed), len(corpus), corpus.longest(), corpus.checksum, corpus.notes, held
    )


def _streamed(sources: list[Source], encoder: Encoder, options: TrainOptions, remarks: Remarks) -> _Part:
    first = itertools.islice(itertools.chain.from_iterable(sources), _SAMPLE_RECORDS)
    sample = list(itertools.islice(encoder.rows(first, Remarks()), _SAMPLE_RECORDS))
    if not sample:
        raise encoder.nothing_to_learn(f"the first {_SAMPLE_RECORDS} of {sources[0].name}")
    stream = Stream(sources, encoder, options.seed, remarks)
    checksum = f"{checksum_of(sample)} in {sum(each.shards for each in sources)} shard(s)"
    return _Part(stream, None, max(sample, key=encoder.length), checksum, [f"{described(sources)}: streamed"])


def _evaluation(
    options: TrainOptions, encoder: Encoder, parts: list[_Part]
) -> tuple[list[Iterable[Example]], Sequence[str]]:
    if not (options.eval_data or options.eval_split):
        held = [part.held_out for part in parts if part.held_out]
        return list(held), [f"{sum(map(len, held)):,} of those rows"] * bool(held)
    names = _names(options.eval_data or options.data)
    sources = open_sources(names, replace(options.reading(), split=options.eval_split or options.split))
    if options.eval_split and (files := [each.name for each in sources if each.is_file]):
        raise StagecutError(f"--eval-split is for data sets, and {files[0]} is a file. Use --eval-data.")
    if not options.stream:
        corpus = load_corpus(sources, encoder)
        return [corpus], corpus.notes
    remarks = Remarks()
    if not (rows := list(encoder.rows(itertools.chain.from_iterable(sources), remarks))):
        raise encoder.nothing_to_learn(", ".join(names))
    return [rows], [f"{described(sources)}: {len(rows):,} rows", *remarks.lines()]


def _notes(parts: list[_Part], weights: Sequence[float], rows: int) -> Iterator[str]:
    for index, part in enumerate(parts):
        read, *remarks = part.notes
        if weights:
            share = weights[index] / sum(weights)
            read += f"; {share:.1%} of the rows" + (
                f", {share * rows / part.rows:.3g} epoch(s)" if part.rows else ""
            )
        yield from (read, *remarks)


def _names(given: Any) -> list[str]:
    return [str(name) for name in given]


@contextmanager
def _datasets_progress(shown: bool) -> Iterator[None]:
    import datasets

    hide = not shown and not datasets.are_progress_bars_disabled()
    if hide:
        datasets.disable_progress_bars()
    try:
        yield
    finally:
        if hide:
            datasets.enable_progress_bars()
