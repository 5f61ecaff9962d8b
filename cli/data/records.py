"""Finds the columns to train on, and turns a row of them into a checked record."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from stagecut import StagecutError
from stagecut.cli.data.lines import MAX_RECORD_CHARACTERS, too_long
from stagecut.cli.data.reading import Reading

_CHAT_COLUMNS = ("messages", "conversations", "conversation", "chat")
_PAIR_COLUMNS = (("prompt", "completion"), ("prompt", "response"))
_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython", "observation")
_ROLE_ALIASES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
_MESSAGE_KEYS = {"from": "role", "value": "content"}
_SURROGATE = re.compile("[\ud800-\udfff]")

Message = dict[str, Any]


@dataclass(frozen=True)
class Text:
    text: str
    where: str = field(default="", compare=False)


@dataclass(frozen=True)
class Pair:
    prompt: str
    completion: str
    where: str = field(default="", compare=False)


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    #: The indices of the assistant's turns to learn.
    answers: list[int]
    tools: Any = None
    where: str = field(default="", compare=False)


Record = Text | Pair | Chat


@dataclass(frozen=True)
class Columns:
    #: "text", "chat" or "pair". A pair's last name is the completion's.
    kind: str
    names: tuple[str, ...]


def plain_name(name: object) -> str:
    return " ".join(str(name).split()).casefold()


def find_columns(names: Iterable[object], reading: Reading) -> Columns | None:
    present = {plain_name(name) for name in names}
    return next((each for each in _candidates(reading) if present.issuperset(each.names)), None)


def no_columns(where: str, names: Iterable[object], reading: Reading) -> StagecutError:
    found = ", ".join(repr(str(name)[:40]) for name in list(names)[:12]) or "none"
    wanted = "; ".join(" and ".join(each.names) for each in _candidates(reading))
    return StagecutError(
        f"{where}: the columns are {found}, but training needs one of: {wanted}. Name yours with "
        "--text-column, with --prompt-column and --completion-column, or with --chat-column."
    )


def _candidates(reading: Reading) -> list[Columns]:
    if reading.text_column:
        return [Columns("text", (plain_name(reading.text_column),))]
    if reading.chat_column:
        return [Columns("chat", (plain_name(reading.chat_column),))]
    if reading.prompt_column or reading.completion_column:
        names = [*(reading.prompt_column or ["prompt"]), reading.completion_column or "completion"]
        return [Columns("pair", tuple(map(plain_name, names)))]
    return [
        *(Columns("chat", (name,)) for name in _CHAT_COLUMNS),
        *(Columns("pair", names) for names in _PAIR_COLUMNS),
        Columns("text", ("text",)),
    ]


def is_blank(value: object) -> bool:
    return value is None or value != value or (isinstance(value, str) and not value.strip())


def to_record(row: Iterable[tuple[object, Any]], columns: Columns, where: str) -> Record | None:
    """`row` has pairs of name and value. Returns None for a row with nothing in the columns."""
    cells: dict[str, Any] = {}
    for key, value in row:
        name = plain_name(key)
        if name in cells and name in columns.names:
            raise StagecutError(f"{where}: there are two columns named {name!r}. Rename or remove one.")
        cells[name] = value
    if missing := [name for name in columns.names if name not in cells]:
        raise StagecutError(
            f"{where}: {missing[0]!r} is missing. Give every record the columns of the first: "
            f"{', '.join(columns.names)}."
        )
    *prompts, last = values = [cells[name] for name in columns.names]
    if all(map(is_blank, values)):
        return None
    if columns.kind == "text":
        return Text(_text(last, columns.names[0], where), where)
    if columns.kind == "chat":
        return _chat([], _messages(last, where), cells.get("tools"), where)
    if is_blank(last) or all(map(is_blank, prompts)):
        empty = columns.names[-1 if is_blank(last) else 0]
        raise StagecutError(f"{where}: {empty!r} is empty. Fill it in, or remove the record.")
    if len(prompts) == 1 and isinstance(prompts[0], list) and isinstance(last, list):
        return _chat(_messages(prompts[0], where), _messages(last, where), cells.get("tools"), where)
    texts = [_text(cells[name], name, where) for name in columns.names if not is_blank(cells[name])]
    return Pair("\n\n".join(texts[:-1]), texts[-1], where)


def _text(value: object, name: str, where: str) -> str:
    if isinstance(value, int | float | Decimal) and not isinstance(value, bool):
        return str(value)
    if not isinstance(value, str):
        raise StagecutError(f"{where}: {name!r} holds a {type(value).__name__}, not text. Make it a string.")
    if len(value) > MAX_RECORD_CHARACTERS:
        raise too_long(where)
    if half := _SURROGATE.search(value):
        raise StagecutError(
            f"{where}: {name!r} has half of a character, \\u{ord(half[0]):x}, as when text is cut inside an "
            "emoji. Remove it."
        )
    return value


def _chat(context: list[Message], turns: list[Message], tools: Any, where: str) -> Chat:
    answers = [
        index for index, each in enumerate(turns, len(context)) if each["role"] == "assistant" and index
    ]
    if not answers:
        roles = ", ".join(dict.fromkeys(each["role"] for each in turns)) or "none"
        raise StagecutError(
            f"{where}: the chat has no assistant turn that answers another (its roles: {roles}). "
            "Add one, or remove the record."
        )
    if sum(len(each["content"]) for each in context + turns) > MAX_RECORD_CHARACTERS:
        raise too_long(where)
    return Chat(context + turns, answers, None if is_blank(tools) else _parsed(tools, "tools", where), where)


def _parsed(value: Any, what: str, where: str) -> Any:
    """A table's cell holds a list as JSON."""
    try:
        return json.loads(value, strict=False) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise StagecutError(
            f"{where}: the {what} are not valid JSON ({error}). Write a JSON list."
        ) from error


def _messages(value: Any, where: str) -> list[Message]:
    value = _parsed(value, "messages", where)
    if not isinstance(value, list) or not all(isinstance(each, Mapping) for each in value):
        raise StagecutError(
            f'{where}: a chat must be a list like [{{"role": "user", "content": "..."}}, ...].'
        )
    return [_message(each, f"{where}, message {number}") for number, each in enumerate(value, 1)]


def _message(given: Mapping[str, Any], where: str) -> Message:
    # Arrow gives every message the keys of all the others, as None.
    named = {plain_name(key): value for key, value in given.items() if value is not None}
    message = {_MESSAGE_KEYS.get(key, key): value for key, value in named.items()}
    if "role" not in message or not ("content" in message or "tool_calls" in message):
        raise StagecutError(f"{where}: a message needs a role and content, and has: {', '.join(named)}.")
    role, content = plain_name(message["role"]), message.get("content", "")
    role = _ROLE_ALIASES.get(role, role)
    if role not in _ROLES:
        # Many templates drop such a turn without a word.
        raise StagecutError(f"{where}: the role {role[:40]!r} is unknown. Use one of: {', '.join(_ROLES)}.")
    if isinstance(content, list):
        if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content):
            raise StagecutError(f"{where}: a part of its content is not text. Remove images and audio.")
        content = "".join(part["text"] for part in content)
    return {**message, "role": role, "content": _text(content, "content", where)}
