"""The training loop edits a sharded weight as it would the plain one."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.tensor.debug import CommDebugMode

import stagecut as sc
from tests.support.oracle import assert_same, gradients, reference_step, split
from tests.support.plain import WIDTH
from tests.support.research import Case, compiled, matches, net

MASK = torch.arange(WIDTH * WIDTH).view(WIDTH, WIDTH) % 3 > 0


def two_rows_taken_before_either_is_written(weight):
    first, last = weight[0], weight.data[-1]
    first.add_(1)
    last.mul_(3)
    first.mul_(2)


def row_that_is_scaled(weight):
    weight.data[1] *= 2


def each_row(weight):
    for place, row in enumerate(weight):
        row.add_(place)


def copy_that_is_edited_and_put_back(weight):
    copied, mask = weight.data.clone(), torch.ones_like(weight)
    copied[0], mask[5:] = 0, 0.5
    copied.data = copied.data + 1
    weight.copy_(copied * mask)


def average_in_a_plain_tensor(weight):
    average = torch.ones(WIDTH, WIDTH).mul_(0.5).add_(weight.data, alpha=0.5)
    weight.copy_(average)


EDITS = [
    lambda weight: torch.narrow(weight, 0, 2, 3).zero_(),
    lambda weight: weight.data.ravel()[::3].fill_(0.2),
    lambda weight: weight.add_(torch.randn_like(weight)),
    lambda weight: weight.data[:2].fill_(weight.mean()),
    lambda weight: weight.div_(weight.norm().clamp_(min=1)),
    lambda weight: torch.nn.functional.normalize(weight, dim=0, out=weight),
    lambda weight: setattr(weight, "data", torch.renorm(weight.data, 2, 1, 0.3)),
    copy_that_is_edited_and_put_back,
    average_in_a_plain_tensor,
    nn.init.eye_,
    lambda weight: torch._foreach_add_([weight[0], weight[2:5]], 0.5),
    lambda weight: torch.nn.functional.dropout(weight, 0.2, inplace=True),
    lambda weight: torch.nn.functional.relu(weight[1:3], inplace=True),
    lambda weight: copy.copy(weight).mul_(2),
    lambda weight: weight.copy_(torch.nn.functional.layer_norm(weight, [WIDTH], torch.ones(WIDTH))),
    lambda weight: weight[1].zero_(),
    lambda weight: weight.chunk(2)[1].mul_(2),
    lambda weight: torch.chunk(weight.data, 4)[1].neg_(),
    lambda weight: weight.data.view(2, 4, WIDTH)[1].add_(1),
    lambda weight: weight.detach()[0].detach().fill_(0.5),
    lambda weight: weight.T[:, 5].mul_(3),
    lambda weight: torch.mul(weight.data[:2], 3, out=weight.data[:2]),
    lambda weight: weight.data.__setitem__(slice(2), weight[3:5]),
    lambda weight: weight.__setitem__((slice(None), 0), 1),
    lambda weight: weight.__setitem__([1, 6], 0.25),
    lambda weight: weight.__setitem__(weight.abs() < 0.1, 0),
    lambda weight: weight.data.mul_(MASK),
    lambda weight: weight.masked_fill_(~MASK, 0.1),
    lambda weight: setattr(weight, "data", weight.data * MASK[0]),
    lambda weight: setattr(weight, "data", MASK / 8),
    lambda weight: weight.fill_diagonal_(1).tril_(),
    lambda weight: torch.clamp_(weight.data[2:5], max=0.1),
    nn.init.normal_,
    lambda weight: nn.init.uniform_(weight.data[3:]),
    two_rows_taken_before_either_is_written,
    row_that_is_scaled,
    each_row,
]


def every_edit_matches():
    model, reference = net(), net()
    pipe = sc.Pipeline(compiled(Case(model), 1), zero=3)
    for edit in EDITS:
        for each in (model, reference):
            torch.manual_seed(0)
            with torch.no_grad():
                edit(each.head.weight)
        assert_same(pipe.full_state_dict(), reference.state_dict())


def test_every_edit(ranks):
    ranks.run(3, every_edit_matches)


def model_that_is_pruned_and_rewound():
    model = net()
    start = copy.deepcopy(model.state_dict())

    def edit(step):
        if step == 2:
            model.load_state_dict(start)
        model.head.weight.data.mul_(MASK)

    return Case(model, edit=edit)


def steps_see_the_edits():
    for zero in (1, 3):
        matches(model_that_is_pruned_and_rewound, 1, replicas=2, zero=zero)


def test_steps_see_the_edits(ranks):
    ranks.run(2, steps_see_the_edits)


def gradients_and_moments_are_edited():
    ours, reference = Case(net()), Case(net())
    pipe = sc.Pipeline(compiled(ours, 1), microbatches=2, zero=2)
    optimizers = [
        torch.optim.SGD(each, 0.1, 0.9) for each in (pipe.parameters(), reference.model.parameters())
    ]
    for step in range(2):
        pipe.train_step(ours.batch(step))
        reference_step(reference.model, split(reference.batch(step), 2))
        for model, optimizer in zip((ours.model, reference.model), optimizers, strict=True):
            weight = model.head.weight
            weight.grad.data = weight.grad.data.clamp(-0.01, 0.01) + 0.1 * weight.data
            weight.grad[:3] *= 0.1
            model.embed.weight.grad = model.embed.weight.grad.flip(0) * MASK
            optimizer.step()
            optimizer.state[weight]["momentum_buffer"][2:6] = 0
        # The gradients are not cleared, so the next step adds to the edited ones.
        assert_same(pipe.full_state_dict(), reference.model.state_dict())
    for read in (torch.Tensor.item, float):
        with pytest.raises(sc.StagecutError, match=r"test_edits\.py:.*full_tensor"):
            read(ours.model.head.weight.grad.norm())
    gradient = ours.model.head.weight.grad
    gradient[-1, 0] = torch.nan
    assert gradient.isnan().any()
    assert "DTensor" in f"{gradient}"
    for case in (ours, reference):
        case.model.zero_grad()
        penalty = case.model.head.weight.square().sum()
        penalty += case.model.embed.weight.abs().sum()
        penalty *= 0.1
        torch.autograd.grad(penalty, case.model.head.weight, retain_graph=True)
        penalty.backward()
    assert_same(pipe.full_gradients(), gradients(reference.model))


def test_gradients_and_moments(ranks):
    ranks.run(2, gradients_and_moments_are_edited)


def optimizers_gather_nothing():
    case = Case(net())
    pipe = sc.Pipeline(compiled(case, 1), zero=3)
    pipe.train_step(case.batch(0))
    amsgrad = functools.partial(torch.optim.Adam, amsgrad=True)
    for kind in (amsgrad, torch.optim.SGD, torch.optim.AdamW, torch.optim.RMSprop, torch.optim.RAdam):
        with CommDebugMode() as communication:
            kind(pipe.parameters(), weight_decay=0.1, foreach=False).step()
            case.model.head.weight.data.lerp_(case.model.embed.weight.data, 0.1).clamp_(-1, 1).mul_(MASK)
        assert communication.get_total_counts() == 0


def test_elementwise_edits_gather_nothing(ranks):
    ranks.run(2, optimizers_gather_nothing)


def buffer_from_a_shard():
    case = Case(net())
    case.model.register_buffer("mask", torch.ones(WIDTH, WIDTH))
    pipe = sc.Pipeline(compiled(case, 1), zero=3)
    case.model.mask.data = (case.model.head.weight > 0).float()
    pipe.train_step(case.batch(0))


def test_a_buffer_that_is_given_a_shard_is_refused(ranks):
    with pytest.raises(sc.StagecutError, match=r"buffer mask .*full_tensor"):
        ranks.run(2, buffer_from_a_shard)


def tied_weight_that_is_drawn_again():
    model = net(block=lambda self, x, result: result * self.mask)
    model.head.weight = model.embed.weight
    for block in model.blocks:
        block.register_buffer("mask", torch.ones(WIDTH))

    def edit(step):
        torch.manual_seed(step)
        for block in model.blocks:
            block.linear.reset_parameters()
            block.mask = (block.linear.bias > 0).float()
        nn.init.normal_(model.head.weight, std=0.1)

    return Case(model, edit=edit, lowerings=3)


def test_a_rank_draws_for_the_weights_of_other_stages_too(ranks):
    ranks.run(2, matches, tied_weight_that_is_drawn_again, 2, 2)


def scalers_on_two_stages():
    case = Case(net())
    pipe = sc.Pipeline(compiled(case, 2), microbatches=2)
    optimizer, before = torch.optim.SGD(pipe.parameters(), 0.1), copy.deepcopy(pipe.full_state_dict())
    plain, sharded = torch.amp.GradScaler("cpu"), ShardedGradScaler("cpu")
    pipe.train_step(case.batch(0), scale=plain.scale(torch.ones(())).item())
    with pytest.raises(sc.StagecutError, match=r"Use .*ShardedGradScaler"):
        plain.step(optimizer)
    pipe.train_step(case.batch(0), scale=sharded.scale(torch.ones(())).item())
    if pipe.stage == 0:
        case.model.embed.weight.grad[0] = torch.inf
    sharded.step(optimizer)
    assert_same(pipe.full_state_dict(), before)
    sharded.update()
    optimizer.zero_grad()
    pipe.train_step(case.batch(0), scale=sharded.get_scale())
    sharded.step(optimizer)
    assert not torch.equal(pipe.full_state_dict()["head.weight"], before["head.weight"])


def test_only_a_scaler_that_asks_all_ranks_may_skip_steps(ranks):
    ranks.run(2, scalers_on_two_stages)
