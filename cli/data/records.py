"""Turns a row of a file into a checked record."""

import itertools
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from stagecut import StagecutError
from stagecut.cli.data.columns import MASK_COLUMNS, Columns, plain_name
from stagecut.cli.data.lines import MAX_RECORD_CHARACTERS, too_long
from stagecut.cli.data.rows import IGNORED

#: Turns whose content is a call as JSON, and turns with a call's result.
CALL_ROLES = ("function_call", "tool_call")
RESULT_ROLES = ("tool", "function", "ipython", "observation", "function_response", "tool_response")
_ROLES = ("system", "developer", "user", "assistant", *CALL_ROLES, *RESULT_ROLES)
_ROLE_ALIASES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
_MESSAGE_KEYS = {"from": "role", "value": "content"}
_SURROGATE = re.compile("[\ud800-\udfff]")
_WRITTEN_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")
# The prompt of Stanford Alpaca, which programs that serve such models write too.
_ALPACA = (
    "Below is an instruction that describes a task{}. "
    "Write a response that appropriately completes the request."
)
_ALPACA_INPUT = ", paired with an input that provides further context"

Message = dict[str, Any]


@dataclass(frozen=True)
class Text:
    text: str
    where: str = field(default="", compare=False, repr=False)


@dataclass(frozen=True)
class Pair:
    prompt: str
    completion: str
    where: str = field(default="", compare=False, repr=False)
    #: What a causal model reads between the two.
    gap: str = field(default="", compare=False)


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    #: The indices of the assistant's turns to learn.
    answers: list[int]
    tools: Any = None
    where: str = field(default="", compare=False, repr=False)
    #: From columns beside the messages: a system prompt, and variables for the template.
    system: str = ""
    options: Mapping[str, Any] = field(default_factory=dict)
    #: By message, the texts of a content that was a list. The message has them joined.
    parts: Mapping[int, list[str]] = field(default_factory=dict, compare=False)


@dataclass(frozen=True)
class Instruction:
    """A record in Alpaca's columns. `history` has earlier instructions, each with its output."""

    instruction: str
    input: str
    output: str
    system: str = ""
    history: tuple[tuple[str, str], ...] = ()
    where: str = field(default="", compare=False, repr=False)

    def as_chat(self) -> Chat:
        texts = [*itertools.chain(*self.history), _paragraphs(self.instruction, self.input), self.output]
        roles = itertools.cycle(["user", "assistant"])
        messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
        return Chat(messages, list(range(1, len(messages), 2)), None, self.where, self.system)

    def as_pair(self, seq2seq: bool) -> Pair:
        if seq2seq:
            texts = [self.system, *itertools.chain(*self.history), self.instruction, self.input]
        else:
            texts = [self.system or _ALPACA.format(_ALPACA_INPUT if self.input else "")]
            texts += [f"### Instruction:\n{asked}\n\n### Response:\n{said}" for asked, said in self.history]
            texts += [f"### Instruction:\n{self.instruction}", self.input and f"### Input:\n{self.input}"]
            texts += ["### Response:\n"]
        return Pair(_paragraphs(*texts), self.output, self.where)


@dataclass(frozen=True)
class Tokens:
    input_ids: list[int]
    #: None to learn every token.
    labels: list[int] | None = None
    #: In a record that was packed, where each sequence after the first begins.
    starts: tuple[int, ...] = ()
    where: str = field(default="", compare=False, repr=False)


Record = Text | Pair | Chat | Instruction | Tokens


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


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
        return Text(checked_text(last, columns.names[0], where), where)
    if columns.kind == "chat":
        return _chat([], last, cells, where)
    if columns.kind == "tokens":
        return _tokens(cells, columns.names[0], where)
    if is_blank(last) or all(map(is_blank, prompts)):
        empty = columns.names[-1 if is_blank(last) else 0]
        raise StagecutError(f"{where}: {empty!r} is empty. Fill it in, or remove the record.")
    if columns.kind == "pair" and len(prompts) == 1 and _are_messages(prompts[0]) and _are_messages(last):
        return _chat(prompts[0], last, cells, where)
    *texts, answer = [
        checked_text(cells[name], name, where) for name in columns.names if not is_blank(cells[name])
    ]
    if columns.kind == "instruction":
        more = _paragraphs(*(_optional_text(cells, name, where) for name in ("input", "context")))
        return Instruction(texts[0], more, answer, _system(cells, where), _history(cells, where), where)
    is_apart = len(prompts) == 1 or texts[-1][-1].isspace() or answer[0].isspace()
    return Pair(_paragraphs(*texts), answer, where, "" if is_apart else "\n\n")


def _are_messages(value: object) -> bool:
    return isinstance(value, list) or (isinstance(value, str) and bool(_WRITTEN_MESSAGES.match(value)))


def _optional_text(cells: Mapping[str, Any], name: str, where: str) -> str:
    return "" if is_blank(cells.get(name)) else checked_text(cells[name], name, where)


def _optional_json(cells: Mapping[str, Any], name: str, where: str) -> Any:
    return None if is_blank(cells.get(name)) else parsed(cells[name], name, where)


def _system(cells: Mapping[str, Any], where: str) -> str:
    return _optional_text(cells, "system", where) or _optional_text(cells, "system_prompt", where)


def _history(cells: Mapping[str, Any], where: str) -> tuple[tuple[str, str], ...]:
    pairs = _optional_json(cells, "history", where) or []
    if not isinstance(pairs, list) or not all(isinstance(each, list) and len(each) == 2 for each in pairs):
        raise StagecutError(f"""{where}: 'history' must be a list like [["instruction", "output"], ...].""")
    return tuple(
        (checked_text(asked, "history", where), checked_text(said, "history", where)) for asked, said in pairs
    )


