"""Prints a plan on a terminal, with tables of who holds what."""

import itertools
from collections.abc import Sequence
from typing import Any, TypeVar

from rich import box
from rich.bar import Bar
from rich.console import Console
from rich.table import Table
from rich.text import Text

from stagecut.compiler import printable
from stagecut.compiler.model.axes import CONTEXT, DATA, STAGE

T = TypeVar("T")
_BAR_WIDTH = 20


def show(output: Console, formatted: str, data: dict[str, Any]) -> None:
    formatted = formatted.replace("pass example= to set it", "--rows and --length set it")
    text = Text("\n".join(printable(line) for line in formatted.split("\n")))
    text.highlight_regex(
        r"(?m)\A.*|^verdict.*|^stages? [\d, -]*\d|^memory per rank.*|^predicted step", "bold"
    )
    text.highlight_regex(r"(?m)^ +-> .*", "cyan")
    output.print(text, soft_wrap=True)
    if data["mesh"][DATA] * data["mesh"][CONTEXT] > 1:
        output.print("", _owners(data), sep="\n")
    if output.is_terminal:
        output.print("", _balance(data), sep="\n")


def _owners(data: dict[str, Any]) -> Table:
    """Which ranks hold which experts, and over which ranks ZeRO spreads each kind of weight."""
    sharded = ", ".join(("optimizer state", "gradients", "parameters")[: data["zero"]])
    sizes = {name: size for name, size in data["mesh"].items() if name != STAGE}
    places = [dict(zip(sizes, each, strict=True)) for each in itertools.product(*map(range, sizes.values()))]
    # Each index of these axes has weights of its own, which are spread in the same way.
    slicing = [name for name, size in sizes.items() if name not in (DATA, CONTEXT) and size > 1]
    heading = " ".join(["ranks", *(f"at {name} 0" for name in slicing)])
    table = Table("stage", "weights", heading, "held as", box=None, pad_edge=False)
    for stage in _ends(data["stages"]):
        placed = zip(stage["ranks"], places, strict=True)
        replicas = {rank: at[DATA] for rank, at in placed if not any(at[name] for name in slicing)}
        layers = [each for each in data["experts"] if stage["index"] in each["stages"] and each["degree"] > 1]
        holders = {"all but experts" if layers else "all": list(replicas)}
        for layer in layers:
            degree, share = layer["degree"], layer["count"] // layer["degree"]
            for part in _ends(range(degree)):
                span = f"s {part * share}-{(part + 1) * share - 1}" if share > 1 else f" {part}"
                holders[f"expert{span}"] = [rank for rank, at in replicas.items() if at % degree == part]
        for weights, ranks in holders.items():
            how = "whole" if len(ranks) == 1 else f"shards of {sharded}" if sharded else "a copy on each"
            listed = ranks if len(ranks) <= 4 else [*ranks[:2], "...", ranks[-1]]
            table.add_row(str(stage["index"]), weights, ", ".join(map(str, listed)), how)
    if any(
        len(_ends(range(each))) < each
        for each in (len(data["stages"]), *(e["degree"] for e in data["experts"]))
    ):
        table.add_row("...", "the others alike")
    return table


def _ends(items: Sequence[T]) -> Sequence[T]:
    return items if len(items) <= 4 else [items[0], items[-1]]


def _balance(data: dict[str, Any]) -> Table:
    table = Table("stage", "compute", "peak memory", box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    shares = [stage["compute_share"] for stage in data["stages"]]
    peaks = [stage["memory"]["peak"] for stage in data["stages"]]
    for index, (share, peak) in enumerate(zip(shares, peaks, strict=True)):
        compute = Bar(max(shares) or 1, 0, share, width=_BAR_WIDTH, color="blue")
        table.add_row(str(index), compute, Bar(max(peaks) or 1, 0, peak, width=_BAR_WIDTH, color="green"))
    return table
