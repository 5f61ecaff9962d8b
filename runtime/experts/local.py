"""Runs the model's own expert code on the experts that this rank holds."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.overrides import ForwardOverride, own_forward
from stagecut.compiler.placement import ExpertLayer
from stagecut.runtime.experts.call import ExpertCall

_COUNTS_EXPERTS = re.compile(r"experts$|(^|_)(n|num)_expert$|experts?_(count|num)$", re.IGNORECASE)
_COUNTS_CHOICES = re.compile(r"top_?k|^_?k$|per_tok|(active|selected)_experts$", re.IGNORECASE)


class LocalExperts:
    def __init__(self, model: nn.Module, layer: ExpertLayer, expert_rank: int) -> None:
        self._layer = layer
        self._module = module = model.get_submodule(layer.path)
        self.held = layer.held_by(expert_rank)
        self.argument_names = list(inspect.signature(own_forward(module) or module.forward).parameters)
        numbers = {name: value for name, value in vars(module).items() if type(value) is int}
        self._top_k_names = [name for name in numbers if _COUNTS_CHOICES.search(name)]
        self._count_names: list[str] = []
        self._buffer_names: list[str] = []
        if layer.kind == "fused":
            self._holders = [module]
            self._find_per_expert_state(numbers)
            return
        members = [model.get_submodule(path) for path in layer.members]
        self._holders = [members[index] for index in self.held]
        for index, member in enumerate(members):
            if index not in self.held:
                ForwardOverride(member, partial(_absent_member, layer.members[index], self._holders[0]))

    def _find_per_expert_state(self, numbers: Mapping[str, int]) -> None:
        count, module = self._layer.count, self._module
        is_also_a_width = any(count in weight.shape[1:] for weight in module.parameters())
        equal = [name for name, value in numbers.items() if value == count and name not in self._top_k_names]
        named = [name for name in equal if _COUNTS_EXPERTS.search(name)]
        self._count_names = named if named or is_also_a_width else equal
        self._buffer_names = [
            name for name, buffer in module.named_buffers(recurse=False) if buffer.shape[:1] == (count,)
        ]
        if self._buffer_names and is_also_a_width:
            raise StagecutError(
                f"The buffer {self._layer.path}.{self._buffer_names[0]} has {count} rows, which is both the "
                "number of experts and a width of their weights, so it is unclear whether to divide it. "
                "Change either size, or use an expert degree of 1."
            )

    @property
    def trained(self) -> bool:
        return any(weight.requires_grad for holder in self._holders for weight in holder.parameters())

    def run(
        self, forward: Callable[..., Any], call: ExpertCall, tokens: Tensor, choices: Tensor, weights: Tensor
    ) -> Tensor:
        """Each row's weighted output from the one expert that it chose."""
        module, held = self._module, self.held
        numbers = {name: 1 for name in self._top_k_names if getattr(module, name) == call.top_k}
        if self._layer.kind == "routed":
            with _replaced(vars(module), numbers):
                return call.repeat(forward, tokens, choices, weights, self._layer.count)
        numbers |= dict.fromkeys(self._count_names, len(held))
        buffers = {name: module.get_buffer(name)[held.start : held.stop] for name in self._buffer_names}
        with _replaced(vars(module), numbers), _replaced(module._buffers, buffers):
            if len(tokens):
                return call.repeat(forward, tokens, choices - held.start, weights, len(held))
            # Grouped kernels refuse zero rows, and the weights are due a gradient of zeros.
            filler = tokens.new_ones(1, tokens.shape[1])
            output = call.repeat(forward, filler, choices.new_zeros(1), weights.new_zeros(1), len(held))
            return output.narrow(-2, 0, 0)


@contextmanager
def _replaced(entries: dict[str, Any], changes: Mapping[str, Any]) -> Iterator[None]:
    before = {name: entries[name] for name in changes}
    entries.update(changes)
    try:
        yield
    finally:
        entries.update(before)


def _absent_member(path: str, stand_in: nn.Module, _: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Another rank's expert. Loops may call it with no rows, and a local one gives that result's shape."""
    given = next((value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)), None)
    if given is None or given.numel():
        raise StagecutError(
            f"The expert {path!r} is on another rank, but was called on tokens that did not choose it. "
            "Give each expert only its own tokens, or use an expert degree of 1."
        )
    with torch.no_grad():
        return stand_in.forward(*args, **kwargs)
