"""Prints what each pass did."""

import difflib

from stagecut.compiler.errors import printable, require_choice
from stagecut.compiler.ir.ir import IR


class PassPrinter:
    """An observer that prints each pass's time, and with `"ir"` or `"diff"` the IR or what changed in it."""

    def __init__(self, detail: str) -> None:
        require_choice("debug", detail, ("ir", "diff", "time"))
        self._detail = detail
        self._before: list[str] = []

    def __call__(self, name: str, ir: IR, seconds: float) -> None:
        print(f"== {printable(name)}: {seconds * 1000:.1f} ms, {len(ir.graph.nodes)} nodes")
        if self._detail == "time":
            return
        shown = lines = str(ir).splitlines()
        if self._detail == "diff":
            shown = list(difflib.unified_diff(self._before, lines, n=1, lineterm=""))[2:] or ["(no change)"]
        self._before = lines
        print("\n".join(shown))
