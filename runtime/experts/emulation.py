"""Compares a layer's untouched experts with an exchange between copies of them, all in this process."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.model.moe_copies import Shapes
from stagecut.compiler.model.moe_trials import RESULT, Batch, Calls, Outcome, Trial, Way, tried
from stagecut.compiler.model.placement import ExpertLayer
from stagecut.runtime.experts.narrowing import Narrowing, narrowed, narrowings

_MIX = (
    "mix the tokens that they are given, as a capacity limit or a statistic over tokens does, and a rank "
    "gives them those of all replicas. Move that to their caller"
)
_NO_SUM = (
    "do more than add up the results of a token's experts, so those cannot run on different ranks. Move what "
    "they do to the sum or by the order of the choices, such as a norm, a residual, a threshold or a shared "
    "expert, to their caller"
)
_NUMBERED = (
    "compute with an expert's number, the number of experts or other experts' weights, and a rank has only "
    "its own, numbered from 0. Keep what differs between experts in a list or buffer of their module, with "
    "one entry for each, and give a factor an attribute of its own"
)


class Serve(Protocol):
    def __call__(self, forward: Callable[..., Any], batch: Batch, first: int, count: int, /) -> Tensor:
        """A row for each token, from a module with `count` experts that begin with `first`."""


def right_narrowing(
    module: nn.Module,
    layer: ExpertLayer,
    shapes: Shapes,
    calls: Calls,
    serve: Serve,
    like: Tensor,
    given: Any,
) -> Narrowing:
    """The one with which the exchange gives what the untouched experts do. Refuses if there is none."""
    options = list(narrowings(module, layer, calls.top_k))
    found = tried(
        module, shapes, like, given, lambda trial: _Emulation(trial, layer, calls, serve).judge(options)
    )
    if isinstance(found, str):
        raise StagecutError(f"The experts at {layer.path!r} {found}, or use an expert degree of 1.")
    if found is None:
        warnings.warn(
            f"The experts at {layer.path!r} do not run as a small copy, so nothing has checked that they can "
            "be partitioned. Compare a step with the untouched model, or take their widths from their "
            "weights or attributes.",
            stacklevel=1,
        )
    return options[0] if found is None else found


class _Emulation:
    def __init__(self, trial: Trial, layer: ExpertLayer, calls: Calls, serve: Serve) -> None:
        self._trial, self._layer, self._calls, self._serve = trial, layer, calls, serve

    def judge(self, options: Sequence[Narrowing]) -> Narrowing | str:
        trial, degree = self._trial, self._layer.degree
        trial.warm_up(lambda: trial.outcome(self._untouched, trial.batches(self._calls, 1), 1))
        if not (difference := self._difference(partial(self._exchanged, options[0], degree))):
            return options[0]
        if self._difference(self._pooled) == RESULT:
            return _MIX
        for option in options[1:]:
            if not (found := self._difference(partial(self._exchanged, option, degree))):
                return option
            difference = difference if found == RESULT else found
        if difference != RESULT:
            return (
                f"leave {difference} with another value when they get all replicas' tokens for one rank's "
                "experts. Compute it in their caller"
            )
        on_one_rank = (self._difference(partial(self._exchanged, each, 1)) for each in options)
        return _NO_SUM if all(each == RESULT for each in on_one_rank) else _NUMBERED

    def _difference(self, way: Way) -> str | None:
        return self._trial.difference(self._calls, self._untouched, way)

    def _untouched(self, batches: Sequence[Batch]) -> Outcome:
        results, left = [], []
        for rank, batch in enumerate(batches):
            module = self._trial.copies.make()
            run = partial(self._serve, module.forward, batch, 0, self._layer.count)
            result, changes = self._trial.call(module, run)
            results.append(result)
            left.append(self._of_own_members(changes, rank))
        return Outcome([torch.cat(results)], left)

    def _pooled(self, batches: Sequence[Batch]) -> Outcome:
        return Outcome(self._untouched([_joined(batches)]).tensors)

    def _exchanged(self, narrowing: Narrowing, degree: int, batches: Sequence[Batch]) -> Outcome:
        pooled, share = _joined(batches), self._layer.count // degree
        origins, results, left = [], [], list[dict[str, Any]]()
        for rank in range(degree):
            held, module = range(rank * share, (rank + 1) * share), self._trial.copies.make(rank, degree)
            rows, slots = torch.where((pooled.choices >= held.start) & (pooled.choices < held.stop))
            if not len(rows):
                # A real rank would run a row of padding, so what it leaves cannot be compared.
                continue
            batch = Batch(
                pooled.tokens[rows], pooled.choices[rows, slots, None], pooled.weights[rows, slots, None]
            )
            (result, lost), changes = self._trial.call(
                module, partial(self._local, module, narrowing, held, batch)
            )
            changes |= dict.fromkeys(lost)
            origins.append(rows)
            results.append(result)
            left += [self._of_own_members(changes, rank)] * (len(left) == rank)
        each = torch.cat(results)
        total = each.new_zeros(len(pooled.tokens), each.shape[1]).index_add(0, torch.cat(origins), each)
        return Outcome([total], left if degree > 1 else [])

    def _local(
        self, module: nn.Module, narrowing: Narrowing, held: range, batch: Batch
    ) -> tuple[Tensor, list[str]]:
        numbered = range(self._layer.count) if self._layer.members else held
        with narrowed(module, narrowing, held) as lost:
            result = self._serve(module.forward, batch, numbered.start, len(numbered))
        return result, lost

    def _of_own_members(self, changes: dict[str, Any], rank: int) -> dict[str, Any]:
        """Without what lies in other ranks' modules."""
        layer = self._layer
        others = (path for at, path in enumerate(layer.members) if layer.owner_of(at) != rank)
        prefixes = tuple(f"{path.removeprefix(f'{layer.path}.')}." for path in others)
        return {name: each for name, each in changes.items() if not name.split()[-1].startswith(prefixes)}


def _joined(batches: Sequence[Batch]) -> Batch:
    return Batch(*map(torch.cat, zip(*batches, strict=True)))
