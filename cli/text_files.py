"""Turns the bytes of data, TOML and config files into text."""

import codecs
import io
import re
from pathlib import Path
from typing import BinaryIO

from stagecut import StagecutError

_MAX_BYTES = 64 * 2**20
#: The names that say that the text begins with a byte-order mark, and those that do not.
_MARKED = ("utf-8-sig", "utf-16", "utf-32")
_UNMARKED = ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")
#: What `open_text` gives for bytes that are not text.
UNDECODED = re.compile("[\ud800-\udfff]")


def open_text(binary: BinaryIO, declared: str | None = None) -> io.TextIOWrapper:
    """UTF-8, UTF-16 or UTF-32, or else the `declared` encoding, which only a byte-order mark overrules."""
    import chardet

    found = chardet.detect(
        binary.read(4096),
        include_encodings=_MARKED + _UNMARKED,
        no_match_encoding="utf-8",
        compat_names=False,
    )["encoding"]
    codec = codecs.lookup(found if found in _MARKED else declared or found or "utf-8").name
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
    return "".join(lines)
