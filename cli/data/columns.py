"""Finds the columns to train on."""

from collections.abc import Iterable
from dataclasses import dataclass

from stagecut import StagecutError
from stagecut.cli.data.reading import Reading

_CHAT_COLUMNS = ("messages", "conversations", "conversation", "chat")
_PAIR_COLUMNS = (("prompt", "completion"), ("prompt", "response"))
_INSTRUCTION_COLUMNS = (("instruction", "output"), ("instruction", "response"))
#: Each has a 1 for every token to learn.
MASK_COLUMNS = ("completion_mask", "assistant_masks", "loss_mask")
_BESIDE_A_CHAT = ("system", "system_prompt", "tools", "functions", "chat_template_kwargs")
#: By kind, the columns that are read where a record has them.
OPTIONAL = {
    "text": (),
    "pair": (),
    "chat": _BESIDE_A_CHAT,
    "instruction": ("input", "context", "history", "system", "system_prompt"),
    "tokens": ("labels", "attention_mask", "position_ids", "seq_lengths", *MASK_COLUMNS),
}


@dataclass(frozen=True)
class Columns:
    #: A key of `OPTIONAL`. The last name of a pair or an instruction is the answer's.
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
    named = {"text": reading.text_column, "chat": reading.chat_column, "tokens": reading.tokens_column}
    if chosen := [Columns(kind, (plain_name(name),)) for kind, name in named.items() if name]:
        return chosen
    if reading.prompt_column or reading.completion_column:
        names = [*(reading.prompt_column or ["prompt"]), reading.completion_column or "completion"]
        return [Columns("pair", tuple(map(plain_name, names)))]
    return [
        *(Columns("chat", (name,)) for name in _CHAT_COLUMNS),
        *(Columns("pair", names) for names in _PAIR_COLUMNS),
        Columns("text", ("text",)),
        *(Columns("instruction", names) for names in _INSTRUCTION_COLUMNS),
        Columns("tokens", ("input_ids",)),
    ]
