"""State that a forward pass leaves for the backward pass, for a recomputation or for another stage."""

import collections
import functools
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import stagecut as sc
from stagecut.passes import BlockGrouping, LeafFusion, Recompute, StageAssignment
from tests.support.oracle import assert_same, gradients, reference_step, split
from tests.support.plain import WIDTH, Block, Stack, rows
from tests.support.research import Case, compiled, error, matches, net, prediction

HERE = r"test_backward_state\.py:\d+"


def is_large(x):
    """Lowering takes the other branch."""
    return x.detach().abs().max().item() > 0.5


def with_buffers(modules, **buffers):
    for module in modules:
        for name, value in buffers.items():
            module.register_buffer(name, value.clone())


def activations_for_backward_hooks():
    model, inputs, sums = net(), {}, collections.defaultdict(float)

    def note(module, arguments):
        inputs[module] = arguments[0].detach()

    def add(module, _, given):
        sums[module.number] += (given[0].T @ inputs[module]).square().sum()

    for number, block in enumerate(model.blocks):
        block.linear.number = number
        block.linear.register_forward_pre_hook(note)
        block.linear.register_full_backward_hook(add)
    return Case(model, state=lambda: dict(sums))


def mask_on_the_layer_of_a_function():
    class Clip(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, layer):
            ctx.layer, layer.inside = layer, x.abs() < 1
            return x.clamp(-1, 1)

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.layer.inside, None

    return Case(net(block=lambda self, x, result: Clip.apply(result, self)))


def running_scale_in_a_hook():
    def block(self, x, result):
        self.scale.lerp_(result.detach().std(), 0.5)
        result.register_hook(lambda gradient: gradient / self.scale)
        return result

    with_buffers((model := net(block=block)).blocks, scale=torch.ones(()))
    return Case(model)


def context_for_a_checkpoint():
    def block(self, x, result):
        self.context = x.detach().mean(0).sigmoid()
        return checkpoint(lambda each: (each * self.context).tanh(), result, use_reentrant=False)

    return Case(net(block=block))


def weights_that_shrink_in_forward():
    def block(self, x, result):
        self.linear.weight.data.mul_(0.9)
        return result

    return Case(net(block=block))


def weights_frozen_on_every_other_call():
    def forward(self, x, y):
        self.calls += 1
        self.embed.requires_grad_(self.calls % 2 == 1)
        return Stack.forward(self, x, y)

    return Case(net(forward=forward, calls=0), lowerings=8)


def scores_of_a_bound_hook():
    class Scored(Block):
        def rank(self, gradient):
            self.score += (gradient * self.last).sum(0).abs()

        def forward(self, x):
            self.last = (result := super().forward(x)).detach()
            result.register_hook(self.rank)
            return result

    with_buffers((model := Stack(block=Scored)).blocks, score=torch.zeros(WIDTH))
    return Case(model)


def recomputed_branches_that_count():
    def block(self, x, result):
        if is_large(x):
            self.rate *= 0.9
            self.scale.mul_(0.9)
        return result * self.rate * self.scale.clone()

    with_buffers((model := net(block=block)).blocks, scale=torch.ones(()))
    for each in model.blocks:
        each.rate = 1.0
    return Case(model, passes=[Recompute()])


def recomputed_reader_of_the_glues_buffer():
    def run(self, x):
        for block in self.blocks:
            block.scale.mul_(0.9)
            x = block(x)
        return x

    model = net(run, lambda self, x, result: result * self.scale.clone())
    with_buffers(model.blocks, scale=torch.ones(()))
    return Case(model, passes=[Recompute()])


def last_result_of_a_loop_on_values():
    def block(self, x, result):
        for _ in range(3):
            self.inner = self.linear(result)
            result = result + self.inner.tanh()
            if not is_large(self.inner):
                break
        return result

    def forward(self, x, y):
        return Stack.forward(self, x, y) + sum(each.inner.square().mean() for each in self.blocks)

    return Case(net(block=block, forward=forward))


