"""However blocks and glue share a container, a step is right or refused."""

import contextlib
import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import stagecut as sc
from tests.support.handed_models import (
    ANYWHERE,
    BOXES,
    CONDITIONS,
    IN_BLOCKS,
    LIVES,
    ROUTES,
    Recipe,
    source_of,
)
from tests.support.research import matches
from tests.support.written_models import case_of

HOOK, HOOK_ON_TENSOR, FUNCTION, CHECKPOINT, _, BRANCH = IN_BLOCKS[len(ANYWHERE) :]
RIGHT = [
    Recipe("dict", "made", "call", [HOOK], ["N = N * 0.9"], is_nested=True),
    Recipe("object", "argument", "forward", [HOOK_ON_TENSOR, "T = h.detach()"], []),
    Recipe("deque", "closure", "forward", [HOOK_ON_TENSOR, "T = h.detach()"], []),
    Recipe("list", "argument", "call", [HOOK], ["if self.is_late: N = N * 0.9"]),
    Recipe("object", "argument", "model", ["T = T * 0.9"], []),
    Recipe("nested", "own", "call", [FUNCTION, "N = 0.5"], []),
]
REFUSED = [
    Recipe("dict", "global", "call", [FUNCTION], ["if self.is_late: N = N * 0.9"]),
    Recipe("dict", "closure", "forward", [CHECKPOINT], ["N = N * 0.9"]),
    Recipe("list", "argument", "model", ["T = T * 0.9", CHECKPOINT], ["N = self.gain"]),
    Recipe("list", "argument", "forward", [BRANCH, "N = self.gain"], [], is_nested=True),
]


def trains(recipe):
    matches(lambda: case_of(source_of(recipe)), 2, steps=3)


def right_or_refused(recipe):
    with contextlib.suppress(sc.StagecutError):
        trains(recipe)


@pytest.mark.parametrize("recipe", RIGHT)
def test_right(recipe):
    trains(recipe)


@pytest.mark.parametrize("recipe", REFUSED)
def test_refused(recipe):
    with pytest.raises(sc.StagecutError, match="<written model>"):
        trains(recipe)


def statements(actions, least):
    return st.lists(
        st.builds(operator.add, *map(st.sampled_from, (CONDITIONS, actions))), min_size=least, max_size=3
    )


RECIPES = st.builds(
    Recipe,
    *(st.sampled_from(sorted(each)) for each in (BOXES, ROUTES, LIVES)),
    statements(IN_BLOCKS, 1),
    statements(ANYWHERE, 0),
    st.booleans(),
)


@settings(max_examples=30)
@given(RECIPES)
def test_on_one_process(recipe):
    right_or_refused(recipe)


@settings(max_examples=20)
@given(RECIPES)
def test_on_two_ranks(ranks, recipe):
    ranks.run(2, right_or_refused, recipe)
