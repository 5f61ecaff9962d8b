"""The user's code in a block cannot tell that `Recompute` runs it twice."""

import io
import itertools
import queue

import pytest
import torch

from stagecut.passes import Recompute
from tests.support.research import Case, matches, net


def squashed(x):
    return x * torch.tanh(x * 0.8 * (1 + x * x / 20))


def scripted_block():
    function = torch.jit.script(squashed)
    return Case(net(block=lambda self, x, result: function(result)), passes=[Recompute()])


def block_with_an_except():
    def block(self, x, result):
        try:
            return result.tanh() * result
        except Exception as failure:
            raise ValueError("The block has failed.") from failure

    return Case(net(block=block), passes=[Recompute()])


def test_recomputation_takes_noise_off_a_weight_again():
    def block(self, x, result):
        self.linear.weight.data.add_(0.1)
        result = self.linear(result)
        self.linear.weight.data.sub_(0.1)
        return result

    matches(lambda: Case(net(block=block), passes=[Recompute()]), 2, steps=2)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("case", [scripted_block, block_with_an_except])
def test_recomputation_ends_with_no_error_that_the_block_could_meet(case):
    matches(case, 2, steps=2)


def test_recomputation_takes_no_item_and_sends_nothing_again():
    def case():
        sent, text = queue.Queue(), io.StringIO()

        def block(self, x, result):
            sent.put(1)
            print("called", file=text)
            return (result * next(self.gains)).tanh()

        model = net(block=block)
        for each in model.blocks:
            each.gains = itertools.cycle([0.5, 1.0, 2.0])
        return Case(model, passes=[Recompute()], state=lambda: [sent.qsize(), len(text.getvalue())])

    matches(case, 2, steps=2)
