"""Tensors that a call which may branch leaves outside its own attributes, as in a global dict.

No graph reads such a place. It takes the tensor from where lowering saw it too, such as the call's result.
"""

import functools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from stagecut.compiler.lowering.argument_edits import Path, places_in
from stagecut.compiler.lowering.script import Line, Script
from stagecut.compiler.python_state.holders import Attributes, cell_value
from stagecut.compiler.python_state.journal import Journal
from stagecut.compiler.python_state.ledger import Change
from stagecut.compiler.structure import tensors_in


class FarPlace(NamedTuple):
    names: frozenset[str]
    read: Callable[[], Any]
    path: Path
    #: Which of the call's outputs it had.
    output: int

    def tensor(self) -> Any:
        return places_in(self.read()).get(self.path)


def far_places(
    line: Line, script: Script, journal: Journal, outputs: Sequence[torch.Tensor]
) -> list[FarPlace]:
    """As the call ends. `outputs` has its results, what leaves by the side, and then its inputs."""
    own = set(line.call.callee.modules())
    changes = (change for each in script.calls_in([line]) for change in each.call.changes)
    far = (each for each in changes if journal.owners.get(id(each.holder.value)) not in own)
    return [place for each in far for place in _places_of(each, script, journal, outputs)]


def _places_of(
    change: Change, script: Script, journal: Journal, outputs: Sequence[torch.Tensor]
) -> Iterator[FarPlace]:
    gained = change.holder.gained(change.old, change.new, change.key)
    positions = {id(each): at for at, each in reversed(list(enumerate(outputs)))}
    if not (new := set(map(id, tensors_in(gained))) & positions.keys()):
        return
    key = change.key if isinstance(change.holder, Attributes) else None
    read = functools.partial(
        _read, _finder(change, script, journal), key, len(gained) if change.is_log else 0
    )
    for path, each in places_in(read()).items():
        if id(each) in new:
            yield FarPlace(frozenset(change.names), read, path, positions[id(each)])


def _finder(change: Change, script: Script, journal: Journal) -> Callable[[], Any]:
    """Through a module if it can: the fake model has other tables, and an attribute may be set anew."""
    holder = change.holder.value
    if (owner := journal.owners.get(id(holder))) is not None:
        return lambda: vars(owner)
    for module in script.modules.values():
        for name, each in vars(module).items():
            if each is holder or getattr(each, "__dict__", None) is holder:
                return functools.partial(_attribute, module, name, each is not holder)
    return lambda: holder


def _attribute(module: Any, name: str, as_table: bool) -> Any:
    value = vars(module).get(name)
    return getattr(value, "__dict__", {}) if as_table else value


def _read(find: Callable[[], Any], key: Any, added: int) -> Any:
    holder = find()
    if isinstance(holder, types.CellType):
        return cell_value(holder)
    return holder.get(key) if key is not None else holder[-added:] if added else holder
