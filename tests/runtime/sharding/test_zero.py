"""Whole pipelines at every ZeRO level, against the untouched model."""

import pytest
import torch
from torch import nn

import stagecut as sc
from stagecut.passes import BlockGrouping, ExpertPartition, LeafFusion, StageAssignment
from stagecut.runtime.sharding.shard import local_part
from tests.support.models import batch_for, tiny
from tests.support.oracle import ATOL, RTOL, assert_same, gradients, reference_step, split


def pipeline(model, stages, degree=1, example=None, **options):
    experts = [ExpertPartition(degree=degree)] if degree > 1 else []
    passes = [LeafFusion(), BlockGrouping(), *experts, StageAssignment(stages=stages)]
    return sc.Pipeline(sc.compile(model, passes=passes, example=example), microbatches=2, **options)


def step_both(pipe, reference, batch_of):
    """Batches have at most two rows, so each row is a microbatch."""
    batches = [batch_of(replica) for replica in range(pipe.data_size)]
    loss = pipe.train_step(batches[pipe.data_rank])
    microbatches = [each for batch in batches for each in split(batch, max(map(len, batch.values())))]
    torch.testing.assert_close(loss, reference_step(reference, microbatches), rtol=RTOL, atol=ATOL)


def train_both(pipe, reference, batch_of, steps=3, repeats=1):
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.05) for each in (pipe, reference)]
    for step in range(steps):
        for repeat in range(repeats):
            step_both(pipe, reference, lambda replica, at=10 * step + repeat: batch_of(at, replica))
        if step == 0:
            assert_same(pipe.full_gradients(), gradients(reference))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    state = pipe.full_state_dict()
    assert_same(state, reference.state_dict())
    return state


def batches_of(name):
    return lambda step, replica: batch_for(name, rows=2, seed=100 * step + replica, padded=True)


def matches(name, stages, degree, zero, config, steps=3, repeats=1, checkpointing=False):
    model, reference = tiny(name, **config), tiny(name, **config)
    if checkpointing:
        model.gradient_checkpointing_enable()
    pipe = pipeline(model, stages, degree, zero=zero)
    state = train_both(pipe, reference, batches_of(name), steps, repeats)
    for key, shard in pipe.named_parameters():
        # The state has the first holder's values, so this also compares tied copies bit for bit.
        assert torch.equal(shard.full_tensor() if zero or degree > 1 else shard, state[key]), key
    return sum(local_part(each).numel() for each in pipe.parameters())


SHALLOW = {"num_hidden_layers": 2}
BALANCED = {**SHALLOW, "output_router_logits": True, "router_aux_loss_coef": 0.5}


@pytest.mark.parametrize("stages", [2, 1])
@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe", "deepseek_v3", "gpt_oss"])
def test_experts_with_zero_3(ranks, name, stages):
    held = ranks.run(4, matches, name, stages, 2, 3, SHALLOW)
    assert sum(held) == sum(each.numel() for each in tiny(name, **SHALLOW).parameters())


def test_stages_experts_and_zero_3_all_split_with_checkpointing_and_the_balance_loss(ranks):
    ranks.run(8, matches, "mixtral", 2, 2, 3, BALANCED, 3, 1, True)


@pytest.mark.parametrize("name", ["gpt2", "t5"])
def test_tied_weights_with_zero_3(ranks, name):
    ranks.run(4, matches, name, 2, 1, 3, {})


@pytest.mark.parametrize("zero", [0, 1, 2, 3])
def test_two_steps_before_an_optimizer_step(ranks, zero):
    ranks.run(4, matches, "gpt2", 2, 1, zero, SHALLOW, 2, 2)


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.choices = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))

    def forward(self, x):
        return self.choices[int(x[0, 0] > 0)](x) * 0.1 + x


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(Routed() for _ in range(2))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x.square().mean()


def replicas_use_different_parameters():
    def batch_of(step, replica):
        # The second replica also has fewer microbatches.
        return {"x": torch.full((2 - replica, 4), 3.0 - 6 * replica) + step / 100}

    pipe = pipeline(Branching(), 1, example={"x": torch.ones(1, 4)}, zero=3)
    train_both(pipe, Branching(), batch_of)


def test_replicas_that_use_different_parameters_do_not_hang(ranks):
    ranks.run(2, replicas_use_different_parameters)


def clips_the_whole_model():
    for name, stages, degree in (("gpt2", 2, 1), ("mixtral", 1, 2)):
        pipe, reference = pipeline(tiny(name, **SHALLOW), stages, degree, zero=1), tiny(name, **SHALLOW)
        step_both(pipe, reference, lambda replica, name=name: batches_of(name)(0, replica))
        expected = nn.utils.clip_grad_norm_(reference.parameters(), 0.1)
        assert expected > 0.1
        torch.testing.assert_close(pipe.clip_grad_norm_(0.1), expected, rtol=RTOL, atol=ATOL)
        assert_same(pipe.full_gradients(), gradients(reference))


def test_clipping_counts_tied_weights_and_experts_once(ranks):
    ranks.run(4, clips_the_whole_model)


def keeps_fp32_in_bf16():
    model, seen = tiny("deepseek_v3", **SHALLOW), {}
    router = model.model.layers[-1].mlp.gate
    router.e_score_correction_bias[:2] = torch.tensor([1.0, 1.001])
    pipe = pipeline(model, 1, 2, zero=3, precision="bf16")
    for module in (router, model.lm_head):
        module.register_forward_hook(lambda ran, *_: seen.update({ran: ran.weight.dtype}))
    batch = batch_for("deepseek_v3")
    loss = pipe.train_step(batch)
    # Newer versions of transformers list the router's weight as one to keep in fp32.
    kept = torch.float32 if "gate.weight" in model._keep_in_fp32_modules_strict else torch.bfloat16
    assert (seen[router], seen[model.lm_head]) == (kept, torch.bfloat16)
    assert torch.equal(router.e_score_correction_bias[:2], torch.tensor([1.0, 1.001]))
    assert {(each.dtype, each.grad.dtype) for each in pipe.parameters()} == {(torch.float32, torch.float32)}
    reference = tiny("deepseek_v3", **SHALLOW)
    reference.model.layers[-1].mlp.gate.e_score_correction_bias.copy_(router.e_score_correction_bias)
    # bf16 has 8 bits of precision.
    torch.testing.assert_close(loss.float(), reference_step(reference, split(batch, 2)), rtol=2**-8, atol=0)


def test_bf16_leaves_an_fp32_routing_bias_alone(ranks):
    ranks.run(2, keeps_fp32_in_bf16)
