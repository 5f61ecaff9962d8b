"""Tokenised rows, kept in the `datasets` cache and mapped into memory."""

import hashlib
import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from stagecut import StagecutError
from stagecut.cli.data.reading import Reading
from stagecut.cli.data.sources import Source
from stagecut.cli.data.tokens import Encoder


@dataclass(frozen=True)
class Corpus:
    table: Any
    #: The table's rows that belong to this corpus.
    rows: np.ndarray
    #: Of the tokens alone, so the same data in another file or format has the same one.
    checksum: str
    #: What was read, and what was lost to the length limit.
    notes: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, positions: Sequence[int]) -> list[tuple[list[int], list[int]]]:
        """The tokens and labels of some rows."""
        chosen = self.table[self.rows[list(positions)].tolist()]
        return list(zip(chosen["input_ids"], chosen["labels"], strict=True))

    def longest(self) -> tuple[list[int], list[int]]:
        return self.take([int(self.table.data.column("length").to_numpy()[self.rows].argmax())])[0]

    def hold_out(self, fraction: float, seed: int) -> tuple["Corpus", "Corpus"]:
        count = max(1, round(fraction * len(self)))
        if count >= len(self):
            raise StagecutError(
                f"--eval-fraction {fraction} holds out {count} of {len(self)} row(s), leaving none to train "
                "on. Lower it, or add data."
            )
        shuffled = np.random.default_rng(seed).permutation(self.rows)
        kept, held = np.sort(shuffled[count:]), np.sort(shuffled[:count])
        return replace(self, rows=kept), replace(self, rows=held, notes=())


def load_corpus(names: Sequence[str], reading: Reading, encoder: Encoder) -> Corpus:
    """The first rank to ask tokenises the data. The others, and later runs, find it in the cache."""
    sources = [Source(name, reading) for name in names]
    for source in sources:
        next(iter(source))
    table = _tokenised(sources, reading, encoder)
    lengths, shortened, emptied, sums = (
        table.data.column(name).to_numpy() for name in ("length", "shortened", "emptied", "checksum")
    )
    rows = np.flatnonzero(lengths)
    limit = f"--max-length {encoder.max_length}"
    if not len(rows):
        raise StagecutError(f"No record of {', '.join(names)} has a token to learn within {limit}. Raise it.")
    columns = dict.fromkeys(" + ".join(each.columns.names) for each in sources if each.columns)
    label = names[0] + (f" and {len(names) - 1} more" if names[1:] else "")
    notes = [f"{label} ({', '.join(columns)}): {len(rows):,} rows, {lengths.sum():,} tokens"]
    if shortened.any():
        notes.append(f"{shortened.sum():,} record(s) lose their end to {limit}")
    if emptied.any():
        notes.append(f"{emptied.sum():,} record(s) are left out, with nothing to learn within {limit}")
    return Corpus(table, rows, hashlib.sha256(sums[rows].tobytes()).hexdigest()[:16], tuple(notes))


def _tokenised(sources: list[Source], reading: Reading, encoder: Encoder) -> Any:
    import datasets

    def generate() -> Iterator[dict[str, Any]]:
        for row in encoder.rows(itertools.chain.from_iterable(sources)):
            digest = hashlib.blake2b(np.array(row.input_ids + row.labels, "<i4").tobytes(), digest_size=7)
            yield {
                "input_ids": row.input_ids,
                "labels": row.labels,
                "length": len(row.input_ids) + encoder.seq2seq * len(row.labels),
                "shortened": row.shortened,
                "emptied": row.emptied,
                "checksum": int.from_bytes(digest.digest()),
            }

    tokens, number = datasets.List(datasets.Value("int32")), datasets.Value("int64")
    features = dict.fromkeys(["input_ids", "labels"], tokens)
    features |= dict.fromkeys(["length", "shortened", "emptied", "checksum"], number)
    try:
        return datasets.Dataset.from_generator(
            generate, datasets.Features(features), fingerprint=_cache_key(sources, reading, encoder)
        )
    except datasets.exceptions.DatasetGenerationError as error:
        if isinstance(error.__cause__, StagecutError):
            raise error.__cause__ from None
        raise
    except OSError as error:
        raise StagecutError(
            f"The tokens cannot be cached: {error}. Make room, or set HF_DATASETS_CACHE to another folder."
        ) from error


def _cache_key(sources: list[Source], reading: Reading, encoder: Encoder) -> str:
    tokenizer = encoder.tokenizer
    backend = getattr(tokenizer, "backend_tokenizer", None)
    parts = [
        [source.fingerprint() for source in sources],
        reading,
        replace(encoder, tokenizer=type(tokenizer).__name__),
        backend.to_str() if backend else tokenizer.get_vocab(),
        [getattr(tokenizer, name, None) for name in ("chat_template", "special_tokens_map", "tgt_lang")],
        # Another release may read the same file differently.
        [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))],
    ]
    return hashlib.sha256(json.dumps(parts, default=repr, sort_keys=True).encode()).hexdigest()[:32]
