"""Writes a chat as the tokenizer's template does, ends its answers, and finds what the template drops."""

import inspect
import re
from collections.abc import Iterator
from dataclasses import replace
from datetime import date
from functools import cache
from typing import Any, NamedTuple

from stagecut import StagecutError
from stagecut.cli.data.chats import understood, with_function
from stagecut.cli.data.dialect import MARK, Dialect, sample_call, sample_tool, sample_turn
from stagecut.cli.data.records import Chat, Message, checked_text
from stagecut.cli.data.remarks import Remarks
from stagecut.cli.data.rows import shared_length

#: What a template may escape or rewrite in a text that it keeps.
_MARKUP = re.compile(r"""<[^<>\n]{0,40}>|[\r\n\t"'\\<>&]""")
_NOW = re.compile(r"""strftime_now\(\s*(["'])([^"'\\]*)\1\s*\)""")
_TEXT_OF = {"system": "the system prompt", "developer": "the system prompt", "tool": "a tool's result"}


class Turn(NamedTuple):
    """A chat's text up to an answer, and with the answer."""

    before: str
    after: str


class _Ending(NamedTuple):
    #: What to add to the template's text, and the token at which generation must stop.
    text: str
    stop: str | None
    #: What to take off first.
    surplus: str = ""


class _Said(NamedTuple):
    what: str
    #: What stands for it in the marked chat, and the text itself if a template should copy it.
    mark: str
    text: str = ""
    #: Whether an answer would be wrong without it.
    is_needed: bool = False


class ChatTemplate:
    def __init__(self, tokenizer: Any, stops: tuple[int, ...], may_add_stops: bool, today: date) -> None:
        """`stops` are the tokens at which the model's generation stops."""
        self._tokenizer, self._may_add_stops, self._today = tokenizer, may_add_stops, today
        self._stops = [each for each in tokenizer.convert_ids_to_tokens(list(stops)) if each]
        self._dialect, self._ending = Dialect(self._tried), cache(self._find_ending)
        self._dated = cache(self._with_date)
        parameters = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved = {*parameters, "messages"} - {"documents"}

    def rows(self, record: Chat, remarks: Remarks) -> list[list[Turn]]:
        """The answers of each row. The text of a row is its last one's `after`."""
        chat = understood(record)
        if not chat.answers:
            remarks.add("are left out, since every answer has weight 0", chat.where)
            return []
        if reserved := sorted(self._reserved & chat.options.keys()):
            raise StagecutError(f"{chat.where}: chat_template_kwargs cannot set {reserved[0]!r}. Remove it.")
        turns = list(self._turns(chat, chat.answers))
        # Some templates rewrite earlier turns, such as by dropping their reasoning.
        is_one_row = all(turns[-1].after.startswith(each.after) for each in turns)
        rows = [turns] if is_one_row else [[each] for each in turns]
        for row in rows:
            checked_text(row[-1].after, "the chat", chat.where)
        self._check(chat, chat.answers[-len(rows) :], [row[-1].after for row in rows], remarks)
        return rows

    def stops(self) -> list[int]:
        """The tokens that end an answer and a call."""
        endings = (self._ending(is_call) for is_call in (False, True))
        return self._tokenizer.convert_tokens_to_ids([each.stop for each in endings if each.stop])

    def text(self, chat: Chat, count: int, prompted: bool) -> str:
        """What the template writes for the first `count` messages as they are."""
        if not self._tokenizer.chat_template:
            raise StagecutError(
                f"{chat.where} is a chat, but the tokenizer has no chat template. Use an instruction-tuned "
                "model, or give a Jinja file with --chat-template."
            )
        try:
            return self._tokenizer.apply_chat_template(
                chat.messages[:count],
                tools=chat.tools,
                tokenize=False,
                add_generation_prompt=prompted,
                chat_template=self._dated(self._tokenizer.get_chat_template(tools=chat.tools)),
                **chat.options,
            )
        except Exception as error:
            raise StagecutError(
                f"{chat.where}: the chat template refuses this chat: {error}. Correct or remove the record."
            ) from error

    def _with_date(self, template: str) -> str:
        """A template that writes the date must give a run the same tokens when it is resumed."""
        return _NOW.sub(lambda call: repr(self._today.strftime(call[2])), template)

    def _tried(self, messages: list[Message], tools: Any = None, prompted: bool = False) -> str:
        try:
            return self.text(Chat(messages, [], tools), len(messages), prompted)
        except StagecutError:
            return ""

    def _turns(self, chat: Chat, answers: list[int]) -> Iterator[Turn]:
        spoken = self._dialect.spoken(chat)
        for at in answers:
            before, after = self.text(spoken, at, True), self.text(spoken, at + 1, False)
            if not after.startswith(before):
                after = self._after_the_prompt(chat, at, before, after)
            ending = self._ending("tool_calls" in chat.messages[at])
            yield Turn(before, after.removesuffix(ending.surplus) + ending.text)

    def _after_the_prompt(self, chat: Chat, at: int, before: str, after: str) -> str:
        """The answer behind the context that generation will see, where a template writes two contexts."""
        messages = list(chat.messages)
        messages[at - 1] = messages[at - 1] | {"content": messages[at - 1]["content"] + MARK, "parts": None}
        marked = self._dialect.spoken(replace(chat, messages=messages))
        _, found, prompt = self.text(marked, at, True).rpartition(MARK)
        _, found_again, answer = self.text(marked, at + 1, False).rpartition(MARK)
        if found and found_again and before.endswith(prompt) and after.endswith(answer):
            return before.removesuffix(prompt) + answer
        return after

    def _find_ending(self, is_call: bool) -> _Ending:
        answer = sample_call(MARK) if is_call else sample_turn("assistant", MARK)
        messages = [sample_turn("user"), answer, sample_turn("tool" if is_call else "user")]
        spoken = self._dialect.spoken(Chat(messages, [], [sample_tool()] if is_call else None))
        texts = [self._tried(spoken.messages[:count], spoken.tools) for count in (2, 3)]
        if is_call and MARK not in texts[0]:
            return self._ending(False)
        closing, going_on = (text.partition(MARK)[2] for text in texts)
        shared, surplus = closing[: shared_length(closing, going_on)], ""
        special = [each.content for each in self._tokenizer.added_tokens_decoder.values() if each.special]
        stops = self._stops + ([stop] if is_call and (stop := self._ending(False).stop) else [])
        if closing != shared and self._tried(spoken.messages[:2], spoken.tools, prompted=True) == texts[0]:
            # Some templates open the next answer whether or not they are asked to.
            ends = (shared.index(each) + len(each) for each in stops + special if each in shared)
            cut = min(ends, default=len(shared))
            closing, surplus = closing[:cut], closing[cut:]
        return self._closed(closing, going_on[min(len(shared), len(closing)) :], stops, special)._replace(
            surplus=surplus
        )

    def _closed(self, closing: str, rest: str, stops: list[str], special: list[str]) -> _Ending:
        """The template writes `closing` behind an answer, and then `rest` if the chat goes on."""
        if stop := next((each for each in stops if each in closing), None):
            return _Ending("", stop)
        for tokens in (stops, special * self._may_add_stops):
            for token in filter(str.strip, tokens):
                if closing.rstrip().endswith(token):
                    return _Ending("", token)
            for token in filter(str.strip, tokens):
                # Some templates end a turn only with the next one's first token.
                if rest.lstrip().startswith(token):
                    return _Ending(rest[: rest.index(token)] + token, token)
        end = self._tokenizer.eos_token
        end = end if end in self._stops or not self._stops else self._stops[0]
        return _Ending(end or "", end)

    def _check(self, chat: Chat, ends: list[int], texts: list[str], remarks: Remarks) -> None:
        """Writes the chat again with a mark for each thing that it says, and looks for the marks."""
        marked, said = _marked(chat)
        written = [turn.after for turn in self._turns(marked, ends)]
        dropped = []
        for each in said:
            if any(each.mark in text for text in written):
                dropped += [f"a part of {each.what}"] * (not _is_copied(each.text, texts))
            elif each.is_needed:
                raise StagecutError(
                    f"{chat.where}: the chat template drops {each.what}, so a wrong answer would be learnt. "
                    "Give a template that writes it with --chat-template, or remove the record."
                )
            else:
                dropped.append(each.what)
        for what in dict.fromkeys(dropped):
            remarks.add(f"lose {what}, which the chat template drops", chat.where)


