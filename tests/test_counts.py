"""`count_step` sees what a step really does. Syncs need a device, and are in tests/gpu."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import stagecut as sc
from stagecut.compiler.errors import StagecutError
from stagecut.passes import BlockGrouping, LeafFusion, StageAssignment
from stagecut.runtime.job.host_messages import is_cut_off
from stagecut.testing import count_step
from stagecut.testing.transfers import watch_transfers
from tests.support import oracle
from tests.support.models import WIDTH, batch_for, tiny


def test_only_a_new_shape_is_lowered():
    pipe = sc.Pipeline(sc.compile(tiny("llama")), microbatches=2, device="cpu")
    counts = [count_step(pipe, batch_for("llama", length=length)) for length in (8, 8, 6, 8)]
    assert [each.lowerings for each in counts] == [1, 0, 1, 0]
    assert str(counts[0]) == "lowerings: 1\ntransfers: 0, 0 bytes sent"


def test_bad_use_is_refused():
    model, batch = tiny("llama"), batch_for("llama")
    with pytest.raises(StagecutError, match="not a LlamaForCausalLM"):
        count_step(model, batch)
    pipe = sc.Pipeline(sc.compile(model), device="cpu")
    with pytest.raises(StagecutError, match="CPU job has no host syncs"):
        _ = count_step(pipe, batch).syncs
    with torch.autograd.profiler.profile(), pytest.raises(StagecutError, match="while torch's profiler runs"):
        count_step(pipe, batch)


class Wide(nn.Sequential):
    """Large enough for weight gradients to be added in place."""

    def __init__(self):
        super().__init__(nn.Linear(1024, 1024), nn.Linear(1024, 1024))

    def forward(self, rows):
        return super().forward(rows).square().mean()


def test_counting_leaves_the_kernels_as_they_are():
    model, batch, nodes = Wide(), (torch.randn(4, 1024),), []
    model[1].register_forward_hook(lambda _, __, output: nodes.append(type(output.grad_fn).__name__))
    pipe = sc.Pipeline(sc.compile(model, example=batch), microbatches=1, device="cpu")
    pipe.train_step(batch)
    plain = nodes[-1]
    count_step(pipe, batch)
    assert nodes[-1] == plain != "AddmmBackward0"


def every_kind():
    rank, ones = dist.get_rank(), lambda size=6: torch.ones(size, dtype=torch.int8)
    with watch_transfers() as transfers:
        dist.all_reduce(summed := ones())
        dist.all_gather([ones() for _ in range(3)], ones())
        dist.reduce_scatter(ones(), [ones() for _ in range(3)])
        dist.all_to_all_single(ones(3 * (rank + 1)), ones(), [rank + 1] * 3, [1, 2, 3])
        dist.broadcast(ones(), 1)
        dist.reduce(ones(), 1)
        dist.gather(ones(), [ones() for _ in range(3)] if rank == 1 else None, 1)
        dist.scatter(ones(), [ones() for _ in range(3)] if rank == 1 else None, 1)
        dist.barrier()
    assert summed.tolist() == [3] * 6
    return [(each.kind, each.bytes_sent) for each in transfers]


def test_the_bytes_of_each_kind_of_collective(ranks):
    expected = {
        "all_reduce": (8, 8, 8),
        "all_gather": (12, 12, 12),
        "reduce_scatter": (12, 12, 12),
        "all_to_all": (5, 4, 3),
        "broadcast": (0, 6, 0),
        "reduce": (6, 0, 6),
        "gather": (6, 0, 6),
        "scatter": (0, 12, 0),
        "barrier": (0, 0, 0),
    }
    assert ranks.run(3, every_kind) == [
        [(kind, each[rank]) for kind, each in expected.items()] for rank in range(3)
    ]


def overlap_of_each_order():
    square, value = torch.ones(4, 4), torch.ones(4)
    with watch_transfers() as transfers:
        dist.all_reduce(value)
        square @ square
        for before, after in [(torch.mm, torch.add), (torch.add, torch.mm)]:
            work = dist.all_reduce(value, async_op=True)
            before(square, square)
            work.wait()
            after(square, square)
            work.wait()
    return [each.overlapped for each in transfers]


def test_overlap_needs_a_product_between_the_start_and_the_first_wait(ranks):
    assert ranks.run(2, overlap_of_each_order) == [[False, True, False]] * 2


def probed():
    dist.barrier()
    with watch_transfers() as transfers:
        is_cut_off(1 - dist.get_rank(), dist.group.WORLD)
        dist.barrier()
    return [each.kind for each in transfers]


def test_asking_whether_a_peer_lives_is_no_transfer(ranks):
    assert ["receive" in kinds for kinds in ranks.run(2, probed)] == [False, False]


def counted_stage():
    model, reference, batch = tiny("llama"), tiny("llama"), batch_for("llama")
    passes = [LeafFusion(), BlockGrouping(), StageAssignment(stages=2)]
    pipe = sc.Pipeline(sc.compile(model, passes), microbatches=4, schedule="gpipe")
    counts = count_step(pipe, batch)
    oracle.reference_step(reference, oracle.split(batch, 4))
    oracle.assert_same(pipe.full_gradients(), oracle.gradients(reference))
    return counts


def test_a_counted_step_trains_and_its_activations_are_seen(ranks):
    first, last = ranks.run(2, counted_stage)
    sends = [each for each in first.transfers if each.kind == "send" and each.bytes_sent == 8 * WIDTH * 4]
    assert [each.overlapped for each in sends] == [True] * 4
    assert first.collectives["send"] == last.collectives["receive"]
    assert 0 < first.overlapped < 1
