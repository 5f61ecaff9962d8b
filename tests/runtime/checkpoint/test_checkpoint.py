"""Resuming a run, in the same layout and in others."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import stagecut as sc
from stagecut.passes import BlockGrouping, ExpertPartition, LeafFusion, StageAssignment
from stagecut.runtime.checkpoint import read_choices
from stagecut.runtime.sharding.regions import Selection
from stagecut.runtime.sharding.shard import local_part
from stagecut.testing import run_on_ranks
from tests.support.models import batch_for, tiny

VERSION_1 = Path(__file__).with_name("checkpoint_v1")


class Small(nn.Module):
    def __init__(self, width=3, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.norm, self.drop = nn.Linear(2, width), nn.BatchNorm1d(width), nn.Dropout(0.3)
        self.last = nn.Linear(width, 1)
        self.gain, self.unused = nn.Parameter(torch.rand(())), nn.Parameter(torch.rand(2))
        self.register_buffer("scale", torch.rand(()), persistent=False)

    def forward(self, x):
        return (self.last(self.drop(self.norm(self.first(x)))) * self.gain - 1).square().mean()


def shallow(name, **overrides):
    depth = (
        {"num_layers": 1, "num_decoder_layers": 1}
        if name == "switch_transformers"
        else {"num_hidden_layers": 2}
    )
    return tiny(name, **depth, **overrides)


def rows(seed=0):
    return (torch.randn(8, 2, generator=torch.Generator().manual_seed(seed)),)


def pipeline(model, stages=1, degree=1, zero=0, example=None):
    passes = [LeafFusion(), BlockGrouping(), *([ExpertPartition(degree=degree)] if degree > 1 else [])]
    program = sc.compile(model, passes=[*passes, StageAssignment(stages=stages, chunks=1)], example=example)
    return sc.Pipeline(program, microbatches=2, zero=zero)


def small_pipeline(seed=0, width=3, **layout):
    return pipeline(Small(width, seed), example=(rows()[0][:4],), **layout)


def train(pipe, optimizer, batch):
    loss = pipe.train_step(batch)
    optimizer.step()
    optimizer.zero_grad()
    return loss


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def local_state(pipe, optimizer):
    """Copies of this rank's weights and optimizer state, with the region that each covers."""
    found = {}
    for name, shard in pipe._shards.items():
        for key, value in {"weight": shard.parameter, **optimizer.state.get(shard.parameter, {})}.items():
            found[name, key] = local_part(value).clone()
    return found


def whole_state(pipe, optimizer):
    """The weights and optimizer state of all ranks, put together. Copies must be equal."""
    places = {name: (shard.info.shape, shard.held) for name, shard in pipe._shards.items()}
    by_rank = [(places, local_state(pipe, optimizer))] * (
        dist.get_world_size() if dist.is_initialized() else 1
    )
    if dist.is_initialized():
        dist.all_gather_object(by_rank, by_rank[0])
    whole = {}
    for places, state in by_rank:
        for (name, key), value in state.items():
            shape, held = places[name] if value.dim() else ((), Selection(()))
            target = whole.setdefault((name, key), torch.full(shape, torch.nan))
            assert held.take(target).isnan().all() or torch.equal(held.take(target), value), (name, key)
            held.write(target, value)
    return whole


def draws():
    return [torch.rand(()).item(), random.random(), np.random.rand()]


def run_with_dropout(folder, kind, resume):
    """Steps 0 to 3 with a save after step 1, or steps 2 and 3 from that save."""
    if kind == "gpt2":
        model = shallow("gpt2", resid_pdrop=0.3)
        pipe = pipeline(model, stages=2, zero=3)
        optimizer = sc.Muon(pipe, lr=0.01)
    else:
        pipe = small_pipeline(seed=int(resume), zero=1)
        model, optimizer = pipe._model, torch.optim.AdamW(pipe.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, milestones=[1, 3])
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(dist.get_rank() + 10 * resume)
    if resume:
        extra = pipe.load(folder, optimizer)
        scheduler.load_state_dict(extra["scheduler"])
        assert extra["rank"] == dist.get_rank()
    losses = []
    for step in range(2 * resume, 4):
        seed = 10 * step + pipe.data_rank
        losses.append(train(pipe, optimizer, batch_for(kind, seed=seed) if kind == "gpt2" else rows(seed)))
        scheduler.step()
        if step == 1:
            pipe.save(folder, optimizer, extra={"scheduler": scheduler.state_dict(), "rank": dist.get_rank()})
    buffers = {name: each for name, each in model.named_buffers() if name != "scale"}
    return losses[-2:], local_state(pipe, optimizer), buffers, draws()


def test_new_processes_resume_bit_identically_with_dropout_and_tied_shards(ranks, tmp_path):
    unbroken = ranks.run(4, run_with_dropout, tmp_path, "gpt2", False)
    assert_identical(run_on_ranks(4, run_with_dropout, tmp_path, "gpt2", True), unbroken)


def load_into_more_replicas(folder):
    pipe = small_pipeline(seed=5)
    return pipe.load(folder)["rank"], pipe._model.norm.running_mean, draws()


def test_each_replica_keeps_its_batch_statistics_until_the_layout_changes(ranks, tmp_path):
    unbroken = ranks.run(2, run_with_dropout, tmp_path, "small", False)
    assert not torch.equal(*(buffers["norm.running_mean"] for _, _, buffers, _ in unbroken))
    assert_identical(ranks.run(2, run_with_dropout, tmp_path, "small", True), unbroken)

    with pytest.warns(UserWarning, match="different `extra` values"):
        _, first_replicas_mean, _ = load_into_more_replicas(tmp_path)
    wider = ranks.run(3, load_into_more_replicas, tmp_path)
    assert_identical([result[:2] for result in wider], [(0, first_replicas_mean)] * 3)
    assert len({draw for *_, of_rank in wider for draw in of_rank}) == 9
    assert_identical(ranks.run(3, load_into_more_replicas, tmp_path), wider)


