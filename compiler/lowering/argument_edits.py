"""What a call has done to the containers in its arguments, so that two runs can be compared."""

import enum
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from stagecut.compiler.lowering.arguments import same_value
from stagecut.compiler.structure import Branch, Slot, flatten

#: The keys, positions and attribute names that lead to a value.
Path = tuple[Any, ...]
VALUES = (int, float, str, enum.Enum, type(None))


def places_in(arguments: Any) -> dict[Path, Any]:
    """Each tensor and Python value, and the class of each container."""
    tensors, layout = flatten(arguments)
    return {path: tensors[each.index] if type(each) is Slot else each for path, each in _walk(layout, ())}


def _walk(layout: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if not isinstance(layout, Branch):
        yield path, layout
        return
    yield path, layout.kind
    keys = range(len(layout.items)) if layout.keys is None else layout.keys
    for key, item in (*zip(keys, layout.items, strict=False), *layout.attributes):
        yield from _walk(item, (*path, key))


@dataclass(frozen=True)
class ArgumentEdits:
    #: The places that the arguments have afterwards, in order.
    paths: tuple[Path, ...]
    #: For those that have what was there before the call, where that was.
    sources: dict[Path, Path]
    #: For those that have a new Python value, that value. The graph reads a new tensor from its place.
    values: dict[Path, Any]

    @classmethod
    def of(cls, before: dict[Path, Any], arguments: Any) -> "ArgumentEdits":
        """`before` is from `places_in`."""
        after = places_in(arguments)
        tensors = {id(each): path for path, each in before.items() if isinstance(each, torch.Tensor)}
        sources = {path: tensors[id(each)] for path, each in after.items() if id(each) in tensors}
        sources |= {
            path: path for path in after.keys() & before.keys() if same_value(before[path], after[path])
        }
        values = {
            path: each for path, each in after.items() if path not in sources and isinstance(each, VALUES)
        }
        return cls(tuple(after), sources, values)


def are_as_expected(edits: ArgumentEdits | None, before: dict[Path, Any], arguments: Any) -> bool:
    """Whether another run of the call has made just those edits, or none."""
    after = places_in(arguments)
    edits = edits or ArgumentEdits(tuple(before), dict(zip(before, before, strict=True)), {})
    return (
        tuple(after) == edits.paths
        and all(same_value(before.get(source), after[path]) for path, source in edits.sources.items())
        and all(same_value(each, after[path]) for path, each in edits.values.items())
    )
