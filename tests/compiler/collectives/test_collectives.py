"""Passes that divide work over an axis, in one process and on real ranks."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import stagecut as sc
from stagecut.compiler import PerRank, all_gather, all_reduce, all_to_all, reduce_scatter, replicate, scatter
from stagecut.passes import BlockGrouping, LeafFusion, Recompute, StageAssignment
from stagecut.runtime.backward.products import MatrixProduct
from stagecut.testing import check_pass
from tests.support.layouts import Trial, passes_for
from tests.support.plain import WIDTH, Block, Stack, rows


def rewriting_tanh(size, rewrite):
    """A pass that computes each block's `x.tanh()` as `rewrite(call, x, axis)` says."""

    def divide(ir):
        axis = ir.add_axis("mine", size)
        with ir.opened(Block):
            for node in ir.graph.find_nodes(op="call_method", target="tanh"):
                with ir.graph.inserting_before(node):
                    new = rewrite(
                        lambda function, *args: ir.graph.call_function(function, args), node.args[0], axis
                    )
                node.replace_all_uses_with(new)
                ir.graph.erase_node(node)

    return divide


def every_collective(heights, widths):
    def rewrite(call, x, axis):
        shares = PerRank(axis, [(at + 1) / sum(range(axis.size + 1)) for at in range(axis.size)])

        def term(whole):
            return call(torch.mul, whole, shares)

        x = call(all_reduce, term(call(replicate, x, axis)), axis)
        x = call(all_to_all, call(scatter, x, axis, 0, heights), axis, -1, 0, widths, heights)
        x = call(all_gather, call(torch.tanh, x), axis, 1, widths, True)
        return call(all_gather, call(reduce_scatter, term(x), axis, 0, heights), axis, 0, heights)

    return rewriting_tanh(len(heights), rewrite)


def cuts(total, parts):
    ends = st.lists(st.integers(0, total), min_size=parts - 1, max_size=parts - 1).map(sorted)
    return ends.map(
        lambda inner: sorted((b - a for a, b in zip([0, *inner], [*inner, total], strict=True)), reverse=True)
    )


@settings(max_examples=6)
@given(st.integers(1, 3).flatmap(lambda size: st.tuples(cuts(4, size), cuts(WIDTH, size))))
def test_one_process_runs_any_sizes(sizes):
    check_pass(Stack(2), every_collective(*sizes), rows())


def every_collective_matches():
    for heights, widths, more in [
        ((2, 2), (4, 4), []),
        ((3, 1), (5, 3), [Recompute()]),
        ((4, 0), (7, 1), []),
    ]:
        passes = [LeafFusion(), BlockGrouping(), every_collective(heights, widths), *more, StageAssignment(1)]
        trial = Trial(Stack(2), passes, rows()).train(rows(8), steps=1)
        with torch.no_grad():
            torch.testing.assert_close(trial.pipe.eval_step(rows(8)), trial.reference(*rows(8)))


def test_real_ranks_run_even_and_uneven_sizes(ranks):
    ranks.run(2, every_collective_matches)


def divide_rows(ir):
    """Each rank takes its own rows through all the blocks."""
    axis, blocks = ir.add_axis("mine", 2), ir.find(role="block")
    with ir.graph.inserting_before(blocks[0]):
        blocks[0].args = (ir.graph.call_function(scatter, (blocks[0].args[0], axis, 0)),)
    with ir.graph.inserting_after(blocks[-1]):
        whole = ir.graph.call_function(all_gather, (blocks[-1], axis, 0))
    blocks[-1].replace_all_uses_with(whole, lambda user: user is not whole)
    for name in ir.parameters():
        if name.startswith("blocks"):
            ir.sum_gradient(name, axis)


def test_one_process_passes_divided_values_between_stages():
    passes = [LeafFusion(), BlockGrouping(), divide_rows, Recompute(), StageAssignment(2, chunks=1)]
    Trial(Stack(2), passes, rows()).train(rows(8), steps=2)


