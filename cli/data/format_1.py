"""The tokens of a run whose folder has format 1, which has to go on with the rows that it began with."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from stagecut.cli.data.records import Chat, Pair
from stagecut.cli.data.remarks import Remarks
from stagecut.cli.data.rows import IGNORED, Example
from stagecut.cli.data.template import Turn
from stagecut.cli.data.tokens import Encoder


class Format1Encoder(Encoder):
    """Gives chats to the template as they are, and packs records as one text."""

    def _framed_once(self, ids: list[int]) -> list[int]:
        return ids

    def _completion(self, pair: Pair) -> Example:
        return super()._completion(replace(pair, gap=""))

    def _conversation(self, chat: Chat, remarks: Remarks) -> list[Example]:
        chat, text = replace(chat, options={}), self.template.text
        turns = [Turn(text(chat, at, True), text(chat, at + 1, False)) for at in chat.answers]
        if all(turns[-1].after.startswith(each.after) for each in turns):
            return [self._answers(turns)]
        return [self._answers([each]) for each in turns]

    def _fitted(self, examples: Iterable[Example]) -> Iterator[Example]:
        if not self.pack:
            return super()._fitted(examples)
        return (row for row in _joined(examples, self.max_length) if len(row.input_ids) > 1)


def _joined(examples: Iterable[Example], length: int) -> Iterator[Example]:
    row = Example([], [])
    for example in examples:
        if not example.divisible and len(row.input_ids) + len(example.input_ids) > length:
            yield row
            row = Example([], [])
        start = 0
        while start < len(example.input_ids):
            if len(row.input_ids) == length:
                yield row
                row = Example(row.input_ids[-1:], [IGNORED])
            stop = start + length - len(row.input_ids)
            row.input_ids += example.input_ids[start:stop]
            row.labels += example.labels[start:stop]
            start = stop
    yield row
