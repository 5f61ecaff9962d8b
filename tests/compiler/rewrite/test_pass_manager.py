import re

import pytest
import torch
from torch import nn

import stagecut as sc
from stagecut.passes import BlockGrouping, FusedLoss, LeafFusion, Recompute, StageAssignment


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(3)))

    def forward(self, x):
        return self.blocks(x).square().mean()


def compile_with(*extra, after=(), **options):
    passes = [LeafFusion(), BlockGrouping(), *extra, StageAssignment(2), *after]
    return sc.compile(Small(), passes, example=(torch.ones(2, 4),), **options)


def out_of_order(ir):
    first, second, _ = ir.find(role="block")
    first.prepend(second)


def missing_module(ir):
    ir.find(role="block")[0].target = "blocks.7"


def missing_weight(ir):
    with ir.graph.inserting_before(ir.find(role="loss")[0]):
        ir.graph.get_attr("blocks.0.0.scale")


def wrong_shape(ir):
    block = ir.find(role="block")[1]
    with ir.graph.inserting_before(block):
        block.args = (ir.graph.call_method("t", block.args),)


def loss_of_many(ir):
    (loss,) = ir.find(role="loss")
    loss.replace_all_uses_with(loss.args[0])


def no_output(ir):
    ir.graph.erase_node(ir.graph.output_node())


def extra_input(ir):
    with ir.graph.inserting_before():
        ir.graph.placeholder("more")


def broken_inside(ir):
    with ir.opened("blocks.1"):
        (layer,) = ir.find("blocks.1.0")
        with ir.graph.inserting_after(layer):
            ir.graph.call_method("view", (layer, 3))


def waiting(name, awaited):
    return type(name, (sc.Pass,), {"gives": (name,), "follows": (awaited,), "run": lambda self, ir: None})()


def raises(ir):
    raise KeyError("gone")


@pytest.mark.parametrize(
    ("broken", "message"),
    [
        (out_of_order, r"node blocks_1\w* uses blocks_0\w*, which is not defined before it"),
        (missing_module, r"node blocks_0\w* calls 'blocks.7'.*Nearest: blocks"),
        (missing_weight, r"node blocks_0_0_scale reads 'blocks.0.0.scale'"),
        (wrong_shape, r"node blocks_1\w* cannot run"),
        (loss_of_many, r"node output returns square\w* as the loss, which is float32\[2, 4\]"),
        (no_output, "must end with its one output node"),
        (extra_input, "one placeholder for each tensor"),
        (broken_inside, r"node view cannot run(?s:.*)\n> view"),
        (raises, "raised KeyError: 'gone'"),
    ],
)
def test_a_broken_program_names_the_pass_and_the_node(broken, message):
    with pytest.raises(sc.StagecutError, match=f"{broken.__name__}.*{message}"):
        compile_with(broken)


def test_a_node_moved_to_an_earlier_piece_is_refused():
    def move(ir):
        ir.info(ir.find(role="loss")[0]).piece = 0

    with pytest.raises(sc.StagecutError, match=r"move.*node mean\w* is in piece 0"):
        compile_with(after=[move])


@pytest.mark.parametrize(
    ("passes", "message"),
    [
        ([StageAssignment(), BlockGrouping()], "StageAssignment needs 'groups'.*Put BlockGrouping before"),
        ([LeafFusion], r"Pass an instance: LeafFusion\(\)"),
        (["LeafFusion"], "A pass is a stagecut.Pass or a function"),
        ([BlockGrouping(), StageAssignment(), Recompute()], "Move it before StageAssignment"),
        ([LeafFusion(), FusedLoss(), FusedLoss()], "List it once"),
        ([waiting("a", "b"), waiting("b", "a")], "a and b wait for each other"),
    ],
)
def test_the_list_is_checked_before_anything_runs(passes, message):
    ran = []
    with pytest.raises(sc.StagecutError, match=message):
        sc.compile(Small(), [ran.append, *passes], example=(torch.ones(2, 4),))
    assert not ran


def test_a_returned_value_is_not_dropped_silently():
    with pytest.raises(sc.StagecutError, match=r"returned a Graph.*FxPass"):
        compile_with(lambda ir: torch.fx.Graph())


def test_debug_prints_each_pass_with_its_time(capsys):
    def idle(ir):
        pass

    printed = {}
    for detail in ("time", "ir", "diff"):
        compile_with(idle, Recompute(), debug=detail)
        printed[detail] = capsys.readouterr().out
        names = re.findall(r"^== (\w+): [\d.]+ ms", printed[detail], re.MULTILINE)
        assert names == ["lowering", "LeafFusion", "BlockGrouping", "idle", "Recompute", "StageAssignment"]
    assert len(printed["time"].splitlines()) == 6
    assert printed["ir"].count("\nreturn ") == 6
    assert re.search(r"== idle.*\n\(no change\)", printed["diff"])
    assert re.search(r"\n\+.*blocks\.2\(.*recomputed", printed["diff"])
    with pytest.raises(sc.StagecutError, match="Use one of: 'ir', 'diff', 'time'"):
        compile_with(debug=True)
