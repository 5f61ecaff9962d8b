"""The padded tensors that one replica makes of a step's rows."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from stagecut import Microbatches
from stagecut.cli.data.rows import IGNORED, Example, joined
from stagecut.cli.data.tokens import Encoder


@dataclass(frozen=True)
class Batch:
    #: This replica's part.
    inputs: Any
    #: Over all replicas, without padding: the tokens read, and those that the loss counts.
    tokens: int
    targets: int


@dataclass(frozen=True)
class Collator:
    encoder: Encoder
    #: Every new length is compiled once, so lengths are rounded up to few.
    multiple: int
    #: Flash attention finds the records of a packed microbatch only if that is one row.
    flattens: bool = False

    def batch(
        self, rows: Sequence[Example], replica: int = 0, replicas: int = 1, microbatches: int = 1
    ) -> Batch:
        seq2seq = self.encoder.seq2seq
        tokens = sum(self.encoder.length(row) for row in rows)
        counted = [row.labels if seq2seq else row.labels[1:] for row in rows]
        targets = sum(len(labels) - labels.count(IGNORED) for labels in counted)
        own = rows[replica::replicas]
        if not own:
            return Batch(Microbatches([]), tokens, targets)
        limit, is_apart = self.encoder.max_length, bool(own[0].lengths)
        if is_apart and self.flattens:
            limit *= -(-len(own) // microbatches)
            own = [joined(own[first::microbatches]) for first in range(min(microbatches, len(own)))]
        # Padding has no label and no token attends to it, so any token will do where the model has none.
        pad = self.encoder.tokenizer.pad_token_id
        pad = pad if pad is not None and pad < self.encoder.vocabulary else 0
        inputs = {"input_ids": self._padded([row.input_ids for row in own], pad, limit)}
        if is_apart:
            width = inputs["input_ids"].shape[1]
            inputs["position_ids"] = torch.tensor([self._positions(row, width) for row in own])
        else:
            mask = self._padded([[1] * len(row.input_ids) for row in own], 0, limit)
            # The model would wait for the GPU to find that a full mask hides nothing.
            if not (self.encoder.pack and mask.all()):
                inputs["attention_mask"] = mask
        inputs["labels"] = self._padded([row.labels for row in own], IGNORED, limit)
        return Batch(inputs, tokens, targets)

    def _padded(self, rows: list[list[int]], filler: int, limit: int) -> torch.Tensor:
        length = min(-(-max(map(len, rows)) // self.multiple) * self.multiple, limit)
        return torch.tensor([row + [filler] * (length - len(row)) for row in rows])

    def _positions(self, row: Example, width: int) -> list[int]:
        """They start again with each record, and with the padding."""
        padding = itertools.cycle(range(self.encoder.max_length))
        return list(itertools.islice(itertools.chain(*map(range, row.lengths), padding), width))
