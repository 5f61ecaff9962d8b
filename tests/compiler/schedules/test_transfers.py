"""Derived transfers, and the strict NCCL model that checks them."""

from collections import Counter, deque

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.schedules import (
    SCHEDULES,
    Action,
    Costs,
    Exchange,
    Kind,
    Link,
    PieceCost,
    Transfer,
    chain_links,
    check_deadlock,
    forward_only,
    parse_schedule,
    with_transfers,
)
from tests.compiler.schedules.test_schedules import build, cases


def random_links(pieces):
    pairs = [(source, target) for target in range(pieces) for source in range(target)]
    chosen = st.dictionaries(st.sampled_from(pairs), st.booleans()) if pairs else st.just({})
    return chosen.map(lambda links: [Link(*pair, back) for pair, back in links.items()])


def finishes_when_every_exchange_blocks(steps):
    """An oracle apart from check_deadlock: two stages pass only mirrored exchanges, together."""
    queues = [deque(step for step in own if isinstance(step, Exchange)) for own in steps]
    while heads := {queue[0]: queue for queue in queues if queue}:
        met = [queue for head, queue in heads.items() if Exchange(head.receives, head.sends) in heads]
        if not met:
            return False
        for queue in met:
            queue.popleft()
    return True


def assert_delivers(schedule, links, costs, training):
    steps = with_transfers(schedule, links, costs)
    assert finishes_when_every_exchange_blocks(steps)
    stage_of = schedule.piece_stages
    sends, receives = Counter(), Counter()
    for stage, own in enumerate(steps):
        assert tuple(step for step in own if isinstance(step, Action)) == schedule.orders[stage]
        for step in own:
            if isinstance(step, Exchange):
                sends.update((stage, transfer) for transfer in step.sends)
                receives.update((stage, transfer) for transfer in step.receives)
    expected = [
        Transfer(source, target, microbatch, backward)
        for source, target, differentiable in links
        if stage_of[source] != stage_of[target]
        for microbatch in range(schedule.microbatches)
        for backward in {False, training and differentiable}
    ]
    assert sends == Counter((stage_of[t.target if t.backward else t.source], t) for t in expected)
    assert receives == Counter((stage_of[t.source if t.backward else t.target], t) for t in expected)


@settings(max_examples=200, deadline=None)
@given(cases(), st.data())
def test_every_schedule_delivers_any_links_without_deadlock(case, data):
    schedule, costs = case
    links = data.draw(random_links(len(schedule.piece_stages)))
    assert_delivers(schedule, links, costs, training=True)
    assert_delivers(forward_only(schedule.piece_stages, schedule.microbatches), links, costs, training=False)


@settings(max_examples=100, deadline=None)
@given(st.permutations([0, 0, 1, 1, 2]), st.permutations([0, 1, 2] * 10), random_links(5))
def test_any_valid_order_of_a_user_delivers(piece_stages, turns, links):
    paths = [deque([f"{p}F{m}" for p in range(5)] + [f"{p}B{m}" for p in range(4, -1, -1)]) for m in range(3)]
    orders = [[], [], []]
    for microbatch in turns:
        word = paths[microbatch].popleft()
        orders[piece_stages[int(word[0])]].append(word)
    assert_delivers(parse_schedule(orders), links, None, training=True)


def most_open_receives(steps):
    peaks = []
    for own in steps:
        waiting, peak = Counter(), 0
        for step in own:
            if isinstance(step, Exchange):
                waiting.update(
                    (t.source if t.backward else t.target, t.microbatch, t.backward) for t in step.receives
                )
                peak = max(peak, waiting.total())
            else:
                del waiting[step.piece, step.microbatch, step.kind is not Kind.FORWARD]
        peaks.append(peak)
    return peaks


@pytest.mark.parametrize("name", [name for name in SCHEDULES if name != "gpipe"] + ["forward"])
@pytest.mark.parametrize("differentiable", [True, False])
def test_receive_buffers_do_not_grow_with_microbatches(name, differentiable):
    def peaks(microbatches):
        schedule = forward_only(range(4), microbatches) if name == "forward" else build(name, 4, microbatches)
        pieces = len(schedule.piece_stages)
        links = [
            link._replace(differentiable=differentiable) for link in (*chain_links(pieces), Link(0, 3, True))
        ]
        fast_start = Costs([PieceCost(*[1 + piece] * 3) for piece in range(pieces)])
        return most_open_receives(with_transfers(schedule, links, fast_start))

    assert peaks(24) == peaks(64)


