"""Fits examples into rows: one that is too long is divided, and short ones may share a row."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

IGNORED = -100
#: How many rows are being filled at a time. More of them leave less padding.
_OPEN_ROWS = 64


@dataclass
class Example:
    input_ids: list[int]
    labels: list[int]
    #: Of the examples that a packed row holds.
    lengths: list[int] = field(default_factory=list)
    #: Plain text may go on in the next row. A prompt and its answer may not.
    divisible: bool = False


def divided(example: Example, length: int) -> Iterator[Example]:
    if not example.divisible:
        yield example
        return
    # A row's first token is never predicted, so it repeats the last one of the row before.
    for start in range(0, len(example.input_ids) - 1, length - 1):
        ids = example.input_ids[start : start + length]
        yield Example(ids, ids)


def packed(examples: Iterable[Example], length: int) -> Iterator[Example]:
    """Each example goes, whole, into the fullest open row that has room."""

    def size(row: Example) -> int:
        return len(row.input_ids)

    rows: list[Example] = []
    for example in examples:
        room = length - size(example)
        row = max((each for each in rows if size(each) <= room), key=size, default=None)
        if row is None:
            if len(rows) == _OPEN_ROWS:
                yield rows.pop(max(range(len(rows)), key=lambda index: size(rows[index])))
            rows.append(row := Example([], []))
        row.input_ids += example.input_ids
        row.labels += [IGNORED, *example.labels[1:]]  # Nothing before it in the row may predict its start.
        row.lengths.append(size(example))
    yield from rows


def joined(rows: Iterable[Example]) -> Example:
    """Packed rows, as one."""
    whole = Example([], [])
    for row in rows:
        whole.input_ids += row.input_ids
        whole.labels += row.labels
        whole.lengths += row.lengths
    return whole


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    differing = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


def digest(row: Example) -> bytes:
    numbers = np.array(row.input_ids + row.labels + row.lengths, "<i4")
    return hashlib.blake2b(numbers.tobytes(), digest_size=7).digest()


def checksum_of(rows: Iterable[Example]) -> str:
    return hashlib.sha256(b"".join(map(digest, rows))).hexdigest()[:16]
