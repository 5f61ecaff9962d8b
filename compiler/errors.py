"""The errors that stagecut raises on purpose."""

import difflib
from collections.abc import Iterable


class StagecutError(Exception):
    """The base of every refusal. The message names the cause and a fix."""


class LoweringError(StagecutError):
    """The model's forward cannot be recorded."""


class PassError(StagecutError):
    """A pass is out of order, failed, or left a broken IR."""


def near_matches(word: str, choices: Iterable[str], limit: int = 5) -> str:
    """A sentence with the choices closest to `word`, for the end of an error message."""
    close = difflib.get_close_matches(word, list(dict.fromkeys(choices)), n=limit, cutoff=0.0)
    return f"Nearest: {', '.join(close)}." if close else ""


def require_choice(option: str, value: object, choices: Iterable[object]) -> None:
    valid = list(choices)
    if value not in valid:
        raise StagecutError(f"{option}={value!r} is not valid. Use one of: {', '.join(map(repr, valid))}.")


def require_count(option: str, value: object, most: int | None = None) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise StagecutError(f"{option}={value!r} is not valid. Use a whole number of at least 1.")
    if most is not None and value > most:
        raise StagecutError(f"{option}={value} is over the limit. Use at most {most}.")
