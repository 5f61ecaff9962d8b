"""The lines of a text file, whatever encoding and line ends it was saved with."""

import bz2
import gzip
import lzma
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from stagecut import StagecutError
from stagecut.cli.text_files import UNDECODED, open_text

MAX_RECORD_CHARACTERS = 2**24
COMPRESSIONS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_IF_BINARY = "Export a spreadsheet as CSV, and end a gzip or Parquet file's name in .gz or .parquet."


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
            text = open_text(binary, encoding)
            codec = text.encoding
            while line := text.readline(limit + 1):
                number += 1
                if len(line) > limit and not line.endswith("\n"):
                    raise too_long(place(path, number), limit)
                if number == 1 and line.startswith("version https://git-lfs"):
                    raise StagecutError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull`.")
                if "\0" in line:
                    raise StagecutError(
                        f"{place(path, number)}: it has a NUL character. Remove that, or give "
                        f"--encoding if it is not {codec}. {_IF_BINARY}"
                    )
                if UNDECODED.search(line):
                    raise _not_text(place(path, number), codec)
                # Files joined with `cat` keep their marks, and DOS tools end a file with Ctrl-Z.
                yield line.lstrip("\ufeff").removesuffix("\x1a")
    except UnicodeError as error:
        raise _not_text(f"{place(path, number + 1)} or later", codec) from error
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise StagecutError(f"{path} cannot be read: {cause}. Check the file, or copy it again.") from error


def _not_text(where: str, codec: str | None) -> StagecutError:
    return StagecutError(
        f"{where}: this is not {codec} text. Save the file as UTF-8, or name its encoding, "
        f"as in --encoding cp1252 for Western Windows. {_IF_BINARY}"
    )
