"""What a step means, on real ranks."""

import weakref

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import stagecut as sc
from stagecut.runtime.batches import split_batch
from tests.support.layouts import Trial, passes_for
from tests.support.models import batch_for, tiny
from tests.support.oracle import assert_same, gradients, split
from tests.support.plain import Block, MoEBlock, Stack, Translator, UNet, rows


def plain_models(stages):
    tokens = torch.randint(1, 20, (2, 4, 5), generator=torch.Generator().manual_seed(0))
    tokens[0, 1, 3:] = 0
    batch = {"source": tokens[0], "target": tokens[1], "labels": tokens[1].roll(1, 1)}

    def loss(output, microbatch):
        return F.cross_entropy(output.flatten(0, 1), microbatch["labels"].flatten())

    trial = Trial(Translator(), passes_for(stages), batch, loss=loss, loss_keys=["labels"])
    trial.step(batch)
    expected = trial.reference.eval()(tokens[0], tokens[1])
    torch.testing.assert_close(trial.pipe({"source": tokens[0], "target": tokens[1]}), expected)

    images = tuple(torch.randn(2, 4, 1, 8, 8, generator=torch.Generator().manual_seed(0)))
    trial = Trial(
        UNet(), passes_for(stages), images, loss=lambda out, each: F.mse_loss(out, each[1]), loss_keys=[1]
    )
    trial.train(images, steps=2)
    torch.testing.assert_close(trial.pipe.full_state_dict(), trial.reference.state_dict())


@pytest.mark.parametrize("stages", [2, 4])
def test_nn_transformer_and_unet(ranks, stages):
    ranks.run(stages, plain_models, stages)


def microbatch_counts(depth, counts):
    for schedule in ("gpipe", "1f1b"):
        for count in counts:
            Trial(Stack(depth), passes_for(None), rows(), microbatches=count, schedule=schedule).train(
                rows(8)
            )


@pytest.mark.parametrize(("stages", "depth", "counts"), [(3, 7, (1, 2, 4)), (4, 4, (1, 3, 5)), (2, 5, (3,))])
def test_few_and_uneven_microbatches_and_left_over_blocks(ranks, stages, depth, counts):
    ranks.run(stages, microbatch_counts, depth, counts)


def with_targets(counts, seed):
    batch = batch_for("llama", rows=len(counts), length=12, seed=seed)
    batch["labels"] = batch["input_ids"].clone()
    for row, count in enumerate(counts):
        batch["labels"][row, 1 + count :] = -100
    return batch


def unequal_targets(stages):
    trial = Trial(tiny("llama"), passes_for(stages))
    batches = with_targets([1, 9], 0), with_targets([0, 6], 1)
    trial.step(*batches)
    whole = tiny("llama")
    whole(**{key: torch.cat([batch[key] for batch in batches]) for key in batches[0]}).loss.backward()
    assert_same(trial.pipe.full_gradients(), gradients(whole))
    trial.step(with_targets([0, 0], 2), with_targets([3, 2], 3))
    trial.step(with_targets([0, 0], 2), with_targets([0, 0], 3))


@pytest.mark.parametrize("stages", [1, 2])
def test_each_target_weighs_the_same(ranks, stages):
    ranks.run(2 * stages, unequal_targets, stages)


def unequal_replicas(zero):
    trial = Trial(Stack(block=MoEBlock), passes_for(2, 2), rows(), microbatches=3, zero=zero)
    trial.train(rows(7), rows(2, seed=1), steps=2)
    trial.train(sc.Microbatches([]), rows(5), steps=1)
    loss = trial.pipe.eval_step(rows(1 + 4 * trial.pipe.data_rank))
    torch.testing.assert_close(loss, (trial.reference(*rows(1)) + 5 * trial.reference(*rows(5))) / 6)


@pytest.mark.parametrize("zero", [0, 3])
def test_replicas_with_unequal_batches_and_a_list_of_experts(ranks, zero):
    ranks.run(4, unequal_replicas, zero)


def changing_shapes():
    trial = Trial(tiny("llama"), passes_for(3), batch_for("llama"))
    padded = batch_for("llama", length=11, padded=True)
    padded = {key: value.flip(1) for key, value in padded.items()}
    trial.step(padded)
    trial.step(sc.Microbatches([batch_for("llama", rows=1, length=3), batch_for("llama", rows=3, length=9)]))
    trial.descend()
    trial.step(batch_for("llama", rows=5))


def test_shapes_and_masks_may_change_and_steps_accumulate(ranks):
    ranks.run(3, changing_shapes)


class Crossing(Stack):
    def run(self, x):
        flag, index, unused = x > 0, x.argmax(-1, keepdim=True), self.blocks[0](x)
        x = self.blocks[3](self.blocks[2](self.blocks[1](x)))
        return x * flag + x.gather(-1, index) + torch.zeros_like(unused)


