"""`--preview`: the first step's rows as the model reads them."""

import itertools
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from stagecut.cli.data.rows import IGNORED, Example
from stagecut.cli.data.tokens import Encoder
from stagecut.cli.models import commit_of
from stagecut.cli.train.loop import TrainResult
from stagecut.cli.train.model import load_trainee
from stagecut.cli.train.options import TrainOptions
from stagecut.cli.train.progress import Reporter
from stagecut.cli.train.work import load_work

_MOST_ROWS = 8


def preview(options: TrainOptions, is_first_rank: bool) -> TrainResult:
    """Reads no weights, and writes nothing but the cache of tokens."""
    if options.stream and not options.steps:
        options = replace(options, steps=1)
    trainee = load_trainee(options, commit_of(str(options.model), options.revision))
    work = load_work(options, trainee.collator, show_progress=is_first_rank and sys.stderr.isatty())
    rows = work.training.rows(range(min(options.batch_size, work.rows, _MOST_ROWS)))
    encoder = trainee.collator.encoder
    stops = ", ".join(encoder.tokenizer.convert_ids_to_tokens(work.stops)) or "no token"
    lines = [*work.notes, *(f"data: {each}" for each in work.remarks.lines())]
    lines.append(f"The tokens in [[double brackets]] are learnt. What is learnt ends with {stops}.")
    for number, row in enumerate(rows, 1):
        batch = work.collator.batch([row])
        lines += ["", f"--- row {number}: {batch.tokens:,} tokens, {batch.targets:,} learnt"]
        lines.append("\n--- next record in this row\n".join(_shown(row, encoder)))
    Reporter(is_first_rank).say("\n".join(lines))
    return TrainResult(Path(options.output), 0, work.steps)


def _shown(row: Example, encoder: Encoder) -> Iterator[str]:
    def text(ids: list[int]) -> str:
        return encoder.tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    if encoder.seq2seq:
        yield f"{text(row.input_ids)}\n[[{text([each for each in row.labels if each != IGNORED])}]]"
        return
    for start, stop in itertools.pairwise([0, *itertools.accumulate(row.lengths or [len(row.input_ids)])]):
        ids, pieces, shown, count = row.input_ids[start:stop], [], 0, 0
        learnt = [False, *(label != IGNORED for label in row.labels[start + 1 : stop])]
        for is_learnt, run in itertools.groupby(learnt):
            # Decoded alone, a run could lose its leading space, or begin or end inside a character.
            count += len(list(run))
            so_far = text(ids[:count]) if count == len(ids) else text(ids[:count]).rstrip("\ufffd")
            pieces.append(f"[[{so_far[shown:]}]]" if is_learnt else so_far[shown:])
            shown = len(so_far)
        yield "".join(pieces)
