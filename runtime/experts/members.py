"""An expert of a bare list runs on its owner's rank. So its state must be the same on all of them."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.model.moe_copies import Shapes
from stagecut.compiler.model.moe_settings import Stamp, Verdict, Verdicts
from stagecut.compiler.model.moe_trials import Trial, tried
from stagecut.runtime.batches import checksum, digest

_ROWS = 8


class MemberState:
    def __init__(self, path: str, module: nn.Module, verdicts: Verdicts) -> None:
        self._path, self._module, self._verdict = path, module, Verdict(module, verdicts)
        self._names = verdicts.names_in(module)
        self._seen = self._read()
        self._first = {name: _portable(each) for name, each in self._seen.items()}
        #: What code outside the expert has changed since then, and a digest of that.
        self._edits: dict[str, Any] = {}
        self._digest = digest([])
        #: The ids of the tensors that the expert has made itself, which only its owner has.
        self._made: dict[str, int | None] = {}

    def _read(self) -> dict[str, Any]:
        buffers = self._module.named_buffers()
        named = {name: Stamp(each) for name, each in buffers if name.rpartition(".")[2] in self._names}
        return self._verdict.settings.read() | named

    def digest(self) -> int:
        """Equal on ranks that have given the expert the same settings."""
        if (now := self._read()) != self._seen:
            changed = (name for name in now | self._seen if now.get(name) != self._seen.get(name))
            self._edits |= {
                name: _portable(now.get(name))
                for name in changed
                if self._made.get(name, 0) != _id_of(now.get(name))
            }
            self._edits = {name: each for name, each in self._edits.items() if each != self._first.get(name)}
            self._seen, self._digest = now, digest(sorted(self._edits.items()))
        return self._digest

    def require_stateless(self, tokens: Tensor) -> None:
        if left := self._verdict.get(tokens.dim(), partial(self._what_it_leaves, tokens)):
            raise StagecutError(
                f"The partitioned expert {self._path!r} changes {left} with each call, and runs on one rank "
                "for all replicas. Compute that in its caller, or use an expert degree of 1."
            )

    @contextmanager
    def serving(self, tokens: Tensor, askers_digest: int) -> Iterator[None]:
        self.require_stateless(tokens)
        if self.digest() != askers_digest:
            which = f" ({', '.join(self._edits)})" * bool(self._edits)
            raise StagecutError(
                f"The partitioned expert {self._path!r} has other attributes{which} on a replica that calls "
                "it than on the rank that runs it. Set them alike on all replicas before the layer's first "
                "call, apply them to its input or result in its caller, or use an expert degree of 1."
            )
        yield
        # Only this rank hears of a cache that it has filled.
        old, self._seen = self._seen, self._read()
        made = {name: _id_of(each) for name, each in self._seen.items() if isinstance(each, Stamp)}
        self._made |= {name: each for name, each in made.items() if each != _id_of(old.get(name))}

    def _what_it_leaves(self, tokens: Tensor) -> str | None:
        shapes = Shapes({name: tuple(each.shape) for name, each in self._module.named_parameters()})
        return tried(self._module, shapes, tokens, (), partial(_what_it_leaves, shapes, tokens))


def _what_it_leaves(shapes: Shapes, like: Tensor, trial: Trial) -> str | None:
    """That depends on the tokens, or that a second call changes again. A cache does neither."""
    copies = trial.copies
    sizes = [
        copies.widths.get(size, size) if size in shapes.widths or at == like.dim() - 1 else _ROWS
        for at, size in enumerate(like.shape)
    ]
    sizes[0] = 1 if like.dim() > 2 and len(like) == 1 else sizes[0] if len(like) in shapes.widths else _ROWS

    def left(module: nn.Module) -> dict[str, Any]:
        drawn = torch.randn(sizes) if like.is_floating_point() else torch.randint(2, sizes)
        tokens = drawn.to(copies.device, copies.dtype if like.is_floating_point() else like.dtype)
        changes = trial.call(module, partial(module.forward, tokens))[1]
        return {
            name: each.detach().clone() if isinstance(each, Tensor) else each
            for name, each in changes.items()
        }

    first = left(module := copies.make())
    again = left(module)
    return next(iter(trial.unlike(left(copies.make()), first) + trial.unlike(first | again, first)), None)


def _id_of(value: Any) -> int | None:
    return value.identity if isinstance(value, Stamp) else None


def _portable(value: Any) -> Any:
    """The same in every process."""
    if isinstance(value, Stamp):
        return None if value.tensor.is_meta else (tuple(value.tensor.shape), checksum(value.tensor))
    return value.__qualname__ if callable(value) else value
