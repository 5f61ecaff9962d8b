"""Keeps the gradients of a forecast from the caller, and takes those of a wrong one out of `.grad` again."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.private.dispatch import no_subclass_torch_function
from stagecut.compiler.private.tensors import version_of
from stagecut.runtime.sharding.shard import local_part
from stagecut.trainer.tensor_holders import Checksum


class AddedGradients:
    """A weight goes by its place in `weights`, which are this rank's."""

    def __init__(self, weights: Sequence[nn.Parameter]) -> None:
        self._weights = weights
        #: The id, version and checksum of each gradient. Only the last shows a write through `.data`.
        self._marks: dict[int, tuple[int, int, Any]] = {}

    def _gradients(self) -> dict[int, torch.Tensor]:
        with no_subclass_torch_function():
            return {place: each.grad for place, each in enumerate(self._weights) if each.grad is not None}

    def note(self) -> None:
        """After a run."""
        found = self._gradients().items()
        self._marks = {place: (id(each), version_of(each), Checksum(each).read()) for place, each in found}

    def edited(self) -> set[int]:
        """The weights whose gradient has been replaced or written to since then."""
        before = self._marks
        self.note()
        pairs = ((place, before[place], self._marks[place]) for place in before.keys() & self._marks.keys())
        written = {place for place, old, new in pairs if old[:2] != new[:2] or not old[2].equal(new[2])}
        return written | (before.keys() ^ self._marks.keys())

    def absent(self) -> set[int]:
        """The weights that have no gradient."""
        return set(range(len(self._weights))) - self._gradients().keys()

    def withhold(self, places: Collection[int]) -> dict[int, torch.Tensor]:
        """Takes these weights' gradients away, so that the caller finds none, as on the plain model."""
        withheld = {place: each for place, each in self._gradients().items() if place in places}
        for place in withheld:
            self._weights[place].grad = None
        return withheld

    def add(self, withheld: Mapping[int, torch.Tensor]) -> None:
        for place, gradient in withheld.items():
            weight = self._weights[place]
            weight.grad = gradient if weight.grad is None else weight.grad + gradient

    @contextlib.contextmanager
    def subtracting(self, edited: Collection[int], withheld: Collection[int]) -> Iterator[None]:
        """What a run within adds is subtracted instead, which needs no linear backward pass and no copy.

        The `edited` weights have lost that part already, and the `withheld` ones never had it.
        """
        lost = (self._weights[place].grad for place in edited if place not in withheld)
        if any(each is not None and local_part(each).any() for each in lost):
            raise StagecutError(
                "The trainer has begun to change `.grad` between a call of the model and its backward pass, "
                "whose gradients were foreseen and added early. Make that change before the call, or from "
                "the first step on."
            )
        spared = {self._weights[place]: self._weights[place].grad for place in (*edited, *withheld)}
        for weight in spared:
            weight.grad = None
        self._negate()
        yield
        self._negate()
        for weight, gradient in spared.items():
            weight.grad = gradient

    def _negate(self) -> None:
        for weight in self._weights:
            if weight.grad is not None:
                weight.grad.neg_() if weight.grad.is_sparse else local_part(weight.grad).neg_()
