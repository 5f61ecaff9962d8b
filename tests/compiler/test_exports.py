import re
from pathlib import Path

import pytest
import torch

import stagecut as sc
from stagecut import compiler
from stagecut.passes import BlockGrouping, LeafFusion

REFERENCE = Path(__file__).parents[2] / "docs/pass-api.md"


def test_the_reference_has_a_row_for_each_exported_name_and_no_other():
    first_cells = re.findall(r"^\| (`.*?) \|", REFERENCE.read_text(encoding="utf-8"), re.MULTILINE)
    documented = {name for cell in first_cells for name in re.findall(r"`(\w+)(?:\([^`]*\))?`", cell)}
    assert documented == set(compiler.__all__)


def test_the_docs_have_every_part_of_the_ir_that_a_built_in_pass_uses():
    def parts(*files):
        return {name for file in files for name in re.findall(r"(?:\b|_)ir\.(\w+)", file.read_text("utf-8"))}

    used = parts(*(REFERENCE.parents[1] / "passes").rglob("*.py"))
    assert "find" in used
    assert used <= parts(REFERENCE, REFERENCE.with_name("passes.md"))


def test_every_name_that_can_be_imported_is_exported():
    names = {name for name, value in vars(compiler).items() if not isinstance(value, type(compiler))}
    assert {name for name in names if not name.startswith("_")} == set(compiler.__all__)


@pytest.mark.parametrize("starts", [(1, 2), (0, 0), (0, 9), (0,), ()])
def test_a_partition_that_leaves_a_piece_empty_or_a_group_out_is_refused(starts):
    def cut(ir):
        ir.cut(compiler.Partition("1f1b", (0, 1), starts))

    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(3)))
    with pytest.raises(sc.StagecutError, match="does not cut 3 groups into 2 pieces"):
        sc.compile(model, [LeafFusion(), BlockGrouping(), cut], example=torch.ones(1, 2))
