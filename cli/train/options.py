"""What to train, on what and how. Each field is also a flag of `stagecut train`."""

# ruff: noqa: RUF009  (`_option` returns a `field`)

import codecs
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from stagecut import StagecutError
from stagecut.cli.attention import IMPLEMENTATIONS
from stagecut.cli.data.reading import TEXT_UNITS, Reading

MAX_BATCH_ROWS = 2**20
MAX_LENGTH = 2**24

Name = str | os.PathLike[str]


def _option(group: str, kind: type, default: Any, text: str, **rules: Any) -> Any:
    """`rules` may have `choices`, `many`, and the bounds `least`, `most` and `below`."""
    return field(default=default, metadata={"group": group, "kind": kind, "help": text, **rules})


@dataclass(frozen=True, kw_only=True)
class TrainOptions:
    model: Name
    trust_remote_code: bool = False
    revision: str | None = None
    attention: str | None = None
    tokenizer: Name | None = _option("model", str, None, "a hub name or folder (default: the model's)")
    from_scratch: bool = _option("model", bool, False, "initialise the weights from --seed")
    lora_rank: int | None = _option(
        "model", int, None, "train only a LoRA adapter of this rank", least=1, most=4096
    )
    lora_alpha: float | None = _option(
        "model", float, None, "LoRA's scale (default: twice the rank)", least=0
    )
    lora_dropout: float | None = _option(
        "model", float, None, "on LoRA's inputs (default: 0)", least=0, below=1
    )
    lora_targets: Sequence[str] = _option(
        "model", str, (), "modules to adapt (default: linear ones)", many=True
    )
    gradient_checkpointing: bool = _option("model", bool, False, "recompute activations to save memory")

    data: Name | Sequence[Name] = _option(
        "data", str, (), "text, JSON, CSV or Parquet files, or a hub name", many=True
    )
    data_weights: Sequence[float] = _option(
        "data", float, (), "mix: each --data name's share of the rows", many=True, least=0
    )
    stream: bool = _option("data", bool, False, "read the data while training, and store none of it")
    preview: bool = _option("data", bool, False, "show the first rows as the model reads them; train nothing")
    text_column: str | None = _option("data", str, None, "learn all of this column")
    prompt_column: str | Sequence[str] = _option("data", str, (), "context; several are joined", many=True)
    completion_column: str | None = _option("data", str, None, "learn this column, given the prompt")
    chat_column: str | None = _option("data", str, None, "learn the assistant's turns in this column")
    tokens_column: str | None = _option("data", str, None, "learn this column of token numbers")
    chat_template: Name | None = _option("data", str, None, "a Jinja file in place of the tokenizer's")
    text_unit: str = _option("data", str, "line", "one record of a text file", choices=TEXT_UNITS)
    encoding: str | None = _option("data", str, None, "of files that are not UTF-8 or UTF-16, such as cp1252")
    subset: str | None = _option("data", str, None, "the configuration of a hub data set")
    split: str = _option("data", str, "train", "of a hub data set")
    max_length: int | None = _option(
        "data",
        int,
        None,
        "tokens in a row (default: the model's limit, at most 1024)",
        least=2,
        most=MAX_LENGTH,
    )
    pack: bool = _option("data", bool, False, "fill each row with several records")
    pad_multiple: int = _option("data", int, 32, "round each batch's length up to this", least=1)

    steps: int | None = _option("training", int, None, "optimizer steps", least=1)
    epochs: float | None = _option("training", float, None, "passes over the data (default: 1)", least=0)
    batch_size: int = _option(
        "training", int, 8, "rows in a step, over all replicas", least=1, most=MAX_BATCH_ROWS
    )
    optimizer: str = _option("training", str, "adamw", "the update rule", choices=("adamw", "muon"))
    lr: float | None = _option(
        "training", float, None, "the peak rate (default: 5e-5; 2e-4 for LoRA)", least=0, most=1
    )
    warmup: int | None = _option(
        "training", int, None, "steps to reach it (default: a twentieth of all)", least=0
    )
    decay: str = _option("training", str, "cosine", "after that", choices=("cosine", "linear", "constant"))
    weight_decay: float = _option("training", float, 0.01, "for matrices only", least=0, most=10)
    clip: float = _option("training", float, 1.0, "the largest gradient norm; 0 for no limit", least=0)
    seed: int = _option(
        "training", int, 0, "for the data's order, dropout and new weights", least=0, below=2**32
    )

    eval_data: Name | Sequence[Name] = _option("evaluation", str, (), "files or a hub name", many=True)
    eval_split: str | None = _option("evaluation", str, None, "a split of the hub data set")
    eval_fraction: float | None = _option(
        "evaluation", float, None, "hold out this share of the rows", least=0, below=1
    )
    eval_every: int | None = _option(
        "evaluation", int, None, "steps apart (default: at the start and end)", least=1
    )
    sample_prompts: Sequence[str] = _option(
        "evaluation", str, (), "print what the model writes after each of these", many=True
    )
    sample_tokens: int = _option("evaluation", int, 48, "the most that a sample has", least=1)

    output: Name = _option("output", str, "", "a new or empty folder, or an earlier run's to resume it")
    save_every: int = _option(
        "output", int, 500, "steps between checkpoints; 0 saves only on a signal", least=0
    )
    keep_checkpoints: int = _option("output", int, 2, "the newest ones", least=1)
    log_every: int = _option("output", int, 10, "steps between progress lines", least=1)
    trace_step: int | None = _option(
        "output", int, None, "write a Chrome trace of this step to logs/", least=1
    )

    in_process: bool = _option("processes", bool, False, "run every stage in this process, as for a debugger")
    timeout: float = _option("processes", float, 1800.0, "seconds that a rank waits for another", least=1)

    def __post_init__(self) -> None:
        for each in fields(self):
            value = getattr(self, each.name)
            if each.metadata.get("many"):
                values = value if isinstance(value, list | tuple) else [value]
                value = tuple(_checked(each.name, item, each.metadata) for item in values)
            elif value is not None or each.default is not None:
                value = _checked(each.name, value, each.metadata)
            object.__setattr__(self, each.name, value)
        if self.attention is not None:
            _checked("attention", self.attention, {"choices": IMPLEMENTATIONS})
        self._check_together()

    def _check_together(self) -> None:
        for name in ("data",) if self.preview else ("data", "output"):
            if not getattr(self, name):
                raise StagecutError(
                    f"{flag(name)} is missing. Training needs --data FILE and --output FOLDER."
                )
        for name in ("epochs", "eval_fraction", "lora_alpha", "lr"):
            if getattr(self, name) == 0:
                raise StagecutError(f"{flag(name)} 0 is not valid. Use a number above 0, or leave it out.")
        for names in (
            ("steps", "epochs"),
            ("eval_fraction", "eval_data"),
            ("eval_fraction", "eval_split"),
            ("lora_rank", "from_scratch"),
            ("text_column", "chat_column", "tokens_column", "prompt_column"),
            ("text_column", "chat_column", "tokens_column", "completion_column"),
            ("stream", "eval_fraction"),
        ):
            if len(given := [flag(name) for name in names if getattr(self, name)]) > 1:
                raise StagecutError(f"{' and '.join(given)} exclude each other. Give one of them.")
        for name in ("lora_alpha", "lora_dropout", "lora_targets"):
            if getattr(self, name) and not self.lora_rank:
                raise StagecutError(f"{flag(name)} has no effect without LoRA. Add --lora-rank.")
        if self.stream and not self.steps and not self.preview:
            raise StagecutError("--stream cannot count the rows of an epoch. Give --steps.")
        if self.data_weights and (len(self.data_weights) != len(self.data) or 0 in self.data_weights):  # type: ignore[arg-type]
            raise StagecutError(
                "--data-weights needs one number above 0 for each name in --data. Put a pattern of files in "
                "quotes, as in 'web/*.jsonl', to give them one weight."
            )
        if self.eval_every and not (
            self.eval_data or self.eval_split or self.eval_fraction or self.sample_prompts
        ):
            raise StagecutError(
                "--eval-every has nothing to evaluate. Add --eval-data, --eval-fraction or --sample-prompts."
            )
        try:
            "".encode(codecs.lookup(self.encoding or "utf-8").name)
        except LookupError as error:
            raise StagecutError(
                f"--encoding {self.encoding} is unknown. Use a name such as cp1252."
            ) from error

    def reading(self) -> Reading:
        same = {each.name: getattr(self, each.name) for each in fields(Reading)}
        return Reading(**same)

    def peak_rate(self) -> float:
        return self.lr or (2e-4 if self.lora_rank else 5e-5)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _checked(name: str, value: Any, rules: Any) -> Any:
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    kind, given = rules.get("kind", object), f"{flag(name)} {value!r}"
    if kind is float and type(value) is int:
        value = float(value)
    if not isinstance(value, kind) or (kind is int and isinstance(value, bool)):
        wanted = {int: "a whole number", float: "a number", str: "a string", bool: "True or False"}[kind]
        raise StagecutError(f"{given} is not valid. Use {wanted}.")
    if value not in rules.get("choices", [value]):
        raise StagecutError(f"{given} is not valid. Use one of: {', '.join(rules['choices'])}.")
    if "least" in rules:
        least, most, below = rules["least"], rules.get("most", math.inf), rules.get("below", math.inf)
        if not (least <= value <= most and value < below):
            upper = f" and at most {most}" if most < math.inf else f" and below {below}" * (below < math.inf)
            raise StagecutError(f"{given} is out of range. Use a finite number of at least {least}{upper}.")
    return value
