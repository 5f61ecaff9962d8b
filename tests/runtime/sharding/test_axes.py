"""Whole pipelines with sharded weights and divided tokens, against the untouched model."""

import warnings
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file

import stagecut as sc
from stagecut.passes import BlockGrouping, ExpertPartition, LeafFusion, StageAssignment, TensorParallel
from stagecut.runtime.optim.trials import is_elementwise
from stagecut.runtime.sharding.shard import local_part
from stagecut.runtime.weights.files import WeightFiles
from tests.support import sharded
from tests.support.layouts import Trial
from tests.support.models import tiny
from tests.support.oracle import assert_same

QKV = "blocks.0.qkv.weight"


def pipeline(model, stages=1, tensor=1, context=1, **options):
    program = sc.compile(model, sharded.passes(stages, tensor, context), example=sharded.batch(0, 2))
    return sc.Pipeline(program, **options)


def trains(stages, tensor, context, zero, microbatches):
    passes = sharded.passes(stages, tensor, context)
    trial = Trial(sharded.model(), passes, sharded.batch(0, 2), microbatches=microbatches, zero=zero)
    pipe = trial.pipe
    for step in range(4):
        trial.step(*(sharded.batch(10 * step + replica) for replica in range(pipe.data_size)))
        if step % 2:
            trial.descend()
    state = pipe.full_state_dict()
    for name, shard in pipe._shards.items():
        assert torch.equal(local_part(shard.parameter), shard.held.take(state[name])), name
    sizes = {"stage": stages, "data": pipe.data_size, "context": context, "tensor": tensor}
    assert dict(zip(pipe.mesh.mesh_dim_names, pipe.mesh.shape, strict=True)) == sizes
    assert pipe.mesh["tensor"].get_local_rank() == pipe.rank % tensor
    assert pipe.mesh.get_group("context").size() == context
    held = sum(local_part(each).nbytes for each in pipe.parameters())
    return held, pipe.plan.to_dict()["stages"][pipe.stage]["memory"]["optimizer"] / 2


@pytest.mark.parametrize(
    ("count", "stages", "tensor", "context", "zero", "microbatches"),
    [
        (2, 1, 2, 1, 0, 1),
        (3, 1, 3, 1, 0, 4),
        (4, 2, 2, 1, 0, 4),
        (4, 1, 2, 1, 2, 2),
        (4, 1, 2, 2, 3, 2),
        (4, 2, 1, 2, 1, 2),
    ],
)
def test_gradients_match_and_copies_stay_identical(ranks, count, stages, tensor, context, zero, microbatches):
    (held, planned), *_ = ranks.run(count, trains, stages, tensor, context, zero, microbatches)
    # ZeRO rounds a share up to whole rows.
    assert held == pytest.approx(planned, rel=0.1 if zero else 0)


def test_one_process_runs_the_same_layout():
    trial = Trial(sharded.model(), sharded.passes(2, 3, 2), sharded.batch(0, 2)).train(
        sharded.batch(1), steps=1
    )
    assert trial.pipe.mesh.shape == (1, 1, 1, 1)
    plan = trial.pipe.plan
    line = "sharded on tensor: blocks.0-1.qkv.weight, dimension 0 (0:4,8:12 | 4:6,8:12 | 6:12)"
    assert line in str(plan)
    assert line in plan._repr_html_()
    assert "summed on tensor: the gradient of blocks.0-1.q_norm.weight" in str(plan)
    assert "(context 2 x tensor 3)" in str(plan)


def test_a_pass_that_changes_a_layout_for_a_later_batch_is_refused():
    def only_at_first(ir):
        if not ir.pinned:
            sharded.divide_heads(ir)

    passes = sharded.passes()
    program = sc.compile(sharded.model(), [*passes[:2], only_at_first, passes[2]], example=sharded.batch())
    with pytest.raises(sc.StagecutError, match=r"gave blocks\.0\.\S+ another layout for this batch"):
        sc.Pipeline(program).train_step(sharded.batch(rows=3))


def numbered(shape, offset=0):
    """Row i holds i."""
    return (torch.arange(shape[0]) + offset).float()[:, None].expand(shape)


