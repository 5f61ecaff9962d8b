"""Building, parsing, checking and simulating schedules."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.schedules import (
    SCHEDULES,
    Action,
    Costs,
    Kind,
    Link,
    PieceCost,
    build_schedule,
    check_schedule,
    chunks_for,
    forward_only,
    parse_schedule,
    piece_stages_for,
    schedules_for,
    serial_order,
    simulate,
)


def build(name, stages, microbatches, costs=None):
    return build_schedule(name, piece_stages_for(name, stages, chunks_for(name)), microbatches, costs)


def counting(pieces):
    """Equal costs whose peak bytes count the forwards in flight."""
    return Costs([PieceCost(1, 1, 1, activation_bytes=1, deferred_bytes=1)] * pieces)


@st.composite
def cases(draw):
    """Any built-in schedule, and the costs that it was built for."""
    name = draw(st.sampled_from(SCHEDULES))
    chunks = draw(st.integers(2, 3)) if name == "interleaved" else chunks_for(name)
    placement = piece_stages_for(name, draw(st.integers(1, 5)), chunks)
    seconds = st.sampled_from([0.0, 1e-12, 0.1, 0.3, 1.0, 2.0, 7.0])
    pieces = [PieceCost(draw(seconds), draw(seconds), draw(seconds), 1, 1) for _ in placement]
    transfers = {(piece, piece + 1): draw(seconds) for piece in range(len(placement) - 1)}
    costs = draw(st.sampled_from([Costs(pieces, transfers), Costs(pieces), None]))
    return build_schedule(name, placement, draw(st.integers(1, 13)), costs), costs


@settings(max_examples=150, deadline=None)
@given(cases())
def test_every_schedule_runs_each_action_once_after_its_inputs(case):
    schedule, _ = case
    check_schedule(schedule)
    order = serial_order(schedule)
    pieces = range(len(schedule.piece_stages))
    for stage, own in enumerate(schedule.orders):
        assert tuple(action for action in order if schedule.piece_stages[action.piece] == stage) == own
    for microbatch in range(schedule.microbatches):
        path = [action for action in order if action.microbatch == microbatch]
        assert [action.piece for action in path if action.kind is not Kind.WEIGHT_GRAD] == [
            *pieces,
            *pieces[::-1],
        ]
        for piece in pieces:
            assert "".join(action.kind.value for action in path if action.piece == piece) in ("FB", "FIW")


@settings(max_examples=150, deadline=None)
@given(cases())
def test_memory_bounds_hold_for_any_costs(case):
    schedule, _ = case
    stages, pieces = len(schedule.orders), len(schedule.piece_stages)
    bound = {
        "gpipe": schedule.microbatches,
        "interleaved": (pieces // stages + 1) * (2 * stages - 1),
        "dualpipev": pieces + 1,
    }.get(schedule.name, pieces)
    assert max(simulate(schedule, counting(pieces)).peak_bytes) <= bound


@settings(max_examples=100, deadline=None)
@given(cases())
def test_a_printed_schedule_parses_back(case):
    schedule, _ = case
    assert parse_schedule([" ".join(map(str, order)) for order in schedule.orders], schedule.name) == schedule
    assert parse_schedule(schedule.orders, schedule.name) == schedule


@given(st.integers(1, 6), st.integers(0, 40))
@settings(deadline=None, max_examples=30)
def test_the_peak_of_1f1b_is_flat_in_microbatches(stages, more):
    peaks = simulate(build("1f1b", stages, stages + more), counting(stages)).peak_bytes
    assert peaks == tuple(range(stages, 0, -1))


@pytest.mark.parametrize(("stages", "microbatches"), [(1, 3), (2, 8), (4, 8), (4, 24), (8, 16)])
def test_equal_costs_give_the_published_bubbles(stages, microbatches):
    def bubble(name):
        return simulate(build(name, stages, microbatches)).step_seconds / chunks_for(name) - 3 * microbatches

    for name in ("gpipe", "1f1b"):
        idle = simulate(build(name, stages, microbatches)).idle_share
        assert idle == pytest.approx((stages - 1) / (microbatches + stages - 1))
    assert bubble("zb1p") == bubble("1f1b") / 3
    assert bubble("interleaved") == bubble("1f1b") / 2
    assert bubble("dualpipev") == bubble("zbv") == bubble("1f1b") / 6
    # Once its first input has come, no stage of ZB-V ever waits.
    for spans in simulate(build("zbv", stages, microbatches)).timeline:
        assert spans[-1].end - spans[0].start == 6 * microbatches


@pytest.mark.parametrize("microbatches", [5, 7, 9, 11, 13])
def test_interleaving_keeps_its_bubble_when_microbatches_do_not_divide(microbatches):
    assert simulate(build("interleaved", 4, microbatches)).step_seconds == 6 * microbatches + 3 * 3


@settings(max_examples=100, deadline=None)
@given(cases())
def test_simulated_spans_are_as_long_as_their_costs_and_never_overlap(case):
    schedule, costs = case
    result = simulate(schedule, costs)
    for spans in result.timeline:
        clock = 0
        for action, start, end in spans:
            forward, inputs, weights = costs.pieces[action.piece][:3] if costs else (1, 1, 1)
            seconds = {"F": forward, "B": inputs + weights, "I": inputs, "W": weights}[action.kind.value]
            assert clock <= start <= end == start + seconds <= result.step_seconds
            clock = end


@pytest.mark.parametrize(
    ("name", "pieces"),
    [
        ("zb1p", [(1, 1, 1), (1, 1, 3), (2, 2, 1)]),
        ("zbv", [(2, 2, 2), (4, 4, 4), (3, 3, 3), (5, 5, 5)]),
        ("dualpipev", [(1, 1, 2), (1, 2, 1), (2, 3, 3), (1, 1, 1), (2, 3, 1), (3, 1, 3)]),
    ],
)
def test_costs_give_a_faster_order_for_unequal_pieces(name, pieces):
    costs = Costs([PieceCost(*piece) for piece in pieces])
    stages = len(pieces) // chunks_for(name)
    fitted, plain = (simulate(build(name, stages, 8, given), costs).step_seconds for given in (costs, None))
    assert fitted < plain


def test_simulation_counts_transfers_end_time_and_deferred_bytes():
    schedule = parse_schedule(["0F0 0F1 0B0 0B1", "1F0 1I0 1F1 1I1 1W0 1W1"])
    costs = Costs([PieceCost(1, 0, 2, 10), PieceCost(2, 3, 1, 100, 30)], {(0, 1): 0.5}, end_seconds=(1, 4))
    result = simulate(schedule, costs)
    assert [span.start for span in result.timeline[0]] == [0, 1, 7, 12]
    assert [span.start for span in result.timeline[1]] == [1.5, 3.5, 6.5, 8.5, 11.5, 12.5]
    assert result.step_seconds == 17.5
    assert result.stage_idle_shares == pytest.approx((10.5 / 17.5, 1.5 / 17.5))
    assert result.peak_bytes == (20, 130)


def test_simulation_follows_the_links_given():
    costs = Costs([PieceCost(1, 1, 1)] * 3, {(0, 2): 10})
    chain = [Link(0, 1, True), Link(1, 2, True)]
    steps = [
        simulate(build("gpipe", 3, 1), costs, chain + skips).step_seconds
        for skips in ([], [Link(0, 2, False)], [Link(0, 2, True)])
    ]
    assert steps == [9, 18, 26]


@pytest.mark.parametrize(("name", "chunks"), [("1f1b", 1), ("interleaved", 3), ("zbv", 2)])
def test_evaluation_keeps_the_pipeline_full(name, chunks):
    schedule = forward_only(piece_stages_for(name, 4, chunks), 16)
    check_schedule(schedule, training=False)
    result = simulate(schedule, counting(4 * chunks))
    assert result.step_seconds <= 16 * chunks + 2 * 3
    assert result.peak_bytes == (1, 1, 1, 1)


def test_placements():
    assert piece_stages_for("interleaved", 2, 3) == (0, 1, 0, 1, 0, 1)
    assert piece_stages_for("zbv", 3, 2) == (0, 1, 2, 2, 1, 0)
    assert schedules_for((0, 1)) == ["gpipe", "1f1b", "zb1p"]
    assert schedules_for((0, 1, 0, 1)) == ["interleaved"]
    assert schedules_for((0, 1, 1, 0)) == ["zbv", "dualpipev"]
    assert schedules_for((0, 0)) == ["interleaved", "zbv", "dualpipev"]
    assert schedules_for((0, 1, 1)) == schedules_for((1, 0)) == schedules_for(()) == []


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: piece_stages_for("zbv", 2, 3), "'zbv' does not fit chunks=3.*interleaved"),
        (lambda: piece_stages_for("interleaved", 2, 1), "'interleaved' does not fit chunks=1"),
        (lambda: build_schedule("1f1b", (0, 1, 1, 0), 4), r"'1f1b' does not fit .*\[0, 1, 1, 0\].*zbv"),
        (lambda: build_schedule("1F1B", (0, 1), 4), "Use one of: 'gpipe', '1f1b'"),
        (lambda: build_schedule("1f1b", (0, 1), 0), "microbatches=0"),
        (lambda: build_schedule("zb1p", (0, 1), 2, counting(3)), "costs for 3 pieces.* has 2"),
        (
            lambda: simulate(build("1f1b", 2, 2), replace(counting(2), end_seconds=[1])),
            "1 entries.* 2 stages",
        ),
        (lambda: Costs([PieceCost(1, float("nan"), 1)]), "cost of nan"),
        (lambda: forward_only((0, 2), 1), "leave a stage empty"),
        (lambda: check_schedule(forward_only((0,), 1)), "lacks 0B0"),
        (lambda: check_schedule(build("1f1b", 1, 1), training=False), "0B0 but is not for training"),
        (lambda: check_schedule(replace(build("1f1b", 1, 2), microbatches=1)), "0F1 but only"),
        (lambda: check_schedule(replace(build("1f1b", 2, 1), piece_stages=(0, 0))), "orders for 2 stages"),
    ],
)
def test_misfits_are_refused_by_name(call, message):
    with pytest.raises(StagecutError, match=message):
        call()


@pytest.mark.parametrize(
    ("orders", "message"),
    [
        ("0F0 0B0", "one order per stage"),
        ([], "one order per stage"),
        (["0F0 0X0"], "'0X0' on stage 0 is not an action"),
        ([7], "7 on stage 0 is not an action"),
        (["0F0 0B0", ""], "Stage 1 has no actions"),
        (["0F0 0B0", "2F0 2B0"], "no piece 1"),
        (["0F0 0F0 0B0"], "0F0 twice"),
        (["0F0 0F1 0B0"], "lacks 0B1"),
        (["0F0 0B0 0F999999999"], "lacks 0F1"),
        (["0F0 0I0"], "lacks 0W0"),
        (["0F0 0W0"], "lacks 0I0"),
        (["0F0 0B0 0W0"], "both 0B0 and 0W0"),
        (["0F0", "1F0 1B0 0B0"], "0B0 on stage 1, but piece 0 is on stage 0"),
        (["0B0 0F0"], "stops at 0B0, which needs 0F0"),
        (["0F0 0W0 0I0"], "stops at 0W0, which needs 0I0"),
        (["0F0 0B0 0F1 0B1", "1F0 1F1 1B0 1B1"], "(?s)0B0, which needs 1B0 on stage 1.*1F1, which needs 0F1"),
    ],
)
def test_a_faulty_order_is_refused_with_the_action(orders, message):
    with pytest.raises(StagecutError, match=message):
        parse_schedule(orders)


def test_an_order_may_use_any_placement_and_notation():
    schedule = parse_schedule([["1F0", Action(Kind.BACKWARD, 1, 0)], "0F0, 2F0, 2I0, 0B0, 2W0"])
    assert (schedule.piece_stages, schedule.microbatches) == ((1, 0, 1), 1)
