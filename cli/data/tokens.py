"""Turns records into rows of tokens, with labels only where there is something to learn."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property
from typing import Any

from stagecut import StagecutError
from stagecut.cli.data.records import Chat, Instruction, Pair, Record, Text, Tokens
from stagecut.cli.data.remarks import Remarks
from stagecut.cli.data.rows import IGNORED, Example, divided, packed, shared_length
from stagecut.cli.data.template import ChatTemplate, Turn

_RECORDS_AT_ONCE = 256


@dataclass(frozen=True)
class Encoder:
    tokenizer: Any
    max_length: int
    vocabulary: int
    seq2seq: bool = False
    pack: bool = False
    #: The tokens at which the model's generation stops. An adapter cannot add to them.
    stops: tuple[int, ...] = ()
    may_add_stops: bool = True
    #: For a chat template that writes the date.
    today: date = field(default_factory=date.today, repr=False)

    @cached_property
    def template(self) -> ChatTemplate:
        end = self.tokenizer.eos_token_id
        stops = (*self.stops, end) if self.may_add_stops and end is not None else self.stops
        return ChatTemplate(self.tokenizer, stops, self.may_add_stops, self.today)

    def rows(self, records: Iterable[Record], remarks: Remarks) -> Iterator[Example]:
        """No row is longer than `max_length`. `remarks` is told what was lost."""
        return self._fitted(self._examples(iter(records), remarks))

    def is_chat(self, record: Record) -> bool:
        has_template = bool(self.tokenizer.chat_template) and not self.seq2seq
        return isinstance(record, Chat) or (isinstance(record, Instruction) and has_template)

    def prompt(self, text: str, like: Record) -> list[int]:
        """The tokens after which the model has learnt to answer, in data of that record's kind."""
        if self.is_chat(like):
            chat = Chat([{"role": "user", "content": text}], [], where="--sample-prompts")
            ids = self.tokenizer(self.template.text(chat, 1, prompted=True), add_special_tokens=False)[
                "input_ids"
            ]
        else:
            text = (
                Instruction(text, "", "").as_pair(self.seq2seq).prompt
                if isinstance(like, Instruction)
                else text
            )
            ids = self._ids([text])[0]
            ids = ids if self.seq2seq else ids[: len(ids) - len(self._frame[1])]
        if not 0 < len(ids) < self.max_length:
            raise StagecutError(
                f"--sample-prompts has one of {len(ids)} tokens. Give each at least 1, and fewer than "
                f"--max-length {self.max_length}."
            )
        return ids  # type: ignore[no-any-return]

    def length(self, row: Example) -> int:
        return len(row.input_ids) + self.seq2seq * len(row.labels)

    def end_tokens(self, has_chats: bool) -> list[int]:
        end = self.tokenizer.eos_token_id
        return list(
            dict.fromkeys([*(self.template.stops() if has_chats else ()), *[end] * (end is not None)])
        )

    def nothing_to_learn(self, name: str) -> StagecutError:
        return StagecutError(
            f"No record of {name} has a token to learn within --max-length {self.max_length}. Raise it, or "
            "check the labels and weights."
        )

    def _fitted(self, examples: Iterable[Example]) -> Iterator[Example]:
        rows = (row for each in examples for row in divided(each, self.max_length))
        return packed(rows, self.max_length) if self.pack else rows

    def _examples(self, records: Iterator[Record], remarks: Remarks) -> Iterator[Example]:
        while batch := list(itertools.islice(records, _RECORDS_AT_ONCE)):
            # Plain text comes in bulk, and the tokenizer spreads a list of it over the cores.
            texts = [each.text for each in batch if isinstance(each, Text)]
            encoded = iter(self._ids(texts) if texts else ())
            for record in batch:
                if isinstance(record, Instruction):
                    record = record.as_chat() if self.is_chat(record) else record.as_pair(self.seq2seq)
                if self.seq2seq:
                    examples = [self._translation(record)]
                elif isinstance(record, Tokens):
                    examples = self._given(record)
                elif isinstance(record, Text):
                    ids = self._ended(next(encoded))
                    examples = [Example(ids, ids, divisible=True)]
                elif isinstance(record, Pair):
                    examples = [self._completion(record)]
                else:
                    examples = self._conversation(record, remarks)
                yield from self._within_limits(examples, record.where, remarks)

    def _ids(self, texts: list[str]) -> list[list[int]]:
        return [self._framed_once(ids) for ids in self.tokenizer(texts, verbose=False)["input_ids"]]

    @cached_property
    def _frame(self) -> tuple[list[int], list[int]]:
        """What the tokenizer puts before a text, and after it."""
        framed, bare = (self.tokenizer("a", add_special_tokens=each)["input_ids"] for each in (True, False))
        start = next((at for at in range(len(framed)) if framed[at : at + len(bare)] == bare), None)
        return ([], []) if start is None else (framed[:start], framed[start + len(bare) :])

    def _framed_once(self, ids: list[int]) -> list[int]:
        """A text that was written by a template may bring its own start and end tokens."""
        start, end = self._frame
        if start and ids[: 2 * len(start)] == 2 * start:
            ids = ids[len(start) :]
        return ids[: -len(end)] if end and ids[-2 * len(end) :] == 2 * end else ids

    def _ended(self, ids: list[int]) -> list[int]:
        end = self.tokenizer.eos_token_id
        return ids if end is None or ids[-1:] == [end] else [*ids, end]

    def _given(self, record: Tokens) -> list[Example]:
        ids, labels = record.input_ids, record.input_ids if record.labels is None else record.labels
        if len(labels) != len(ids):
            raise StagecutError(
                f"{record.where}: it has {len(ids)} tokens and {len(labels)} labels. Give each token its own "
                f"label, or {IGNORED}; the model shifts them."
            )
        bounds = itertools.pairwise([0, *record.starts, len(ids)])
        return [
            Example(ids[a:b], labels[a:b], divisible=ids[a + 1 : b] == labels[a + 1 : b]) for a, b in bounds
        ]

    def _translation(self, record: Record) -> Example:
        if isinstance(record, Tokens) and record.labels is not None:
            return Example(record.input_ids, record.labels)
        if not isinstance(record, Pair):
            raise StagecutError(
                f"{record.where}: a sequence-to-sequence model needs a prompt and a completion, not "
                f"{type(record).__name__.lower()}. Name them with --prompt-column and --completion-column."
            )
        both = self.tokenizer(record.prompt, text_target=record.completion, verbose=False)
        return Example(self._framed_once(both["input_ids"]), self._ended(self._framed_once(both["labels"])))

    def _completion(self, pair: Pair) -> Example:
        whole, prompt = self._ids([pair.prompt + pair.gap + pair.completion, pair.prompt + pair.gap])
        whole, start = self._ended(whole), shared_length(whole, prompt)
        return Example(whole, [IGNORED] * start + whole[start:])

    def _conversation(self, chat: Chat, remarks: Remarks) -> list[Example]:
        return [self._answers(turns) for turns in self.template.rows(chat, remarks)]

    def _answers(self, turns: list[Turn]) -> Example:
        texts = [text for turn in turns for text in turn]
        encoded = self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        whole = encoded[-1]
        labels = [IGNORED] * len(whole)
        for before, after in zip(encoded[::2], encoded[1::2], strict=True):
            answer = slice(shared_length(whole, before), len(after))
            labels[answer] = whole[answer]
        return Example(whole, labels)

    def _within_limits(self, examples: list[Example], where: str, remarks: Remarks) -> list[Example]:
        limit, kept, is_cut = self.max_length, [], False
        for example in examples:
            ids, labels = example.input_ids, example.labels
            if (highest := max(ids + labels, default=0)) >= self.vocabulary:
                raise StagecutError(
                    f"{where}: the tokenizer gives token {highest}, but the model has only "
                    f"{self.vocabulary}. Use the model's own tokenizer."
                )
            if example.divisible:
                kept.append(example)
                continue
            is_cut |= max(len(ids), len(labels)) > limit
            if self.seq2seq and len(ids) > limit:
                ids = ids[: limit - 1] + ids[-1:]  # An encoder expects its closing token.
            if ids and any(label != IGNORED for label in labels[0 if self.seq2seq else 1 : limit]):
                kept.append(Example(ids[:limit], labels[:limit]))
        if examples and not kept:
            remarks.add(f"are left out, with nothing to learn within --max-length {limit}", where)
        elif is_cut:
            remarks.add(f"lose their end to --max-length {limit}", where)
        return kept
