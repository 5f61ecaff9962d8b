"""Dispatch, experts, combine: for experts that are called once with all tokens and their routing."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from stagecut.compiler.collectives.experts import Phases
from stagecut.compiler.errors import StagecutError
from stagecut.compiler.model.moe_calls import ExpertCall
from stagecut.compiler.model.moe_trials import Batch, Calls
from stagecut.compiler.model.placement import ExpertLayer
from stagecut.runtime.experts.collectives import ExchangeRows, RowCounts, with_gradient
from stagecut.runtime.experts.copies import Copies
from stagecut.runtime.experts.local import LocalExperts
from stagecut.runtime.experts.rounds import Rounds


@dataclass(frozen=True)
class Routing:
    """Where one call's tokens go. A token travels to a rank once, however many experts it chose there."""

    traffic: RowCounts
    #: The rows that leave, by destination, as copies of the tokens.
    leaving: Copies
    #: How many choices of the arriving rows fall on this rank's experts.
    local_choices: int
    #: Whether any rank needs a gradient for its tokens, its routing weights, or any part of the layer.
    tokens_trained: bool
    weights_trained: bool
    trained: bool
    calls: Calls


class TokenExchange:
    """For a fused or routed layer."""

    def __init__(self, layer: ExpertLayer, local: LocalExperts, rounds: Rounds) -> None:
        self.layer, self.local, self.rounds = layer, local, rounds

    def phases(self, args: Any, kwargs: Any) -> Phases:
        call = ExpertCall(self.layer, self.local.module, args, kwargs)
        self.rounds.settle()
        routing = self._routing(call)
        link, tokens, choices, weights = self.dispatch(call, routing)
        forward = yield
        results, sample = self.experts(forward, call, routing, tokens, choices, weights)
        yield
        yield call.shaped_like(self.combine(call, routing, link, results), sample)

    def _routing(self, call: ExpertCall) -> Routing:
        layer, group, choices = self.layer, self.rounds.group, call.choices
        ranks = torch.arange(layer.degree, device=choices.device)
        chosen = choices // len(self.local.held) == ranks.view(-1, 1, 1)
        goes_to = chosen.any(dim=2)
        recording = torch.is_grad_enabled()
        needs = (call.tokens.requires_grad, call.weights.requires_grad, self.local.trained)
        facts = [not recording, *(recording and need for need in needs)]

        # What this rank tells each rank, and hears from each: rows, choices, and facts for all.
        table = self.rounds.headers.zeros()
        told = table[0]
        told[:, 0] = goes_to.sum(dim=1)
        told[:, 1] = chosen.sum(dim=(1, 2))
        told[:, 2] = ((choices < 0) | (choices > layer.count)).sum()
        told[:, 3] = (dropped := choices == layer.count).any().long() + (dropped & (call.weights != 0)).any()
        told[:, 4].fill_(len(choices))
        for column, fact in enumerate(facts, start=5):
            if fact:
                told[:, column].fill_(1)
        on_host = self.rounds.headers.swap(table, layer.path)[..., : 5 + len(facts)]
        (sent, *_), (received, *columns) = on_host.transpose(1, 2).tolist()
        local_choices, strays = map(sum, columns[:2])
        not_recording, tokens_trained, weights_trained, experts_trained = map(sum, columns[4:])
        calls = Calls(tuple(columns[3]), call.tokens.shape[1], layer.count, call.top_k, max(columns[2]))

        trained = bool(tokens_trained or weights_trained or experts_trained)
        if strays:
            raise StagecutError(
                f"The router of {layer.path!r} gave {strays} indices outside 0 to {layer.count - 1}. "
                f"Mark a dropped token with the index {layer.count}, or use an expert degree of 1."
            )
        if trained and not_recording:
            raise mixed_modes(layer, not_recording)
        leaving = Copies(torch.nonzero_static(goes_to, size=sum(sent))[:, 1].contiguous(), len(choices))
        traffic = RowCounts(group, sent, received)
        return Routing(
            traffic, leaving, local_choices, bool(tokens_trained), bool(weights_trained), trained, calls
        )

    def dispatch(self, call: ExpertCall, routing: Routing) -> tuple[Tensor, ...]:
        """The link, and the tokens, choices and weights that arrive."""
        trained = (routing.tokens_trained, False, routing.weights_trained)
        link = with_gradient(torch.empty(0, device=call.tokens.device), any(trained))
        rows = (routing.leaving.make(each) for each in (call.tokens, call.choices, call.weights))
        return ExchangeRows.apply(routing.traffic, trained, link, *rows)

    def experts(
        self,
        forward: Callable[..., Any],
        call: ExpertCall,
        routing: Routing,
        tokens: Tensor,
        choices: Tensor,
        weights: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Each arrived row's sum over the experts that it chose here, and the module's own output."""
        self.local.check(routing.calls, partial(_serve, call), tokens, call.others)
        held, arrived = self.local.held, len(tokens)
        choices = choices.flatten()
        is_local = (choices >= held.start) & (choices < held.stop)
        slots = torch.nonzero_static(is_local, size=routing.local_choices).flatten()
        weights = Copies(slots, len(choices), ascending=True).make(weights.view(-1, 1)).view(-1)
        if routing.local_choices == arrived:
            output = self.local.run(forward, call, tokens, choices[slots], weights)
            return output.flatten(0, -2), output
        for_each_choice = Copies(slots // call.top_k, arrived, ascending=True)
        output = self.local.run(forward, call, for_each_choice.make(tokens), choices[slots], weights)
        return for_each_choice.sum(output.flatten(0, -2)), output

    def combine(self, call: ExpertCall, routing: Routing, link: Tensor, results: Tensor) -> Tensor:
        link = with_gradient(link, routing.trained)
        _, returned = ExchangeRows.apply(routing.traffic.reversed(), (routing.trained,), link, results)
        return routing.leaving.sum(returned)


def _serve(call: ExpertCall, forward: Callable[..., Any], batch: Batch, first: int, count: int) -> Tensor:
    return call.repeat(forward, batch.tokens, batch.choices - first, batch.weights, count).flatten(0, -2)


def mixed_modes(layer: ExpertLayer, not_recording: int) -> StagecutError:
    return StagecutError(
        f"{not_recording} of {layer.degree} ranks ran {layer.path!r} with gradients off. "
        "Ranks that share experts must all train or all evaluate."
    )
