"""The Python examples of the README and docs/ run, and their relative links lead somewhere.

A page's examples run in order, in one namespace and an empty folder. Two marks change that:

- An example whose first line begins with `# Fragment` is only checked for syntax. Say why after a colon.
- `<!-- follows PAGE -->` runs that page's first example before this page's. Tell the reader so too.

A fence that opens with `text output` holds what the example before it prints.
"""

import contextlib
import io
import re
import shlex
import sys
import textwrap
import types
from pathlib import Path
from urllib.parse import unquote

import pytest
import torch
from transformers import GPT2Config

from stagecut.cli.main import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
#: Its examples have a test of their own.
GUIDE = ROOT / "docs/passes.md"

FENCE = re.compile(r"^( *)(`{3,})[ \t]*(?P<language>\w*)(?P<mark>.*)\n(?P<code>(?s:.*?))^\1\2[ \t]*$", re.M)
FOLLOWS = re.compile(r"<!-- follows (\S+) -->")
LINK = re.compile(r"\]\(<?([^)\s>]+)|^\[[^\]]+\]:\s*(\S+)|\b(?:src|href)=\"([^\"]+)", re.MULTILINE)


def read(page):
    return page.read_text(encoding="utf-8")


def examples(page):
    """Each one is padded with the lines above it, so that a traceback points into the page."""
    text = read(page)
    return [
        "\n" * text.count("\n", 0, fence.start("code")) + textwrap.dedent(fence["code"])
        for fence in FENCE.finditer(text)
        if fence["language"].lower() in ("python", "py")
    ]


def outputs(page):
    """What the page says that its examples print, by each one's index."""
    said, index = {}, -1
    for fence in FENCE.finditer(read(page)):
        index += fence["language"].lower() in ("python", "py")
        if fence["mark"].strip() == "output":
            said[index] = fence["code"]
    return said


def comparable(text):
    """Line numbers move with each edit of a page, and with each release of a library."""
    return re.sub(r"(\.py|\.md):\d+", r"\1", text).strip().splitlines()


def run_examples(page, monkeypatch):
    earlier = [page.parent / name for name in FOLLOWS.findall(read(page))]
    sources = [(each, examples(each)[0]) for each in earlier] + [(page, each) for each in examples(page)]
    # Dataclasses and pickle look a class's module up by name.
    script = types.ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", script)
    said = outputs(page)
    for index, (origin, source) in enumerate(sources, start=-len(earlier)):
        code = compile(source, str(origin), "exec")
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            if not source.lstrip().startswith("# Fragment"):
                exec(code, vars(script))
        if index in said:
            assert comparable(printed.getvalue()) == comparable(said[index]), printed.getvalue()
    return script


def anchors(page):
    headings = re.findall(r"^#+ +(.+)$", FENCE.sub("", read(page)), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.strip().lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", read(page)))
    links = ["".join(groups) for groups in LINK.findall(prose)]
    return [link for link in links if not re.match(r"[a-z]+:", link) and not resolves(link, page)]


def resolves(link, page):
    path, _, anchor = unquote(link).partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or target.suffix != ".md" or anchor in anchors(target))


@pytest.mark.parametrize(
    "page", [page for page in PAGES if page != GUIDE and examples(page)], ids=lambda page: page.name
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    with torch.random.fork_rng(devices=[]):
        run_examples(page, monkeypatch)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    assert broken_links(page) == []


def test_a_faulty_example_fails_at_its_line_unless_it_is_a_fragment(tmp_path, monkeypatch):
    (tmp_path / "first.md").write_text("```python\nx = 1\n```\n```python\nx = 5\n```\n")
    page = tmp_path / "page.md"
    page.write_text(
        "<!-- follows first.md -->\n```python\n# Fragment: no y\nx = y\n```\n"
        "- A\n  ```python\n  x += 1\n  ```\n"
    )
    assert run_examples(page, monkeypatch).x == 2
    page.write_text(read(page).replace("# Fragment", "# Whole"))
    with pytest.raises(NameError) as caught:
        run_examples(page, monkeypatch)
    assert caught.traceback[-1].lineno + 1 == 4


def test_an_output_that_the_example_does_not_print_fails(tmp_path, monkeypatch):
    page = tmp_path / "page.md"
    page.write_text("```python\nprint(0)\n```\n```python\nprint(1)\n```\n```text output\n1\n```\n")
    run_examples(page, monkeypatch)
    page.write_text(read(page).replace("print(1)", "print(2)"))
    with pytest.raises(AssertionError):
        run_examples(page, monkeypatch)


def test_the_tutorial_shows_the_plan_that_its_command_prints(tmp_path, monkeypatch, capsys):
    """If this changes, so does the picture: run tools/plan-picture."""
    fences = [fence["code"] for fence in FENCE.finditer(read(ROOT / "docs/tutorial.md"))]
    at = next(index for index, code in enumerate(fences) if code.startswith("stagecut plan"))
    arguments = shlex.split(fences[at])[1:]
    monkeypatch.chdir(tmp_path)
    # A folder of the hub model's name stands in for it.
    GPT2Config(n_layer=6, architectures=["GPT2LMHeadModel"]).save_pretrained(arguments[1])
    assert main(arguments) == 0
    assert comparable(capsys.readouterr().out) == comparable(fences[at + 1])


def test_a_missing_file_or_heading_is_a_broken_link(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# The `plan`, read\n[a](page.md#the-plan-read) [b](#other) ![c](gone.png) `x[0](y)` [d](https://a.invalid)"
    )
    assert broken_links(page) == ["#other", "gone.png"]