def test_a_whole_weight_in_divided_work_must_have_its_gradient_summed():
    def forgetful(ir):
        ir.sum_gradient = lambda name, axis: None
        divide_rows(ir)

    with pytest.raises(sc.StagecutError, match=r"blocks\.0\.norm\.weight is whole.*ir\.sum_gradient"):
        check_pass(Stack(2), forgetful, rows())


class Wide(nn.Module):
    """Its weights are large enough for the runtime to compute their gradients."""

    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 1 << 14), nn.Linear(1 << 14, WIDTH, bias=False)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


def split_wide(ir):
    axis = ir.add_axis("tensor", 2)
    with ir.opened(Wide):
        for up, down in zip(ir.find("*.up"), ir.find("*.down"), strict=True):
            for name, dim in [
                (f"{up.target}.weight", 0),
                (f"{up.target}.bias", 0),
                (f"{down.target}.weight", 1),
            ]:
                ir.shard(name, axis, dim)
            with ir.graph.inserting_before(up):
                up.args = (ir.graph.call_function(replicate, (up.args[0], axis)),)
            with ir.graph.inserting_after(down):
                total = ir.graph.call_function(all_reduce, (down, axis))
            down.replace_all_uses_with(total, lambda user, total=total: user is not total)


def backward_events(schedule):
    events, start, add = [], dist.all_reduce, MatrixProduct.add_to

    def started(tensor, *args, async_op=False, **kwargs):
        work = start(tensor, *args, async_op=async_op, **kwargs)
        if not async_op:
            return work
        events.append("start")
        return SimpleNamespace(wait=lambda: (events.append("wait"), work.wait()))

    def added(product, weight):
        events.append("up" if weight.shape[1] == WIDTH else "down")
        add(product, weight)

    passes = [LeafFusion(), BlockGrouping(), split_wide, StageAssignment(1)]
    trial = Trial(Stack(2, Wide), passes, rows(), microbatches=1, schedule=schedule)
    with mock.patch.object(dist, "all_reduce", started), mock.patch.object(MatrixProduct, "add_to", added):
        trial.step(rows())
    return events


def test_the_sum_of_an_inputs_gradient_overlaps_the_weights_product(ranks):
    assert ranks.run(2, backward_events, "1f1b") == [["down", "start", "up", "wait"] * 2] * 2


def test_a_split_backward_still_puts_the_weights_products_off(ranks):
    for events in ranks.run(2, backward_events, "zb1p"):
        assert events[:4] == ["start", "wait"] * 2
        assert sorted(events[4:]) == ["down", "down", "up", "up"]


def test_a_layer_that_starts_frozen_has_its_backward_split_once_it_trains():
    model = Stack(1, Wide)
    model.blocks[0].up.requires_grad_(False)
    trial = Trial(model, passes_for(1), rows(), microbatches=1, schedule="zb1p").train(rows(), steps=1)
    for each in (model, trial.reference):
        each.requires_grad_(True)
    with mock.patch.object(MatrixProduct, "add_to", autospec=True, side_effect=MatrixProduct.add_to) as add:
        trial.step(rows())
    assert add.call_count == 2


def test_a_block_is_timed_and_analysed_on_one_ranks_slices():
    widths = set()

    def watch(ir):
        for node in ir.find(role="block"):
            widths.add(len(ir.weightless(node)[0].module.up.weight))

    passes = [LeafFusion(), BlockGrouping(), split_wide, watch]
    sc.compile(Stack(2, Wide), [*passes, StageAssignment(1)], example=rows())
    assert widths == {1 << 13}
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        sc.compile(Stack(2, Wide), [*passes[:-1], StageAssignment(2, balance="measured")], example=rows())
    shapes = [each.input_shapes[0] for each in profile.function_events if each.name == "aten::tanh"]
    assert shapes[-1] == [4, 1 << 13]


