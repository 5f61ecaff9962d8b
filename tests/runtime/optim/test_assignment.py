"""Who orthogonalises which matrix, and when."""

import math
from collections import Counter
from itertools import pairwise

import torch
from hypothesis import given
from hypothesis import strategies as st

from stagecut.compiler.model.placement import ParameterInfo
from stagecut.runtime.optim.assignment import ROUND_ELEMENTS, Holding, plan_rounds
from stagecut.runtime.sharding.regions import Region, Selection


def info_of(name, shape):
    return ParameterInfo(name, shape, torch.float32, "matrix", (name,), stacked=len(shape) == 3)


def divided(shape, dim, cuts, copies=1):
    edges = [0, *sorted(min(cut, shape[dim]) for cut in cuts), shape[dim]]
    regions = [
        Region(
            tuple(start if axis == dim else 0 for axis in range(len(shape))),
            tuple(stop - start if axis == dim else size for axis, size in enumerate(shape)),
        )
        for start, stop in pairwise(edges)
    ]
    return [
        Holding(rank, Selection.of(region), rank < len(regions))
        for rank, region in enumerate(regions * copies)
    ]


shapes = st.lists(st.integers(1, 5), min_size=2, max_size=3).map(tuple)
layouts = st.tuples(shapes, st.integers(0, 1), st.lists(st.integers(0, 5), max_size=3), st.integers(1, 2))


@given(st.lists(layouts, max_size=4))
def test_each_matrix_has_one_owner_that_holds_it_and_gets_every_element_once(drawn):
    infos = [info_of(str(index), layout[0]) for index, layout in enumerate(drawn)]
    rounds = plan_rounds(infos, {str(index): divided(*layout) for index, layout in enumerate(drawn)})
    jobs = [job for jobs in rounds for job in jobs]
    assert Counter(job.matrix[:2] for job in jobs) == Counter(
        (info.name, expert) for info in infos for expert in (range(info.shape[0]) if info.stacked else [None])
    )
    for job in jobs:
        assert job.owner in job.holders
        covered = torch.zeros(job.matrix.shape)
        for rank in job.sources:
            part = job.holders[rank]
            part.write(covered, part.take(covered) + 1)
        assert (covered == 1).all()


def test_large_models_spread_evenly_in_a_few_bounded_rounds():
    shape = (4096, 4096)
    infos = [info_of(str(index), shape) for index in range(64)]
    for holdings, most_rounds in ((divided(shape, 0, [1024, 2048, 3072]), 8), (divided(shape, 0, [], 4), 16)):
        rounds = plan_rounds(infos, {info.name: holdings for info in infos})
        assert Counter(job.owner for jobs in rounds for job in jobs) == dict.fromkeys(range(4), 16)
        assert len(rounds) <= most_rounds
        for jobs in rounds:
            for rank in range(4):
                held = [math.prod(shape) if job.owner == rank else job.holders[rank].numel for job in jobs]
                assert sum(held) <= ROUND_ELEMENTS
