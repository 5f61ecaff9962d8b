"""Brings the ways in which data sets write a chat into one form."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from stagecut import StagecutError
from stagecut.cli.data.records import CALL_ROLES, RESULT_ROLES, Chat, Message, parsed

#: Where data sets put a turn's reasoning, and where templates look for it.
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thought", "tool_plan")


def understood(chat: Chat) -> Chat:
    """The system prompt is a message, calls are `tool_calls`, and `answers` has no turn of weight 0.

    A message's reasoning is under `reasoning`, and the texts of a content that was a list under `parts`.
    """
    messages, answers = _system_turn(chat), []
    for index, given in enumerate(chat.messages):
        where = f"{chat.where}, message {index + 1}"
        if index in chat.answers and _is_learnt(given, where):
            answers.append(len(messages))
        messages.append(_message(given, where) | {"parts": chat.parts.get(index)})
    tools = [chat.tools] if isinstance(chat.tools, Mapping) else chat.tools or []
    if not isinstance(tools, list):
        raise StagecutError(f"{chat.where}: the tools are a {type(tools).__name__}. Write a JSON list.")
    tools = [parsed(each, "tools", chat.where) for each in tools]
    # Nothing is learnt from what follows the last answer.
    messages = messages[: max(answers, default=-1) + 1]
    return replace(chat, messages=messages, answers=answers, tools=tools or None, system="", parts={})


def function_of(call: Mapping[str, Any]) -> Any:
    """A call or a tool without its wrapping, which data sets and templates may or may not have."""
    return call.get("function", call)


def with_function(call: Mapping[str, Any], **changes: Any) -> Message:
    return {**call, "function": call["function"] | changes} if "function" in call else {**call, **changes}


def _system_turn(chat: Chat) -> list[Message]:
    first = chat.messages[0]
    if not chat.system or (first["role"] == "system" and first["content"].strip() == chat.system.strip()):
        return []
    if first["role"] == "system":
        raise StagecutError(f"{chat.where}: the 'system' column and the system message differ. Keep one.")
    return [{"role": "system", "content": chat.system}]


def _is_learnt(message: Message, where: str) -> bool:
    weight = message.get("weight", message.get("train", 1))
    if weight not in (0, 1, "0", "1"):
        raise StagecutError(f"{where}: its weight is {weight!r}. Use 1 to learn a turn, and 0 not to.")
    return weight in (1, "1")


def _message(given: Message, where: str) -> Message:
    message = {key: value for key, value in given.items() if key not in ("weight", "train")}
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if message["role"] in CALL_ROLES:
        calls, message["role"], message["content"] = message["content"], "assistant", ""
    elif message["role"] in RESULT_ROLES:
        message["role"] = "tool"
    if calls := parsed(calls or [], "calls", where):
        is_standard = "tool_calls" in given
        calls = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [_call(parsed(each, "calls", where), is_standard, where) for each in calls]
    if key := next(
        (key for key in REASONING_KEYS if message.get(key) and not isinstance(message[key], str | bool)), None
    ):
        raise StagecutError(
            f"{where}: {key!r} holds a {type(message[key]).__name__}, not text. Make it a string."
        )
    thoughts = [message.pop(key) for key in REASONING_KEYS if isinstance(message.get(key), str)]
    if reasoning := "\n\n".join(dict.fromkeys(each for each in thoughts if each.strip())):
        message["reasoning"] = reasoning
    return message


def _call(call: Any, is_standard: bool, where: str) -> Message:
    function = function_of(call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise StagecutError(f'{where}: a call must be like {{"name": "...", "arguments": {{...}}}}.')
    if not is_standard and "function" not in call:
        call = {"type": "function", "function": call}
    arguments = function.get("arguments", function.get("parameters")) or {}
    return with_function(call, arguments=_decoded(arguments))


def _decoded(arguments: Any) -> Any:
    """Text that is not JSON stays text, for a template that takes the arguments as a string."""
    try:
        return json.loads(arguments, strict=False) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        return arguments
