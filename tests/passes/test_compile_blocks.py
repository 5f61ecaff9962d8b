import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import stagecut as sc
from stagecut.passes import BlockGrouping, CompileBlocks, LeafFusion, Recompute, StageAssignment
from tests.compiler.collectives.test_collectives import Wide, every_collective, logging, split_wide
from tests.support.layouts import Trial
from tests.support.models import batch_for, tiny
from tests.support.oracle import assert_same
from tests.support.plain import WIDTH, Block, Fp32Loss, Stack, rows
from tests.support.rewriting import rewriting_passes


def counting_passes():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    return [LeafFusion(), BlockGrouping(), CompileBlocks(backend=backend), StageAssignment(2)], graphs


def test_alike_blocks_share_one_compilation():
    passes, graphs = counting_passes()
    Trial(tiny("llama"), passes, batch_for("llama")).train(batch_for("llama"), steps=2)
    assert len(graphs) == 1


@pytest.mark.parametrize("schedule", ["gpipe", "1f1b", "zb1p", "interleaved", "zbv", "dualpipev"])
def test_every_schedule_with_weights_large_enough_to_defer(schedule):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(384, 384), nn.Tanh()) for _ in range(4)))
    batch, (passes, graphs) = (torch.randn(4, 384),), counting_passes()
    loss = lambda output, _: output.square().mean()  # noqa: E731
    Trial(model, passes, batch, loss=loss, microbatches=4, schedule=schedule).step(batch)
    assert len(graphs) == 2  # The first block's input needs no gradient.


class Checkpointed(nn.Linear):
    """Its weight is large enough to get its gradient in place."""

    def __init__(self):
        super().__init__(384, 384)

    def __call__(self, x):
        return checkpoint(self.uncompilable, x, use_reentrant=False)

    def uncompilable(self, x):
        torch._dynamo.graph_break()
        return super().__call__(x).tanh()


def test_a_checkpoint_that_stays_uncompiled_runs_again_as_it_ran_first():
    model, batch = nn.Sequential(*(nn.Sequential(Checkpointed()) for _ in range(4))), (torch.randn(4, 384),)
    loss = lambda output, _: output.square().mean()  # noqa: E731
    Trial(model, counting_passes()[0], batch, loss=loss).step(batch)


class WidensItsInput(Block):
    def forward(self, x):
        return super().forward(x + torch.arange(WIDTH, dtype=torch.float32))


def test_compiled_blocks_cast_the_inputs_of_their_layers_to_bf16():
    passes, graphs = counting_passes()
    results = []
    for chosen in (passes, None):
        program = sc.compile(Fp32Loss(block=WidensItsInput), chosen, example=rows(2))
        pipe = sc.Pipeline(program, microbatches=2, precision="bf16")
        pipe.train_step(rows())
        results.append(pipe.full_gradients())
    assert_same(*results)
    assert len(graphs) == 2  # The first block's input is bf16.


@pytest.mark.parametrize(
    ("options", "message"),
    [({"backend": "inducter"}, "Nearest: inductor"), ({"mode": "reduce-overhead"}, "CUDA graphs")],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(sc.StagecutError, match=message):
        CompileBlocks(**options)


def test_a_value_that_leaves_a_reentrant_checkpoint_by_the_side_has_no_gradient():
    model, batch = tiny("mixtral", output_router_logits=True, router_aux_loss_coef=1.0), batch_for("mixtral")
    model.gradient_checkpointing_enable({"use_reentrant": True})
    Trial(model, counting_passes()[0], batch).step(batch)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_changed_blocks_are_compiled_whole_and_once(name):
    passes, graphs = counting_passes()
    trial = Trial(tiny(name), rewriting_passes(passes[2]), batch_for(name))
    trial.train(batch_for(name), steps=2)
    assert len(graphs) == 1
    assert sum(node.target == "contiguous" for node in graphs[0].graph.nodes) >= 4


def test_a_hook_in_a_changed_block_that_is_compiled_still_fires():
    trial, logs = Trial(Stack(2), rewriting_passes(counting_passes()[0][2]), rows(2)), ([], [])
    for model, log in zip((trial.model, trial.reference), logs, strict=True):
        model.blocks[1].linear.register_forward_hook(lambda _, __, out, log=log: log.append(out.sum().item()))
    trial.step(rows())
    torch.testing.assert_close(*logs, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("ending", [lambda y: y.mul_(2), lambda y: y.contiguous()], ids=["in place", "no-op"])
def test_a_custom_backward_gets_its_gradient_however_its_forward_ends(ending):
    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return ending(x * 2)

        @staticmethod
        def backward(ctx, gradient):
            return gradient * 3

    class Uses(Block):
        def forward(self, x):
            return Custom.apply(super().forward(x)).sin()

    passes = [LeafFusion(), BlockGrouping(), CompileBlocks(backend="aot_eager"), StageAssignment(1)]
    Trial(Stack(2, Uses), passes, rows()).step(rows())


def collectives_compile_whole(world_size):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    for divide in (every_collective((3, 1), (5, 3)), split_wide):
        for last in (CompileBlocks(backend=backend), Recompute(selective=True)):
            torch._dynamo.reset()
            model = Stack(2, Wide) if divide is split_wide else Stack(2)
            Trial(model, [LeafFusion(), BlockGrouping(), divide, last, StageAssignment(1)], rows()).step(
                rows(8)
            )
        if world_size == 1:
            return
    assert len(graphs) == 2


def test_a_block_with_collectives_is_one_graph(ranks):
    ranks.run(2, collectives_compile_whole, 2)
    collectives_compile_whole(1)


@pytest.mark.parametrize("last", [CompileBlocks(backend="aot_eager"), Recompute(selective=True)])
def test_a_kept_node_in_a_compiled_block_runs_once(last):
    torch._dynamo.reset()
    log = []
    Trial(Stack(2), [LeafFusion(), BlockGrouping(), logging(log), last, StageAssignment(1)], rows()).step(
        rows(8)
    )
    assert len(set(log)) == len(log) == 4