def on_host(pipe):
    return {name: each.cpu() for name, each in pipe.full_state_dict().items()}


def saves_numbered_rows(folder):
    model = sharded.model()
    shape = model.get_parameter(QKV).shape
    model.get_parameter(QKV).data.copy_(numbered(shape))
    pipe = pipeline(model, tensor=2, zero=1)
    optimizer = torch.optim.Adam(pipe.parameters(), lr=0)
    pipe.train_step(sharded.batch(pipe.data_rank))
    optimizer.step()
    shard = pipe._shards[QKV]
    shard.held.read(numbered(shape, 100), local_part(optimizer.state[shard.parameter]["exp_avg"]))
    pipe.save(folder / "checkpoint", optimizer, extra=pipe.data_rank)
    pipe.save_pretrained(folder / "export")
    return on_host(pipe)


def loads_numbered_rows(folder, tensor):
    pipe = pipeline(sharded.model(seed=1), tensor=tensor)
    optimizer = torch.optim.Adam(pipe.parameters())
    with warnings.catch_warnings(action="ignore"):
        extra = pipe.load(folder / "checkpoint", optimizer)
    weight = dict(pipe.named_parameters())[QKV]
    rows = weight[:, 0].int().tolist(), (optimizer.state[weight]["exp_avg"][:, 0] - 100).int().tolist()
    return rows, extra, on_host(pipe)


def test_a_fused_weight_and_its_moments_return_in_order_in_any_layout(ranks, tmp_path):
    saved = ranks.run(4, saves_numbered_rows, tmp_path)[0]
    assert torch.equal(saved[QKV], numbered(saved[QKV].shape))
    exported = load_file(tmp_path / "export/model.safetensors")
    assert QKV in exported
    assert_same(exported, {name: saved[name] for name in exported})
    rows, _, state = loads_numbered_rows(tmp_path, 1)
    assert rows == (list(range(12)),) * 2
    assert_same(state, saved)
    for rank, (rows, _, state) in enumerate(ranks.run(4, loads_numbered_rows, tmp_path, 4)):
        assert rows == ([2 * rank, 2 * rank + 1, 8, 9, 10, 11],) * 2
        assert_same(state, saved)
    assert [extra for _, extra, _ in ranks.run(2, loads_numbered_rows, tmp_path, 1)] == [0, 1]


def filled(tensor, **options):
    with torch.device("meta"):
        model = sharded.model()
    return pipeline(model, tensor=tensor, **options).full_state_dict()


def test_a_seed_and_a_folder_give_the_same_weights_in_every_layout(ranks, tmp_path):
    pipeline(sharded.model()).save_pretrained(tmp_path)
    assert_same(ranks.run(3, partial(filled, 3, weights=tmp_path))[2], sharded.model().state_dict())
    assert ranks.run(2, regions_read, tmp_path) == [[slice(0, 4), slice(8, 12)], [slice(4, 12)]]
    assert_same(ranks.run(4, partial(filled, 2, seed=5, zero=3))[3], filled(1, seed=5))


def regions_read(folder):
    with mock.patch.object(WeightFiles, "_read", autospec=True, side_effect=WeightFiles._read) as read:
        with torch.device("meta"):
            model = sharded.model()
        pipeline(model, tensor=2, weights=folder)
    return [call.args[3].slices[0] for call in read.call_args_list if call.args[2] == QKV]


def make_up_gradients(pipe, seed):
    """The same in every layout, to the bit, since Muon would magnify any rounding."""
    generator = torch.Generator().manual_seed(seed)
    for shard in pipe._shards.values():
        shard.parameter.grad = torch.zeros_like(shard.parameter)
        shard.held.read(torch.randn(shard.info.shape, generator=generator), local_part(shard.parameter.grad))


def muon_steps(tensor, **options):
    pipe = pipeline(sharded.model(), tensor=tensor, **options)
    optimizer = sc.Muon(pipe, lr=0.1)
    for seed in range(2):
        make_up_gradients(pipe, seed)
        optimizer.step()
    state = pipe.full_state_dict()
    for name, shard in pipe._shards.items():
        assert torch.equal(local_part(shard.parameter), shard.held.take(state[name])), name
    return state


