"""Turns the bytes of data, TOML and config files into text."""

import codecs
import io
import json
import re
from pathlib import Path
from typing import BinaryIO

from stagecut import StagecutError

_MAX_BYTES = 64 * 2**20
#: What `open_text` gives for bytes that are not text.
UNDECODED = re.compile("[\ud800-\udfff]")


def open_text(binary: BinaryIO, declared: str | None = None) -> io.TextIOWrapper:
    """UTF-8, UTF-16 or UTF-32, or else the `declared` encoding, which only a byte-order mark overrules."""
    # It goes by the first bytes. Detectors that go by statistics take some cp1252 files for UTF-16.
    found = json.detect_encoding(binary.read(4))
    binary.seek(0)
    codec = (
        codecs.lookup(declared).name if declared and found not in ("utf-8-sig", "utf-16", "utf-32") else found
    )
    # Bad bytes get through the decoder, which reads ahead, so that their own line can be named.
    errors = "surrogatepass" if codec.startswith(("utf-16", "utf-32")) else "surrogateescape"
    return io.TextIOWrapper(binary, codec, errors)


def read_text(path: str | Path) -> str:
    """A small text file whole, with plain newlines."""
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise StagecutError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if len(data) > _MAX_BYTES:
        raise StagecutError(f"{path} is over the limit of {_MAX_BYTES >> 20} MiB. Check the path.")
    lines: list[str] = []
    try:
        for line in open_text(io.BytesIO(data)):
            if UNDECODED.search(line):
                raise UnicodeError(line)
            lines.append(line)
    except UnicodeError as error:
        raise StagecutError(
            f"{path}, line {len(lines) + 1}, is not UTF-8 or UTF-16 text. Save it as UTF-8."
        ) from error
    return "".join(lines)
