"""The names of state in `Effects`: the path of a buffer or attribute, or `<kind key>` for what has none."""

from typing import Literal

Kind = Literal["tensor", "generator", "variable", "kept"]


def unnamed(kind: Kind, key: object) -> str:
    return f"<{kind} {key}>"


def kind_of(name: str) -> str | None:
    """None for a path. A kept value's name follows the path of the module that keeps it."""
    kind, _, key = name.rpartition(".")[2].partition(" ")
    return kind[1:] if key and kind.startswith("<") else None


def outside_name(tensor: object) -> str:
    """That of a lasting tensor which is no attribute of a module."""
    return unnamed("tensor", id(tensor))


def in_words(name: str) -> str:
    return f"one {kind}" if (kind := kind_of(name)) else name