def test_muon_orthogonalises_the_whole_matrix(ranks):
    assert_same(ranks.run(4, partial(muon_steps, 2, zero=1))[0], muon_steps(1))


def resumes_experts(folder):
    """Loads published weights, takes a Muon step on made-up gradients, and writes both kinds of folder."""
    with torch.device("meta"):
        model = tiny("mixtral", num_hidden_layers=1)
    passes = [LeafFusion(), BlockGrouping(), ExpertPartition(2), TensorParallel(2), StageAssignment(1)]
    pipe = sc.Pipeline(sc.compile(model, passes), zero=3, weights=folder / "published")
    assert pipe.plan.to_dict()["layouts"]
    optimizer = sc.Muon(pipe, lr=0.1)
    make_up_gradients(pipe, seed=0)
    optimizer.step()
    if dist.is_initialized():
        pipe.save(folder / "checkpoint", optimizer)
        pipe.save_pretrained(folder / "export")
    else:
        stepped = pipe.full_state_dict()
        assert_same(transformers.MixtralForCausalLM.from_pretrained(folder / "export").state_dict(), stepped)
        optimizer.state.clear()
        pipe.load(folder / "checkpoint", optimizer)
    make_up_gradients(pipe, seed=1)
    optimizer.step()
    return pipe.full_state_dict()


def test_sharded_experts_load_step_save_and_export_as_whole_ones(ranks, tmp_path):
    tiny("mixtral", num_hidden_layers=1).save_pretrained(tmp_path / "published")
    assert_same(ranks.run(4, resumes_experts, tmp_path)[0], resumes_experts(tmp_path))


def bf16_gradients(tensor):
    pipe = pipeline(sharded.model(), tensor=tensor, precision="bf16")
    pipe.train_step(sharded.batch(0))
    return pipe.full_gradients()


def test_bf16_differs_from_the_whole_model_only_by_rounding(ranks):
    expected = bf16_gradients(1)
    for name, gradient in ranks.run(2, bf16_gradients, 2)[0].items():
        assert gradient.dtype == torch.float32
        assert (gradient - expected[name]).norm() < 0.05 * expected[name].norm(), name


def dropout_and_refusals():
    model = sharded.model(dropout=0.5)
    pipe = pipeline(model, tensor=2, microbatches=1)
    masks = []
    model.blocks[0].drop.register_forward_hook(lambda module, args, output: masks.append(output == 0))
    torch.manual_seed(dist.get_rank())
    pipe.train_step(sharded.batch(0))
    mask = masks[-1].tolist()
    with pytest.raises(sc.StagecutError, match=r"Ranks 0 and 1 were given different batches"):
        pipe.train_step(sharded.batch(pipe.rank))
    with pytest.raises(sc.StagecutError, match=rf"Adafactor.*only a slice of {QKV}"):
        torch.optim.Adafactor(pipe.parameters()).step()
    with pytest.raises(sc.StagecutError, match="own forward needs all of its weights"):
        model(**sharded.batch(0))
    return mask


def test_the_ranks_of_an_axis_share_their_batch_and_their_dropout(ranks):
    first, same, other, its_copy = ranks.run(4, dropout_and_refusals)
    assert first == same != other == its_copy


class Sign(torch.optim.Optimizer):
    def __init__(self, params, lr=0.0, by_norm=False):
        super().__init__(params, {"lr": lr, "by_norm": by_norm})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for each in group["params"]:
                each -= group["lr"] * (each.grad / each.grad.norm() if group["by_norm"] else each.grad.sign())


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (Sign, True),
        (partial(Sign, by_norm=True), False),
        (torch.optim.Adafactor, False),
        (torch.optim.Muon, False),
        (torch.optim.LBFGS, False),
    ],
)
def test_an_unknown_optimizer_is_tried_on_a_slice(make, expected):
    optimizer = make([torch.nn.Parameter(torch.ones(2, 2))])
    assert is_elementwise(optimizer, optimizer.param_groups[0]) == expected