def test_the_plan_and_the_prediction_have_the_traffic():
    def plan(*extra):
        passes = [LeafFusion(), BlockGrouping(), *extra, StageAssignment(1)]
        return sc.compile(Stack(2), passes, example=rows(), target=sc.Target(microbatches=1))

    def summed(call, x, axis):
        return call(torch.tanh, call(all_reduce, call(torch.mul, call(replicate, x, axis), 0.5), axis))

    whole, divided = plan(), plan(rewriting_tanh(2, summed))
    row = {"axis": "mine", "kind": "all-reduce", "forward": 2, "backward": 2, "bytes": 4 * 4 * WIDTH * 4}
    assert divided.plan.to_dict()["collectives"] == [row]
    assert plan(rewriting_tanh(2, summed), Recompute()).plan.to_dict()["collectives"][0]["backward"] == 4
    assert "all-reduce on mine, 2 forward and 2 backward" in str(divided.plan)
    assert str(divided.ir).count("= all_reduce(mul, mine)") == 2
    seconds = [each.plan.to_dict()["prediction"]["step_seconds"] for each in (whole, divided)]
    assert seconds[1] - seconds[0] == pytest.approx(4 * divided.ir.machine.overhead, rel=0.05)


def halved(call, x, axis):
    return call(torch.mul, x, PerRank(axis, (0.25, 0.75)))


@pytest.mark.parametrize(
    ("rewrite", "message"),
    [
        (lambda call, x, axis: call(all_reduce, halved(call, x, axis), axis), "through replicate first"),
        (
            lambda call, x, axis: halved(call, call(replicate, x, axis), axis),
            "nothing would sum its gradient",
        ),
        (lambda call, x, axis: call(all_reduce, x, axis), "whole on every rank"),
        (lambda call, x, axis: call(replicate, call(replicate, x, axis), axis), "summed twice"),
        (lambda call, x, axis: call(scatter, x, axis, 2), "has no dimension 2"),
        (lambda call, x, axis: call(scatter, x, axis, 0, (3, 3)), "do not add up"),
        (lambda call, x, axis: call(scatter, x, axis, 0, (4,)), "a size for each of the 2 ranks"),
        (lambda call, x, axis: call(all_reduce, x, "mine"), "is no axis"),
        (lambda call, x, axis: call(all_reduce, x, type(axis)("other", 2)), "no axis of this IR"),
        (lambda call, x, axis: call(torch.mul, x, PerRank(axis, (1,))), "one value for each"),
    ],
)
def test_a_pass_that_would_give_wrong_gradients_is_refused(rewrite, message):
    with pytest.raises(sc.StagecutError, match=message):
        check_pass(Stack(2), rewriting_tanh(2, rewrite), rows())


def without_sizes(call, x, axis):
    return call(all_gather, call(torch.tanh, call(scatter, x, axis, 0)), axis, 0)


def summing_unlike(call, x, axis):
    part = call(torch.narrow, call(replicate, x, axis), 0, 0, PerRank(axis, (4, 1)))
    return call(all_reduce, call(torch.tanh, part), axis)


def uneven_head(ir):
    axis, (head,) = ir.add_axis("mine", 2), ir.find("head")
    for name in ("weight", "bias"):
        ir.shard(f"head.{name}", axis, 0, [range(4), range(3, 8)])
    with ir.graph.inserting_before(head):
        head.args = (ir.graph.call_function(replicate, (head.args[0], axis)),)
    with ir.graph.inserting_after(head):
        whole = ir.graph.call_function(all_gather, (head, axis, -1))
    head.replace_all_uses_with(whole, lambda user: user is not whole)


@pytest.mark.parametrize(
    ("divide", "shapes"),
    [(rewriting_tanh(2, summing_unlike), r"\[4, 8\], \[1, 8\]"), (uneven_head, r"\[4, 4\], \[4, 5\]")],
)
def test_shapes_that_do_not_fit_on_another_rank_are_refused_before_anything_runs(divide, shapes):
    with pytest.raises(sc.StagecutError, match=f"the ranks of mine give .*{shapes}"):
        sc.compile(Stack(2), passes_for(1, extra=[divide]), example=rows())