def nothing_to_send_back():
    for frozen in (False, True):
        model = Crossing()
        for part in (model.embed, *model.blocks[:2]):
            part.requires_grad_(not frozen)
        Trial(model, passes_for(3, cuts=["blocks.2", "blocks.3"]), rows()).train(rows())
    trial = Trial(Stack(), passes_for(3), rows()).train(rows(), steps=1)
    for frozen in (True, False):
        for name, parameter in (*trial.pipe.named_parameters(), *trial.reference.named_parameters()):
            parameter.requires_grad_(not frozen or name.startswith("head"))
        trial.train(rows(), steps=1)


def test_values_without_gradients_and_frozen_stages(ranks):
    ranks.run(3, nothing_to_send_back)


def t5_blocks_as_leaves():
    Trial(tiny("t5"), passes_for(4, leaves=["T5Block"])).train(batch_for("t5", padded=True))


def test_the_shared_position_bias_skips_stages(ranks):
    ranks.run(4, t5_blocks_as_leaves)


def own_checkpointing(reentrant):
    model = tiny("gpt2")
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.enable_input_require_grads()
    for part in (model.transformer.wte, model.transformer.wpe, model.transformer.h[:2]):
        part.requires_grad_(False)
    calls = []
    trial = Trial(model, passes_for(2, cuts=["transformer.h.2"]))
    trial.train(batch_for("gpt2"), steps=1)
    model.transformer.h[3].mlp.c_fc.register_forward_pre_hook(lambda _, args: calls.append(type(args[0])))
    trial.step(batch_for("gpt2"))
    # Older transformers checkpoint around the block. stagecut then recomputes it, which no log shows.
    runs = 1 if trial.pipe.plan.to_dict()["stages"][1]["recomputed"] else 2
    assert calls.count(torch.Tensor) == 2 * runs * trial.pipe.stage


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_models_own_checkpointing(ranks, reentrant):
    ranks.run(2, own_checkpointing, reentrant)


def balance_loss():
    microbatch = batch_for("mixtral", rows=2)
    for coefficient in (0.0, 0.5, 1.0):
        trial = Trial(
            tiny("mixtral", output_router_logits=True, router_aux_loss_coef=coefficient), passes_for(2)
        )
        seen = []
        for repeats in (1, 4):
            trial.step(sc.Microbatches([microbatch] * repeats))
            seen.append(trial.pipe.full_gradients())
            trial.pipe.zero_grad()
            trial.reference.zero_grad()
        assert_same(*seen)


def test_the_balance_loss_is_neither_lost_nor_rescaled(ranks):
    ranks.run(2, balance_loss)


def expert_degree(degree):
    trial = Trial(tiny("mixtral", num_hidden_layers=1, router_aux_loss_coef=0.0), passes_for(1, degree))
    batches = [batch_for("mixtral", seed=seed) for seed in range(4)]
    trial.step(*batches)
    assert trial.pipe.full_gradients()["model.layers.0.mlp.gate.weight"].abs().max() > 0
    trial.train(*batches)


@pytest.mark.parametrize("degree", [1, 2, 4])
def test_expert_gradients_have_the_right_scale(ranks, degree):
    ranks.run(4, expert_degree, degree)


def starved_rank():
    model = tiny("gpt_oss", num_hidden_layers=2, num_experts_per_tok=2)
    with torch.no_grad():
        for layer in model.model.layers:
            layer.mlp.router.bias[2:] = -100
    trial = Trial(model, passes_for(1, 2))
    trial.step(batch_for("gpt_oss"), batch_for("gpt_oss", seed=1))
    assert not trial.pipe.full_gradients()["model.layers.0.mlp.experts.down_proj"][2:].any()


def test_a_rank_that_gets_no_tokens(ranks):
    ranks.run(2, starved_rank)


class Noisy(Stack):
    def run(self, x):
        return super().run(F.dropout(x, 0.5, self.training))