def _marked(chat: Chat) -> tuple[Chat, list[_Said]]:
    said: list[_Said] = []

    def mark(what: str, text: str = "", is_needed: bool = False) -> str:
        said.append(_Said(what, f"Qz{len(said)}said", text, is_needed))
        return said[-1].mark

    messages = []
    for index, given in enumerate(chat.messages):
        message, role, is_learnt = dict(given), given["role"], index in chat.answers
        if calls := given.get("tool_calls"):
            message["tool_calls"] = [
                with_function(call, arguments={"key": mark("a tool call", "", is_learnt)}) for call in calls
            ]
        if given["content"].strip():
            what = "the text beside a call" if calls else _TEXT_OF.get(role, f"the {role}'s text")
            texts = [each for each in given.get("parts") or [given["content"]] if each.strip()]
            marks = [mark(what, each, is_learnt and not calls) for each in texts]
            message |= {"content": "".join(marks), "parts": given.get("parts") and marks}
        if isinstance(given.get("reasoning"), str):
            message["reasoning"] = mark("the reasoning", given["reasoning"])
        if given.get("name") and role != "tool":
            message["name"] = mark("a speaker's name")
        messages.append(message)
    tools = chat.tools and [*chat.tools, sample_tool(mark("the list of tools"))]
    return replace(chat, messages=messages, tools=tools), said


def _is_copied(original: str, texts: list[str]) -> bool:
    def is_in(piece: str) -> bool:
        return any(piece.strip() in text for text in texts)

    return is_in(original) or all(map(is_in, _MARKUP.split(original)))