def table_filled_through_a_view():
    def run(self, x):
        self.load = torch.zeros(2, WIDTH)
        x = Stack.run(self, x)
        self.load[0].copy_(x.detach().mean(0))
        return x

    model = net(run, load=None)
    return Case(model, state=lambda: model.load)


def teacher_in_inference_mode():
    def forward(self, x, y):
        with torch.inference_mode():
            target = prediction(self, x + 1, y)
        return error(prediction(self, x, y), (x, target.clone()))

    return Case(net(forward=forward))


def hook_that_begins_after_a_warm_up():
    def block(self, x, result):
        self.calls, self.peak = getattr(self, "calls", 0) + 1, result.detach().abs().max()
        if self.calls > 2:
            result.register_hook(lambda gradient: gradient / self.peak)
        return result

    return Case(net(block=block), lowerings=3)


def log_of_pairs_of_gradients():
    log = []

    def block(self, x, result):
        torch.autograd.graph.register_multi_grad_hook(
            (x, result), lambda pair: log.append(torch.dist(*pair).item())
        )
        return result

    return Case(net(block=block), state=lambda: sorted(log))


def tags_on_the_weights_of_alike_blocks():
    def run(self, x):
        for block in self.blocks:
            x, factor = block(x)
            x = x * factor
        return x

    model = net(run, lambda self, x, result: (result, self.linear.weight.factor))
    for place, block in enumerate(model.blocks):
        block.linear.weight.factor = 1 / (1 + place)
    return Case(model)


def counter_of_both_passes():
    def block(self, x, result):
        def count(gradient):
            self.events += 1

        self.events = getattr(self, "events", 0) + 1
        result.register_hook(count)
        return result

    model = net(block=block)
    return Case(model, state=lambda: [each.events for each in model.blocks])


def drawn_tensor_for_a_loss_that_logs():
    log = []

    def forward(self, x, y):
        return prediction(self, x, y), torch.from_numpy(np.random.rand(len(x), 1).astype("float32"))

    def loss(output, microbatch):
        log.append((value := error(output[0] * output[1], microbatch)).item())
        return value

    return Case(net(forward=forward), loss, state=lambda: log, lowerings=3)


def tag_on_a_buffer():
    model = net(lambda self, x: Stack.run(self, x) + self.offset * self.offset.gain)
    with_buffers([model], offset=torch.ones(WIDTH))
    model.offset.gain = 0.5
    return Case(model)


@pytest.mark.parametrize(
    "case",
    [
        activations_for_backward_hooks,
        mask_on_the_layer_of_a_function,
        running_scale_in_a_hook,
        context_for_a_checkpoint,
        weights_that_shrink_in_forward,
        weights_frozen_on_every_other_call,
        scores_of_a_bound_hook,
        recomputed_branches_that_count,
        recomputed_reader_of_the_glues_buffer,
        last_result_of_a_loop_on_values,
        table_filled_through_a_view,
        hook_that_begins_after_a_warm_up,
        log_of_pairs_of_gradients,
        tags_on_the_weights_of_alike_blocks,
        counter_of_both_passes,
        drawn_tensor_for_a_loss_that_logs,
        tag_on_a_buffer,
    ],
)
def test_two_stages(case):
    matches(case, 2, steps=2)


def terms_chosen_by_requires_grad():
    class Share(nn.Module):
        def forward(self, x):
            return x.new_tensor(0.5 + is_large(x))

    def forward(self, x, y):
        terms = error(output := prediction(self, x, y), (x, y)), self.share(output)
        return sum(each for each in terms if each.requires_grad)

    return Case(net(forward=forward, share=Share()))


def table_that_computes_its_values():
    class Lazy(dict):
        def values(self):
            raise ImportError("an optional package")

    factors = Lazy(first=2.0)
    return Case(net(lambda self, x: Stack.run(self, x) * factors["first"]))


