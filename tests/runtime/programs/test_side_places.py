"""Places that had one tensor in lowering may have two in a branch that it did not take."""

import dataclasses

import pytest
from torch import nn
from torch.ao.quantization import FusedMovingAvgObsFakeQuantize

import stagecut as sc
from tests.support.plain import Stack
from tests.support.research import Case, matches, net


def is_large(x):
    """False while the model is lowered, and true on real values."""
    return x.abs().max().item() > 0.1


def with_leaf(forward, run):
    return Case(net(run, leaf=type("Leaf", (nn.Module,), {"forward": forward})()))


def result_twice():
    def forward(self, x):
        result = x * 2
        return result, result.tanh() if is_large(x) else result

    def run(self, x):
        raw, bounded = self.leaf(x)
        return Stack.run(self, raw) + bounded

    return with_leaf(forward, run)


def kernel_that_leaves_the_version():
    def run(self, x):
        return Stack.run(self, (x + 0 * self.quantiser(x)) * self.quantiser.scale * 50)

    return Case(net(run, quantiser=FusedMovingAvgObsFakeQuantize()))


def object_that_changes_its_class():
    class Late:
        factor = 2.0

        def advance(self):
            pass

    class Early:
        factor = 1.0

        def advance(self):
            self.__class__ = Late

    def run(self, x):
        x = x * phase.factor
        phase.advance()
        return Stack.run(self, x)

    phase = Early()
    return Case(net(run), lowerings=3)


@pytest.mark.parametrize(
    "case", [result_twice, kernel_that_leaves_the_version, object_that_changes_its_class]
)
def test_right(case):
    matches(case, 2, steps=2)


def attribute_that_was_the_result():
    def forward(self, x):
        self.raw = result = x * 2
        return result.tanh() if is_large(x) else result

    return with_leaf(forward, lambda self, x: Stack.run(self, self.leaf(x)) + self.leaf.raw)


def term_that_was_the_argument():
    def forward(self, x, terms):
        terms.append(x.tanh() if is_large(x) else x)
        return x * 2

    return with_leaf(forward, lambda self, x: Stack.run(self, self.leaf(x, terms := [])) + sum(terms))


def keys_in_another_order():
    def forward(self, x):
        terms = {"mean": x.mean(), "spread": x.std()}
        self.terms = dict(reversed(terms.items())) if is_large(x) else terms
        return x * 2

    return with_leaf(forward, lambda self, x: Stack.run(self, self.leaf(x)) + self.leaf.terms["mean"])


def term_of_another_shape():
    def forward(self, x, terms):
        terms.append(x[:, : 1 + is_large(x)] * 2)
        return x * 2

    return with_leaf(
        forward,
        lambda self, x: Stack.run(self, self.leaf(x, terms := [])) / terms[0].numel() + terms[0].sum(),
    )


def field_that_astuple_reads():
    @dataclasses.dataclass
    class Settings:
        gain: float = 1.0

    def forward(self, x):
        if is_large(x):
            settings.gain += 0.1
        return x * 2

    settings = Settings()
    return with_leaf(
        forward, lambda self, x: Stack.run(self, self.leaf(x)) * dataclasses.astuple(settings)[0]
    )


def handle_that_a_hook_removes():
    def run(self, x):
        handle = x.register_hook(lambda gradient: gradient * 3)
        x = Stack.run(self, x)
        x.register_hook(lambda gradient: handle.remove())
        return x

    return Case(net(run))


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (attribute_that_was_the_result, "left other tensors"),
        (term_that_was_the_argument, "changed one of its arguments"),
        (keys_in_another_order, "left other tensors"),
        (term_of_another_shape, "left tensors of shapes"),
        (field_that_astuple_reads, "gain"),
        (handle_that_a_hook_removes, "a hook's handle"),
    ],
)
def test_refused(case, message):
    with pytest.raises(sc.StagecutError, match=message):
        matches(case, 2, steps=1)


def with_features(layer, term):
    def forward(self, x, y):
        return Stack.forward(self, x, y) / x.size(0) + sum(term(each) for each in self.blocks) / 10

    return Case(net(forward=forward, block=layer), lowerings=4)


def output_of_a_block_that_skipped_itself():
    def layer(self, x, result):
        self.calls = getattr(self, "calls", 0) + 1
        self.features = x if self.calls % 2 else result
        return self.features

    return with_features(layer, lambda block: block.features.square().mean())


def indices_that_nobody_reads():
    def layer(self, x, result):
        self.chosen = (result > 0).nonzero()
        self.balance = result.square().mean() if len(self.chosen) else result.sum()
        return result

    return with_features(layer, lambda block: block.balance)


def metrics_beside_the_models_own():
    def layer(self, x, result):
        self.metrics = {"mean": result.mean().detach(), "max": result.max().detach()}
        if result.mean() > 0:
            self.metrics["min"] = result.min().detach()
        return result

    def forward(self, x, y):
        loss = Stack.forward(self, x, y)
        self.metrics = {"loss": loss.detach()}
        return loss

    return Case(net(forward=forward, block=layer), lowerings=4)


def one_result_twice(second=lambda result, calls: result):
    def layer(self, x, result):
        self.calls = getattr(self, "calls", 0) + 1
        return result, second(result, self.calls)

    def run(self, x):
        skips = []
        for block in self.blocks:
            x, skip = block(x)
            if block is not self.blocks[-1]:
                skips.append(skip)
        return x + sum(skips)

    model = net(run, layer)
    for block in model.blocks:
        block.calls = 0
    return Case(model, lowerings=4)


@pytest.mark.parametrize(
    "case",
    [
        output_of_a_block_that_skipped_itself,
        indices_that_nobody_reads,
        metrics_beside_the_models_own,
        one_result_twice,
    ],
)
def test_what_a_branching_block_leaves(case):
    matches(case, 2, steps=2)


def test_one_result_that_becomes_two_is_refused():
    with pytest.raises(sc.StagecutError, match="returned one tensor twice"):
        matches(lambda: one_result_twice(lambda result, calls: result * 2 if calls > 2 else result), 2)


def test_a_number_beside_the_tensors_that_a_block_leaves_may_come_and_go():
    def layer(self, x, result):
        self.terms = {"mean": result.mean(), "max": result.max()}
        if result.mean() > 0:
            self.terms["is_positive"] = True
        return result

    matches(lambda: with_features(layer, lambda block: block.terms["max"]), 2, steps=2)
