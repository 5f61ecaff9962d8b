"""Dispatch, experts, combine: for a bare list of experts that each rank's code calls as it likes.

Every call of a member is a round, in which each rank asks for one expert or for none, and serves what
the others ask of it. A rank whose own calls are over keeps serving until nobody asks any more.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.graph.nodes import Context
from stagecut.compiler.structure import tensors_in
from stagecut.runtime.experts.collectives import (
    ExchangePayloads,
    Headers,
    Notice,
    announce,
    attached,
    with_gradient,
)
from stagecut.runtime.experts.members import MemberState

_NOBODY = -1


@dataclass
class _Member:
    path: str
    owner: int
    state: MemberState
    forward: Any = None


@dataclass
class _Visit:
    """One running forward of a module that calls members."""

    caller: str
    link: Tensor
    recording: bool
    autocast: torch.dtype | None


class Rounds:
    """The state of the talk on the expert group. One serves a whole model."""

    def __init__(self, headers: Headers) -> None:
        self.headers, self.group, self.device = headers, headers.group, headers.device
        self._members: list[_Member] = []
        self._visits: list[_Visit] = []

    def add_member(
        self, path: str, owner: int, state: MemberState
    ) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
        """Returns a function from the member's own forward to the one that asks its owner."""
        index = len(self._members)
        self._members.append(_Member(path, owner, state))

        def asking(forward: Callable[..., Any]) -> Callable[..., Any]:
            self._members[index].forward = forward
            return partial(self._ask, index)

        return asking

    def visit(self, caller: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """The forward of a module that calls members."""
        self.settle()
        context = Context.current(self.device.type)
        visit = _Visit(caller, torch.empty(0, device=self.device), context.grad, context.autocast)
        self._visits.append(visit)
        try:
            output = forward(*args, **kwargs)
            trained = any(leaf.requires_grad for leaf in tensors_in(output))
            self.settle(needs_backward=visit.recording and trained)
        finally:
            self._visits.pop()
        return attached(output, visit.link)

    def settle(self, needs_backward: bool = False) -> None:
        """Serves the others until all have come this far, after which the group is free for other use."""
        while self._visits and self._round(_NOBODY, None, needs_backward) is not None:
            pass

    def _ask(self, index: int, /, *args: Any, **kwargs: Any) -> Tensor:
        member, values = self._members[index], (*args, *kwargs.values())
        if not self._visits:
            raise StagecutError(
                f"The partitioned expert {member.path!r} was called outside its layer's forward. If it is "
                "checkpointed by itself, checkpoint the whole layer instead."
            )
        if len(values) != 1 or not isinstance(values[0], Tensor):
            raise StagecutError(
                f"The partitioned expert {member.path!r} takes one tensor, but was called with "
                f"{[type(value).__name__ for value in values]}. Call it so, or use an expert degree of 1."
            )
        member.state.require_stateless(values[0])
        recording = torch.is_grad_enabled()
        replies = self._round(index, values[0] if recording else values[0].detach())
        reply = replies[member.owner] if replies else None
        assert reply is not None
        return reply if recording else reply.detach()

    def _round(
        self, index: int, tokens: Tensor | None, needs_backward: bool = False
    ) -> Sequence[Tensor | None] | None:
        """Each rank's reply, or None if nobody asked."""
        requests: list[Tensor | None] = [None] * self.group.size()
        if index != _NOBODY:
            requests[self._members[index].owner] = tokens
        # The others are served in the layer's mode, whatever mode this rank's own call is in.
        with torch.set_grad_enabled(self._visits[-1].recording):
            notices = self._announce(requests, index, needs_backward)
            if all(notice.subject == _NOBODY for notice in notices):
                return None
            return self.combine(self.experts(self.dispatch(requests, notices), notices))

    def dispatch(self, payloads: Sequence[Tensor | None], notices: list[Notice]) -> list[Tensor | None]:
        visit = self._visits[-1]
        visit.link, *arrived = ExchangePayloads.apply(
            self.headers, visit.caller, notices, visit.link, *payloads
        )
        return arrived

    def experts(self, requests: Sequence[Tensor | None], notices: list[Notice]) -> list[Tensor | None]:
        return [
            None
            if tokens is None
            else _serve(self._members[notice.subject], tokens, notice, self._visits[-1])
            for tokens, notice in zip(requests, notices, strict=True)
        ]

    def combine(self, results: Sequence[Tensor | None]) -> list[Tensor | None]:
        return self.dispatch(results, self._announce(results))

    def _announce(
        self, payloads: Sequence[Tensor | None], subject: int = _NOBODY, needs_backward: bool = False
    ) -> list[Notice]:
        visit = self._visits[-1]
        autocast = Context.current(self.device.type).autocast
        settings = 0 if subject == _NOBODY else self._members[subject].state.digest()
        notices = announce(payloads, self.headers, visit.caller, subject, needs_backward, autocast, settings)
        needed = visit.recording and any(notice.needs_backward for notice in notices)
        visit.link = with_gradient(visit.link, needed)
        return notices


def _serve(member: _Member, tokens: Tensor, notice: Notice, visit: _Visit) -> Tensor:
    # An autocast around this rank's own call must not keep its casts of the weights for others' calls.
    caches = notice.autocast == visit.autocast and torch.is_autocast_cache_enabled()
    casting = torch.autocast(tokens.device.type, notice.autocast, notice.autocast is not None, caches)
    with member.state.serving(tokens, notice.settings), casting:
        result = member.forward(tokens)
    if not isinstance(result, Tensor):
        raise StagecutError(
            f"The partitioned expert {member.path!r} returned a {type(result).__name__}. "
            "Return one tensor, or use an expert degree of 1."
        )
    return result
