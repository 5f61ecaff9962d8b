"""A module's name cannot steer the terminal that shows it."""

import pytest
from torch import nn

import stagecut as sc
from tests.support.layouts import passes_for
from tests.support.plain import Block, rows

NAME, SPELLED = "x\x1b[2J\x9b\r\u202e", r"x\x1b[2J\x9b\r\u202e"


def test_control_characters_are_spelled_out_in_all_output(capsys):
    model = nn.Sequential()
    for index in range(2):
        model.add_module(f"{NAME}{index}", type(NAME, (Block,), {})())
    options = {"example": rows()[:1], "loss": lambda output, _: output.sum()}
    program = sc.compile(model, passes_for(2), debug="ir", **options)
    with pytest.raises(sc.StagecutError) as refusal:
        sc.compile(model, passes_for(2, cuts=["x"]), **options)
    texts = [program.plan.format(detail) for detail in ("stages", "groups", "ops")]
    texts += [program.plan._repr_html_(), str(program.ir), capsys.readouterr().out, str(refusal.value)]
    for text in texts:
        assert SPELLED in text
        assert text.replace("\n", "").isprintable()
    assert program.plan.to_dict()["groups"][0]["path"].startswith(NAME)
