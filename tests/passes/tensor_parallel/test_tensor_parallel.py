"""What users of other trainers have met, and the pass among the others."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn

import stagecut as sc
from stagecut.passes import ExpertPartition, LeafFusion, Recompute
from stagecut.passes.tensor_parallel import tensor_parallel
from stagecut.testing import count_step
from tests.passes.tensor_parallel.cases import batch, build, operations, passes
from tests.support.flash import flash_model
from tests.support.layouts import Trial
from tests.support.models import batch_for, tiny, tiny_config


def everyones(value):
    found = [None] * dist.get_world_size()
    dist.all_gather_object(found, value)
    return found


def local(weight):
    return weight.to_local() if hasattr(weight, "to_local") else weight


def all_reduces_of_a_step(layers):
    example = batch_for("llama", rows=2)
    model = tiny("llama", num_hidden_layers=layers, num_key_value_heads=2)
    pipe = sc.Pipeline(sc.compile(model, passes(), example=example), microbatches=1)
    pipe.train_step(example)
    rows = pipe.plan.to_dict()["collectives"]
    planned = [sum(row[way] for row in rows) for way in ("forward", "backward")]
    return torch.tensor([*planned, sum(count_step(pipe, example).collectives.values())])


def a_block_adds_four_collectives():
    assert (all_reduces_of_a_step(3) - all_reduces_of_a_step(2)).tolist() == [2, 2, 4]


def test_a_llama_block_makes_two_collectives_forward_and_two_backward(ranks):
    ranks.run(2, a_block_adds_four_collectives)


@pytest.mark.parametrize("sequence", [False, True])
def test_adapters_add_no_collective(sequence):
    program = sc.compile(build("adapters"), passes(sequence=sequence), example=batch("adapters"))
    names = operations(program.ir)
    wanted = ("reduce_scatter", "all_gather") if sequence else ("all_reduce", "replicate")
    counts = {
        name: names.count(name)
        for name in ("all_reduce", "replicate", "all_gather", "reduce_scatter", "scatter")
    }
    assert counts == {name: 2 * (name in wanted) for name in counts}


def copies_stay_identical(microbatches):
    model = tiny("qwen3", num_hidden_layers=2, num_attention_heads=4)
    example = batch_for("qwen3")
    trial = Trial(model, passes(), batch_for("qwen3", rows=4 // microbatches), microbatches=microbatches)
    trial.step(example)
    trial.step(batch_for("qwen3", seed=1))
    expected = torch.nn.utils.get_total_norm([each.grad for each in trial.reference.parameters()])
    torch.testing.assert_close(trial.pipe.clip_grad_norm_(1e9), expected)
    trial.descend()
    names = ("q_norm.weight", "k_norm.weight", "k_proj.weight", "layernorm.weight")
    copies = [local(each).detach() for name, each in trial.pipe.named_parameters() if name.endswith(names)]
    assert len(copies) == 10
    assert all(map(torch.equal, *everyones(copies)))


@pytest.mark.parametrize("microbatches", [1, 4])
def test_head_norms_and_a_shared_key_head_are_summed_once(ranks, microbatches):
    ranks.run(2, copies_stay_identical, microbatches)


def any_length_matches():
    model = tiny("qwen3", num_hidden_layers=2)
    trial = Trial(
        model,
        passes(sequence=True, stages=dist.get_world_size() // 2),
        batch_for("qwen3", rows=1),
        microbatches=1,
    )
    for rows, length in [(1, 8), (1, 7), (1, 1)]:
        example = batch_for("qwen3", rows=rows, length=length)
        trial.train({**example, "shift_labels": example["labels"]}, steps=1)


def test_lengths_that_do_not_divide_cross_stages(ranks):
    ranks.run(4, any_length_matches)


def test_only_a_ranks_tokens_pass_between_blocks():
    example = batch_for("llama", rows=1, length=7)
    ir = sc.compile(tiny("llama"), passes(sequence=True), example=example).ir
    first, *others = ir.find(role="block")
    assert [ir.info(node).value.shape for node in (first, *others)] == [(1, 4, 16)] * 4
    assert [node.args[0] for node in others] == [first, *others[:-1]]
    assert ir.info(ir.find("model.norm")[0]).value.shape == (1, 4, 16)


def test_a_block_whose_branches_are_side_by_side_gathers_its_tokens_once():
    case = "interleaved projections"
    names = operations(sc.compile(build(case), passes(sequence=True), example=batch(case)).ir)
    assert [names.count(each) for each in ("all_gather", "reduce_scatter", "all_reduce")] == [1, 1, 0]


class Dropping(nn.Module):
    """Its weights pass on a mask of its hidden units, and then one of its result."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(64, 64), nn.Linear(64, 64, bias=False)
        with torch.no_grad():
            self.up.weight.zero_()
            self.up.bias.fill_(1)
            self.down.weight.copy_(torch.eye(64))

    def forward(self, x):
        return self.down(nn.functional.dropout(self.up(x))), nn.functional.dropout(x)


