"""Hooks on modules that run as their graph."""

import pytest
import torch

import stagecut as sc
from stagecut.compiler import all_gather, scatter
from stagecut.passes import BlockGrouping, LeafFusion, StageAssignment, TensorParallel
from tests.support.layouts import Trial, passes_for
from tests.support.models import batch_for, tiny
from tests.support.plain import Stack, rows
from tests.support.rewriting import rewriting_passes


def reads_numbers(module, log):
    module.register_forward_hook(
        lambda _, args, output: log.append((args[0].sum().item(), output.max().item()))
    )


def keeps_tensors(module, log):
    module.register_forward_hook(lambda _, args, output: log.append((output.is_meta, output.detach())))


def reads_before(module, log):
    def hook(seen, args, kwargs):
        if args[0].isfinite().all():
            log.append((seen is module, args[0].tolist()))

    module.register_forward_pre_hook(hook, with_kwargs=True)


def changes_the_result(module, log):
    module.register_forward_hook(lambda _, args, output: output * 2)


def writes_in_place(module, log):
    def hook(_, args, output):
        output.mul_(2)

    module.register_forward_hook(hook)


@pytest.mark.parametrize("late", [False, True], ids=["early", "late"])
@pytest.mark.parametrize(
    "add", [reads_numbers, keeps_tensors, reads_before, changes_the_result, writes_in_place]
)
def test_a_hook_sees_what_it_sees_in_the_untouched_model(add, late):
    def hooked(model):
        log = []
        for path in ("blocks.1", "blocks.1.linear", "blocks.2.norm"):
            add(model.get_submodule(path), log)
        return log

    model, rewritten = Stack(3), []
    ours = [] if late else hooked(model)

    def look(ir):
        rewritten.append([ir.info(node).call.as_graph for node in ir.find(role="block")])

    trial = Trial(model, rewriting_passes(look, stages=1), rows(2))
    trial.reference = Stack(3)
    if late:
        trial.step(rows())
        trial.descend()
        ours = hooked(model)
    theirs = hooked(trial.reference)
    trial.train(rows(), steps=2)
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)
    assert all(map(all, rewritten))


def logged_on_own_stage():
    def hooked(model):
        logs = [[], [], []]
        for layer, log in zip(model.model.layers, logs, strict=False):
            reads_numbers(layer.mlp, log)
        model.register_forward_hook(lambda _, args, output: logs[2].append(output.logits.std().item()))
        return logs

    batch = batch_for("llama")
    trial = Trial(tiny("llama", num_hidden_layers=2), rewriting_passes(), batch)
    ours, theirs = hooked(trial.model), hooked(trial.reference)
    trial.step(batch)
    expected = [[], *theirs[1:]] if trial.pipe.stage else [theirs[0], [], []]
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-5)


def test_a_hook_fires_on_the_rank_that_runs_its_module(ranks):
    ranks.run(2, logged_on_own_stage)


def test_what_a_hook_hands_to_the_loss_has_its_gradient():
    def build():
        model, found = Stack(3), {}
        model.blocks[1].linear.register_forward_hook(lambda _, args, output: found.update(hidden=2 * output))
        return model, lambda output, batch: output + found["hidden"].square().mean()

    model, loss = build()
    trial = Trial(model, rewriting_passes(), rows(2), loss=loss)
    trial.reference, trial.loss = build()
    trial.train(rows(), steps=2)


def test_a_late_hook_that_needs_the_modules_own_forward_is_refused():
    trial = Trial(Stack(2), rewriting_passes(), rows(2))
    handle = trial.model.blocks[1].linear.register_full_backward_hook(lambda *_: None)
    with pytest.raises(sc.StagecutError, match=r"rewritten blocks\.1\.linear.*backward hooks"):
        trial.pipe.train_step(rows())
    handle.remove()
    trial.step(rows())


def test_a_hook_that_reads_values_and_begins_to_change_them_is_refused():
    results = [None]
    trial = Trial(Stack(2), rewriting_passes(), rows(2))
    trial.model.blocks[1].register_forward_hook(lambda *given: (given[-1].sum().item(), results[0])[1])
    trial.step(rows())
    results[0] = rows(2)[0]
    with pytest.raises(sc.StagecutError, match=r"hook on blocks\.1 has begun to change values"):
        trial.pipe.train_step(rows())


@pytest.mark.parametrize("path", ["blocks.0.linear", "blocks.0.dropout"])
def test_a_hook_that_would_see_one_ranks_part_is_refused(path):
    def divide_rows(ir):
        axis = ir.add_axis("rows", 2)
        with ir.opened("blocks.0"):
            (first,), (last,) = ir.find("blocks.0.linear"), ir.find("blocks.0.dropout")
            with ir.graph.inserting_before(first):
                first.args = (ir.graph.call_function(scatter, (first.args[0], axis, 0)),)
            with ir.graph.inserting_after(last):
                whole = ir.graph.call_function(all_gather, (last, axis, 0))
            last.replace_all_uses_with(whole, lambda user: user is not whole)
        for name in ("weight", "bias"):
            ir.sum_gradient(f"blocks.0.linear.{name}", axis)

    trial = Trial(Stack(2), passes_for(1, extra=[divide_rows]), rows(2))
    reads_numbers(trial.model.blocks[0], [])
    trial.step(rows())
    reads_numbers(trial.model.get_submodule(path), [])
    with pytest.raises(sc.StagecutError, match=f"hook in {path} would see only one rank's part"):
        trial.pipe.train_step(rows())


def test_hooks_in_and_around_partitioned_experts_fire():
    def hooked(model):
        first, second, log = *model.model.layers, []
        reads_numbers(first.mlp.experts, log)
        first.mlp.experts.register_forward_hook(lambda _, args, output: output * 2)
        second.mlp.register_full_backward_hook(lambda _, __, gradients: log.append(gradients[0].sum().item()))
        return log

    batch = batch_for("mixtral")
    trial = Trial(tiny("mixtral", num_hidden_layers=2), passes_for(1, degree=2), batch, microbatches=1)
    ours, theirs = hooked(trial.model), hooked(trial.reference)
    trial.step(batch)
    assert len(ours) == 2
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)


def hooked_under_tensor_parallelism():
    def hooked(model):
        first, second, log = *model.model.layers, []
        for module in (first.mlp.up_proj, first.mlp.act_fn, first.self_attn.o_proj, second.mlp, second):
            reads_numbers(module, log)
        return log

    batch, passes = batch_for("llama"), [LeafFusion(), BlockGrouping(), TensorParallel(2), StageAssignment(1)]
    for late in (False, True):
        model = tiny("llama", num_hidden_layers=2)
        ours = [] if late else hooked(model)
        trial = Trial(model, passes, batch)
        trial.reference = tiny("llama", num_hidden_layers=2)
        ours, theirs = hooked(model) if late else ours, hooked(trial.reference)
        trial.step(batch)
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)


def test_hooks_see_whole_values_under_tensor_parallelism(ranks):
    ranks.run(2, hooked_under_tensor_parallelism)
