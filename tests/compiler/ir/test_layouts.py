"""What `ir.add_axis`, `ir.shard` and `ir.sum_gradient` record, and what they refuse."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import stagecut as sc
from stagecut.compiler import Axis, all_reduce, replicate, specs
from stagecut.compiler.model.layouts import ParameterLayout, Sharding, joined
from stagecut.passes import BlockGrouping, LeafFusion
from stagecut.runtime.sharding.regions import Selection


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 7), nn.Linear(7, 4, bias=False)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


def compiled(the_pass, model=None):
    model = model or nn.Sequential(Block(), Block())
    passes = [LeafFusion(), BlockGrouping(), the_pass]
    return sc.compile(model, passes, example=torch.ones(3, 4), loss=lambda output, _: output.sum())


def test_the_reads_of_a_sharded_weight_have_the_shape_of_index_0():
    def shard(ir):
        axis = ir.add_axis("tensor", 2)
        with ir.opened("0"):
            (up,), (down,) = ir.find("0.up"), ir.find("0.down")
            with ir.graph.inserting_before(up):
                up.update_arg(0, ir.graph.call_function(replicate, (up.args[0], axis)))
            with ir.graph.inserting_after(down):
                total = ir.graph.call_function(all_reduce, (down, axis))
            down.replace_all_uses_with(total, lambda user: user is not total)
            for name, dim in (("0.up.weight", 0), ("0.up.bias", 0), ("0.down.weight", -1)):
                ir.shard(name, axis, dim)

    ir = compiled(shard).ir
    first, second = ir.find(Block)
    assert [ir.info(each).call.as_graph for each in (first, second)] == [True, False]
    (up,) = ir.inside(first).find_nodes(op="call_module", target="0.up")
    assert specs(up)[0].shape == (3, 4)
    assert [specs(each)[0].shape for each in ir.inside(up).find_nodes(op="get_attr")] == [(4, 4), (4,)]
    assert ir.info(up).cost.weight_grad > 0
    assert ir.info(first).cost.total < ir.info(second).cost.total


def test_axes_are_ordered_with_tensor_last():
    def add(ir):
        for name, size in (("tensor", 2), ("context", 1), ("mine", 3), ("tensor", 2)):
            assert ir.add_axis(name, size) == Axis(name, size)

    program = compiled(add)
    assert [axis.name for axis in program.ir.axes] == ["mine", "context", "tensor"]
    sizes = [("stage", 1), ("data", 1), ("mine", 3), ("context", 1), ("tensor", 2)]
    assert list(program.plan.to_dict()["mesh"].items()) == sizes


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda ir, axis: ir.add_axis("tensor", 3), "has size 2, not 3"),
        (lambda ir, axis: ir.add_axis("data", 2), "cannot name a new axis"),
        (
            lambda ir, axis: ir.shard("0.up.wait", axis, 0),
            "not the name of a parameter. Nearest: 0.up.weight",
        ),
        (lambda ir, axis: ir.shard("0.up.bias", Axis("other", 2), 0), "not an axis of the mesh"),
        (lambda ir, axis: ir.shard("0.up.bias", ir.add_axis("context", 2), 0), "its own meaning"),
        (lambda ir, axis: ir.shard("0.up.bias", axis, 1), "no dimension 1"),
        (lambda ir, axis: ir.shard("0.up.bias", axis, 0, [[range(7)]]), "each of the 2 indices"),
        (lambda ir, axis: ir.shard("0.up.bias", axis, 0, [[range(3)], [range(4, 7)]]), "would be lost"),
        (lambda ir, axis: ir.shard("0.up.bias", axis, 0, [[range(3)], [range(3, 8)]]), "and no other"),
        (lambda ir, axis: ir.shard("0.up.bias", axis, 0, [[range(3)] * 2, [range(3, 7)]]), "twice"),
        (
            lambda ir, axis: ir.shard("0.up.bias", axis, 0) or ir.sum_gradient("0.up.bias", axis),
            "another layout",
        ),
        (lambda ir, axis: ir.shard("0.up.weight", axis, 0), "cannot run"),
    ],
)
def test_a_layout_that_cannot_be_right_is_refused(edit, message):
    with pytest.raises(sc.StagecutError, match=message):
        compiled(lambda ir: edit(ir, ir.add_axis("tensor", 2)) and None)


@st.composite
def shardings(draw, length=6, size=3):
    """Each row has some holders, and each holder keeps its rows in some order."""
    holders = [draw(st.sets(st.integers(0, size - 1), min_size=1)) for _ in range(length)]
    orders = [
        draw(st.permutations([row for row in range(length) if index in holders[row]]))
        for index in range(size)
    ]
    return Sharding(
        Axis("tensor", size), 1, tuple(joined(range(row, row + 1) for row in own) for own in orders)
    )


@given(shardings(), st.integers(0, 6), st.integers(0, 6))
def test_selections_agree_with_indexing_and_each_row_has_one_owner(sharding, start, length):
    whole, counts = torch.arange(12.0).view(2, 6), torch.zeros(2, 6)
    layout = ParameterLayout((2, 6), torch.float32, shardings=(sharding,))
    for index, ranges in enumerate(sharding.ranges):
        expected = whole[:, [row for each in ranges for row in each]]
        held = Selection.whole((2, 6)).with_rows(1, ranges)
        assert torch.equal(held.take(whole), expected)
        assert torch.equal(layout.local(whole, {"tensor": index}), expected)
        assert torch.equal(held.narrow(1, start, length).take(whole), expected[:, start : start + length])
        for region, view in held.views(expected, held.with_rows(1, sharding.first_held(index))):
            assert torch.equal(view, whole[region.slices])
            counts[region.slices] += 1
    assert (counts == 1).all()
