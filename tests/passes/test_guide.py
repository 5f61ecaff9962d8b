"""Runs the worked passes of docs/passes.md."""

import re
from pathlib import Path

import pytest

PAGE = (Path(__file__).parents[2] / "docs" / "passes.md").read_text(encoding="utf-8")
SETUP, *PASSES = re.findall(r"```python\n(.*?)```", PAGE.partition("## Guide")[2], re.DOTALL)
PRINTED = ["Heaviest: model.layers.0", "Rewrote 4 gates", "['model.embed_tokens', 'model.layers.0']"]


@pytest.mark.parametrize(("code", "printed"), list(zip(PASSES, PRINTED, strict=True)), ids=range(3))
def test_a_worked_pass_runs(code, printed, capsys):
    assert len(code.splitlines()) < 30
    assert not re.search(r"stagecut\.(compiler|runtime)|\._", SETUP + code)
    exec(SETUP + code, {"__name__": "guide"})
    assert printed in capsys.readouterr().out
