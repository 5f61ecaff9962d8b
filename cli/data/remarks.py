"""Counts the records that did not reach the tokens whole."""

from dataclasses import dataclass, field


@dataclass
class Remarks:
    #: By what happened: to how many records, and where the first one is.
    seen: dict[str, tuple[int, str]] = field(default_factory=dict)

    def add(self, what: str, where: str) -> None:
        count, first = self.seen.get(what, (0, where))
        self.seen[what] = count + 1, first

    def lines(self) -> list[str]:
        return [f"{count:,} record(s) {what} (first: {where})" for what, (count, where) in self.seen.items()]