@pytest.mark.parametrize(
    "case", [teacher_in_inference_mode, terms_chosen_by_requires_grad, table_that_computes_its_values]
)
def test_one_stage(case):
    matches(case, 1, steps=2)


def buffer_that_moves_to_another_stage():
    def run(self, x):
        for place, block in enumerate(self.blocks):
            x = block(x)
            if place == self.tap:
                x = x - self.mean.lerp_(x.detach().mean(0), 0.5)
        x.register_hook(self.measure)
        return x

    def measure(self, gradient):
        self.total.add_(gradient.norm())

    model = type("Net", (Stack,), {"run": run, "measure": measure, "tap": 0})()
    with_buffers([model], mean=torch.zeros(WIDTH), total=torch.zeros(()))
    return Case(model, edit=lambda step: setattr(model, "tap", 3 * (step > 0)))


def buffers_that_grow():
    def block(self, x, result):
        self.memory = torch.cat([self.memory, result.detach()])
        return result - self.memory.mean(0)

    with_buffers((model := net(block=block)).blocks, memory=torch.zeros(0, WIDTH))
    return Case(model)


def scores_added_through_data():
    def add(module, _, given):
        module.score.data.add_(given[0].abs().sum(0))

    with_buffers((model := net()).blocks, score=torch.zeros(WIDTH))
    model.blocks[0].register_full_backward_hook(add)
    return Case(model, state=lambda: model.blocks[0].score)


def attribute_calibrated_for_a_later_stage():
    def run(self, x):
        if self.calibrates:
            self.peak.copy_(x.detach().abs().max())
        return Stack.run(self, x) / (1 if self.calibrates else self.peak)

    model = net(run, peak=torch.ones(()), calibrates=True)
    return Case(model, edit=lambda step: setattr(model, "calibrates", step == 0))


@pytest.mark.parametrize(
    "case",
    [
        buffer_that_moves_to_another_stage,
        running_scale_in_a_hook,
        buffers_that_grow,
        scores_added_through_data,
        attribute_calibrated_for_a_later_stage,
    ],
)
def test_two_ranks(ranks, case):
    ranks.run(2, matches, case, 2, 2)


def leaf_that_reads_through_data():
    def block(self, x, result):
        self.peak.copy_(result.data.abs().max())
        result.register_hook(lambda gradient: gradient / self.peak)
        return result * (1 + is_large(result))

    with_buffers((model := net(block=block)).blocks, peak=torch.ones(()))
    return Case(model)


def gradients_under_zero_3():
    ours, reference = leaf_that_reads_through_data(), leaf_that_reads_through_data()
    program = sc.compile(ours.model, [LeafFusion(), BlockGrouping(), StageAssignment(2)], example=rows(2))
    pipe = sc.Pipeline(program, microbatches=2, zero=3, schedule="1f1b")
    pipe.train_step(rows())
    reference_step(reference.model, split(rows(), 2))
    assert_same(pipe.full_gradients(), gradients(reference.model))
    assert_same(pipe.full_state_dict(), reference.model.state_dict())


def test_two_stages_of_two_replicas_under_zero_3(ranks):
    ranks.run(4, gradients_under_zero_3)


def test_a_checkpoint_says_that_it_lacks_a_buffer_that_forward_made(tmp_path):
    def block(self, x, result):
        self.register_buffer("last", result.detach())
        return result

    pipe = sc.Pipeline(compiled(Case(net(block=block)), 1), microbatches=2)
    pipe.train_step(rows())
    with pytest.warns(UserWarning, match=r"leaves out the buffer blocks\.\d\.last"):
        pipe.save(tmp_path / "step")
    sc.Pipeline(compiled(Case(net(block=block)), 1), microbatches=2).load(tmp_path / "step")


def hook_on_a_tied_weight():
    model = net()
    model.head.weight = model.embed.weight
    model.head.weight.register_hook(lambda gradient: gradient.clamp(-0.02, 0.02))
    return Case(model)


