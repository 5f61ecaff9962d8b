"""Reads the records of a file, a saved data set or one on the hub."""

import glob
import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from stagecut import StagecutError
from stagecut.adapter.private import fingerprint_of
from stagecut.adapter.weights_hub import HUB_NAME
from stagecut.cli.data.arrow import arrow_rows
from stagecut.cli.data.columns import OPTIONAL, Columns, find_columns, no_columns, plain_name
from stagecut.cli.data.json_files import json_rows
from stagecut.cli.data.lines import COMPRESSIONS, MAX_RECORD_CHARACTERS, place, read_lines, too_long
from stagecut.cli.data.reading import Reading
from stagecut.cli.data.records import Chat, Record, is_blank, to_record
from stagecut.cli.data.tables import Row, table_rows

_ROWS_AT_ONCE = 256


class Source:
    """A file or a data set. `columns` is known once a record has been read."""

    def __init__(self, name: str, reading: Reading) -> None:
        self.name, self.reading = name, reading
        self.columns: Columns | None = None
        #: The first record's other columns.
        self.unread: list[str] = []
        self._path = path = Path(name).expanduser()
        self._dataset: Any = None
        compressed = path.suffix.lower() in COMPRESSIONS
        self._format = Path(path.stem if compressed else path.name).suffix.lower()
        if path.is_dir():
            self._dataset = _saved_dataset(path, reading)
        elif path.is_file():
            if self._format not in _READERS:
                raise StagecutError(
                    f"The name of {path} does not tell its format. End it in one of {', '.join(_READERS)}, "
                    "and export a spreadsheet as CSV."
                )
        elif path.exists():
            raise StagecutError(f"{path} is a pipe or device, which cannot be read twice. Save it to a file.")
        elif self._format in _READERS or not HUB_NAME.fullmatch(name):
            raise StagecutError(f"The data file {path} does not exist. Check the path.")
        else:
            self._dataset = _hub_dataset(name, reading)
        #: The parts that can be read by themselves. Only a streamed data set has several.
        self.shards: int = getattr(self._dataset, "num_shards", 1)

    @property
    def is_file(self) -> bool:
        return self._dataset is None

    @cached_property
    def first(self) -> Record:
        return next(iter(self))

    def fingerprint(self) -> str:
        if self._dataset is not None:
            return fingerprint_of(self._dataset)
        with self._path.open("rb") as file:
            return self._format + hashlib.file_digest(file, "sha256").hexdigest()

    def __iter__(self) -> Iterator[Record]:
        empty = True
        for record in itertools.chain.from_iterable(map(self.records, range(self.shards))):
            empty = False
            yield record
        if empty:
            raise StagecutError(f"{self.name} holds no records. Give data with at least one.")

    def records(self, shard: int) -> Iterator[Record]:
        if self.is_file:
            rows = _READERS[self._format](self._path, self.reading)
        elif self.shards == 1:
            rows = _dataset_rows(self.name, self._dataset)
        else:
            rows = _dataset_rows(f"{self.name}, shard {shard + 1}", self._dataset.shard(self.shards, shard))
        for where, row in rows:
            self.columns = self.columns or self._columns_of([name for name, _ in row], where)
            if record := to_record(row, self.columns, where):
                yield record
            elif other := find_columns((name for name, value in row if not is_blank(value)), self.reading):
                # A table gives each row the columns of all the others, so none is ever missing.
                raise StagecutError(
                    f"{where}: {self.columns.names[-1]!r} is empty, and the record is in "
                    f"{' and '.join(map(repr, other.names))}. Put each kind of record into a file of its own."
                )

    def _columns_of(self, names: list[object], where: str) -> Columns:
        columns = find_columns(names, self.reading)
        if columns is None:
            raise no_columns(where, names, self.reading)
        read = {"", *columns.names, *OPTIONAL[columns.kind]}
        self.unread = [name for name in map(plain_name, names) if name not in read]
        return columns


