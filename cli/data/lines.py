"""The lines of a text file, whatever encoding and line ends it was saved with."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from stagecut import StagecutError

MAX_RECORD_CHARACTERS = 2**24
COMPRESSIONS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (codecs.BOM_UTF8, "utf-8"),
)
_OTHER_FORMATS = {
    b"PK\x03\x04": "a spreadsheet or ZIP archive. Export or unpack it as CSV",
    b"\xd0\xcf\x11\xe0": "a spreadsheet. Export it as CSV",
    b"\x1f\x8b": "compressed with gzip. Add .gz to its name",
    b"PAR1\x15": "a Parquet file. Give it a name that ends in .parquet",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
}
_UNDECODED = re.compile("[\ud800-\udfff]")


def place(path: Path, line: int) -> str:
    return f"{path}, line {line}"


def too_long(where: str, limit: int = MAX_RECORD_CHARACTERS) -> StagecutError:
    return StagecutError(
        f"{where}: this is over the limit of {limit:,} characters. Split it into shorter records."
    )


def read_lines(path: Path, encoding: str | None, limit: int = MAX_RECORD_CHARACTERS) -> Iterator[str]:
    """Yields lines that end in a plain newline. A byte-order mark overrules `encoding`."""
    number, codec = 0, encoding
    try:
        with COMPRESSIONS.get(path.suffix.lower(), open)(path, "rb") as binary:
            codec = _encoding_of(path, binary.read(4096), encoding)
            binary.seek(0)
            # Bad bytes get through the decoder, which reads ahead, so that their own line can be named.
            errors = "surrogatepass" if codec.startswith(("utf-16", "utf-32")) else "surrogateescape"
            text = io.TextIOWrapper(binary, codec, errors)
            while line := text.readline(limit + 1):
                number += 1
                if len(line) > limit and not line.endswith("\n"):
                    raise too_long(place(path, number), limit)
                if "\0" in line:
                    raise StagecutError(
                        f"{place(path, number)}: it has a NUL character. Remove that, or give "
                        f"--encoding if it is not {codec}."
                    )
                if _UNDECODED.search(line):
                    raise _not_text(place(path, number), codec)
                # Files joined with `cat` keep their marks, and DOS tools end a file with Ctrl-Z.
                yield line.lstrip("\ufeff").removesuffix("\x1a")
    except UnicodeError as error:
        raise _not_text(f"{place(path, number + 1)} or later", codec) from error
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise StagecutError(f"{path} cannot be read: {cause}. Check the file, or copy it again.") from error


def _encoding_of(path: Path, start: bytes, declared: str | None) -> str:
    for signature, what in _OTHER_FORMATS.items():
        if start.startswith(signature):
            raise StagecutError(f"{path} is {what}.")
    for mark, name in _MARKS:
        if start.startswith(mark):
            return name
    if declared:
        return codecs.lookup(declared).name
    even, odd = start[0::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) // 8 + 8 * min(even, odd):
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"


def _not_text(where: str, codec: str | None) -> StagecutError:
    return StagecutError(
        f"{where}: this is not {codec} text. Save the file as UTF-8, or name its encoding, "
        "as in --encoding cp1252 for Western Windows."
    )
