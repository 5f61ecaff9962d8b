"""The errors that stagecut raises on purpose."""

import difflib
from collections.abc import Iterable


class StagecutError(Exception):
    """The base of every refusal. The message names the cause and a fix."""

    def __str__(self) -> str:
        return "\n".join(map(printable, super().__str__().split("\n")))


class LoweringError(StagecutError):
    """The model's forward cannot be recorded."""


class Unsupported(LoweringError):
    """It does what no leaf would make right either."""


class PassError(StagecutError):
    """A pass is out of order, failed, or left a broken IR."""


class BudgetError(PassError):
    """The job needs more memory than it may have."""


class Reason(str):
    """Why a module must stay whole, where a smaller module around the same code would not help."""

    fix: str

    @classmethod
    def of(cls, cause: str, fix: str) -> "Reason":
        reason = cls(cause)
        reason.fix = fix
        return reason


def fix_for(reason: str | None) -> str:
    """How to let a module be cut that stays whole for this reason."""
    return getattr(reason, "fix", "Move that code into the forward of a small module of its own.")


def printable(text: str) -> str:
    """The text with control characters spelled out, so that a name in it cannot steer the terminal."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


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