def stack_that_the_backward_pass_pops():
    model, outputs = net(), []
    model.blocks[0].register_forward_hook(lambda module, _, output: outputs.append(output.detach()))
    model.blocks[0].register_full_backward_pre_hook(lambda module, given: (given[0] * outputs.pop(),))
    return Case(model)


def history_that_all_hooks_share():
    model, norms = net(), []

    def clip(gradient):
        norms.append(gradient.norm().item())
        return gradient * min(norms) / norms[-1]

    for each in model.parameters():
        each.register_hook(clip)
    return Case(model)


def table_that_the_backward_pass_writes():
    class Match(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, table):
            ctx.memory = table
            return x @ table.T

        @staticmethod
        def backward(ctx, gradient):
            return gradient @ ctx.memory.mul_(0.9), None

    model = net(block=lambda self, x, result: Match.apply(result, self.table))
    with_buffers(model.blocks, table=torch.eye(WIDTH))
    return Case(model)


def norms_that_hooks_compare():
    norms = {}

    def block(self, x, result):
        def balance(gradient):
            norms[self] = gradient.norm().item()
            return gradient * max(norms.values()) / norms[self]

        result.register_hook(balance)
        return result

    return Case(net(block=block))


def normaliser_that_hooks_share():
    class Normaliser:
        mean = 1.0

        def step(self, gradient):
            self.mean = (self.mean + gradient.norm().item()) / 2
            return gradient / self.mean

    def block(self, x, result):
        result.register_hook(lambda gradient: normaliser.step(gradient))
        return result

    normaliser = Normaliser()
    return Case(net(block=block))


def changed_by_the_loss(model, change):
    def loss(output, microbatch):
        if is_large(output):
            change()
        return error(output, microbatch)

    return Case(model, loss)


def setting_that_blocks_hand_on():
    shared = types.SimpleNamespace(scale=0.5)

    def block(self, x, result):
        parts = [x]
        parts.append(result * shared.scale)
        return sum(parts)

    def change():
        shared.scale *= 0.9

    return changed_by_the_loss(net(block=block, forward=prediction), change)


def mode_of_a_librarys_layer():
    model = net(forward=prediction)
    model.blocks[0].norm = nn.BatchNorm1d(WIDTH)
    return changed_by_the_loss(model, lambda: model.blocks[0].norm.eval())


def buffer_read_in_an_unseen_branch():
    def run(self, x):
        self.scale.lerp_(x.detach().std(), 0.5)
        return Stack.run(self, x)

    def loss(output, microbatch):
        return error(output, microbatch) * (model.scale.clone() if is_large(output) else 1)

    with_buffers([model := net(run, forward=prediction)], scale=torch.ones(()))
    return Case(model, loss)


def another_entry_in_an_unseen_branch():
    def block(self, x, result):
        self.terms = {"mean": result.abs().mean()}
        if is_large(result):
            self.terms["excess"] = result.square().mean()
        return result

    def forward(self, x, y):
        return Stack.forward(self, x, y) + self.blocks[3].terms["mean"]

    return Case(net(block=block, forward=forward))


