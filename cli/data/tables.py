"""Reads CSV and its relatives, as spreadsheets and people write them."""

import csv
import itertools
from collections.abc import Iterator
from pathlib import Path

from stagecut import StagecutError
from stagecut.cli.data.columns import find_columns, no_columns, plain_name
from stagecut.cli.data.lines import MAX_RECORD_CHARACTERS, place, read_lines, too_long
from stagecut.cli.data.reading import Reading

_DELIMITERS = ",;\t|"
# A table of one column has no delimiter to find, and its commas are text.
_NO_DELIMITER = "\x1f"
_MOST_TITLE_LINES = 20

Row = tuple[str, list[tuple[object, object]]]


def table_rows(path: Path, reading: Reading) -> Iterator[Row]:
    """The header is the first line with the wanted columns; it also tells the delimiter."""
    lines = read_lines(path, reading.encoding)
    found = _find_header(path, lines, reading)
    if found is None:
        return
    header_line, line, delimiter = found
    header = _cells(line, delimiter)
    names = list(map(plain_name, header))
    # Spaces belong to the text, unless the header shows that they only lay the table out.
    spaced = f"{delimiter} " in line
    padded = any(name != name.strip() for name in header)
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    while True:
        where = place(path, header_line + reader.line_num + 1)
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_long(where) from error
            raise StagecutError(
                f"{where}: a quoted cell does not end where it should ({error}). Put the whole cell in "
                'quotes, and write each quote inside it twice: "a ""quoted"" word".'
            ) from error
        if cells is None:
            return
        if not "".join(cells).strip() or (len(names) > 1 and list(map(plain_name, cells)) == names):
            continue
        if "".join(cells[len(header) :]).strip():
            raise StagecutError(
                f"{where}: the row has {len(cells)} cells, but the header has {len(header)}. "
                f"Put quotes around cells that contain {delimiter!r}."
            )
        if len(cells) < len(_without_blank_end(header)):
            raise StagecutError(
                f"{where}: the row has {len(cells)} cell(s), but the header has {len(header)}. "
                "Complete or remove the row, and put quotes around cells that span lines."
            )
        yield where, list(zip(header, map(str.strip, cells) if padded else cells, strict=False))


def _find_header(path: Path, lines: Iterator[str], reading: Reading) -> tuple[int, str, str] | None:
    filled = ((number, line) for number, line in enumerate(lines, 1) if line.strip(f" \n{_DELIMITERS}"))
    seen: list[tuple[int, list[str]]] = []
    for number, line in itertools.islice(filled, _MOST_TITLE_LINES + 1):
        splits = {each: _cells(line, each) for each in (_NO_DELIMITER, *_DELIMITERS)}
        for delimiter, cells in splits.items():
            if find_columns(cells, reading):
                if seen and len(seen[-1][1]) == len(cells) > 1 and all(map(str.strip, seen[-1][1])):
                    break  # A full row comes before it, so this is data that happens to hold a column's name.
                return number, line, delimiter
        seen.append((number, max(splits.values(), key=len)))
    if not seen:
        return None
    number, cells = max(seen[:3], key=lambda each: len(each[1]))
    raise no_columns(place(path, number), cells, reading)


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line.rstrip("\n")], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        return []


def _without_blank_end(cells: list[str]) -> list[str]:
    return list(itertools.dropwhile(lambda cell: not cell.strip(), reversed(cells)))[::-1]
