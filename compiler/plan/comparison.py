"""Several plans side by side, as rows of a table and as a page."""

from collections.abc import Sequence
from typing import Any

from stagecut.compiler.plan.html import Drawable, parts_of
from stagecut.compiler.plan.markup import Markup, div, duration, heading, legend, span, styled, tag
from stagecut.compiler.plan.text import peak_of, short_bytes, source_of_times, spent_on

COLUMNS = ("", "tokens/s", "MFU", "peak memory", "layout", "besides compute")
_COLOURS = {"compute": "F", "recomputation": "I", "idle": "other", "optimizer": "update", "host": "W"}


def row_of(place: int, label: str, plan: dict[str, Any]) -> tuple[str, ...]:
    prediction, recomputed = plan["prediction"], sum(len(stage["recomputed"]) for stage in plan["stages"])
    return (
        str(place),
        f"{prediction['tokens_per_second']:,.0f}",
        f"{prediction['mfu']:.1%}",
        short_bytes(peak_of(plan)),
        label + f", recomputes {recomputed}" * bool(recomputed),
        spent_on(plan, besides="compute", most=2),
    )


def render_comparison(labelled: Sequence[tuple[str, Drawable]], command: str) -> str:
    """The layouts' steps to one scale, and then the first one's plan."""
    plans = [plan.to_dict() for _, plan in labelled]
    longest = max(plan["prediction"]["step_seconds"] for plan in plans)
    names = {colour: cause for cause, colour in _COLOURS.items()} | {"B": "traffic that is not hidden"}
    rows = []
    for place, ((label, _), plan) in enumerate(zip(labelled, plans, strict=True), 1):
        _, speed, mfu, peak, layout, _ = row_of(place, label, plan)
        spans, start = [], 0.0
        for cause, seconds in plan["prediction"]["seconds"].items():
            title, colour = f"{cause}: {duration(seconds)}", _COLOURS.get(cause, "B")
            spans.append(span(colour, start / longest, seconds / longest, tag("span", "size", cause), title))
            start += seconds
        figures = div("soft", f"{speed} tokens/s, {mfu} MFU, {peak} on the fullest rank")
        bar = div("row", div("track", *spans), div("total", duration(start)))
        rows.append(div("layout", tag("b", "", f"{place}. {layout}"), figures, bar))
    parts: list[Markup] = [
        div("title", f"Layouts for {plans[0]['model']}", role="heading", **{"aria-level": "1"}),
        div("soft", f"Each bar is one step. All figures are predictions, {source_of_times(plans[0])}."),
        legend(names),
        *rows,
        heading("To run the first"),
        div("path command", command),
    ]
    return styled([*parts, div("first", *parts_of(labelled[0][1]))])