def odd_rows_are_refused():
    def divide(ir):
        axis, (block, _) = ir.add_axis("mine", 2), ir.find(role="block")
        with ir.graph.inserting_before(block):
            whole = without_sizes(lambda f, *args: ir.graph.call_function(f, args), block.args[0], axis)
            block.args = (ir.graph.call_function(torch.narrow, (whole, 0, 0, ir.info(block).value.shape[0])),)

    passes = [LeafFusion(), BlockGrouping(), divide, StageAssignment(1)]
    pipe = sc.Pipeline(sc.compile(Stack(2), passes, example=rows()), microbatches=1)
    pipe.train_step(rows(4))
    with pytest.raises(sc.StagecutError, match=r"give all_gather shapes \[\[2, 8\], \[1, 8\]\]"):
        pipe.train_step(rows(3))


def test_real_ranks_refuse_a_later_batch_whose_parts_do_not_fit(ranks):
    ranks.run(2, odd_rows_are_refused, timeout=120)


def different_collectives_are_refused():
    extra = False

    def rewrite(call, x, axis):
        for _ in range(1 + extra):
            x = call(all_gather, call(scatter, x, axis, 0), axis, 0)
        return call(torch.tanh, x)

    trial = Trial(Stack(2), passes_for(1, extra=[rewriting_tanh(2, rewrite)]), rows())
    # The ranks have compared their plans already, so only a later run of the pass can differ.
    extra = dist.get_rank() == 1
    with pytest.raises(
        sc.StagecutError,
        match=r"would hang.*rank 0 to scatter of .* in blocks.1 and rank 1 to .* in blocks.0",
    ):
        trial.step(rows(8))


def test_ranks_that_would_make_different_collectives_are_told(ranks):
    ranks.run(2, different_collectives_are_refused, timeout=120)


def logging(log):
    def add_log(ir):
        with ir.opened(Block):
            for node in ir.graph.find_nodes(op="call_method", target="tanh"):
                with ir.graph.inserting_after(node):
                    ir.keep(ir.graph.call_function(lambda x: log.append(x.sum().item()), (node,)))

    return add_log


def test_a_kept_node_runs_once_for_each_microbatch_on_real_values():
    log, expected = [], []
    passes = [LeafFusion(), BlockGrouping(), logging(log), Recompute(), StageAssignment(2, chunks=1)]
    trial = Trial(Stack(2), passes, rows())
    assert not log
    for block in trial.reference.blocks:
        block.dropout.register_forward_pre_hook(lambda _, args: expected.append(args[0].sum().item()))
    trial.step(rows(8))
    assert sorted(log) == pytest.approx(sorted(expected))
    assert len(log) == 4


def logged_with_fillers():
    log = []
    trial = Trial(Stack(2), passes_for(1, extra=[logging(log)]), rows(), zero=2)
    trial.step(sc.Microbatches([rows()]), sc.Microbatches([rows(seed=1), rows(seed=2)]))
    return len(log)


def test_a_kept_node_skips_the_microbatches_that_only_keep_replicas_in_step(ranks):
    assert ranks.run(2, logged_with_fillers) == [2, 4]


def draws():
    """What each rank drew for its own rows, for a value that it was told to divide, and for a whole one."""
    seen = []

    def noise(ir):
        axis, graph = ir.add_axis("mine", 2), ir.graph
        x = graph.find_nodes(op="placeholder")[0]
        with graph.inserting_before(graph.output_node()):
            own = graph.call_function(torch.rand_like, (graph.call_function(scatter, (x, axis, 0, (3, 1))),))
            marked, whole = (graph.call_function(torch.rand_like, (x,)) for _ in range(2))
            ir.divide_random(marked, axis)
            for node in (own, marked, whole):
                ir.keep(graph.call_function(lambda drawn: seen.append(drawn[0, 0].item()), (node,)))

    Trial(Stack(2), passes_for(1, extra=[noise]), rows(), microbatches=1).step(rows())
    return seen


def test_ranks_draw_their_own_numbers_only_for_divided_values(ranks):
    first, second = ranks.run(2, draws)
    assert [one == other for one, other in zip(first, second, strict=True)] == [False, False, True]
    assert len(set(draws())) == 5
