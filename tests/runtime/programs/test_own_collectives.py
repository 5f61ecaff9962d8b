"""The model calls `torch.distributed` itself, as code for data-parallel training does."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed._functional_collectives import all_reduce

import stagecut as sc
from stagecut.passes import TensorParallel
from tests.support.oracle import assert_same, gradients
from tests.support.plain import WIDTH, Stack, rows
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


def gradient_from_before_the_step_is_averaged():
    pipe = sc.Pipeline(compiled(case := Case(net()), 1), microbatches=1)
    case.model(*rows(2, pipe.rank)).backward()
    pipe.train_step(rows(2, 2))
    plain = net()
    (plain(*rows(2, 0)) / 2 + plain(*rows(2, 1)) / 2 + plain(*rows(2, 2))).backward()
    assert_same(pipe.full_gradients(), gradients(plain))


def on_replicas():
    gradient_from_before_the_step_is_averaged()
    one_replica_lowers_again()
    matches(method_of_the_group, 1, steps=2, replicas=2)
    for case in (keys_of_all_replicas, count_of_all_replicas, sum_in_a_module_of_its_own):
        matches(case, 1, steps=2, replicas=2)


def on_stages():
    own = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]
    matches(lambda: sum_in_a_module_of_its_own(own), 2, steps=2)
    with pytest.raises(sc.StagecutError, match=f"one leaf .*torch.distributed's allgather .*{HERE}"):
        matches(keys_of_all_replicas, 2)
    scaled = Case(net(lambda self, x: Stack.run(self, x) * dist.get_world_size()))
    with pytest.warns(UserWarning, match=f"get_world_size .*{HERE}.* 2 ranks, but the job has 1 replica"):
        sc.Pipeline(compiled(scaled, 2), microbatches=2).train_step(rows(4))


def on_tensor_ranks(of_replicas, reduction="SUM"):
    class Statistics(nn.Module):
        group = None

        def forward(self, x):
            dist.all_reduce(
                total := x.detach().abs().sum(), getattr(dist.ReduceOp, reduction), group=self.group
            )
            return x / total

    def build():
        model = net(lambda self, x: self.statistics(Stack.run(self, x)), statistics=Statistics())
        for each in model.blocks:
            each.linear = nn.Sequential(nn.Linear(WIDTH, 16), nn.GELU(), nn.Linear(16, WIDTH))
        return Case(model, passes=[TensorParallel(2)])

    pipe = sc.Pipeline(compiled(case := build(), 1), microbatches=1)
    own, plain = pipe.mesh.get_group("data"), build().model
    plain.statistics.group, case.model.statistics.group = own, own if of_replicas else None
    torch.testing.assert_close(pipe.train_step(rows(4)), plain(*rows(4)))


def test_a_group_with_several_tensor_ranks_is_refused_and_its_fix_works(ranks):
    ranks.run(2, on_tensor_ranks, True)
    ranks.run(2, on_tensor_ranks, False, "MAX")
    with pytest.raises(sc.StagecutError, match=f"allreduce .*{HERE}.*several tensor ranks"):
        ranks.run(2, on_tensor_ranks, False)


def test_replicas_make_the_call(ranks):
    ranks.run(2, on_replicas)


def test_a_model_is_cut_only_around_the_call(ranks):
    ranks.run(2, on_stages)


def functional_sum_in_each_block():
    return Case(net(block=lambda self, x, result: result - all_reduce(x.detach(), "sum", dist.group.WORLD)))


@pytest.mark.parametrize("build", [sum_in_a_module_of_its_own, functional_sum_in_each_block])
def test_a_group_of_several_stages_is_refused(ranks, build):
    with pytest.raises(sc.StagecutError, match=f"all_?reduce .*{HERE}.*several stages"):
        ranks.run(2, matches, build, 2)
