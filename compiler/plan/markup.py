"""The elements of a page. Every string that is not `Markup` stays text."""

from collections.abc import Iterable
from html import escape
from importlib import resources

from stagecut.compiler.errors import printable


class Markup(str):
    """Finished HTML. Every other string is escaped on its way into a tag."""


def _text(text: str) -> str:
    return escape("\n".join(map(printable, text.split("\n"))))


def tag(name: str, classes: str, *children: str, **attributes: str) -> Markup:
    pairs = {"class": " ".join(f"sc-{each}" for each in classes.split()), **attributes}
    written = "".join(f' {key}="{_text(value)}"' for key, value in pairs.items() if value)
    inside = "".join(child if isinstance(child, Markup) else _text(child) for child in children)
    return Markup(f"<{name}{written}>{inside}</{name}>")


def div(classes: str, *children: str, **attributes: str) -> Markup:
    return tag("div", classes, *children, **attributes)


def heading(title: str, remark: str = "") -> Markup:
    return div("heading", title, " ", tag("span", "soft", remark), role="heading", **{"aria-level": "2"})


def styled(parts: Iterable[Markup]) -> str:
    style = resources.files("stagecut.compiler.plan").joinpath("html.css").read_text(encoding="utf-8")
    # tex2jax_ignore and mathjax_ignore keep a notebook from reading a name with dollar signs as a formula.
    root = "stagecut-plan tex2jax_ignore mathjax_ignore"
    return f'<div class="{root}"><style>{style}</style>{"".join(parts)}</div>'


def span(classes: str, start: float, width: float, label: Markup, title: str) -> Markup:
    return div(f"span {classes}", label, style=f"left:{start:.3%};width:{width:.3%}", title=title)


def legend(names: dict[str, str]) -> Markup:
    return div("legend", *(tag("span", "", tag("i", key), name) for key, name in names.items()))


def duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"
