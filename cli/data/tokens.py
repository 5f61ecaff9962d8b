"""Turns records into rows of tokens, with labels only where there is something to learn."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from stagecut import StagecutError
from stagecut.cli.data.records import Chat, Pair, Record, Text

IGNORED = -100
_RECORDS_AT_ONCE = 256


@dataclass
class Example:
    input_ids: list[int]
    labels: list[int]
    #: Plain text may go on in the next row. A prompt and its answer may not.
    divisible: bool = False
    #: How many of its records lost their end to the length limit, and how many lost every label.
    shortened: int = 0
    emptied: int = 0


@dataclass(frozen=True)
class Encoder:
    tokenizer: Any
    max_length: int
    vocabulary: int
    seq2seq: bool = False
    pack: bool = False

    def rows(self, records: Iterable[Record]) -> Iterator[Example]:
        """No row is longer than `max_length`. One without tokens only carries the count of what was lost."""
        examples = map(self._shortened, self._examples(iter(records)))
        if self.pack:
            return _packed(examples, self.max_length)
        return (row for each in examples for row in _divided(each, self.max_length))

    def _examples(self, records: Iterator[Record]) -> Iterator[Example]:
        while batch := list(itertools.islice(records, _RECORDS_AT_ONCE)):
            # Plain text comes in bulk, and the tokenizer spreads a list of it over the cores.
            texts = [each.text for each in batch if isinstance(each, Text)]
            encoded = iter(self._ids(texts) if texts else ())
            for record in batch:
                if self.seq2seq:
                    examples = [self._translation(record)]
                elif isinstance(record, Text):
                    ids = self._ended(next(encoded))
                    examples = [Example(ids, ids, divisible=True)]
                elif isinstance(record, Pair):
                    examples = [self._completion(record)]
                else:
                    examples = self._conversation(record)
                for example in examples:
                    if (highest := max(example.input_ids + example.labels, default=0)) >= self.vocabulary:
                        raise StagecutError(
                            f"{record.where}: the tokenizer gives token {highest}, but the model has only "
                            f"{self.vocabulary}. Use the model's own tokenizer."
                        )
                    yield example

    def _ids(self, texts: list[str], special: bool = True) -> list[list[int]]:
        return self.tokenizer(texts, add_special_tokens=special, verbose=False)["input_ids"]

    def _ended(self, ids: list[int]) -> list[int]:
        end = self.tokenizer.eos_token_id
        return ids if end is None or ids[-1:] == [end] else [*ids, end]

    def _translation(self, record: Record) -> Example:
        if not isinstance(record, Pair):
            raise StagecutError(
                f"{record.where}: a sequence-to-sequence model needs a prompt and a completion, not "
                f"{type(record).__name__.lower()}. Name them with --prompt-column and --completion-column."
            )
        both = self.tokenizer(record.prompt, text_target=record.completion, verbose=False)
        return Example(both["input_ids"], self._ended(both["labels"]))

    def _completion(self, pair: Pair) -> Example:
        whole, prompt = self._ids([pair.prompt + pair.completion, pair.prompt])
        whole, start = self._ended(whole), _shared_length(whole, prompt)
        return Example(whole, [IGNORED] * start + whole[start:])

    def _conversation(self, chat: Chat) -> list[Example]:
        turns = [(self._render(chat, at, True), self._render(chat, at + 1, False)) for at in chat.answers]
        if all(turns[-1][1].startswith(after) for _, after in turns):
            return [self._answers(turns)]
        # Some templates rewrite earlier turns, such as by dropping their reasoning.
        return [self._answers([turn]) for turn in turns]

    def _answers(self, turns: list[tuple[str, str]]) -> Example:
        """Each turn is the chat's text before an answer and after it."""
        encoded = self._ids([text for turn in turns for text in turn], special=False)
        whole = encoded[-1]
        labels = [IGNORED] * len(whole)
        for before, after in zip(encoded[::2], encoded[1::2], strict=True):
            answer = slice(_shared_length(whole, before), len(after))
            labels[answer] = whole[answer]
        return Example(whole, labels)

    def _render(self, chat: Chat, count: int, prompted: bool) -> str:
        if not self.tokenizer.chat_template:
            raise StagecutError(
                f"{chat.where} is a chat, but the tokenizer has no chat template. Use an instruction-tuned "
                "model, or give a Jinja file with --chat-template."
            )
        try:
            return self.tokenizer.apply_chat_template(
                chat.messages[:count], tools=chat.tools, tokenize=False, add_generation_prompt=prompted
            )
        except Exception as error:
            raise StagecutError(
                f"{chat.where}: the chat template refuses this chat: {error}. Correct or remove the record."
            ) from error

    def _shortened(self, example: Example) -> Example:
        if example.divisible:
            return example
        limit, ids, labels = self.max_length, example.input_ids, example.labels
        shortened = int(max(len(ids), len(labels)) > limit)
        if self.seq2seq and len(ids) > limit:
            ids = ids[: limit - 1] + ids[-1:]  # An encoder expects its closing token.
        ids, labels = ids[:limit], labels[:limit]
        if not ids or all(label == IGNORED for label in labels[0 if self.seq2seq else 1 :]):
            return Example([], [], emptied=1)
        return Example(ids, labels, shortened=shortened)


def _shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    differing = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


def _divided(example: Example, length: int) -> Iterator[Example]:
    if not example.divisible:
        yield example
        return
    # A row's first token is never predicted, so it repeats the last one of the row before.
    for start in range(0, len(example.input_ids) - 1, length - 1):
        ids = example.input_ids[start : start + length]
        yield Example(ids, ids)


def _packed(examples: Iterable[Example], length: int) -> Iterator[Example]:
    row = Example([], [])
    for example in examples:
        if not example.divisible and len(row.input_ids) + len(example.input_ids) > length:
            yield from _if_useful(row)
            row = Example([], [])
        row.shortened += example.shortened
        row.emptied += example.emptied
        start = 0
        while start < len(example.input_ids):
            if len(row.input_ids) == length:
                yield row
                row = Example(row.input_ids[-1:], [IGNORED])
            stop = start + length - len(row.input_ids)
            row.input_ids += example.input_ids[start:stop]
            row.labels += example.labels[start:stop]
            start = stop
    yield from _if_useful(row)


def _if_useful(row: Example) -> Iterator[Example]:
    if len(row.input_ids) > 1:
        yield row
    elif row.emptied:
        yield Example([], [], emptied=row.emptied)
