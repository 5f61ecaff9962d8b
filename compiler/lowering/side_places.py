"""Where a call that may branch leaves tensors for its caller, and what the graph takes for granted there.

A graph has one value for each tensor. If a place had the call's result in lowering, the caller gets that.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from stagecut.compiler.lowering.script import Line, Script
from stagecut.compiler.structure import tensors_in


@dataclass(frozen=True)
class SidePlaces:
    #: The attributes in and below the module, with how many of their last tensors the call has put there.
    attributes: tuple[tuple[str, str, int], ...]
    #: For each tensor that it left, the earlier place that had the same one, and the keys of each dict.
    twins: tuple[tuple[Any, Any], ...] = ()
    keys: tuple[Any, ...] = ()

    @classmethod
    def of(
        cls, line: Line, script: Script, given: list[torch.Tensor], arguments: Any, result: Any
    ) -> "SidePlaces | None":
        """As the call ends. `given` has the tensors that its arguments began with."""
        changes = [change for each in script.calls_in([line]) for change in each.call.changes]
        named = {name for each in list(line.outward())[1:] for name in each.call.names}
        attributes = tuple(
            (path, name, count)
            for change in changes
            if (count := len(tensors_in(change.holder.gained(change.old, change.new, change.key))))
            for path, module in line.call.callee.named_modules()
            for name in change.names & named & vars(module).keys()
            if change.holder.value is vars(module) or change.holder.value is vars(module)[name]
        )
        places = cls(attributes)
        found, first, twins = (
            places._tensors(line.call.callee, given, arguments, result),
            dict[int, Any](),
            [],
        )
        for place, tensor in found.items():
            if first.setdefault(id(tensor), place) != place and place[0] == "left":
                twins.append((first[id(tensor)], place))
        keys = places._keys(line.call.callee)
        return replace(places, twins=tuple(twins), keys=keys) if twins or keys else None

    def are_the_same(self, module: nn.Module, given: list[torch.Tensor], arguments: Any, result: Any) -> bool:
        found = self._tensors(module, given, arguments, result)
        return self._keys(module) == self.keys and all(
            found.get(one) is found.get(other) for one, other in self.twins
        )

    def _tensors(
        self, module: nn.Module, given: list[torch.Tensor], arguments: Any, result: Any
    ) -> dict[Any, torch.Tensor]:
        added = tensors_in(arguments)
        for tensor in given:
            if (place := next((at for at, each in enumerate(added) if each is tensor), None)) is not None:
                del added[place]
        left = [
            each
            for path, name, count in self.attributes
            for each in tensors_in(_at(module, path, name))[-count:]
        ]
        groups = {
            "result": tensors_in(result),
            "given": given,
            "state": [*module.buffers(), *module.parameters()],
            "left": added + left,
        }
        return {
            (group, place): each for group, tensors in groups.items() for place, each in enumerate(tensors)
        }

    def _keys(self, module: nn.Module) -> tuple[Any, ...]:
        """Tensors are read by position, so a dict that is made anew must have them in the same order."""
        values = ((_at(module, path, name), count) for path, name, count in self.attributes)
        return tuple(
            list(each)
            for each, count in values
            if isinstance(each, dict) and len(tensors_in(each)) == count > 1
        )


def _at(module: nn.Module, path: str, name: str) -> Any:
    return vars(module.get_submodule(path)).get(name)