class Masks(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Dropping()

    def forward(self, x):
        return self.block(x)


def masks():
    seen, ones = [], torch.ones(1, 64)

    def loss(output, _):
        seen.append([each.tolist() for each in output])
        return output[0].sum()

    chosen = passes()
    chosen[2] = type(chosen[2])([Dropping])
    pipe = sc.Pipeline(sc.compile(Masks(), chosen, example=(ones,), loss=loss), microbatches=1)
    pipe.train_step((ones,))
    [hidden], [whole] = seen[-1]
    return hidden[:32], hidden[32:], whole


def test_dropout_is_shared_for_whole_values_and_differs_for_shards_and_replicas(ranks):
    first, second, third, fourth = ranks.run(4, masks)
    assert (first, third) == (second, fourth)
    assert len({tuple(each) for each in (*first[:2], *third[:2])}) == 4
    assert first[2] != third[2]
    assert set(first[0]) == set(first[2]) == {0, 2}


def fused_rows_return(folder):
    example = batch("fused projections")
    trial = Trial(build("fused projections"), passes(), example, microbatches=1)
    optimizer = torch.optim.Adam(trial.pipe.parameters())
    trial.step(example)
    optimizer.step()
    trial.pipe.save(folder, optimizer)
    optimizer.zero_grad()
    trial.pipe.train_step(example)
    optimizer.step()
    return trial.pipe.full_state_dict()


def resumed(folder, degree):
    example = batch("fused projections")
    pipe = sc.Pipeline(
        sc.compile(build("fused projections"), passes(degree), example=example), microbatches=1
    )
    optimizer = torch.optim.Adam(pipe.parameters())
    pipe.load(folder, optimizer)
    pipe.train_step(example)
    optimizer.step()
    return pipe.full_state_dict()


def test_a_fused_weight_and_its_adam_state_load_at_other_degrees(ranks, tmp_path):
    expected = ranks.run(2, fused_rows_return, tmp_path / "saved")[0]
    for found in (resumed(tmp_path / "saved", 1), ranks.run(4, resumed, tmp_path / "saved", 4)[0]):
        torch.testing.assert_close(found, expected, rtol=0, atol=2e-5)


def flash_matches():
    sizes = {"hidden_size": 24, "num_attention_heads": 6, "num_key_value_heads": 3, "num_hidden_layers": 2}
    for heads in ({}, {"num_attention_heads": 3}):
        with flash_model("llama", **sizes | heads) as model:
            example = batch_for("llama", rows=2, padded=True)
            trial = Trial(model, passes(), example, microbatches=1)
            trial.step(example)
            assert not [note for note in trial.pipe.plan.to_dict()["notes"] if "no rule" in note]


def test_flash_attention_is_divided_by_heads(ranks):
    ranks.run(2, flash_matches)


def experts_match(case, order, zero):
    options = {order: [ExpertPartition(2)]}
    batches = [batch(case, rows=2, seed=seed) for seed in range(2)]
    chosen = passes(sequence=zero > 0, **options)
    chosen.insert(-1, Recompute())
    trial = Trial(build(case), chosen, batches[0], microbatches=1, zero=zero)
    trial.step(*batches)
    name = "model.layers.1.mlp.experts.down_proj"
    whole = trial.reference.get_parameter(name)
    assert local(dict(trial.pipe.named_parameters())[name]).numel() == whole.numel() // 4


@pytest.mark.parametrize(
    ("case", "order", "zero"),
    [
        ("sinks and experts with biases", "before", 0),
        ("latent attention and shared experts", "after", 3),
    ],
)
def test_experts_are_divided_both_ways(ranks, case, order, zero):
    ranks.run(4, experts_match, case, order, zero)


@pytest.mark.parametrize("sequence", [False, True])
def test_alike_blocks_are_analysed_once(sequence):
    with mock.patch.object(tensor_parallel, "BlockDivision", wraps=tensor_parallel.BlockDivision) as analysed:
        ir = sc.compile(
            tiny("llama", num_hidden_layers=6), passes(sequence=sequence), example=batch_for("llama")
        ).ir
    assert analysed.call_count == 1
    assert len({ir.info(node).call.body for node in ir.find(role="block")}) == 1


def test_a_weight_that_the_loss_reads_stays_whole():
    model, example = tiny("llama", num_hidden_layers=2), batch_for("llama")

    def penalty(self, **inputs):
        return self.inner(**inputs).loss + self.inner.model.layers[1].mlp.up_proj.weight.square().sum()

    outer = type("Penalised", (nn.Module,), {"forward": penalty})()
    outer.inner = model
    program = sc.testing.check_pass(outer, passes(), example)
    layouts = [program.ir.layout(f"inner.model.layers.{at}.mlp.up_proj.weight") for at in range(2)]
    assert [bool(each.shardings) for each in layouts] == [True, False]


def cross_attention_runs_later(sequence):
    torch.manual_seed(0)
    model, text = transformers.BartForCausalLM(tiny_config("bart")), batch_for("llama")
    trial = Trial(model, passes(sequence=sequence), text, microbatches=1)
    width = model.config.d_model
    for name, weight in trial.pipe.named_parameters():
        if "encoder_attn." in name and name.endswith("weight"):
            assert local(weight).shape == (width // 2, width)
    trial.train(text, steps=1)
    trial.train(text | {"encoder_hidden_states": torch.randn(4, 3, width)}, steps=2)


@pytest.mark.parametrize("sequence", [False, True])
def test_weights_that_the_example_leaves_unused_are_divided_and_train_later(ranks, sequence):
    ranks.run(2, cross_attention_runs_later, sequence)


@pytest.mark.parametrize(("leaf", "kind"), [("mlp", "LlamaMLP"), ("mlp.down_proj", "Linear")])
def test_a_leaf_inside_one_block_stays_whole_and_is_named(leaf, kind):
    listed = [LeafFusion(leaves=[f"model.layers.1.{leaf}"]), *passes()[2:]]
    program = sc.testing.check_pass(tiny("llama", num_hidden_layers=2), listed, batch_for("llama"))
    layouts = [program.ir.layout(f"model.layers.{at}.mlp.down_proj.weight") for at in range(2)]
    assert [bool(each.shardings) for each in layouts] == [True, False]
    assert any(kind in note and "computes it whole" in note for note in program.plan.to_dict()["notes"])


def test_a_faster_kernel_is_kept_and_a_needed_override_is_not_lost():
    fuse, *others = passes()
    others.insert(-1, fuse)
    ir = sc.compile(tiny("gpt2"), others, example=batch_for("gpt2")).ir
    assert "transformer.h.3.mlp.act" in operations(ir)
    assert "transformer.h.3.mlp.act" in ir.overrides

    def double(ir):
        ir.override("transformer.h.1.ln_1", "doubled", lambda module, forward, _: lambda x: 2 * forward(x))

    with pytest.raises(sc.StagecutError, match="does not run"):
        sc.compile(tiny("gpt2"), passes(after=[double]), example=batch_for("gpt2"))
