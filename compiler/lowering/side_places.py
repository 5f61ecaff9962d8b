"""Where a call that may branch leaves tensors for its caller, and what the graph takes for granted there.

A graph has one value for each tensor. If a place had the call's result in lowering, the caller gets that.
"""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from stagecut.compiler.lowering.script import Line, Script
from stagecut.compiler.structure import tensors_in

#: A module's path and the name of one of its attributes.
Attribute = tuple[str, str]
_KNOWN = ("result", "given", "state")


@dataclass(frozen=True)
class SidePlaces:
    #: The attributes in and below the module, with how many of their last tensors the call has put there.
    attributes: dict[Attribute, int]
    #: For each tensor that it left, an earlier place that had the same one, and the keys of each dict.
    twins: tuple[tuple[Any, Any], ...] = ()
    keys: dict[Attribute, list[Any]] = field(default_factory=dict)

    @classmethod
    def of(
        cls, line: Line, script: Script, given: list[torch.Tensor], arguments: Any, result: Any
    ) -> "SidePlaces | None":
        """As the call ends. `given` has the tensors that its arguments began with."""
        changes = [change for each in script.calls_in([line]) for change in each.call.changes]
        attributes = {
            (path, name): count
            for change in changes
            if (count := len(tensors_in(change.holder.gained(change.old, change.new, change.key))))
            for path, module in line.call.callee.named_modules()
            for name in sorted(change.names & vars(module).keys())
            if change.holder.value is vars(module) or change.holder.value is vars(module)[name]
        }
        places, twins = cls(attributes), []
        earlier: dict[int, list[Any]] = defaultdict(list)
        for place, tensor in places._tensors(line.call.callee, given, arguments, result).items():
            if place[0] not in _KNOWN:
                twins += [(each, place) for each in earlier[id(tensor)]]
                if {"result", "given"} <= {group for group, _ in earlier[id(tensor)]}:
                    script.lessons.handing_back.add(line.target)
            earlier[id(tensor)].append(place)
        keys = places._keys(line.call.callee)
        return replace(places, twins=tuple(twins), keys=keys) if twins or keys else None

    def read_by(self, names: set[str], used: set[str]) -> "SidePlaces | None":
        """Those that matter to code with these `names`. The graph reads the attributes in `used`."""
        twins = tuple(pair for pair in self.twins if pair[1][0] == "added" or pair[1][0][1] in names)
        keys = {place: each for place, each in self.keys.items() if place[1] in used & names}
        return replace(self, twins=twins, keys=keys) if twins or keys else None

    def are_the_same(self, module: nn.Module, given: list[torch.Tensor], arguments: Any, result: Any) -> bool:
        found, keys = self._tensors(module, given, arguments, result), self._keys(module)
        return all(keys.get(place) == each for place, each in self.keys.items()) and all(
            found.get(one) is found.get(other) for one, other in self.twins
        )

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

    def _keys(self, module: nn.Module) -> dict[Attribute, list[Any]]:
        """Tensors are read by position, so a dict that is made anew must have them in the same order."""
        return {
            place: [key for key, item in each.items() if tensors_in(item)]
            for place, count in self.attributes.items()
            if isinstance(each := _at(module, *place), dict) and len(tensors_in(each)) == count > 1
        }


def viewed(args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Arguments that the caller does not have, so that a place with one stands for the call's result."""

    def view(value: Any) -> Any:
        return value.view_as(value) if isinstance(value, torch.Tensor) else value

    return tuple(map(view, args)), {name: view(each) for name, each in kwargs.items()}


def _at(module: nn.Module, path: str, name: str) -> Any:
    return vars(module.get_submodule(path)).get(name)