def tensor_read_in_an_unseen_branch():
    shared = types.SimpleNamespace(gate=torch.ones(2, WIDTH))

    class First(Block):
        def forward(self, x):
            shared.gate = (result := super().forward(x)).detach().sigmoid()
            return result

    class Last(Block):
        def forward(self, x):
            return super().forward(x * shared.gate if is_large(x) else x)

    model = net()
    model.blocks[0], model.blocks[3] = First(), Last()
    return Case(model)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (hook_on_a_tied_weight, "weight has a hook and is used in several pieces"),
        (stack_that_the_backward_pass_pops, "forward and the backward pass change outputs"),
        (history_that_all_hooks_share, f"changed norms .*{HERE}"),
        (table_that_the_backward_pass_writes, f"changed blocks.*table .*{HERE}"),
        (norms_that_hooks_compare, f"changed norms .*{HERE}"),
        (normaliser_that_hooks_share, f"changed mean .*{HERE}"),
        (setting_that_blocks_hand_on, f"changed scale .*{HERE}"),
        (mode_of_a_librarys_layer, f"changed training .*{HERE}"),
        (buffer_read_in_an_unseen_branch, f"changed scale .*{HERE}"),
        (another_entry_in_an_unseen_branch, "left other tensors, keys"),
        (tensor_read_in_an_unseen_branch, f"may read gate .*{HERE}"),
    ],
)
def test_refusals_on_two_stages(case, message):
    with pytest.raises(sc.StagecutError, match=message):
        sc.Pipeline(compiled(case(), 2), microbatches=2).train_step(rows())


def averages_in_a_dict(kind, keys):
    averages = {}

    def by_attribute(self):
        def hook(gradient):
            averages[self.key] = 0.5 * averages.get(self.key, 1.0) + gradient.norm().item()
            return gradient / averages[self.key]

        return hook

    def by_variable(self):
        def hook(gradient):
            averages[key] = 0.5 * averages.get(key, 1.0) + gradient.norm().item()
            return gradient / averages[key]

        key = self.key
        return hook

    def of_the_next_block(self):
        def hook(gradient):
            averages[self.key] = gradient.norm().item()
            return gradient / averages.get(self.following, 1.0)

        return hook

    def by_shape(self):
        def hook(gradient):
            averages[gradient.shape] = 0.5 * averages.get(gradient.shape, 1.0) + gradient.norm().item()
            return gradient / averages[gradient.shape]

        return hook

    makers = {each.__name__: each for each in (by_attribute, by_variable, of_the_next_block, by_shape)}
    model = net()
    for at, each in enumerate(model.blocks):
        each.key, each.following = f"block{at % keys}", f"block{at + 1}"
        each.linear.weight.register_hook(makers[kind](each))
    return Case(model)


def hooks_with_entries():
    for kind in ("by_attribute", "by_variable"):
        matches(functools.partial(averages_in_a_dict, kind, 4), 2, steps=2)


def hooks_with_one_entry(kind):
    with pytest.raises(sc.StagecutError, match=f"changed averages .*{HERE}"):
        sc.Pipeline(compiled(averages_in_a_dict(*kind), 2), microbatches=2).train_step(rows())


def test_hooks_may_each_have_an_entry(ranks):
    hooks_with_entries()
    ranks.run(2, hooks_with_entries)


@pytest.mark.parametrize(
    "kind", [("by_attribute", 2), ("by_variable", 2), ("of_the_next_block", 4), ("by_shape", 4)]
)
def test_hooks_of_two_stages_may_not_share_an_entry(ranks, kind):
    hooks_with_one_entry(kind)
    ranks.run(2, hooks_with_one_entry, kind)


def checkpoint_of_a_loop_variable():
    def run(self, x):
        for block in self.blocks:
            x = checkpoint(lambda x: block(x), x, use_reentrant=False)  # noqa: B023
        return x

    return Case(net(run))


def test_a_checkpoint_that_binds_late_is_not_mended_silently():
    matches(checkpoint_of_a_loop_variable, 1, steps=1)
    with pytest.raises(sc.StagecutError, match=f"reads another block in the backward pass .*{HERE}"):
        compiled(checkpoint_of_a_loop_variable(), 2)


def step_with_the_ranks_own_number():
    model = net(lambda self, x: Stack.run(self, x * self.scale), scale=1.0)
    pipe = sc.Pipeline(compiled(Case(model), 2), microbatches=2)
    model.scale = 1.0 + pipe.rank
    with pytest.raises(sc.StagecutError, match="alike on every rank"):
        pipe.train_step(rows())


def test_ranks_with_different_numbers_are_refused(ranks):
    ranks.run(2, step_with_the_ranks_own_number)
