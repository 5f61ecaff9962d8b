"""Which rows a step takes, and the padded tensors that one replica makes of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from stagecut import Microbatches
from stagecut.cli.data.tokens import IGNORED, Encoder


class Order:
    """An endless run of shuffled epochs. It depends on the seed alone, so a step's number finds its rows."""

    def __init__(self, rows: int, seed: int) -> None:
        self._rows, self._seed = rows, seed
        self._epoch, self._shuffled = -1, np.arange(0)

    def __getitem__(self, position: int) -> int:
        epoch, offset = divmod(position, self._rows)
        if epoch != self._epoch:
            self._epoch = epoch
            self._shuffled = np.random.default_rng([self._seed, epoch]).permutation(self._rows)
        return int(self._shuffled[offset])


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

    def batch(
        self, rows: Sequence[tuple[list[int], list[int]]], replica: int = 0, replicas: int = 1
    ) -> Batch:
        seq2seq = self.encoder.seq2seq
        tokens = sum(len(ids) + seq2seq * len(labels) for ids, labels in rows)
        counted = [labels if seq2seq else labels[1:] for _, labels in rows]
        targets = sum(len(labels) - labels.count(IGNORED) for labels in counted)
        own = rows[replica::replicas]
        if not own:
            return Batch(Microbatches([]), tokens, targets)
        # Padding is masked and has no label, so any token will do where the model has none for it.
        pad = self.encoder.tokenizer.pad_token_id
        pad = pad if pad is not None and pad < self.encoder.vocabulary else 0
        inputs = {
            "input_ids": self._padded([ids for ids, _ in own], pad),
            "attention_mask": self._padded([[1] * len(ids) for ids, _ in own], 0),
            "labels": self._padded([labels for _, labels in own], IGNORED),
        }
        if self.encoder.pack and inputs["attention_mask"].all():
            del inputs["attention_mask"]  # The model would wait for the GPU to find that it masks nothing.
        return Batch(inputs, tokens, targets)

    def _padded(self, rows: list[list[int]], filler: int) -> torch.Tensor:
        length = min(-(-max(map(len, rows)) // self.multiple) * self.multiple, self.encoder.max_length)
        return torch.tensor([row + [filler] * (length - len(row)) for row in rows])
