"""Turns the bytes of data, TOML and config files into text."""

import codecs
import io
import re
import string
from pathlib import Path
from typing import BinaryIO

from stagecut import StagecutError

_MAX_BYTES = 64 * 2**20
_MARK = "\ufeff"
_WIDE = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")
#: What `open_text` gives for bytes that are not text.
UNDECODED = re.compile("[\ud800-\udfff]")


def _encoding_of(start: bytes, declared: str | None) -> str:
    """General detectors take some cp1252 files for UTF-16, and some UTF-16 for the other byte order."""

    def plainness(codec: str) -> float:
        plain = [each in string.printable for each in start.decode(codec, "replace")] or [False]
        return max(sum(plain) / len(plain), all(plain[:2]))

    # UTF-32's little-endian mark begins with UTF-16's, so the widest come first.
    marked = [codec for codec in (*_WIDE, "utf-8") if start.startswith(_MARK.encode(codec))]
    wide = max(_WIDE, key=plainness)
    return marked[0] if marked else declared or (wide if plainness(wide) > 1 / 4 else "utf-8")


def open_text(binary: BinaryIO, declared: str | None = None) -> io.TextIOWrapper:
    """UTF-8, UTF-16 or UTF-32, or else the `declared` encoding, which only a byte-order mark overrules."""
    codec = codecs.lookup(_encoding_of(binary.read(4096), declared)).name
    binary.seek(0)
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
    return "".join(lines).removeprefix(_MARK)