def _is_whole(value: object) -> bool:
    return isinstance(value, int) or (isinstance(value, float) and value.is_integer())


def _tokens(cells: Mapping[str, Any], name: str, where: str) -> Tokens:
    def numbers(column: str, length: int | None = None) -> list[int] | None:
        values = _optional_json(cells, column, where)
        if values is None:
            return None
        if not isinstance(values, list) or not all(map(_is_whole, values)):
            raise StagecutError(f"{where}: {column!r} must be a list of whole numbers, like [1, 2, 3].")
        if wrong := [each for each in values if each < 0 and (column, each) != ("labels", IGNORED)]:
            raise StagecutError(
                f"{where}: {column!r} has {wrong[0]}. Only a label may be negative: {IGNORED}."
            )
        if length not in (None, len(values)):
            raise StagecutError(
                f"{where}: {column!r} has {len(values)} values for {length} tokens. Match them."
            )
        return list(map(int, values))

    ids, labels = numbers(name) or [], numbers("labels")
    # A sequence-to-sequence model's labels have a length of their own.
    is_aligned = labels is None or len(labels) == len(ids)
    for mask in filter(None, (numbers(each, len(ids)) for each in MASK_COLUMNS if is_aligned)):
        labels = [label if learnt else IGNORED for label, learnt in zip(labels or ids, mask, strict=True)]
    positions = numbers("position_ids", len(ids))
    if lengths := numbers("seq_lengths"):
        if sum(lengths) > len(ids):
            raise StagecutError(
                f"{where}: 'seq_lengths' add up to more than its {len(ids)} tokens. Match them."
            )
        positions = [at for length in [*lengths, len(ids) - sum(lengths)] for at in range(length)]
    if attended := numbers("attention_mask", len(ids)):
        if not positions and max(attended) > 1:  # It numbers the sequences of a packed row.
            positions = [at for _, run in itertools.groupby(attended) for at, _ in enumerate(run)]
        ids, positions = (
            list(itertools.compress(ids, attended)),
            list(itertools.compress(positions or (), attended)),
        )
        labels = list(itertools.compress(labels, attended)) if labels and is_aligned else labels
    starts = tuple(at for at, (a, b) in enumerate(itertools.pairwise(positions or ()), 1) if b <= a)
    return Tokens(ids, labels, starts, where)


def checked_text(value: object, name: str, where: str) -> str:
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


def _chat(prompt: Any, completion: Any, cells: Mapping[str, Any], where: str) -> Chat:
    context, turns = _messages(prompt, where), _messages(completion, where)
    messages, roles_learnt = context + turns, ("assistant", *CALL_ROLES)
    parts = {index: texts for index, each in enumerate(messages) if (texts := each.pop("parts"))}
    answers = [
        index for index, each in enumerate(turns, len(context)) if each["role"] in roles_learnt and index
    ]
    if not answers:
        roles = ", ".join(dict.fromkeys(each["role"] for each in turns)) or "none"
        raise StagecutError(
            f"{where}: the chat has no assistant turn that answers another (its roles: {roles}). "
            "Add one, or remove the record."
        )
    if sum(len(each["content"]) for each in messages) > MAX_RECORD_CHARACTERS:
        raise too_long(where)
    tools = _optional_json(cells, "tools", where)
    tools = _optional_json(cells, "functions", where) if tools is None else tools
    options = _optional_json(cells, "chat_template_kwargs", where) or {}
    if not isinstance(options, Mapping):
        raise StagecutError(f"{where}: 'chat_template_kwargs' must be a JSON object.")
    return Chat(messages, answers, tools, where, _system(cells, where), options, parts)


def parsed(value: Any, what: str, where: str) -> Any:
    """A table's cell holds a list as JSON."""
    try:
        return json.loads(value, strict=False) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise StagecutError(
            f"{where}: the {what} are not valid JSON ({error}). Write them as `json.dumps` does."
        ) from error


def _messages(value: Any, where: str) -> list[Message]:
    value = parsed(value, "messages", where)
    if not isinstance(value, list) or not all(isinstance(each, Mapping) for each in value):
        raise StagecutError(
            f'{where}: a chat must be a list like [{{"role": "user", "content": "..."}}, ...].'
        )
    return [_message(each, f"{where}, message {number}") for number, each in enumerate(value, 1)]


def _message(given: Mapping[str, Any], where: str) -> Message:
    # pandas writes NaN for a key that only other messages have.
    named = {plain_name(key): value for key, value in given.items() if value is not None and value == value}
    message = {_MESSAGE_KEYS.get(key, key): value for key, value in named.items()}
    if "role" not in message or not message.keys() & {"content", "tool_calls", "function_call"}:
        raise StagecutError(f"{where}: a message needs a role and content, and has: {', '.join(named)}.")
    role, content = plain_name(message["role"]), message.get("content", "")
    role = _ROLE_ALIASES.get(role, role)
    if role not in _ROLES:
        # Many templates drop such a turn without a word.
        raise StagecutError(f"{where}: the role {role[:40]!r} is unknown. Use one of: {', '.join(_ROLES)}.")
    parts = None
    if (
        role in (*CALL_ROLES, *RESULT_ROLES)
        and isinstance(content, Mapping | list)
        and not _are_texts(content)
    ):
        content = json.dumps(content, ensure_ascii=False, default=str)
    elif isinstance(content, list):
        if not _are_texts(content):
            raise StagecutError(f"{where}: a part of its content is not text. Remove images and audio.")
        parts = [part["text"] for part in content]
        content = "".join(parts)
    return {**message, "role": role, "content": checked_text(content, "content", where), "parts": parts}


def _are_texts(parts: Any) -> bool:
    return isinstance(parts, list) and all(
        isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in parts
    )
