"""Takes the gradients of a wrong forecast out of `.grad` again."""

import contextlib
from collections.abc import Collection, Iterator, Sequence

from torch import nn

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.private.dispatch import no_subclass_torch_function
from stagecut.compiler.private.tensors import version_of
from stagecut.runtime.sharding.shard import local_part


class AddedGradients:
    """A weight goes by its place in `weights`, which are this rank's."""

    def __init__(self, weights: Sequence[nn.Parameter]) -> None:
        self._weights = weights
        self._marks: list[tuple[int, int] | None] = []

    def note(self) -> None:
        """After a run."""
        with no_subclass_torch_function():
            gradients = [each.grad for each in self._weights]
            self._marks = [None if each is None else (id(each), version_of(each)) for each in gradients]

    def edited(self) -> set[int]:
        """The weights whose gradient has been replaced or written to since then."""
        before = self._marks
        self.note()
        return {place for place, mark in enumerate(before) if mark != self._marks[place]}

    def absent(self) -> set[int]:
        """The weights that have no gradient."""
        self.note()
        return {place for place, mark in enumerate(self._marks) if mark is None}

    @contextlib.contextmanager
    def subtracting(self, edited: Collection[int], absent: Collection[int]) -> Iterator[None]:
        """What a run within adds is subtracted instead, which needs no linear backward pass and no copy.

        The `edited` weights have lost that part already. The `absent` ones have no other, and get None,
        since an optimizer would decay a weight whose gradient is zero.
        """
        spared = {self._weights[place]: self._weights[place].grad for place in edited}
        if any(each is not None and local_part(each).any() for each in spared.values()):
            raise StagecutError(
                "The trainer has begun to change `.grad` between a call of the model and its backward pass, "
                "whose gradients were foreseen and added early. Make that change before the call, or from "
                "the first step on."
            )
        spared = dict.fromkeys(self._weights[place] for place in absent) | spared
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
