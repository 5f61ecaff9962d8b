"""What a repeated call needs of the weights: which of them train, and the hooks that `forward` sets."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

from stagecut.compiler.private.dispatch import no_subclass_torch_function
from stagecut.compiler.private.tensors import version_of, weight_hooks


class WeightState:
    """Make it before a call's first run. `weights` are this rank's."""

    def __init__(self, weights: Sequence[nn.Parameter]) -> None:
        self._weights = weights
        self._trained, self._versions, self._hooks = self._read()
        self._drops_hooks = False

    def _read(self) -> tuple[list[bool], list[int], dict[int, Any]]:
        with no_subclass_torch_function():
            hooks = weight_hooks(self._weights)
            return [each.requires_grad for each in self._weights], list(map(version_of, self._weights)), hooks

    def note_end(self) -> list[nn.Parameter]:
        """Of the first run. Returns the weights that it has written to."""
        self._left_trained, versions, hooks = self._read()
        self._added = hooks.keys() - self._hooks.keys()
        changes = zip(self._weights, self._versions, versions, strict=True)
        return [weight for weight, old, new in changes if old != new]

    def _still_trained(self) -> list[bool]:
        """Autograd gives no gradient to a weight that was frozen in the call, or has been frozen since."""
        flags = zip(self._trained, self._left_trained, self._read()[0], strict=True)
        return [before and (now or not after) for before, after, now in flags]

    @property
    def has_frozen_more(self) -> bool:
        return self._still_trained() != self._trained

    @contextlib.contextmanager
    def again(self, as_at_first: bool) -> Iterator[None]:
        """Goes around a later run. With `as_at_first`, it also trains the weights that are frozen by now."""
        trained, _, self._hooks = self._read()
        self._set_trained(self._trained if as_at_first else self._still_trained())
        # The run sets the first one's hooks anew. If those are gone, so must its own be.
        self._drops_hooks = not self._added <= self._hooks.keys()
        for number in () if self._drops_hooks else self._added:
            del self._hooks[number][number]
        try:
            yield
        finally:
            self._set_trained(trained)
            if not self._drops_hooks:
                self._added = self._read()[2].keys() - self._hooks.keys() if self._added else set()

    def after_forward(self) -> None:
        """In a later run."""
        for number, table in self._read()[2].items() if self._drops_hooks else ():
            if number not in self._hooks:
                del table[number]

    def _set_trained(self, flags: list[bool]) -> None:
        for weight, now, wanted in zip(self._weights, self._read()[0], flags, strict=True):
            if now != wanted:
                weight.requires_grad_(wanted)
