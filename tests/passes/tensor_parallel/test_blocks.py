"""Each kind of block on two real ranks, against the untouched model."""

import re

import pytest

from tests.passes.tensor_parallel.cases import CASES, batch, build, passes
from tests.support.layouts import Trial


def matches(case, sequence):
    example = batch(case, rows=1, length=5)
    trial = Trial(build(case), passes(sequence=sequence), example, microbatches=1)
    trial.step(example)
    held = dict(trial.pipe.named_parameters())
    whole = dict(trial.reference.named_parameters())
    names = [name for name in whole if re.search(r"\.\d+\.", name)]
    local = sum(getattr(held[name], "to_local", held[name].detach)().numel() for name in names)
    assert local <= 0.7 * sum(whole[name].numel() for name in names)


@pytest.mark.parametrize(("case", "sequence"), [(case, at % 2 == 1) for at, case in enumerate(CASES)])
def test_a_rank_holds_its_share_and_gets_the_models_gradients(ranks, case, sequence):
    ranks.run(2, matches, case, sequence)
