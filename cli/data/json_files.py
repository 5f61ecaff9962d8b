"""Reads JSON Lines, and JSON files that hold a list or a run of objects."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from stagecut import StagecutError
from stagecut.cli.data.lines import MAX_RECORD_CHARACTERS, place, read_lines
from stagecut.cli.data.reading import Reading
from stagecut.cli.data.tables import Row

MAX_DOCUMENT_CHARACTERS = 2**28
_GAP = re.compile(r"[\s,]*")


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields and fields[key] != value:
            raise ValueError(f"the key {key!r} has two values")
        fields[key] = value
    return fields


_DECODER = json.JSONDecoder(strict=False, object_pairs_hook=_unique_keys)


def json_rows(path: Path, reading: Reading) -> Iterator[Row]:
    """The content decides, not the name: one object a line is streamed, and anything else is read whole."""
    limit = MAX_DOCUMENT_CHARACTERS if ".json" in map(str.lower, path.suffixes) else MAX_RECORD_CHARACTERS
    lines = enumerate(read_lines(path, reading.encoding, limit), 1)
    start, first = next(((number, line) for number, line in lines if line.strip()), (1, ""))
    if first.strip().startswith("{") and first.strip().rstrip(",").endswith("}"):
        for number, line in itertools.chain([(start, first)], lines):
            yield from _objects(path, line.rstrip(), number)
    else:
        yield from _objects(path, _whole(path, itertools.chain([first], (line for _, line in lines))), start)


def _whole(path: Path, lines: Iterable[str]) -> str:
    kept, size = [], 0
    for line in lines:
        kept.append(line)
        if (size := size + len(line)) > MAX_DOCUMENT_CHARACTERS:
            raise StagecutError(
                f"{path} does not begin with a whole object on one line, and is over the limit of "
                f"{MAX_DOCUMENT_CHARACTERS:,} characters for other JSON. Write one object a line."
            )
    return "".join(kept).rstrip()


def _objects(path: Path, text: str, first_line: int) -> Iterator[Row]:
    line, counted, position, in_list = first_line, 0, 0, False
    while (position := _skip_gap(text, position)) < len(text):
        line, counted = line + text.count("\n", counted, position), position
        if text[position] == "[]"[in_list]:
            in_list, position = not in_list, position + 1
            continue
        try:
            value, position = _DECODER.raw_decode(text, position)
        except json.JSONDecodeError as error:
            raise StagecutError(
                f"{place(path, first_line + error.lineno - 1)}, column {error.colno}: this is not valid JSON "
                f"({error.msg.removesuffix(' at')}). Correct or remove the record."
            ) from error
        except (ValueError, RecursionError) as error:
            raise StagecutError(f"{place(path, line)}: {error}. Correct or remove the record.") from error
        if not isinstance(value, dict):
            raise StagecutError(
                f"{place(path, line)}: a record is a {type(value).__name__}. "
                f'Make it an object, like {{"text": "..."}}.'
            )
        if value:
            yield place(path, line), list(value.items())
    if in_list:
        raise StagecutError(f"{place(path, line)}: the list has no closing ]. The file may be cut short.")


def _skip_gap(text: str, position: int) -> int:
    gap = _GAP.match(text, position)
    return gap.end() if gap else position
