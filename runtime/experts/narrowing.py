"""Makes a module's numbers and tables, like its weights, cover one rank's experts and one choice a row."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn

from stagecut.compiler.model.moe import COUNTS_CHOICES, COUNTS_EXPERTS
from stagecut.compiler.model.moe_settings import Stamp
from stagecut.compiler.model.placement import ExpertLayer
from stagecut.compiler.private.modules import buffers_of

_MOST_TRIED = 32


class Entry(NamedTuple):
    """An attribute or a buffer of the experts' module, or of a part of it."""

    path: str
    name: str
    #: It holds the number of experts, the number of a token's choices, or a value for each expert.
    kind: Literal["count", "top_k", "table"]


Narrowing = frozenset[Entry]


def narrowings(module: nn.Module, layer: ExpertLayer, top_k: int) -> Iterator[Narrowing]:
    """The likeliest first. An entry may have such a value by chance, or be computed with as it is."""
    likely = dict(_entries(module, layer, top_k))
    first = frozenset(entry for entry, is_likely in likely.items() if is_likely)
    changes = (each for size in range(len(likely) + 1) for each in itertools.combinations(likely, size))
    return (first.symmetric_difference(each) for each in itertools.islice(changes, _MOST_TRIED))


def _entries(module: nn.Module, layer: ExpertLayer, top_k: int) -> Iterator[tuple[Entry, bool]]:
    count = layer.count
    is_also_a_width = any(count in weight.shape[1:] for weight in module.parameters())
    for path, part in [("", module)] if layer.members else module.named_modules():
        numbers = {name: value for name, value in vars(part).items() if type(value) is int}
        choices = [name for name in numbers if COUNTS_CHOICES.search(name)]
        for name, value in numbers.items():
            if value == top_k > 1 and (name in choices or value != count):
                yield Entry(path, name, "top_k"), name in choices and not path
        if layer.members:
            return
        equal = [name for name, value in numbers.items() if value == count and name not in choices]
        named = [name for name in equal if COUNTS_EXPERTS.search(name)]
        for name in equal:
            yield Entry(path, name, "count"), name in named or not (named or is_also_a_width or path)
        for name, table in dict[str, Any](vars(part) | buffers_of(part)).items():
            has_items = isinstance(table, list | tuple) or (isinstance(table, Tensor) and table.ndim)
            if has_items and len(table) == count:
                yield Entry(path, name, "table"), name in buffers_of(part) and not (path or is_also_a_width)


@contextmanager
def narrowed(module: nn.Module, narrowing: Narrowing, held: range) -> Iterator[list[str]]:
    """Afterwards the list has the names of the entries that the module changed, which is lost."""
    changes, lost = [], list[str]()
    for entry in narrowing:
        part = module.get_submodule(entry.path)
        table: dict[str, Any] = buffers_of(part) if entry.name in buffers_of(part) else vars(part)
        old = table[entry.name]
        new = {"count": len(held), "top_k": 1}.get(entry.kind) or old[held.start : held.stop]
        changes.append((table, entry.name, old, new, _mark(new)))
    try:
        for table, name, _, new, _ in changes:
            table[name] = new
        yield lost
        lost += sorted(name for table, name, _, _, mark in changes if _mark(table[name]) != mark)
    finally:
        for table, name, old, _, _ in changes:
            table[name] = old


def _mark(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_mark, value))
    return Stamp(value) if isinstance(value, Tensor) else value
