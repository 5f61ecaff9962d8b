"""Dispatch, experts, combine: for experts whose caller has already said which expert each row is for."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from stagecut.compiler.collectives.experts import Phases
from stagecut.compiler.errors import StagecutError
from stagecut.compiler.model.moe_calls import in_order
from stagecut.compiler.model.moe_trials import Batch, Calls
from stagecut.compiler.model.placement import ExpertLayer
from stagecut.runtime.experts.collectives import ExchangeRows, RowCounts, with_gradient
from stagecut.runtime.experts.dispatch import mixed_modes
from stagecut.runtime.experts.grouped_calls import GroupedCall, read_call
from stagecut.runtime.experts.local import LocalExperts
from stagecut.runtime.experts.rounds import Rounds


class GroupExchange:
    """For a grouped or embedded layer."""

    def __init__(self, layer: ExpertLayer, local: LocalExperts, rounds: Rounds) -> None:
        self.layer, self.local, self.rounds = layer, local, rounds

    def phases(self, args: Any, kwargs: Any) -> Phases:
        names = in_order(self.local.module, kwargs)
        call = read_call(self.layer, [*args, *(kwargs[name] for name in names)])
        self.rounds.settle()
        traffic, heard, counts, sizes, rows_trained, trained = self._routing(call)
        link = with_gradient(torch.empty(0, device=call.rows.device), rows_trained)
        link, arrived = ExchangeRows.apply(traffic, (rows_trained,), link, call.rows)
        forward = yield
        if self.layer.kind == "grouped":
            calls = Calls(sizes, arrived.shape[1], self.layer.count, is_even=len(args) + len(names) == 1)
            self.local.check(calls, partial(_serve, call, names), arrived)

        # Rows arrive by sender, and each sender's by expert.
        experts = torch.arange(len(counts), device=arrived.device).repeat(self.layer.degree)
        order = experts.repeat_interleave(heard.flatten(), output_size=len(arrived)).argsort(stable=True)
        rows = arrived.index_select(0, order)
        if not len(rows):
            # Grouped kernels refuse zero rows, and the weights are due a gradient of zeros.
            rows, counts = rows.new_zeros(len(counts), *rows.shape[1:]), [1] * len(counts)
        with self.local.narrowed():
            output = _called(forward, call.arguments(rows, counts), names)
        if not isinstance(output, Tensor) or output.ndim < 2 or output.shape[:-1].numel() != len(rows):
            found = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else type(output).__name__
            raise StagecutError(
                f"The experts at {self.layer.path!r} returned {found} for {len(rows)} rows. To be "
                "partitioned they must return a result for each row. Use an expert degree of 1."
            )
        results = output.flatten(0, -2).index_select(0, order.argsort())
        yield

        _, returned = ExchangeRows.apply(
            traffic.reversed(), (trained,), with_gradient(link, trained), results
        )
        yield call.shaped_like(returned, output)

    def _routing(self, call: GroupedCall) -> tuple[RowCounts, Tensor, list[int], tuple[int, ...], bool, bool]:
        """The traffic; how many rows arrive for each expert, by sender and in all; how many each rank has;
        and whether any rank needs a gradient for its rows, or for any part of the layer."""
        layer, group, share = self.layer, self.rounds.group, len(self.local.held)
        recording = torch.is_grad_enabled()
        facts = [not recording, recording and call.rows.requires_grad, recording and self.local.trained]

        table = self.rounds.headers.zeros()
        told, heard = table
        told[:, :share] = call.counts.view(layer.degree, share)
        told[:, share] = (call.counts.sum() != len(call.rows)) | (call.counts < 0).any()
        told[:, share + 1].fill_(len(call.rows))
        for column, fact in enumerate(facts, start=share + 2):
            if fact:
                told[:, column].fill_(1)
        on_host = self.rounds.headers.swap(table, layer.path)[..., : share + 2 + len(facts)]
        *counts, miscounted, _, not_recording, rows_trained, experts_trained = on_host[1].sum(dim=0).tolist()

        trained = bool(rows_trained or experts_trained)
        if miscounted:
            raise StagecutError(
                f"On {miscounted} of {layer.degree} ranks, some rows given to {layer.path!r} belong to none "
                f"of its {layer.count} experts. Give counts that add up to the rows, or indices below "
                f"{layer.count}, or use an expert degree of 1."
            )
        if trained and not_recording:
            raise mixed_modes(layer, not_recording)
        sent, received = on_host[..., :share].sum(dim=2).tolist()
        sizes = tuple(on_host[1, :, share + 1].tolist())
        return RowCounts(group, sent, received), heard[:, :share], counts, sizes, bool(rows_trained), trained


def _called(forward: Callable[..., Any], values: list[Any], keywords: list[str]) -> Any:
    positional = len(values) - len(keywords)
    return forward(*values[:positional], **dict(zip(keywords, values[positional:], strict=True)))


def _serve(
    call: GroupedCall, keywords: list[str], forward: Callable[..., Any], batch: Batch, first: int, count: int
) -> Tensor:
    experts, order = (batch.choices.flatten() - first).sort(stable=True)
    values = call.arguments(batch.tokens[order], experts.bincount(minlength=count).tolist())
    return _called(forward, values, keywords).flatten(0, -2)[order.argsort()]  # type: ignore[no-any-return]
