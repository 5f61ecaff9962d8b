import random

import numpy as np
import pytest
import torch

from stagecut.compiler.rng import forked_rng, forked_torch_rng


def draws():
    return torch.rand(()).item(), random.random(), np.random.rand()


def test_a_fork_leaves_no_trace_even_if_it_fails():
    def fail():
        with forked_rng(seed=1):
            raise KeyError(draws())

    with forked_rng():
        expected = draws()
    with pytest.raises(KeyError):
        fail()
    assert draws() == expected


def test_a_fork_of_torch_is_seeded_and_lets_the_others_advance():
    with forked_torch_rng(seed=1):
        first = draws()
    torch.rand(())
    with forked_torch_rng(torch.device("cuda"), seed=1):
        second = draws()
    assert [a == b for a, b in zip(first, second, strict=True)] == [True, False, False]
