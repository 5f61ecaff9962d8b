"""The options for reading data."""

from dataclasses import dataclass

TEXT_UNITS = ("line", "paragraph", "file")


@dataclass(frozen=True, kw_only=True)
class Reading:
    """Columns that are not named are found by their usual names."""

    text_column: str | None = None
    prompt_column: tuple[str, ...] = ()
    completion_column: str | None = None
    chat_column: str | None = None
    tokens_column: str | None = None
    encoding: str | None = None
    text_unit: str = "line"
    #: Of a hub data set.
    subset: str | None = None
    split: str = "train"
    #: Whether it is read over the network as it is needed, and not downloaded first.
    stream: bool = False
