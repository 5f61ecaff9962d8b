"""Finds the form in which a chat template wants its messages, by trying each with marked text."""

import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from stagecut import StagecutError
from stagecut.cli.data.chats import REASONING_KEYS, function_of, with_function
from stagecut.cli.data.records import Chat, Message

MARK, _OTHER_MARK = "Qz7mark", "Qz7other"
#: Names to try for a role, the usual one first.
_NAMES = {"tool": ("tool", "observation", "ipython", "function"), "developer": ("developer", "system")}
_CONTENT_FORMS: dict[str, Callable[[list[str]], Any]] = {
    "parts": lambda texts: [{"type": "text", "text": text} for text in texts],
    "string": "".join,
    "one part": lambda texts: [{"type": "text", "text": "".join(texts)}],
}
#: A list that was printed as it is, a dict printed by Python, and JSON that was encoded twice.
_MISREAD = re.compile(rf"""text["']: ?["']{MARK}|\{{'key': '{MARK}|\\"{MARK}""")


class _CallForm(NamedTuple):
    as_string: bool
    wrapped: bool
    #: Whether a turn that only calls has None for its content, and whether calls must have ids.
    no_content: bool
    ids: bool


def sample_turn(role: str, content: str = "text") -> Message:
    return {"role": role, "content": content}


def sample_call(value: str = "value") -> Message:
    call = {"type": "function", "function": {"name": "act", "arguments": {"key": value}}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def sample_tool(name: str = "act") -> Message:
    properties = {"key": {"type": "string", "description": "What to act on."}}
    parameters = {"type": "object", "properties": properties, "required": ["key"]}
    return {"type": "function", "function": {"name": name, "description": "Acts.", "parameters": parameters}}


class Dialect:
    """`render` takes messages and tools, and returns "" if the template refuses them."""

    def __init__(self, render: Callable[[list[Message], Any], str]) -> None:
        self._render = render
        self._role_form, self._call_form = cache(self._find_role_form), cache(self._find_call_form)
        self._reasoning_keys, self._wraps_tools = cache(self._find_reasoning), cache(self._find_tool_form)

    def spoken(self, chat: Chat) -> Chat:
        """An `understood` chat, in the template's form."""
        calls = [call for each in chat.messages for call in each.get("tool_calls", ())]
        form = self._call_form("function" in calls[0]) if calls else None
        try:
            messages = _with_calls([self._message(each) for each in chat.messages], form)
        except ValueError as error:
            raise StagecutError(f"{chat.where}: {error}. Correct or remove the record.") from error
        tools = chat.tools and [
            _wrapped(each, self._wraps_tools("function" in each)) if _is_function(each) else each
            for each in chat.tools
        ]
        return replace(chat, messages=messages, tools=tools)

    def _message(self, given: Message) -> Message:
        message = dict(given)
        parts = message.pop("parts", None)
        message["role"], form = self._role_form(given["role"], bool(parts))
        message["content"] = _CONTENT_FORMS[form](parts or [given["content"]])
        if reasoning := message.pop("reasoning", None):
            message |= dict.fromkeys(self._reasoning_keys(), reasoning)
        return message

    def _writes(self, messages: list[Message], tools: Any = None, marks: str = MARK) -> bool:
        text = self._render(messages, tools)
        return all(mark in text for mark in marks.split()) and not _MISREAD.search(text)

    def _find_role_form(self, role: str, has_parts: bool) -> tuple[str, str]:
        forms = list(_CONTENT_FORMS)[not has_parts :]
        for name, form in itertools.product(_NAMES.get(role, [role]), forms):
            marked = {"role": name, "content": _CONTENT_FORMS[form]([MARK, _OTHER_MARK])}
            if any(self._writes(each, None, f"{MARK} {_OTHER_MARK}") for each in self._around(role, marked)):
                return name, form
        return role, "string"

    def _around(self, role: str, marked: Message) -> Iterator[list[Message]]:
        """Chats in which such a turn is at home. The other turns' form may not be known yet."""
        for form in ("string", "one part"):
            asked, answered = (
                {"role": each, "content": _CONTENT_FORMS[form](["text"])} for each in ("user", "assistant")
            )
            if role == "tool":
                messages = [asked, self._message(sample_call()), marked, answered]
                yield _with_calls(messages, self._call_form(True))
            else:
                usual = {"user": [marked, answered], "assistant": [asked, marked]}
                yield usual.get(role, [marked, asked, answered])

    def _find_call_form(self, wrapped: bool) -> _CallForm | None:
        messages = [self._message(sample_turn("user")), self._message(sample_call(MARK))]
        either = (False, True)
        for form in itertools.starmap(
            _CallForm, itertools.product(either, (wrapped, not wrapped), either, either)
        ):
            if any(self._writes(_with_calls(messages, form), tools) for tools in (None, [sample_tool()])):
                return form
        return None

    def _find_reasoning(self) -> list[str]:
        """The first key that the template writes in an answer, and the first that it writes beside a call."""
        found = []
        for turn, form in ((sample_turn("assistant"), None), (sample_call(), self._call_form(True))):
            asked, answer = _with_calls([self._message(sample_turn("user")), self._message(turn)], form)
            found += [key for key in REASONING_KEYS if self._writes([asked, answer | {key: MARK}])][:1]
        return found or [REASONING_KEYS[0]]

    def _find_tool_form(self, wrapped: bool) -> bool:
        messages = [self._message(sample_turn(role)) for role in ("user", "assistant")]
        forms = (wrapped, not wrapped)
        return next(
            (each for each in forms if self._writes(messages, [_wrapped(sample_tool(MARK), each)])), wrapped
        )


def _is_function(tool: Any) -> bool:
    return (
        isinstance(tool, Mapping) and isinstance(function_of(tool), Mapping) and "name" in function_of(tool)
    )


def _wrapped(item: Message, wrapped: bool) -> Message:
    if wrapped == ("function" in item):
        return item
    identity = {"id": item["id"]} if "id" in item else {}
    return {"type": "function", **identity, "function": item} if wrapped else identity | item["function"]


def _with_calls(messages: list[Message], form: _CallForm | None) -> list[Message]:
    if form is None:
        return messages
    result, numbers = [], itertools.count()
    unanswered: list[str] = []
    for message in map(dict, messages):
        if calls := [_call(each, form) for each in message.get("tool_calls", ())]:
            if form.ids:
                calls = [{"id": f"call{next(numbers):05}", **call} for call in calls]
                unanswered = [call["id"] for call in calls]
            if form.no_content and not message["content"]:
                message["content"] = None
            message["tool_calls"] = calls
        elif message["role"] in _NAMES["tool"] and unanswered:
            message.setdefault("tool_call_id", unanswered.pop(0))
        result.append(message)
    return result


def _call(call: Message, form: _CallForm) -> Message:
    arguments = function_of(call)["arguments"]
    if form.as_string and not isinstance(arguments, str):
        call = with_function(call, arguments=json.dumps(arguments, ensure_ascii=False, default=str))
    elif not form.as_string and not isinstance(arguments, Mapping):
        raise ValueError(f"the arguments of the call to {function_of(call)['name']!r} are not a JSON object")
    return _wrapped(call, form.wrapped)
