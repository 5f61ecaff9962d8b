"""Runs the worked passes of docs/passes.md."""

import re
from pathlib import Path

import pytest

import stagecut as sc

PAGE = (Path(__file__).parents[2] / "docs" / "passes.md").read_text(encoding="utf-8")
SETUP, *PASSES = re.findall(r"```python\n(.*?)```", PAGE.partition("## Guide")[2], re.DOTALL)
PRINTED = [
    "Heaviest: model.layers.0",
    "Rewrote 4 gates",
    "['model.embed_tokens', 'model.layers.0']",
    "all-reduce on tensor, 4 forward and 4 backward",
]
#: What to write in place of a part of the last pass, and the error that it must cause.
MISTAKES = [
    ("down.replace_all_uses_with(total, lambda user: user is not total)", "pass", "nothing would sum"),
    ("ir.graph.call_function(replicate, (gate.args[0], axis))", "gate.args[0]", "through replicate first"),
    ("axis, dim=1)", "axis, 1, [[range(16, 32)], [range(16)]])", "the pass changes the output"),
]


@pytest.mark.parametrize(("code", "printed"), list(zip(PASSES, PRINTED, strict=True)), ids=range(4))
def test_a_worked_pass_runs(code, printed, capsys):
    assert len(code.splitlines()) < 30
    assert not re.search(r"stagecut\.(compiler\.|runtime)|\._", SETUP + code)
    exec(SETUP + code, {"__name__": "guide"})
    assert printed in capsys.readouterr().out


@pytest.mark.parametrize(("right", "wrong", "message"), MISTAKES, ids=range(3))
def test_check_pass_fails_for_weights_that_are_split_wrongly(right, wrong, message):
    with pytest.raises((sc.StagecutError, AssertionError), match=message):
        exec(SETUP + PASSES[-1].replace(right, wrong), {"__name__": "guide"})
