"""Reads the records of a file, a saved data set or one on the hub."""

import hashlib
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from stagecut import StagecutError
from stagecut.adapter.private import fingerprint_of
from stagecut.cli.data.json_files import json_rows
from stagecut.cli.data.lines import COMPRESSIONS, MAX_RECORD_CHARACTERS, place, read_lines, too_long
from stagecut.cli.data.reading import Reading
from stagecut.cli.data.records import Columns, Record, find_columns, no_columns, to_record
from stagecut.cli.data.tables import Row, table_rows

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


class Source:
    """One name given to --data. `columns` is known once a record has been read."""

    def __init__(self, name: str, reading: Reading) -> None:
        self.name, self._reading = name, reading
        self.columns: Columns | None = None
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
        elif self._format in _READERS or not _HUB_NAME.fullmatch(name):
            raise StagecutError(f"The data file {path} does not exist. Check the path.")
        else:
            self._dataset = _hub_dataset(name, reading)

    def fingerprint(self) -> str:
        if self._dataset is not None:
            return fingerprint_of(self._dataset)
        with self._path.open("rb") as file:
            return self._format + hashlib.file_digest(file, "sha256").hexdigest()

    def __iter__(self) -> Iterator[Record]:
        if self._dataset is not None:
            rows = _numbered(self.name, self._dataset)
        else:
            rows = _READERS[self._format](self._path, self._reading)
        empty = True
        for where, row in rows:
            self.columns = self.columns or find_columns((name for name, _ in row), self._reading)
            if self.columns is None:
                raise no_columns(where, (name for name, _ in row), self._reading)
            if record := to_record(row, self.columns, where):
                empty = False
                yield record
        if empty:
            raise StagecutError(f"{self.name} holds no records. Give data with at least one.")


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
            batches = file.iter_batches(batch_size=256)
            yield from _numbered(str(path), (row for batch in batches for row in batch.to_pylist()))
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise StagecutError(f"{path} cannot be read as Parquet: {error} Export it again.") from error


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
        return saved.with_format(None)
    if reading.split not in saved:
        raise StagecutError(f"{path} has no split {reading.split!r}. Use one of: {', '.join(saved)}.")
    return saved[reading.split].with_format(None)


def _hub_dataset(name: str, reading: Reading) -> Any:
    import datasets

    try:
        return datasets.load_dataset(name, reading.subset, split=reading.split)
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
