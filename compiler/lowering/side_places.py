"""Where a call that may branch leaves tensors for its caller, and what the graph takes for granted there.

A graph has one value for each tensor. If a place had the call's result in lowering, the caller gets that.
"""

import enum
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import nn

from stagecut.compiler.lowering.argument_edits import VALUES, Path, places_in
from stagecut.compiler.lowering.arguments import same_value
from stagecut.compiler.lowering.script import Line, Script
from stagecut.compiler.private.modules import buffers_of
from stagecut.compiler.python_state.ledger import Change
from stagecut.compiler.python_state.names import ASSIGNS
from stagecut.compiler.structure import tensors_in

#: A module's path and the name of one of its attributes.
Attribute = tuple[str, str]
_KNOWN = ("result", "given", "state")
_TAKE_ALL = ("values", "items", "keys", "len", "vars")


class _Tensor(enum.Enum):
    NEW = enum.auto()
    OLD = enum.auto()


class _Outline(NamedTuple):
    """What an attribute had after the call in lowering, or else the items that were added to its list."""

    parts: dict[Path, Any]
    added: int
    #: Those in the code that may read it, and whether the graph reads its tensors.
    names: frozenset[str] = frozenset()
    is_used: bool = False

    def parts_of(self, value: Any) -> dict[Path, Any]:
        return places_in(value[-self.added :] if self.added and isinstance(value, list) else value)

    def fits(self, parts: dict[Path, Any], before: dict[Path, Any]) -> bool:
        """Tensors are read by position, and the Python values beside them are those that lowering saw."""
        if self.is_used and len(parts) == 1 and not isinstance(parts[()], torch.Tensor):
            return True  # It has no tensors now, for which there is a better message.
        expected, found = (
            {at: each for at, each in one.items() if self._is_read(at, each)} for one in (self.parts, parts)
        )
        return list(expected) == list(found) and all(
            _is_like(each, found[path], before.get(path)) for path, each in expected.items()
        )

    def _is_read(self, path: Path, value: Any) -> bool:
        """Not a value under a key that the code never names, such as a statistic for a log."""
        if isinstance(value, torch.Tensor | _Tensor):
            return self.is_used
        keys = (key for key in path if isinstance(key, str))
        return self.names.issuperset(keys) or not self.names.isdisjoint(_TAKE_ALL)


@dataclass(frozen=True)
class SidePlaces:
    #: The attributes in and below the module, with how many of their last tensors the call has put there.
    attributes: dict[Attribute, int]
    #: For each tensor that it left, an earlier place that had the same one.
    twins: tuple[tuple[Any, Any], ...] = ()
    outlines: dict[Attribute, _Outline] = field(default_factory=dict)

    @classmethod
    def of(
        cls, line: Line, script: Script, given: list[torch.Tensor], arguments: Any, result: Any
    ) -> "SidePlaces | None":
        """As the call ends. `given` has the tensors that its arguments began with."""
        changes = [change for each in script.calls_in([line]) for change in each.call.changes]
        found = {
            (path, name): change
            for change in changes
            if change.holds(torch.is_tensor)
            for path, module in line.call.callee.named_modules()
            for name in sorted(change.names & vars(module).keys())
            if change.holder.value is vars(module) or change.holder.value is vars(module)[name]
        }
        attributes = {place: len(tensors_in(_gained(change))) for place, change in found.items()}
        # Assigning a buffer to an attribute makes that a buffer too, which is no change to the journal.
        for path, module in line.call.callee.named_modules():
            buffers = buffers_of(module)
            for name in (each for each in buffers if ASSIGNS + each in line.call.all_names):
                if any(
                    other != name and each is buffers[name] is not None for other, each in buffers.items()
                ):
                    attributes[path, name] = 1
        places, twins = cls(attributes), []
        earlier: dict[int, list[Any]] = defaultdict(list)
        for place, tensor in places._tensors(line.call.callee, given, arguments, result).items():
            if place[0] not in _KNOWN:
                twins += [(each, place) for each in earlier[id(tensor)]]
                if {"result", "given"} <= {group for group, _ in earlier[id(tensor)]}:
                    script.lessons.handing_back.add(line.target)
            earlier[id(tensor)].append(place)
        outlines = {place: _outline(_at(line.call.callee, *place), change) for place, change in found.items()}
        return replace(places, twins=tuple(twins), outlines=outlines) if twins or outlines else None

    def read_by(self, names: set[str], used: set[str]) -> "SidePlaces | None":
        """Those that matter to code with these `names`. The graph reads the attributes in `used`."""
        twins = tuple(pair for pair in self.twins if pair[1][0] == "added" or pair[1][0][1] in names)
        outlines = {
            place: each._replace(names=frozenset(names), is_used=place[1] in used)
            for place, each in self.outlines.items()
            if place[1] in names and list(each.parts) != [()]
        }
        return replace(self, twins=twins, outlines=outlines) if twins or outlines else None

    def contents(self, module: nn.Module) -> dict[Attribute, dict[Path, Any]]:
        return {place: each.parts_of(_at(module, *place)) for place, each in self.outlines.items()}

    def have_the_same_contents(self, module: nn.Module, before: dict[Attribute, dict[Path, Any]]) -> bool:
        return all(self.outlines[at].fits(each, before[at]) for at, each in self.contents(module).items())

    def are_the_same(self, module: nn.Module, given: list[torch.Tensor], arguments: Any, result: Any) -> bool:
        found = self._tensors(module, given, arguments, result)
        return all(found.get(one) is found.get(other) for one, other in self.twins)

    def _tensors(
        self, module: nn.Module, given: list[torch.Tensor], arguments: Any, result: Any
    ) -> dict[Any, torch.Tensor]:
        added = tensors_in(arguments)
        for tensor in given:
            if (place := next((at for at, each in enumerate(added) if each is tensor), None)) is not None:
                del added[place]
        groups: dict[Any, list[torch.Tensor]] = {
            "result": tensors_in(result),
            "given": given,
            "state": [*module.buffers(), *module.parameters()],
            "added": added,
            **{place: tensors_in(_at(module, *place))[-count:] for place, count in self.attributes.items()},
        }
        return {
            (group, place): each for group, tensors in groups.items() for place, each in enumerate(tensors)
        }


def viewed(args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Arguments that the caller does not have, so that a place with one stands for the call's result."""

    def view(value: Any) -> Any:
        return value.view_as(value) if isinstance(value, torch.Tensor) else value

    return tuple(map(view, args)), {name: view(each) for name, each in kwargs.items()}


def _gained(change: Change) -> list[Any]:
    return change.holder.gained(change.old, change.new, change.key)


def _outline(value: Any, change: Change) -> _Outline:
    outline = _Outline({}, len(_gained(change)) if change.is_log else 0)
    new = set(map(id, tensors_in(_gained(change))))
    for path, each in outline.parts_of(value).items():
        is_tensor = isinstance(each, torch.Tensor)
        outline.parts[path] = (_Tensor.NEW if id(each) in new else _Tensor.OLD) if is_tensor else each
    return outline


def _is_like(expected: Any, found: Any, before: Any) -> bool:
    if isinstance(expected, _Tensor):
        return isinstance(found, torch.Tensor) and (expected is _Tensor.NEW or found is before)
    return same_value(expected, found) if isinstance(expected, VALUES) else type(expected) is type(found)


def _at(module: nn.Module, path: str, name: str) -> Any:
    owner = module.get_submodule(path)
    return vars(owner).get(name, buffers_of(owner).get(name))
