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
from stagecut.cli.data.remarks import Remarks
from stagecut.cli.data.rows import Example, digest
from stagecut.cli.data.sources import Source, described
from stagecut.cli.data.tokens import Encoder

_LISTS = ("input_ids", "labels", "lengths")
_ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class Corpus:
    table: Any
    #: The table's rows that belong to this corpus.
    rows: np.ndarray
    #: Of the tokens alone, so the same data in another file or format has the same one.
    checksum: str
    #: What was read, and what did not reach the tokens.
    notes: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Example]:
        for first in range(0, len(self), _ROWS_AT_ONCE):
            yield from self.take(range(len(self))[first : first + _ROWS_AT_ONCE])

    def take(self, positions: Sequence[int]) -> list[Example]:
        chosen = self.table[self.rows[list(positions)].tolist()]
        return [Example(*row) for row in zip(*(chosen[name] for name in _LISTS), strict=True)]

    def longest(self) -> Example:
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


def load_corpus(sources: Sequence[Source], encoder: Encoder) -> Corpus:
    """The first rank to ask tokenises the data. The others, and later runs, find it in the cache."""
    table = _tokenised(sources, encoder)
    lengths, sums = (table.data.column(name).to_numpy() for name in ("length", "checksum"))
    rows = np.flatnonzero(lengths)
    if not len(rows):
        raise encoder.nothing_to_learn(", ".join(each.name for each in sources))
    notes = (f"{described(sources)}: {len(rows):,} rows, {lengths.sum():,} tokens", *table[-1]["remarks"])
    return Corpus(table, rows, hashlib.sha256(sums[rows].tobytes()).hexdigest()[:16], notes)


def _tokenised(sources: Sequence[Source], encoder: Encoder) -> Any:
    """A last row, without tokens, has the remarks."""
    import datasets

    def generate() -> Iterator[dict[str, Any]]:
        def stored(row: Example, remarks: list[str]) -> dict[str, Any]:
            numbers = {"length": encoder.length(row), "checksum": int.from_bytes(digest(row))}
            return {name: getattr(row, name) for name in _LISTS} | numbers | {"remarks": remarks}

        remarks = Remarks()
        yield from (stored(row, []) for row in encoder.rows(itertools.chain.from_iterable(sources), remarks))
        yield stored(Example([], []), remarks.lines())

    features = dict.fromkeys(_LISTS, datasets.List(datasets.Value("int32")))
    features |= dict.fromkeys(["length", "checksum"], datasets.Value("int64"))
    features["remarks"] = datasets.List(datasets.Value("string"))
    try:
        return datasets.Dataset.from_generator(
            generate, datasets.Features(features), fingerprint=_cache_key(sources, encoder)
        )
    except datasets.exceptions.DatasetGenerationError as error:
        if isinstance(error.__cause__, StagecutError):
            raise error.__cause__ from None
        raise
    except OSError as error:
        raise StagecutError(
            f"The tokens cannot be cached: {error}. Make room, set HF_DATASETS_CACHE to another folder, or "
            "use --stream."
        ) from error


def _cache_key(sources: Sequence[Source], encoder: Encoder) -> str:
    tokenizer = encoder.tokenizer
    backend = getattr(tokenizer, "backend_tokenizer", None)
    parts = [
        [(source.name, source.reading, source.fingerprint()) for source in sources],
        replace(encoder, tokenizer=type(tokenizer).__name__),
        backend.to_str() if backend else tokenizer.get_vocab(),
        [getattr(tokenizer, name, None) for name in ("chat_template", "special_tokens_map", "tgt_lang")],
        "strftime_now" in str(tokenizer.chat_template) and encoder.today,
        # Another release may read the same file differently.
        [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))],
    ]
    return hashlib.sha256(json.dumps(parts, default=repr, sort_keys=True).encode()).hexdigest()[:32]
