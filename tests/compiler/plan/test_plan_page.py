import html
import json
import os
import re
import shutil
import subprocess

import pytest

import stagecut as sc
from stagecut.cli.main import main
from stagecut.compiler.plan import html as plan_html
from tests.support.layouts import passes_for
from tests.support.plain import Stack, rows

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
ODD_NAME = '<img src=x>"&amp;</style>'
#: A page like a notebook: it has its own look, holds the plan, and measures what the browser drew.
NOTEBOOK = """<!DOCTYPE html><meta charset="utf-8">
<body style="background: #111; color: #eee"><div class="sc-title sc-F" id="outside">outside</div>{fragment}
<iframe src="plan.html" width="360" height="400"></iframe><pre id="found"></pre>
<script>
onload = () => {{
  const all = (query, root = document) => [...root.querySelectorAll(query)];
  const spans = (query) => all(query + " .sc-track").map((track) => [...track.children].map((span) => {{
    const outer = track.getBoundingClientRect(), box = span.getBoundingClientRect();
    return [(box.left - outer.left) / outer.width, (box.right - outer.left) / outer.width];
  }}));
  const file = frames[0].document;
  document.getElementById("found").textContent = JSON.stringify({{
    timeline: spans(".sc-timeline"),
    memory: spans(".sc-memory"),
    title: all(".stagecut-plan .sc-title")[0].textContent,
    ink: getComputedStyle(all(".sc-stage")[0]).color,
    outside: getComputedStyle(document.getElementById("outside")).backgroundColor,
    images: all("img").length + all("img", file).length,
    fileTitle: file.title,
    fileStages: all(".sc-stage", file).map((stage) => getComputedStyle(stage).borderTopStyle),
    fileOverflow: file.documentElement.scrollWidth - file.documentElement.clientWidth,
  }});
}};
</script>"""


def oddly_named():
    return type(ODD_NAME, (Stack,), {})()


def plan_for(microbatches):
    target = sc.Target(world_size=2, microbatches=microbatches, schedule="1f1b")
    passes = passes_for(2, extra=[lambda ir: ir.note(ODD_NAME)])
    return sc.compile(oddly_named(), passes, example=rows(), target=target).plan


def test_the_page_is_self_contained_and_keeps_names_as_text():
    page = plan_for(4)._repr_html_()
    assert page.count(html.escape(ODD_NAME)) >= 2
    assert set(re.findall(r"<(\w+)", page)) == {"div", "style", "span", "b", "i"}
    assert not re.search(r"https?:|url\(|@import", page)


def test_summing_over_replicas_is_drawn_and_is_not_idle_time():
    plan = sc.compile(Stack(), passes_for(1), example=rows(), target=sc.Target(world_size=4)).plan
    page = plan._repr_html_()
    assert ">0% idle<" in page
    start, width = re.search(r'left:([\d.]+)%;width:([\d.]+)%" title="exchange', page).groups()
    step = plan.to_dict()["prediction"]["step_seconds"]
    assert float(start) == pytest.approx(100 * plan.timeline()[0][-1]["end"] / step, abs=0.01)
    update = re.search(r'left:([\d.]+)%;width:([\d.]+)%" title="optimizer', page).groups()
    assert float(start) + float(width) == pytest.approx(float(update[0]), abs=0.01)
    assert sum(map(float, update)) == pytest.approx(100, abs=0.01)


def test_a_long_step_is_also_drawn_large_at_both_ends():
    whole, filling, draining = re.split("As the pipeline fills|As it drains", plan_for(64)._repr_html_())
    assert whole.count(", microbatch ") == 256
    assert "microbatch 0:" in filling
    assert "microbatch 63:" in draining
    assert all(40 < each.count(", microbatch ") <= 110 for each in (filling, draining))
    assert "As it drains" not in plan_for(16)._repr_html_()


def test_a_long_schedule_is_cut_short_and_says_so(monkeypatch):
    monkeypatch.setattr(plan_html, "_MOST_ACTIONS", 20)
    page = plan_for(16)._repr_html_()
    assert 18 <= page.count(", microbatch ") <= 20
    assert "the first " in page


@pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium")
def test_a_browser_draws_the_plans_figures(tmp_path):
    plan = plan_for(4)
    model = [f"{__name__}:oddly_named", "--example", "tests.support.plain:rows"]
    assert main(["plan", *model, "--html", str(tmp_path / "plan.html")]) == 0
    notebook = tmp_path / "notebook.html"
    notebook.write_text(NOTEBOOK.format(fragment=plan._repr_html_()), "utf-8")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += (
        " --disable-component-update --disable-sync --allow-file-access-from-files --window-size=1200,900"
    )
    flags += " --no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    offline = ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path / 'profile'}"]
    command = [CHROMIUM, *flags.split(), *offline, "--dump-dom", notebook.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    found = json.loads(html.unescape(re.search(r'<pre id="found">(.*?)</pre>', dom)[1]))

    data = plan.to_dict()
    step = data["prediction"]["step_seconds"]
    for drawn, actions in zip(found["timeline"], plan.timeline(), strict=True):
        assert drawn[:-1] == [
            pytest.approx([each["start"] / step, each["end"] / step], abs=2e-3) for each in actions
        ]
    peaks = [stage["memory"]["peak"] for stage in data["stages"]]
    ends = [spans[-1][1] for spans in found["memory"]]
    assert ends == pytest.approx([peak / max(peaks) for peak in peaks], abs=2e-3)
    assert (found["title"], found["fileTitle"], found["images"]) == (
        ODD_NAME,
        f"{ODD_NAME}: stagecut plan",
        0,
    )
    assert (found["ink"], found["outside"]) == ("rgb(28, 36, 48)", "rgba(0, 0, 0, 0)")
    assert (found["fileStages"], found["fileOverflow"]) == (["solid", "solid"], 0)
