"""Runs the model's own expert code on the experts that this rank holds."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.model.moe import COUNTS_CHOICES, COUNTS_EXPERTS, whole_numbers
from stagecut.compiler.model.overrides import own_forward
from stagecut.compiler.model.placement import ExpertLayer
from stagecut.compiler.private.modules import buffers_of
from stagecut.runtime.experts.call import ExpertCall

#: Of a few bf16 operations, as a share of the result's norm.
_ROUNDING = 0.02


class LocalExperts:
    def __init__(self, model: nn.Module, layer: ExpertLayer, expert_rank: int) -> None:
        self._layer = layer
        self._module = module = model.get_submodule(layer.path)
        self.held = layer.held_by(expert_rank)
        self.argument_names = list(inspect.signature(own_forward(module) or module.forward).parameters)
        self._top_k_names = [name for name in whole_numbers(module) if COUNTS_CHOICES.search(name)]
        self._count_names: dict[nn.Module, list[str]] = {}
        self._buffer_names: list[str] = []
        self._is_a_sum = False
        if not layer.members:
            self._holders = [module]
            self._find_per_expert_state()
            return
        members = [model.get_submodule(path) for path in layer.members]
        self._holders = [members[index] for index in self.held]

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

    def _find_per_expert_state(self) -> None:
        count, module = self._layer.count, self._module
        is_also_a_width = any(count in weight.shape[1:] for weight in module.parameters())
        for each in module.modules():
            numbers = whole_numbers(each).items()
            equal = [name for name, value in numbers if value == count and not COUNTS_CHOICES.search(name)]
            named = [name for name in equal if COUNTS_EXPERTS.search(name)]
            self._count_names[each] = named if named or is_also_a_width or each is not module else equal
        self._buffer_names = [
            name for name, buffer in module.named_buffers(recurse=False) if buffer.shape[:1] == (count,)
        ]
        if self._buffer_names and is_also_a_width:
            raise StagecutError(
                f"The buffer {self._layer.path}.{self._buffer_names[0]} has {count} rows, which is both the "
                "number of experts and a width of their weights, so it is unclear whether to divide it. "
                "Change either size, or use an expert degree of 1."
            )

    def position_of(self, keyword: str) -> int:
        return (
            self.argument_names.index(keyword) if keyword in self.argument_names else len(self.argument_names)
        )

    @property
    def trained(self) -> bool:
        return any(weight.requires_grad for holder in self._holders for weight in holder.parameters())

    @contextmanager
    def narrowed(self) -> Iterator[None]:
        """Meanwhile the module's numbers and buffers, like its weights, cover only these experts."""
        module, held = self._module, self.held
        buffers = {name: module.get_buffer(name)[held.start : held.stop] for name in self._buffer_names}
        with ExitStack() as changes:
            changes.enter_context(_replaced(buffers_of(module), buffers))
            for each, names in self._count_names.items():
                if names:
                    changes.enter_context(_replaced(vars(each), dict.fromkeys(names, len(held))))
            yield

    def run(
        self, forward: Callable[..., Any], call: ExpertCall, tokens: Tensor, choices: Tensor, weights: Tensor
    ) -> Tensor:
        """Each row's weighted output from the one expert that it chose."""
        if call.top_k > 1 and not self._is_a_sum:
            self._is_a_sum = self._check_sum(forward, call)
        if len(tokens) or self._layer.members:
            return self._call(forward, call, tokens, choices, weights)
        # Grouped kernels refuse zero rows, and the weights are due a gradient of zeros.
        filler, choice = tokens.new_ones(1, tokens.shape[1]), choices.new_full((1,), self.held.start)
        return self._call(forward, call, filler, choice, weights.new_zeros(1)).narrow(-2, 0, 0)

    def _call(
        self, forward: Callable[..., Any], call: ExpertCall, tokens: Tensor, choices: Tensor, weights: Tensor
    ) -> Tensor:
        module, held, top_k = self._module, self.held, choices.shape[1] if choices.dim() == 2 else 1
        numbers = {name: top_k for name in self._top_k_names if getattr(module, name) == call.top_k}
        with _replaced(vars(module), numbers):
            if self._layer.members:
                return call.repeat(forward, tokens, choices, weights, self._layer.count)
            with self.narrowed():
                return call.repeat(forward, tokens, choices - held.start, weights, len(held))

    def _check_sum(self, forward: Callable[..., Any], call: ExpertCall) -> bool:
        """Refuses a module whose result for a token is not the sum of its results for each choice.

        False if the weights are still zero, so that one cannot tell.
        """
        token = torch.linspace(-1, 2, call.tokens.shape[1], device=call.tokens.device).to(call.tokens.dtype)
        first, last = self.held[0], self.held[-1]

        def tried(choices: list[Any], weights: list[Any]) -> Tensor:
            tokens = token.repeat(len(choices), 1)
            rows = (tokens, call.choices.new_tensor(choices), call.weights.new_tensor(weights))
            return self._call(forward, call, *rows).flatten(0, -2).float().cpu()

        def differ(one: Tensor, other: Tensor) -> bool:
            return bool((one - other).norm() > _ROUNDING * other.norm())

        with torch.no_grad(), _without_effects(self._module):
            quarter, half, other = tried([first, first, last], [0.25, 0.5, 0.5])
            # Nearly all scale with the routing weight. The others may weight an expert's input instead.
            if differ(2 * quarter, half) and differ(
                tried([[first, last]], [[0.25, 0.5]])[0], quarter + other
            ):
                raise StagecutError(
                    f"The experts at {self._layer.path!r} do more than add up the results of a token's "
                    "experts, so those cannot run on different ranks. Move what they do to the sum, such as "
                    "a norm, a residual or a shared expert, to their caller, or use an expert degree of 1."
                )
        return bool(half.any())


@contextmanager
def _without_effects(module: nn.Module) -> Iterator[None]:
    """Meanwhile it has no dropout, and its numbers and buffers are put back afterwards."""
    with ExitStack() as changes:
        for each in module.modules():
            quiet = {"training": False, **whole_numbers(each)}
            copies = {name: buffer.clone() for name, buffer in each.named_buffers(recurse=False)}
            changes.enter_context(_replaced(vars(each), quiet))
            changes.enter_context(_replaced(buffers_of(each), copies))
        yield


@contextmanager
def _replaced(entries: dict[str, Any], changes: Mapping[str, Any]) -> Iterator[None]:
    before = {name: entries[name] for name in changes}
    entries.update(changes)
    try:
        yield
    finally:
        entries.update(before)