def moe_pipeline(name, layout, lr):
    pipe = pipeline(shallow(name), *layout)
    info = pipe.parameter_info()
    groups = [
        {"params": [p for key, p in pipe.named_parameters() if (info[key].role == "expert") == is_expert]}
        for is_expert in (True, False)
    ]
    return pipe, torch.optim.AdamW([{**groups[0], "lr": lr / 2}, groups[1]], lr=lr)


def save_and_load_in_other_layouts(folder, name, layouts):
    pipe, optimizer = moe_pipeline(name, (2, 2, 3), lr=0.02)
    for step in range(2):
        train(pipe, optimizer, batch_for(name, rows=2, length=2, seed=10 * step + pipe.data_rank))
    saved = whole_state(pipe, optimizer)
    pipe.save(folder, optimizer, extra=7)
    for layout in layouts:
        load_and_compare(folder, name, layout, saved)
    return saved


def load_and_compare(folder, name, layout, saved):
    pipe, optimizer = moe_pipeline(name, layout, lr=1.0)
    assert pipe.load(folder, optimizer) == 7
    assert [group["lr"] for group in optimizer.param_groups] == [0.01, 0.02]
    assert_identical(whole_state(pipe, optimizer), saved)
    return pipe


@pytest.mark.parametrize(
    ("name", "layouts"), [("mixtral", [(1, 4, 0), (1, 1, 1)]), ("switch_transformers", [(1, 4, 0)])]
)
def test_every_expert_and_its_optimizer_state_return_in_any_layout(ranks, tmp_path, name, layouts):
    saved = ranks.run(4, save_and_load_in_other_layouts, tmp_path, name, layouts)[0]
    pipe = load_and_compare(tmp_path, name, (1, 1, 0), saved)
    model = shallow(name)
    model.load_state_dict(pipe.full_state_dict())
    assert_identical(
        dict(model.named_parameters()), {k: v for (k, key), v in saved.items() if key == "weight"}
    )


OPTIMIZERS = {
    **{
        name: getattr(torch.optim, name)
        for name in ["Adadelta", "Adagrad", "Adamax", "ASGD", "NAdam", "RAdam", "Rprop", "Adafactor"]
    },
    "SGD": lambda parameters: torch.optim.SGD(parameters, lr=0.1, momentum=0.9),
    "RMSprop": lambda parameters: torch.optim.RMSprop(parameters, momentum=0.5, centered=True),
    "Adam": lambda parameters: torch.optim.Adam(parameters, lr=torch.tensor(0.1), amsgrad=True),
    "fused": lambda parameters: torch.optim.AdamW(parameters, fused=True),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_torch_optimizers_resume_when_fresh_and_roll_back_when_not(tmp_path, name):
    pipe, fresh = small_pipeline(), small_pipeline(seed=1)
    optimizer = OPTIMIZERS[name](pipe.parameters())
    pipe.save(tmp_path / "start", optimizer)
    start = local_state(pipe, optimizer)
    train(pipe, optimizer, rows())
    optimizer.param_groups[0]["lr"] *= 0.5
    pipe.save(tmp_path, optimizer)
    train(pipe, optimizer, rows(1))
    expected = local_state(pipe, optimizer)
    for each, its_optimizer in [(fresh, OPTIMIZERS[name](fresh.parameters())), (pipe, optimizer)]:
        each.load(tmp_path, its_optimizer)
        train(each, its_optimizer, rows(1))
        assert_identical(local_state(each, its_optimizer), expected)
    pipe.load(tmp_path / "start", optimizer)
    assert_identical(local_state(pipe, optimizer), start)


def resume_with_a_frozen_stage(folder):
    def build():
        model = shallow("llama").requires_grad_(False)
        model.lm_head.requires_grad_(True)
        pipe = pipeline(model, stages=2)
        trained = [each for each in pipe.parameters() if each.requires_grad]
        return pipe, torch.optim.AdamW(trained) if trained else None

    pipe, optimizer = build()
    pipe.train_step(batch_for("llama"))
    if optimizer:
        optimizer.step()
    pipe.save(folder, optimizer)
    again, its_optimizer = build()
    again.load(folder, its_optimizer)
    if optimizer:
        assert_identical(local_state(again, its_optimizer), local_state(pipe, optimizer))
    return optimizer is not None


def test_a_stage_with_nothing_to_train_needs_no_optimizer(ranks, tmp_path):
    assert ranks.run(2, resume_with_a_frozen_stage, tmp_path) == [False, True]


def test_the_first_format_still_loads():
    """Saved by 2 ranks at zero=3, with the values below. Never write it again."""
    pipe = small_pipeline()
    optimizer = torch.optim.AdamW(pipe.parameters())
    assert pipe.load(VERSION_1, optimizer) == {"step": 1, 2: (float("inf"), None)}
    state = local_state(pipe, optimizer)
    counting = torch.arange(6.0).view(3, 2)
    assert_identical(state["first.weight", "weight"], counting)
    assert_identical(state["first.weight", "exp_avg"], -counting)
    assert state["first.weight", "step"] == 1
    assert ("unused", "step") not in state
    assert pipe.full_state_dict()["norm.num_batches_tracked"] == 2
    assert optimizer.param_groups[0]["lr"] == 0.25
    assert isinstance(read_choices(VERSION_1), dict)
