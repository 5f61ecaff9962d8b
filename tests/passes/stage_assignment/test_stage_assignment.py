import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import stagecut as sc
from stagecut.passes import BlockGrouping, LeafFusion, StageAssignment
from stagecut.passes.stage_assignment.balance import Chain, best_starts
from tests.support.layouts import passes_for
from tests.support.models import batch_for, tiny


def heaviest(starts, loads, repeats=()):
    spans = list(itertools.pairwise([*starts, len(loads)]))
    return max(
        sum(loads[start:end]) - sum(size for one, other, size in repeats if start <= one and other < end)
        for start, end in spans
    )


def every_cut(legal, pins, pieces):
    for cuts in itertools.combinations(range(1, len(legal)), pieces - 1):
        stages = [sum(cut <= group for cut in cuts) for group in range(len(legal))]
        if all(legal[cut] for cut in cuts) and all(
            pin in (None, at) for pin, at in zip(pins, stages, strict=True)
        ):
            yield (0, *cuts)


@settings(max_examples=300)
@given(st.data(), st.integers(1, 9), st.integers(1, 4))
def test_cuts_are_the_exact_minimum(data, size, pieces):
    def each(values):
        return data.draw(st.lists(st.sampled_from(values), min_size=size, max_size=size))

    loads, legal = each([0, 1, 2, 3, 7, 40]), each([True, True, True, False])
    pins = each([None] * 12 + [0, 1, 2])
    repeats = [(0, size - 1, min(loads[0], loads[-1]))] if size > 1 and data.draw(st.booleans()) else []
    starts = best_starts(Chain(legal, pins), range(pieces), [loads] * pieces, repeats)
    options = list(every_cut(legal, pins, pieces))
    assert starts in (options or [None])
    if options:
        assert heaviest(starts, loads, repeats) == min(heaviest(other, loads, repeats) for other in options)


class Uneven(nn.Module):
    def __init__(self, widths):
        super().__init__()
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(4, each), nn.Linear(each, 4)) for each in widths)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x.sum()


@settings(max_examples=12)
@given(
    st.lists(st.integers(1, 64), min_size=4, max_size=6),
    st.integers(2, 3),
    st.sampled_from(["compute", "parameters"]),
    st.booleans(),
)
def test_the_pass_minimises_the_slowest_stage(widths, stages, balance, pinned):
    def pin(ir):
        if pinned:
            ir.info(ir.groups()[1].anchor).pin = 1

    passes = [LeafFusion(), BlockGrouping([nn.Sequential]), pin, StageAssignment(stages, balance=balance)]
    target = sc.Target(world_size=stages, schedule="1f1b")
    plan = sc.compile(Uneven(widths), passes, example=(torch.ones(2, 4),), target=target).plan.to_dict()
    key = "parameters" if balance == "parameters" else "compute_share"
    loads = [group[key] for group in plan["groups"]]
    pins = [1 if pinned and index == 1 else None for index in range(len(loads))]
    best = min(heaviest(starts, loads) for starts in every_cut([True] * len(loads), pins, stages))
    assert max(stage[key] for stage in plan["stages"]) == pytest.approx(best)


def modules(name, stages, config=None, target=None, **options):
    program = sc.compile(
        tiny(name, **(config or {})), passes_for(stages, **options), example=batch_for(name), target=target
    )
    return [stage["modules"] for stage in program.plan.to_dict()["stages"]]


@pytest.mark.parametrize(("blocks", "stages", "expected"), [(5, 2, [2, 3]), (7, 3, [2, 2, 3])])
def test_left_over_blocks_are_kept(blocks, stages, expected):
    held = modules("llama", stages, {"num_hidden_layers": blocks}, balance="blocks")
    assert sorted(sum("layers" in path for path in paths) for paths in held) == expected


def test_the_head_counts_as_compute():
    assert modules("llama", 2, {"vocab_size": 4096})[1] == ["lm_head"]


def test_named_cuts_stay_under_auto():
    held = modules("llama", None, target=sc.Target(world_size=2, microbatches=8), cuts="model.layers.0")
    assert held[0] == ["model.embed_tokens"]


TWO_STAGES = ["0F0 0B0", "1F0 1B0"]


@pytest.mark.parametrize(
    ("options", "target", "message"),
    [
        ({"stages": 8}, {}, "8 pieces .* at most 7"),
        ({"stages": 8}, {"world_size": 8}, "8 pieces .* at most 7"),
        ({"cuts": ["model.layer.2"]}, {}, "begins no group. Nearest: model.layers.2"),
        ({"cuts": ["model.layers.2.mlp"]}, {}, "inside the group model.layers.2"),
        ({"cuts": ["model.layers.2", "model.layers.1"]}, {}, "in the order"),
        ({"stages": 3, "cuts": ["model.layers.2"]}, {}, "makes 2 pieces, but 3 stages"),
        ({"stages": 2, "chunks": 2}, {"schedule": "1f1b"}, "does not fit chunks=2"),
        ({"stages": 3}, {"schedule": TWO_STAGES}, "stages= asks for 3 stages, but your schedule has 2"),
        ({"chunks": 2}, {"schedule": TWO_STAGES}, "chunks= asks for 4 pieces"),
        ({"cuts": ["model.layers.1", "lm_head"]}, {"schedule": TWO_STAGES}, "cuts= asks for 3 pieces"),
        ({}, {"schedule": TWO_STAGES, "microbatches": 2}, "microbatches=2, but your schedule orders 1"),
        (None, {"schedule": "zbv"}, "schedule='zbv' was asked for.*Add StageAssignment"),
        (None, {"schedule": TWO_STAGES}, "Add StageAssignment"),
        ({"memory": "1GiB"}, {}, "Pass example="),
        ({"memory": "24 gallons"}, {}, "'24GiB'"),
        ({"memory": 0}, {}, "'24GiB'"),
        ({"memory": True}, {}, "'24GiB'"),
        ({"balance": "time"}, {}, "'measured'"),
    ],
)
def test_options_that_make_no_sense_are_refused(options, target, message):
    def attempt():
        assignment = [] if options is None else [StageAssignment(**options)]
        sc.compile(tiny("llama"), [LeafFusion(), BlockGrouping(), *assignment], target=sc.Target(**target))

    with pytest.raises(sc.StagecutError, match=message):
        attempt()