def open_sources(names: Iterable[str], reading: Reading) -> list[Source]:
    """A name may be a pattern of files. Each source's first record is read, and so checked."""
    sources = []
    for name in names:
        path = Path(name).expanduser()
        matches = [] if path.exists() else sorted(glob.glob(str(path), recursive=True))
        sources += [Source(each, reading) for each in matches or [name]]
    for source in sources:
        _ = source.first
    return sources


def described(sources: Sequence[Source]) -> str:
    label = sources[0].name + (f" and {len(sources) - 1} more" if sources[1:] else "")
    columns = ", ".join(dict.fromkeys(" + ".join(each.columns.names) for each in sources if each.columns))
    # A prompt and a completion may be chats, and then have a chat's other columns.
    unread = [
        name[:40]
        for each in sources
        for name in each.unread
        if not (isinstance(each.first, Chat) and name in OPTIONAL["chat"])
    ]
    unread = list(dict.fromkeys(unread))
    others = f"; not read: {', '.join(unread[:12])}{', ...' * (len(unread) > 12)}" if unread else ""
    return f"{label} ({columns}{others})"


def _text_rows(path: Path, reading: Reading) -> Iterator[Row]:
    def unit(numbered: tuple[int, str]) -> object:
        number, line = numbered
        return {"line": number, "paragraph": bool(line.strip()), "file": None}[reading.text_unit]

    for _, group in itertools.groupby(enumerate(read_lines(path, reading.encoding), 1), unit):
        lines: list[str] = []
        size, where = 0, ""
        for number, line in group:
            where = where or place(path, number)
            lines.append(line)
            if (size := size + len(line)) > MAX_RECORD_CHARACTERS + 1:
                raise too_long(where)
        yield where, [("text", "".join(lines).strip("\n"))]


def _parquet_rows(path: Path, reading: Reading) -> Iterator[Row]:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        with ParquetFile(path) as file:
            yield from _numbered(str(path), arrow_rows(file.iter_batches(batch_size=_ROWS_AT_ONCE)))
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise StagecutError(f"{path} cannot be read as Parquet: {error} Export it again.") from error


def _dataset_rows(name: str, dataset: Any) -> Iterator[Row]:
    try:
        yield from _numbered(name, arrow_rows(dataset.with_format("arrow").iter(_ROWS_AT_ONCE)))
    except Exception as error:
        raise StagecutError(
            f"Reading {name} failed: {type(error).__name__}: {str(error).rstrip('.')}. Check the data "
            "and the connection, and run again."
        ) from error


def _numbered(name: str, rows: Iterable[dict[Any, Any]]) -> Iterator[Row]:
    return ((f"{name}, row {number}", list(row.items())) for number, row in enumerate(rows, 1))


def _saved_dataset(path: Path, reading: Reading) -> Any:
    import datasets

    try:
        saved = datasets.load_from_disk(str(path))
    except FileNotFoundError as error:
        raise StagecutError(
            f"{path} is a folder, but not from `save_to_disk`. Name its files, as in {path}/*.jsonl."
        ) from error
    if not isinstance(saved, dict):
        return saved
    if reading.split not in saved:
        raise StagecutError(f"{path} has no split {reading.split!r}. Use one of: {', '.join(saved)}.")
    return saved[reading.split]


def _hub_dataset(name: str, reading: Reading) -> Any:
    import datasets

    try:
        how = {"streaming": True} if reading.stream else {}
        return datasets.load_dataset(name, reading.subset, split=reading.split, **how)
    except Exception as error:
        raise StagecutError(
            f"{name!r} is not a file here, and loading it from the hub failed: {str(error).rstrip('.')}. "
            "Check the name, --subset, --split and your login."
        ) from error


_READERS: dict[str, Callable[[Path, Reading], Iterator[Row]]] = {
    **dict.fromkeys([".txt", ".text", ".md"], _text_rows),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], json_rows),
    **dict.fromkeys([".csv", ".tsv"], table_rows),
    ".parquet": _parquet_rows,
}
