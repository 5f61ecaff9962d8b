"""The hosts' exchanges: their pattern at any world size, and their sockets and messages on real ranks."""

import math
from collections import defaultdict, deque
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import example, given
from hypothesis import strategies as st

import stagecut as sc
from stagecut.runtime.job import agreement, failure_monitor, host_messages, hypercube
from stagecut.runtime.job.mesh import new_host_group
from tests.support.layouts import passes_for
from tests.support.plain import Stack, rows
from tests.support.sockets import connections, counted

any_size = given(st.integers(2, 1100))


def play(size):
    """Runs all hops. Returns whom each rank has heard from, as bits, and its longest chain of messages."""
    known, chain = [1 << rank for rank in range(size)], [0] * size
    left = [deque(hypercube.hops(rank, size)) for rank in range(size)]
    while any(left):
        met = [
            (rank, hops[0].peer)
            for rank, hops in enumerate(left)
            if hops and rank < hops[0].peer and left[hops[0].peer][0].peer == rank
        ]
        assert met, "the ranks wait for each other"
        for one, other in met:
            ours, theirs = left[one].popleft(), left[other].popleft()
            assert (ours.sends, ours.receives) == (theirs.receives, theirs.sends)
            known[one], known[other] = (
                known[one] | known[other] * ours.receives,
                known[other] | known[one] * theirs.receives,
            )
            chain[one] = chain[other] = max(chain[one], chain[other]) + 1
    return known, chain


@any_size
@example(1023)
@example(1025)
def test_every_rank_hears_from_all_in_few_hops_over_few_sockets(size):
    known, chain = play(size)
    assert set(known) == {2**size - 1}
    assert max(chain) <= math.log2(size) + 2
    assert max(len(hypercube.neighbours(rank, size)) for rank in range(size)) <= math.log2(size) + 1


def test_1024_ranks_take_ten_hops_and_ten_sockets():
    assert set(play(1024)[1]) == {10}
    assert {len(hypercube.neighbours(rank, 1024)) for rank in range(1024)} == {10}


@any_size
@example(1024)
def test_the_tree_joins_neighbours_and_is_shallow(size):
    below = defaultdict(list)
    for rank in range(size):
        way = [rank]
        while way[-1]:
            way.append(hypercube.parent(way[-1]))
        assert len(way) - 1 <= math.log2(size)
        assert rank == 0 or rank in hypercube.children(way[1], size)
        for passed in way:
            below[passed].append(rank)
    assert all(list(hypercube.subtree(rank, size)) == below[rank] for rank in range(size))
    assert sum(len(hypercube.children(rank, size)) for rank in range(size)) == size - 1


def fail_on(ranks):
    if dist.get_rank() in ranks:
        raise KeyError("gone")


def exchange_everything():
    rank, size, before = dist.get_rank(), dist.get_world_size(), connections()
    group = new_host_group(timedelta(seconds=60))
    with mock.patch.object(host_messages, "swap", wraps=host_messages.swap) as swap:
        flags = agreement.any_rank([rank == size - 1, False, True, rank == 1], group)
    assert flags == [True, False, True, True]
    # Lengths on both sides of the first frame's.
    for length in (*range(4020, 4070, 3), 100_000):
        values = [bytes([each]) * (length * (each % 2)) for each in range(size)]
        assert agreement.gather_objects(values[rank], group) == values
    gathered = agreement.together(lambda: ("own", -rank), group, to_first=True)
    assert gathered == ("own", [] if rank else [-each for each in range(size)])
    tensor = torch.full((2, 3), rank + 1, dtype=torch.bfloat16)
    agreement.broadcast_from_first(tensor, group)
    assert tensor.eq(1).all()
    with pytest.raises(sc.StagecutError, match=r"^On rank 2: KeyError: 'gone'$"):
        agreement.on_all_ranks(lambda: fail_on({2, size - 1}), group)
    with pytest.raises(sc.StagecutError, match=r"^KeyError: 'gone'$"):
        agreement.on_all_ranks(lambda: fail_on(range(size)), group)
    sockets = len(connections() - before)
    dist.barrier()
    return swap.call_count, sockets


def test_real_ranks_open_a_socket_only_to_their_neighbours(ranks):
    hops, sockets = zip(*ranks.run(6, exchange_everything), strict=True)
    assert hops == (4, 4, 2, 2, 2, 2)
    assert sockets == (3, 3, 2, 2, 1, 1)


def step_and_fail(peers):
    pipe = sc.Pipeline(sc.compile(Stack(), passes_for(2), example=rows(2)), microbatches=2)
    pipe.train_step(rows())
    peers.clear()
    pipe.train_step(rows())
    hops = len(peers)
    spy = mock.patch.object(failure_monitor, "is_cut_off", wraps=host_messages.is_cut_off)
    with spy as asked, pytest.raises((KeyError, sc.StagecutError)), pipe._watch.guard():  # noqa: PT012
        fail_on({5})
        agreement.barrier(pipe._mesh.host_group)
    return hops, {call.args[0] for call in asked.call_args_list}


def test_a_step_and_a_failure_involve_only_neighbours_and_the_other_stage(ranks):
    results = ranks.run(6, counted, step_and_fail)
    for rank, ((hops, asked), sockets) in enumerate(results):
        peers = {*hypercube.neighbours(rank, 6), (rank + 3) % 6}
        # One agreement on the batch, and one on which gradients exist.
        assert hops == 2 * len(hypercube.hops(rank, 6))
        assert asked <= peers
        assert sockets == len(peers)
    assert any(asked for (_, asked), _ in results)
