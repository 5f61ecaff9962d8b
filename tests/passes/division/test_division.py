"""The algebra under the analysis, against the same operations on plain sets and tensors."""

import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from stagecut.passes.division import indices
from stagecut.passes.division.moves import reshaped
from stagecut.passes.division.states import Split
from stagecut.passes.division.taking import take

ranges = st.lists(st.builds(lambda start, n: range(start, start + n), st.integers(0, 20), st.integers(0, 6)))
shapes = st.lists(st.sampled_from([1, 2, 3, 4, 6]), min_size=1, max_size=4)


def listed(some):
    return [index for each in some for index in each]


@given(ranges, ranges, st.integers(1, 7))
def test_ranges_behave_as_sets(left, right, factor):
    a, b = indices.merged(left), indices.merged(right)
    assert listed(a) == sorted(set(listed(left)))
    assert listed(indices.without(a, b)) == sorted(set(listed(a)) - set(listed(b)))
    assert listed(indices.wrapped(a, factor)) == sorted({each % factor for each in listed(a)})
    assert listed(indices.coarsened(a, factor)) == sorted({each // factor for each in listed(a)})
    both = indices.merged(a + b)
    assert [listed(both)[at] for at in listed(indices.places(a, both))] == listed(a)


@given(ranges, st.integers(0, 5), st.integers(1, 3), st.integers(1, 4))
def test_take_selects_the_ranges_in_order(some, start, length, gap):
    values = torch.arange(60.0).view(2, 30)
    regular = [range(at, at + length) for at in range(start, 26, length + gap)]
    for each in (some, regular):
        assert torch.equal(take(values, 1, each), values[:, listed(each)])


@given(shapes, st.data())
def test_a_reshaped_split_holds_the_same_elements(old, data):
    factors = data.draw(
        st.permutations([f for size in old for f in {4: (2, 2), 6: (2, 3)}.get(size, (size,))])
    )
    cuts = sorted(data.draw(st.lists(st.integers(0, len(factors)), max_size=3)))
    new = [math.prod(factors[a:b]) for a, b in zip([0, *cuts], [*cuts, len(factors)], strict=True)]
    dim = data.draw(st.integers(0, len(old) - 1))
    split = Split.even(dim, old[dim], data.draw(st.integers(2, 3)))
    found = reshaped(split, old, new)
    if found is None:
        assert old != new or min(split.sizes) == 0
        return
    made, wanted = found
    assert made.includes(split)
    numbers = torch.arange(math.prod(old))
    for ours, theirs in zip(made.spread().parts, wanted.spread().parts, strict=True):
        before, after = take(numbers.view(old), dim, ours), take(numbers.view(new), wanted.dim, theirs)
        assert torch.equal(before.flatten(), after.flatten())


def test_heads_among_a_million_rows_are_one_range():
    split = Split.even(2, 128 * 128, 8)
    _, wanted = reshaped(split, (8, 131072, 128 * 128), (8 * 131072 * 128, 128))
    assert (wanted.period, wanted.parts[1]) == (128, (range(16, 32),))