def written(*orders):
    """Steps on a chain. "s0F1" sends the values that 0F1 made, "r1B1" receives 1B1's; "+" joins a batch."""

    def action(word):
        return Action(Kind(word[1]), int(word[0]), int(word[2]))

    def transfer(word):
        kind, piece, microbatch = action(word)
        backward = kind is not Kind.FORWARD
        return Transfer(piece - backward, piece + 1 - backward, microbatch, backward)

    def step(word):
        if word[0].isdigit():
            return action(word)
        return Exchange(*(tuple(transfer(op[1:]) for op in word.split("+") if op[0] == way) for way in "sr"))

    return tuple(tuple(map(step, order.split())) for order in orders)


def test_opposing_transfers_of_1f1b_share_a_batch():
    assert with_transfers(build("1f1b", 2, 3), chain_links(2)) == written(
        "0F0 s0F0 0F1 s0F1 r1B0 0B0 0F2 s0F2+r1B1 r1B2 0B1 0B2",
        "r0F0 r0F1 1F0 1B0 s1B0 1F1 1B1 s1B1+r0F2 1F2 1B2 s1B2",
    )


def test_a_receive_is_posted_before_the_action_that_hides_it():
    assert with_transfers(build("gpipe", 3, 2), chain_links(3))[1:2] == written(
        "r0F0 r0F1 1F0 s1F0 1F1 s1F1 r2B0 r2B1 1B0 s1B0 1B1 s1B1"
    )


def test_costs_move_a_receive_ahead_of_a_slow_action():
    costs = Costs([PieceCost(3, 1, 1), PieceCost(1, 1, 1)])
    first = with_transfers(build("1f1b", 2, 3), chain_links(2), costs)[0]
    receive, slow_forward = written("r1B1 0F2")[0]
    assert first.index(receive) < first.index(slow_forward)


def test_a_naive_1f1b_is_caught_with_its_cycle():
    naive = written("0F0 s0F0 0F1 s0F1 r1B0 0B0 r1B1 0B1", "r0F0 1F0 1B0 s1B0 r0F1 1F1 1B1 s1B1")
    with pytest.raises(StagecutError, match="deadlock") as caught:
        check_deadlock(naive, chain_links(2))
    assert "stage 0: send values 0->1 of microbatch 1" in str(caught.value)
    assert "stage 1: send gradients 1->0 of microbatch 0" in str(caught.value)
    batched = written("0F0 s0F0 0F1 s0F1+r1B0 0B0 r1B1 0B1", "r0F0 1F0 1B0 s1B0+r0F1 1F1 1B1 s1B1")
    check_deadlock(batched, chain_links(2))


@settings(max_examples=150, deadline=None)
@given(st.sampled_from(SCHEDULES), st.data())
def test_the_check_agrees_with_the_oracle_when_two_exchanges_swap(name, data):
    schedule = build(name, 3, 4)
    links = [*chain_links(len(schedule.piece_stages)), Link(0, 2, True)]
    steps = [list(own) for own in with_transfers(schedule, links)]
    neighbours = [
        (own, at)
        for own in steps
        for at in range(len(own) - 1)
        if isinstance(own[at], Exchange) and isinstance(own[at + 1], Exchange)
    ]
    own, at = neighbours[data.draw(st.integers(0, len(neighbours) - 1))]
    own[at], own[at + 1] = own[at + 1], own[at]
    if finishes_when_every_exchange_blocks(steps):
        check_deadlock(steps, links)
    else:
        with pytest.raises(StagecutError, match=r"deadlock|same order"):
            check_deadlock(steps, links)


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ("0F0 0F1 s0F1 s0F0", "r0F0 r0F1 1F0 1F1", "sends values 0->1 of microbatch 1 where stage 1 expects"),
        ("0F0 s0F0 0F1 s0F1", "r0F0 1F0", "microbatch 1 where stage 1 expects nothing"),
        ("s0F0 0F0", "r0F0 1F0", "Stage 0 has not computed"),
        ("0F0 s0F0", "1F0 r0F0", "runs 1F0 before it posts the receive"),
        ("0F0", "r0F0 1F0", "Stage 0 never sends"),
        ("0F0 s0F0", "r0F0 1F0 r0F1", "receives but never uses"),
        ("0F0 s0F0", "r0F0", "No stage runs piece 1"),
    ],
)
def test_misplaced_transfers_are_caught(first, second, message):
    with pytest.raises(StagecutError, match=message):
        check_deadlock(written(first, second), chain_links(2))


@pytest.mark.parametrize(
    ("links", "message"),
    [
        ([Link(1, 0, True)], "later piece"),
        ([Link(0, 2, True)], "from 0 to 1"),
        ([Link(0, 1, True), Link(0, 1, False)], "two links"),
    ],
)
def test_bad_links_are_refused(links, message):
    with pytest.raises(StagecutError, match=message):
        with_transfers(build("1f1b", 2, 2), links)
