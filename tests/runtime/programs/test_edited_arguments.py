"""Calls that edit a list or a dict which they are handed, or share one that they return."""

import pytest
import torch

import stagecut as sc
from tests.runtime.programs.test_containers import with_blocks
from tests.support.plain import Block
from tests.support.research import Case, matches, net


def with_notes(edit, **notes):
    """`edit(notes, x)` runs in each block."""

    def block(self, x, notes):
        x = Block.forward(self, x)
        edit(notes, x)
        return x / (1 + notes["count"])

    def run(self, x):
        handed = {"count": 0, **notes}
        for each in self.blocks:
            x = each(x, handed)
        return x * (1 + handed["count"])

    return with_blocks(block, run)


def block_that_counts():
    return with_notes(lambda notes, x: notes.update(count=notes["count"] + 1))


def leaf_that_counts_tokens():
    return with_notes(lambda notes, x: notes.update(count=notes["count"] + int((x > 1).sum())))


def with_beams(edit):
    def run(self, x):
        beams = [x, 1.3 * x]
        for each in self.blocks:
            each(beams)
        return beams[0] + 0.5 * beams[1]

    return with_blocks(lambda self, beams: edit(beams, Block.forward(self, beams[0])), run)


def leaf_that_replaces_the_first_beam():
    def edit(beams, x):
        beams[0] = x / 2 if x.abs().max() > 100 else x

    return with_beams(edit)


def leaf_that_replaces_a_beam_by_value():
    def edit(beams, x):
        beams[int(x.abs().max() > 1.5)] = x

    return with_beams(edit)


def leaf_that_swaps_beams_by_value():
    return with_beams(lambda beams, x: beams.reverse() if x.abs().max() > 1.5 else None)


class Normalise(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, notes):
        notes["scale"] = 1 + x.abs().max().item()
        return x / notes["scale"]

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


def function_that_notes_a_scale():
    def run(self, x):
        for each in self.blocks:
            x = Normalise.apply(each(x), notes := {"scale": 1.0}) * notes["scale"]
        return x

    return Case(net(run))


def leaf_that_returns_what_it_has_just_kept():
    def block(self, x):
        x = Block.forward(self, x) * vars(self).get("notes", {}).get("gain", 1.0)
        self.notes = {"last": x.detach()}
        return x / 2 if x.abs().max() > 100 else x, self.notes

    def run(self, x):
        for each in self.blocks:
            x, notes = each(x)
            notes["gain"] = 0.5
        return x

    return with_blocks(block, run)


def leaf_that_returns_one_list_twice():
    def block(self, x):
        x = Block.forward(self, x)
        return 2 * [[x / 2 if x.abs().max() > 100 else x]]

    def run(self, x):
        for each in self.blocks:
            one, other = each(x)
            one.append(0.1 * x)
            x = sum(other)
        return x

    return with_blocks(block, run)


CASES = [block_that_counts, leaf_that_replaces_the_first_beam]


@pytest.mark.parametrize("case", CASES)
def test_right_in_one_process(case):
    matches(case, 2, steps=2)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_right_on_ranks(case, ranks):
    ranks.run(2, matches, case, 2, 2)


@pytest.mark.parametrize(
    "case",
    [function_that_notes_a_scale, leaf_that_returns_what_it_has_just_kept, leaf_that_returns_one_list_twice],
)
def test_right_as_one_leaf_and_refused_with_cuts(case):
    matches(case, 1, steps=2)
    with pytest.raises(sc.StagecutError, match=r"one leaf because .*test_edited_arguments"):
        matches(case, 2)


@pytest.mark.parametrize(
    "case", [leaf_that_counts_tokens, leaf_that_replaces_a_beam_by_value, leaf_that_swaps_beams_by_value]
)
def test_an_edit_that_lowering_did_not_see_is_refused(case):
    with pytest.raises(sc.StagecutError, match=r"changed one of its arguments.*test_edited_arguments"):
        matches(case, 2)


def test_a_leaf_inside_a_block_is_checked_as_the_block_would_be():
    class Gate(torch.nn.Module):
        def forward(self, x):
            self.aux = x if x.abs().max() > 100 else x.sin()
            return x

    def run(self, x):
        for each in self.blocks:
            x = each(x) + 0.1 * each.gate.aux
        return x

    def build():
        case = Case(net(run, lambda self, x, result: self.gate(result)))
        for each in case.model.blocks:
            each.gate = Gate()
        return case

    with pytest.raises(sc.StagecutError, match=r"left other tensors for its caller.*test_edited_arguments"):
        matches(build, 2)
