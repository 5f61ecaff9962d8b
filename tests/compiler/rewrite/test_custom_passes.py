"""Plain fx edits, wherever a pass stands in the list."""

import pytest
import torch
from torch import nn

import stagecut as sc
from stagecut.passes import BlockGrouping, ExpertPartition, LeafFusion, StageAssignment
from stagecut.testing import check_pass
from tests.support.layouts import Trial
from tests.support.models import batch_for, tiny


def rewrite_sums(ir):
    """Replaces each sum of two activations by new nodes that compute the same."""
    for node in ir.find(torch.add):
        if len(node.all_input_nodes) == 2 and ir.info(node).value.dtype.is_floating_point:
            left, right = node.args
            with ir.graph.inserting_before(node):
                negated = ir.graph.call_method("neg", (right,))
                shaped = ir.graph.call_method("view", (left, ir.graph.call_method("size", (left,))))
                difference = ir.graph.call_function(torch.sub, (shaped, negated))
            node.replace_all_uses_with(difference)
            ir.graph.erase_node(node)


def rewrite_in_blocks(ir):
    with ir.opened(ir.repeated_blocks()):
        rewrite_sums(ir)


def passes_with(extra, position, degree=None):
    passes = [
        LeafFusion(),
        BlockGrouping(),
        *([ExpertPartition(degree)] if degree else []),
        StageAssignment(2),
    ]
    passes.insert(position, extra)
    return passes


def shapes(name):
    return sc.Microbatches([batch_for(name, 2, 8), batch_for(name, 1, 5, padded=True)])


@pytest.mark.parametrize("position", range(4))
def test_edits_inside_blocks_hold_at_every_position(position):
    model = tiny("llama", num_hidden_layers=2, attention_dropout=0.3)
    program = check_pass(model, passes_with(rewrite_in_blocks, position), shapes("llama"))
    assert "pass rewrite_in_blocks" in str(program.ir)
    assert program.plan.format("ops").count("= neg(") == 4


@pytest.mark.parametrize("name", ["gpt2", "t5"])
def test_edits_at_any_depth_under_gradient_checkpointing(name):
    def everywhere(ir):
        with ir.opened("*"):
            rewrite_sums(ir)

    model = tiny(name)
    model.gradient_checkpointing_enable()
    batch = batch_for(name, padded=True)
    trial = Trial(model, passes_with(everywhere, 2), batch)
    trial.step(batch)
    assert "= neg(" in trial.pipe.plan.format("ops")
    assert "recomputed" in trial.pipe.plan.format("ops")


def train_edited_mixtral():
    model = tiny("mixtral", num_hidden_layers=2, output_router_logits=True, router_aux_loss_coef=0.5)
    model.gradient_checkpointing_enable()
    passes = [LeafFusion(), BlockGrouping(), ExpertPartition(2), rewrite_in_blocks, StageAssignment(1)]
    trial = Trial(model, passes, batch_for("mixtral"), zero=3)
    trial.train(batch_for("mixtral"), batch_for("mixtral", 2, 5, seed=1, padded=True), steps=2)
    assert "= neg(" in trial.pipe.plan.format("ops")


def test_edits_with_experts_router_logits_and_zero3(ranks):
    ranks.run(2, train_edited_mixtral)


def test_a_pass_that_changes_nothing_leaves_blocks_their_own_forward():
    def look(ir):
        with ir.opened("*"):
            assert ir.find(nn.functional.linear)

    program = sc.compile(tiny("t5"), passes_with(look, 2), example=batch_for("t5"))
    blocks = program.ir.find(role="block")
    assert len(blocks) == 4
    assert not any(program.ir.info(block).call.as_graph for block in blocks)


def test_every_node_keeps_its_origin_and_shapes_through_every_pass():
    seen = []

    def check(ir):
        graphs = [ir.graph]
        while graphs:
            for node in graphs.pop().nodes:
                details = ir.info(node)
                assert isinstance(ir.modules[details.origin.path], details.origin.module_class)
                assert details.origin.source
                if node.users and node.target != "size":
                    assert details.value
                if details.call and details.call.as_graph:
                    graphs.append(ir.inside(node))
                if node.target == "model.layers.1.mlp":
                    seen.append((details.origin, details.value.shape, details.value.dtype))

    passes = [
        LeafFusion(),
        check,
        BlockGrouping(),
        check,
        rewrite_in_blocks,
        check,
        StageAssignment(2),
        check,
    ]
    sc.compile(tiny("llama"), passes, example=batch_for("llama"))
    assert len(seen) == 3
    assert len(set(seen)) == 1
    assert "modeling_llama.py:" in seen[0][0].source
    assert seen[0][1:] == ((4, 8, 16), torch.float32)


class Shift(nn.Module):
    def __init__(self):
        super().__init__()
        self.offset = nn.Parameter(torch.zeros(16))

    def forward(self, hidden):
        return hidden + self.offset


@pytest.mark.parametrize("position", [1, 2])
def test_a_module_added_to_a_frozen_model_trains_through_later_blocks(position):
    def add_shift(ir):
        ir.add_module("model.shift", Shift)
        (embedding,) = ir.find(role="embedding")
        users = list(embedding.users)
        with ir.graph.inserting_after(embedding):
            shifted = ir.graph.call_module("model.shift", (embedding,))
        for user in users:
            user.replace_input_with(embedding, shifted)

    options = {"num_hidden_layers": 2, "output_router_logits": True, "router_aux_loss_coef": 0.5}
    model, batch = tiny("mixtral", **options).requires_grad_(False), batch_for("mixtral", padded=True)
    passes = [LeafFusion(), BlockGrouping(), StageAssignment(2, cuts=["model.layers.1"])]
    passes.insert(position, add_shift)
    program = sc.compile(model, passes, example=batch)
    assert not hasattr(model.model, "shift")
    pipe = sc.Pipeline(program, microbatches=1)
    pipe.train_step(batch)

    reference, shift = tiny("mixtral", **options), Shift()
    reference.model.embed_tokens.register_forward_hook(lambda module, args, output: shift(output))
    reference(**batch).loss.backward()
    torch.testing.assert_close(
        pipe.full_gradients()["model.shift.offset"], shift.offset.grad, rtol=1e-4, atol=1e-6
    )


def test_an_edit_beside_a_no_grad_region_keeps_its_gradient():
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 4)

        def forward(self, x):
            hidden = self.layer(x)
            with torch.no_grad():
                gate = hidden.sigmoid()
            return (gate + hidden).square().mean()

    assert "neg(" in str(check_pass(Gated(), rewrite_sums, (torch.randn(2, 4),)).ir)