def modes(stages):
    same_batches = [rows()] * (dist.get_world_size() // stages)
    for compiled_in_training in (True, False):
        trial = Trial(Noisy().train(compiled_in_training), passes_for(stages), rows())
        pipe, expected = trial.pipe, trial.reference.eval()(*rows()).detach()
        torch.manual_seed(0)
        assert pipe.training
        assert pipe.train_step(rows()) != pipe.train_step(rows())
        for _ in range(2):
            torch.testing.assert_close(pipe.eval_step(rows()), expected)
        assert pipe.training
        pipe.zero_grad()
        pipe.eval()
        trial.step(*same_batches)
    return torch.rand(3)


def test_modes_are_not_frozen_and_the_callers_generator_stays_in_step(ranks):
    first, second = ranks.run(2, modes, 2)
    assert torch.equal(first, second)


def dropout_masks():
    model, masks = Stack(block=lambda: Block(0.5)), []
    pipe = sc.Pipeline(sc.compile(model, passes_for(1), example=rows()))
    model.blocks[0].dropout.register_forward_hook(lambda module, args, output: masks.append(output == 0))
    pipe.train_step(rows())
    return masks[-1]


def test_replicas_draw_different_dropout(ranks):
    assert not torch.equal(*ranks.run(2, dropout_masks))


def test_submodule_modes_are_kept():
    model = Stack(block=lambda: Block(0.5))
    trial = Trial(model, passes_for(2), rows())
    for each in (model, trial.reference):
        each.blocks.eval()
    trial.pipe.eval_step(rows())
    trial.step(rows())


def forward_only():
    trial = Trial(tiny("gpt2"), passes_for(2))
    inputs = {"input_ids": batch_for("gpt2")["input_ids"], "output_hidden_states": True}
    with torch.inference_mode():
        output = trial.pipe(inputs)
    expected = trial.reference.eval()(**inputs, use_cache=False)
    assert type(output) is type(expected)
    torch.testing.assert_close(dict(output), dict(expected))
    parts = trial.pipe(sc.Microbatches(split(inputs, 2)))
    torch.testing.assert_close(torch.cat([part.logits for part in parts]), expected.logits)


def test_every_rank_gets_the_models_output(ranks):
    ranks.run(2, forward_only)


def test_scale_multiplies_the_gradient_and_not_the_loss():
    trial = Trial(Stack(), passes_for(2), rows())
    expected = trial.reference(*rows())
    (expected / 4).backward()
    torch.testing.assert_close(trial.pipe.train_step(rows(), scale=0.25), expected.detach())
    assert_same(trial.pipe.full_gradients(), gradients(trial.reference))


def test_targets_weigh_microbatches():
    model, reference = Stack(), Stack()
    program = sc.compile(model, example=rows(), targets=lambda microbatch: len(microbatch[0]) ** 2)
    pipe = sc.Pipeline(program)
    pipe.train_step(sc.Microbatches([rows(1), rows(3)]))
    (0.1 * reference(*rows(1)) + 0.9 * reference(*rows(3))).backward()
    assert_same(pipe.full_gradients(), gradients(reference))


def activations_alive(count):
    model, alive, peaks = Stack(), [], [0]

    def note(module, args, output):
        if type(output) is torch.Tensor:
            alive.append(weakref.ref(output.untyped_storage()))
            peaks.append(sum(each() is not None for each in alive))

    for block in model.blocks:
        block.register_forward_hook(note)
    pipe = sc.Pipeline(sc.compile(model, passes_for(2), example=rows(2)), microbatches=count, schedule="1f1b")
    pipe.train_step(rows(2 * count))
    return max(peaks)


def test_activations_in_flight_do_not_grow_with_microbatches(ranks):
    assert ranks.run(2, activations_alive, 32) == ranks.run(2, activations_alive, 4)


@given(st.integers(1, 20), st.integers(1, 25))
def test_splitting_keeps_every_row_once(count, microbatches):
    batch = {"x": torch.arange(count), "one": torch.ones(1, 2), "flag": True}
    parts = split_batch(batch, microbatches)
    assert len(parts) == min(count, microbatches)
    assert torch.equal(torch.cat([part["x"] for part in parts]), batch["x"])
    assert all(part["flag"] and part["one"].shape == (1, 2) for part in parts)


class Optional(Stack):
    def forward(self, x, y, extra=None):
        hidden = x if extra is None else x + self.blocks[0](extra)
        return F.mse_loss(self.head(self.blocks[2](self.blocks[1](self.embed(hidden)))), y)


def inputs_that_the_example_lacked():
    trial = Trial(Optional(3), passes_for(2, cuts=["blocks.2"]), rows())
    assert "does not run 1 block(s), such as blocks.0" in str(trial.pipe.plan)
    trial.train((*rows(), rows(seed=1)[0]), steps=2)


def test_a_block_that_the_example_did_not_run(ranks):
    ranks.run(2, inputs_that_the_example_lacked)


def large_gradients_and_missing_ones():
    Trial(Crossing(), passes_for(2, cuts=["blocks.2"]), rows(), microbatches=1).step(rows(3000))


def test_flags_travel_apart_from_large_gradients(ranks):
    ranks.run(2, large_gradients_and_missing_ones)


def with_dropout(checkpointing):
    model = tiny("gpt2", resid_pdrop=0.5, attn_pdrop=0.5)
    if checkpointing:
        model.gradient_checkpointing_enable()
    pipe = sc.Pipeline(sc.compile(model, passes_for(2)), schedule="1f1b")
    torch.manual_seed(0)
    pipe.train_step(batch_for("gpt2"))
    return pipe.full_gradients()


def test_the_models_own_recomputation_draws_the_same_dropout(ranks):
    assert_same(ranks.run(2, with_dropout, True)[0], ranks.run(2, with_dropout, False)[0])


def muon_groups(stages, zero):
    with torch.device("meta"):
        model = tiny("gpt_oss", num_hidden_layers=2)
    return sc.Muon(sc.Pipeline(sc.compile(model, passes_for(stages)), zero=zero, seed=0), lr=0.1).rules


def test_muons_groups_are_the_same_for_shards_made_from_meta(ranks):
    assert ranks.run(2, muon_groups, 1, 3) == [muon_groups(1, 0)] * 2
