"""The model calls `torch.distributed` itself, as code for data-parallel training does."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import stagecut as sc
from tests.support.plain import rows
from tests.support.research import Case, compiled, matches, net, prediction

HERE = "test_own_collectives.py:"


def keys_of_all_replicas():
    def forward(self, x, y):
        queries = prediction(self, x, y)
        keys = [torch.ones_like(queries) for _ in range(2)]
        dist.all_gather(keys, queries.detach())
        return (queries @ torch.cat(keys).T).logsumexp(-1).mean()

    return Case(net(forward=forward))


def count_of_all_replicas():
    def forward(self, x, y):
        count = (y > 0).sum()
        dist.all_reduce(count)
        return F.mse_loss(prediction(self, x, y), y, reduction="sum") / count

    return Case(net(forward=forward))


def sum_in_a_module_of_its_own(group=None):
    class Sum(nn.Module):
        def forward(self, count):
            dist.all_reduce(count, group=group)

    def forward(self, x, y):
        self.sum(count := torch.ones(()))
        return F.mse_loss(prediction(self, x, y), y) / count

    return Case(net(forward=forward, sum=Sum()))


def method_of_the_group():
    def forward(self, x, y):
        dist.group.WORLD.allreduce([mean := x.mean(0)]).wait()
        return F.mse_loss(prediction(self, x - mean, y), y)

    return Case(net(forward=forward))


def one_replica_lowers_again():
    def forward(self, x, y):
        dist.all_reduce(count := torch.tensor(float(len(y))))
        return prediction(self, x, y).sum() * 0 + count

    pipe = sc.Pipeline(compiled(Case(net(forward=forward)), 1), microbatches=1)
    assert pipe.train_step(rows(2 + 2 * pipe.rank)) == 6


def on_replicas():
    one_replica_lowers_again()
    matches(method_of_the_group, 1, steps=2, replicas=2)
    for case in (keys_of_all_replicas, count_of_all_replicas, sum_in_a_module_of_its_own):
        matches(case, 1, steps=2, replicas=2)


def on_stages():
    own = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]
    matches(lambda: sum_in_a_module_of_its_own(own), 2, steps=2)
    with pytest.raises(sc.StagecutError, match=f"one leaf .*torch.distributed.all_gather .*{HERE}"):
        matches(keys_of_all_replicas, 2)


def test_replicas_make_the_call(ranks):
    ranks.run(2, on_replicas)


def test_a_model_is_cut_only_around_the_call(ranks):
    ranks.run(2, on_stages)


def test_a_group_of_several_stages_is_refused(ranks):
    with pytest.raises(sc.StagecutError, match=f"all_reduce .*{HERE}.*several stages"):
        ranks.run(2, matches, sum_in_a_module_of_its_own, 2)
