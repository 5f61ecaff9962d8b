"""The containers and callables that a call is handed keep their identity, and their tensors' gradients."""

import pytest
import torch
import torch.nn.functional as F

from tests.support.plain import Block, Stack
from tests.support.research import Case, matches, net


class AttributeDict(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class SortedDict(dict):
    def keys(self):
        return sorted(super().keys())


def with_blocks(block, run):
    return Case(type("Net", (Stack,), {"run": run})(block=type("Layer", (Block,), {"forward": block})))


def list_that_blocks_fill_and_return():
    def block(self, x, terms):
        x = Block.forward(self, x)
        terms.append(x.square().mean())
        return x, terms

    def run(self, x):
        handed = terms = []
        for each in self.blocks:
            x, handed = each(x, handed)
        return x + 0.1 * sum(terms)

    return with_blocks(block, run)


def state_that_blocks_update(kind=dict, is_returned=True):
    def block(self, state):
        state["hidden"] = Block.forward(self, state["hidden"]) + state["first"]
        return state if is_returned else None

    def run(self, x):
        state = kind(hidden=x, first=x / 2)
        for each in self.blocks:
            each(state)
        return state.hidden if kind is AttributeDict else state["hidden"]

    return with_blocks(block, run)


def state_that_blocks_do_not_return():
    return state_that_blocks_update(is_returned=False)


def dict_that_is_its_own_attributes():
    return state_that_blocks_update(AttributeDict, is_returned=False)


def dict_with_its_own_order():
    return state_that_blocks_update(SortedDict, is_returned=False)


def state_through_leaves():
    def block(self, state):
        if state["hidden"].sum() > -1e9:
            state["hidden"] = Block.forward(self, state["hidden"])
        return state

    def run(self, x):
        state = {"hidden": x, "first": x / 2}
        for each in self.blocks:
            state = each(state)
        return state["hidden"] + state["first"]

    return with_blocks(block, run)


def each_block_given(make, use):
    def run(self, x):
        for each in self.blocks:
            x = each(x, *make(x))
        return x

    return with_blocks(lambda self, x, *others: Block.forward(self, x) + 0.1 * use(*others), run)


def argument_that_a_function_also_has():
    return each_block_given(lambda x: [lambda skip=x: skip.sin()], lambda function: function())


def argument_at_the_end_of_a_long_table():
    def make(x):
        table = [[place] for place in range(600)] + [[x]]
        return [lambda table=table: table[-1][0].sin()]

    return each_block_given(make, lambda function: function())


def list_that_is_also_inside_another_argument():
    def use(state, mine):
        mine.append(mine[0].sin())
        return sum(state["features"])

    return each_block_given(lambda x: (state := {"features": [x]}, state["features"]), use)


def tuple_that_is_passed_twice():
    return each_block_given(lambda x: 2 * [(x, x.sin())], lambda one, other: one[one is other])


def argument_that_is_also_shared_state():
    shared = {}

    def make(x):
        shared["input"] = x
        return ()

    return each_block_given(make, lambda: shared["input"].sin())


def hidden_and_prediction(self, x, y):
    self.hidden = self.run(self.embed(x))
    return {"prediction": self.head(self.hidden), "hidden": self.hidden}


def loss_that_reads_an_attribute_which_is_also_returned():
    def loss(output, microbatch):
        return (
            F.mse_loss(output["prediction"], microbatch[1]) + (model.hidden @ torch.ones(8)).square().mean()
        )

    return Case(model := net(forward=hidden_and_prediction), loss)


def loss_that_edits_the_output():
    def loss(output, microbatch):
        output["prediction"] = output["prediction"].tanh()
        return F.mse_loss(output["prediction"], microbatch[1])

    return Case(net(forward=hidden_and_prediction), loss)


CASES = [
    list_that_blocks_fill_and_return,
    state_that_blocks_update,
    state_that_blocks_do_not_return,
    dict_that_is_its_own_attributes,
    dict_with_its_own_order,
    state_through_leaves,
    argument_that_a_function_also_has,
    argument_at_the_end_of_a_long_table,
    list_that_is_also_inside_another_argument,
    tuple_that_is_passed_twice,
    argument_that_is_also_shared_state,
    loss_that_reads_an_attribute_which_is_also_returned,
    loss_that_edits_the_output,
]


@pytest.mark.parametrize("case", CASES)
def test_right_in_one_process(case):
    matches(case, 2, steps=2)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_right_on_ranks(case, ranks):
    ranks.run(2, matches, case, 2, 2)
