"""Runs the model's own expert code on the experts that this rank holds."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.model.moe_calls import ExpertCall
from stagecut.compiler.model.moe_copies import Shapes
from stagecut.compiler.model.moe_settings import Verdict, Verdicts
from stagecut.compiler.model.moe_trials import Calls
from stagecut.compiler.model.placement import ExpertLayer
from stagecut.runtime.experts.emulation import Serve, right_narrowing
from stagecut.runtime.experts.narrowing import Narrowing, narrowed

_FEWEST_ROWS = 8


class LocalExperts:
    def __init__(self, model: nn.Module, layer: ExpertLayer, expert_rank: int, verdicts: Verdicts) -> None:
        self._layer, self.held = layer, layer.held_by(expert_rank)
        self.module = module = model.get_submodule(layer.path)
        members = [model.get_submodule(path) for path in layer.members]
        self._holders = [members[index] for index in self.held] if members else [module]
        stacked = {id(model.get_parameter(name)) for name in layer.parameters if not members}
        self._stacked = {name for name, weight in module.named_parameters() if id(weight) in stacked}
        self._verdict, self._narrowing = Verdict(module, verdicts), Narrowing()
        #: The most tokens that a rank has had, rounded up, and whether the router has ever dropped one.
        self._rows, self._drops = _FEWEST_ROWS, 0

    def absent_member(self, path: str, _: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Another rank's expert. Loops may call it with no rows, and a local one gives the result's shape."""
        given = next((value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)), None)
        if given is None or given.numel():
            raise StagecutError(
                f"The expert {path!r} is on another rank, but was called on tokens that did not choose it. "
                "Give each expert only its own tokens, or use an expert degree of 1."
            )
        with torch.no_grad():
            return self._holders[0].forward(*args, **kwargs)

    @property
    def trained(self) -> bool:
        return any(weight.requires_grad for holder in self._holders for weight in holder.parameters())

    def check(self, seen: Calls, serve: Serve, like: Tensor, others: Any = ()) -> None:
        """Refuses experts that an exchange would change. `seen` has each rank's rows, so all ranks agree."""
        layer, module = self._layer, self.module
        self._rows = max(self._rows, 1 << (max(seen.rows) - 1).bit_length())
        self._drops = max(self._drops, seen.drops)
        calls = seen._replace(rows=(self._rows, self._rows * (layer.degree - 1)), drops=self._drops)

        def judge() -> Narrowing:
            whole = {name: tuple(weight.shape) for name, weight in module.named_parameters()}
            whole |= {name: (whole[name][0] * layer.degree, *whole[name][1:]) for name in self._stacked}
            shapes = Shapes(whole, self._stacked, layer.count)
            return right_narrowing(module, layer, shapes, calls, serve, like, others)

        self._narrowing = self._verdict.get(calls, judge, others)

    @contextmanager
    def narrowed(self) -> Iterator[None]:
        with narrowed(self.module, self._narrowing, self.held) as lost:
            yield
        if lost:
            raise StagecutError(
                f"The experts at {self._layer.path!r} have begun to change {lost[0]}, of which a rank has "
                "only its own experts' part. Change it in their caller, or use an expert degree of 1."
            )

    def run(
        self, forward: Callable[..., Any], call: ExpertCall, tokens: Tensor, choices: Tensor, weights: Tensor
    ) -> Tensor:
        """Each row's weighted output from the one expert that it chose."""
        with self.narrowed():
            if self._layer.members:
                return call.repeat(forward, tokens, choices, weights, self._layer.count)
            if len(tokens):
                return call.repeat(forward, tokens, choices - self.held.start, weights, len(self.held))
            # Grouped kernels refuse zero rows, and the weights are due a gradient of zeros.
            filler = tokens.new_ones(1, tokens.shape[1]), choices.new_zeros(1), weights.new_zeros(1)
            return call.repeat(forward, *filler, len(self.held)).narrow(-2, 0, 0)
