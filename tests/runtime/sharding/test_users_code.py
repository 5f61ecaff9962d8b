"""The user's hooks, lists and training loop use weights that ZeRO has replaced, sharded or freed."""

import copy
import functools
import gc
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.graph import get_gradient_edge, register_multi_grad_hook
from torch.distributed.tensor import distribute_tensor
from torch.nn.utils import prune

import stagecut as sc
from stagecut.passes import ContextParallel, TensorParallel
from tests.support.oracle import assert_same
from tests.support.plain import WIDTH, Block, Fp32Loss, Stack, rows
from tests.support.research import Case, compiled, error, matches, net, prediction

HERE = "test_users_code.py:"


def on_replicas(build, zero):
    matches(build, 1, steps=3, replicas=2, zero=zero)


def with_a_teacher(student):
    def forward(self, x, y):
        return F.mse_loss(self.head(self.run(self.embed(x))), self.teacher(y))

    model = net(forward=forward)
    model.teacher = copy.deepcopy(getattr(model, student)).requires_grad_(False)

    def edit(step):
        for slow, fast in zip(model.teacher.parameters(), getattr(model, student).parameters(), strict=True):
            slow.data = slow.data * 0.5 + fast.data * 0.5

    return Case(model, edit=edit)


def glue_that_detaches_a_weight():
    return Case(net(lambda self, x: Stack.run(self, x) * self.head.state_dict()["bias"].abs().mean()))


def moving_average():
    return with_a_teacher("head")


def weights_that_are_swapped_and_put_back():
    model = net()

    def edit(step):
        first, second = model.blocks[0].linear.weight, model.blocks[1].linear.weight
        first.data, second.data = second.data, first.data
        saved = model.head.state_dict()
        model.head.weight.data = torch.zeros_like(model.head.weight)
        model.head.load_state_dict(saved)
        model.head.bias.data -= 0.1

    return Case(model, edit=edit)


def rows_that_are_edited_whole():
    model = net()

    def edit(step):
        weight = model.head.weight
        if not hasattr(weight, "full_tensor"):
            weight.data[5] = 0
            return
        whole = weight.full_tensor().detach()
        whole[5] = 0
        weight.data = distribute_tensor(whole, weight.device_mesh, weight.placements)

    return Case(model, edit=edit)


def list_from_before_the_pipeline():
    model = net()
    weights = list(model.head.parameters())

    def edit(step):
        for each in weights:
            each.requires_grad_(step != 1)
            each.data = each.data * 0.9

    return Case(model, edit=edit)


def hook_that_closes_over_its_weight():
    model = net()
    weight = model.head.weight
    weight.register_hook(lambda gradient: gradient / (1 + weight.detach().norm()))
    return Case(model)


def with_lists_of_weights(model):
    for each in model.blocks:
        each.decayed = [each.linear.weight]
    return model


def decay(self, x, result):
    return result + sum(each.square().mean() for each in self.decayed)


def list_in_a_block():
    return Case(with_lists_of_weights(net(block=decay)))


def list_in_the_glue():
    model = net(
        lambda self, x: Stack.run(self, x) + self.decayed[0].square().mean() + self.head.weight.mean()
    )
    model.decayed = [model.head.weight]
    return Case(model, lowerings=4)


def hook_on_a_result_that_reads_its_weight():
    def block(self, x, result):
        result.register_hook(lambda gradient: gradient / (1 + self.linear.weight.detach().norm()))
        return result

    return Case(net(block=block))


def weight_with_a_tag_as_an_argument():
    def run(self, x):
        for each in self.blocks:
            x = each(x, self.embed.bias)
        return x

    model = net(run)
    model.embed.bias.gain = 0.1
    kind = type(model.blocks[0])
    kind.forward = lambda self, x, bias: Block.forward(self, x) + bias * getattr(bias, "gain", 1.0)
    return Case(model)


def cache_by_version():
    def block(self, x, result):
        if self.version != self.linear.weight._version:
            self.version, self.gain = self.linear.weight._version, self.linear.weight.abs().max().item()
        return result * (1 + self.gain)

    model = net(block=block)
    for each in model.blocks:
        each.version, each.gain = None, 0.0
    return Case(model)


def late_use_of_a_later_weight():
    def block(self, x, result):
        is_due = result.abs().sum() > 0 and model.step == 2 and self is model.blocks[0]
        return result + F.linear(result, model.head.weight) if is_due else result

    model = net(block=block, step=0)
    return Case(model, edit=lambda step: setattr(model, "step", step))


def tags_through_an_old_list():
    model = net(lambda self, x: Stack.run(self, x) * self.head.weight.gain * self.old[0].gain)
    model.old, model.head.weight.gain = [model.head.weight], 1.0
    return Case(model, edit=lambda step: setattr(model.old[0], "gain", 1 - step / 10), lowerings=4)


def weight_of_a_subclass():
    class Decayed(nn.Parameter):
        pass

    def run(self, x):
        return Stack.run(self, x) + sum(
            each.mean() for each in self.parameters() if isinstance(each, Decayed)
        )

    return Case(net(run, gain=Decayed(torch.ones(WIDTH))))


def loop_that_picks_weights_by_their_class():
    class Halved(nn.Parameter):
        def halve(self):
            self.data.mul_(0.5)

    model = net()
    for layer in (model.embed, model.head):
        layer.weight = Halved(layer.weight.data)

    def edit(step):
        picked = [each for each in model.float().parameters() if isinstance(each, Halved)]
        assert len(picked) == 2
        for each in picked:
            each.halve()

    return Case(model, edit=edit)


def accumulator_with_a_hook(at_step=None):
    model = net()

    def hook(step=None):
        if step == at_step:
            model.node = get_gradient_edge(model.head.weight).node
            model.node.register_prehook(lambda gradients: (gradients[0] * 0.5,))

    hook()
    return Case(model, edit=hook)


def hook_for_several_weights(other="head"):
    model, calls = net(), []
    register_multi_grad_hook([model.head.weight, getattr(model, other).bias], lambda _: calls.append(1))
    return Case(model, state=lambda: len(calls))


def conversions_and_copies_of_the_state():
    model, saved = net(), {}

    def edit(step):
        model.float()
        for alias in model.state_dict().values():
            alias.data = alias.data * 0
        if step:
            model.load_state_dict(saved)
        else:
            saved.update(copy.deepcopy(model.state_dict()))
            torch.save(model.state_dict(), file := io.BytesIO())
            file.seek(0)
            assert torch.load(file, weights_only=True).keys() == saved.keys()

    return Case(model, edit=edit)


def frozen_cache_by_version():
    case = cache_by_version()
    weights = [each.linear.weight.requires_grad_(False) for each in case.model.blocks]
    case.edit = lambda step: [each.mul_(0.7) for each in weights]
    return case


def all_match():
    for zero in (2, 3):
        for case in (
            moving_average,
            glue_that_detaches_a_weight,
            weights_that_are_swapped_and_put_back,
            rows_that_are_edited_whole,
            list_from_before_the_pipeline,
            hook_that_closes_over_its_weight,
            list_in_a_block,
            list_in_the_glue,
            hook_on_a_result_that_reads_its_weight,
            weight_with_a_tag_as_an_argument,
            tags_through_an_old_list,
            weight_of_a_subclass,
            loop_that_picks_weights_by_their_class,
            conversions_and_copies_of_the_state,
        ):
            on_replicas(case, zero)
    on_replicas(cache_by_version, 2)
    on_replicas(frozen_cache_by_version, 2)
    on_replicas(late_use_of_a_later_weight, 2)


def test_right_under_zero(ranks):
    ranks.run(2, all_match)


def hook_that_reads_another_blocks_weight():
    model = net()
    model.head.weight.register_hook(lambda gradient: gradient * model.blocks[0].linear.weight.norm())
    return Case(model)


def hook_that_clips_its_block():
    def clip(block, *gradients):
        nn.utils.clip_grad_norm_(block.parameters(), 0.01)

    model = net()
    model.blocks[2].register_full_backward_hook(clip)
    return Case(model)


def hook_that_counts_in_a_frozen_weight():
    def block(self, x, result):
        def count(gradient):
            self.count.data.add_(1)

        x.register_hook(count)
        return result

    model = net(block=block)
    for each in model.blocks:
        each.count = nn.Parameter(torch.zeros(WIDTH), requires_grad=False)
    return Case(model)


def block_that_keeps_a_view():
    def block(self, x, result):
        self.last = self.linear.weight.detach()
        return result

    return Case(net(block=block))


def block_that_takes_an_array():
    return Case(net(block=lambda self, x, result: result * float(self.norm.weight.detach().numpy().max())))


def table_by_identity():
    model = net(block=lambda self, x, result: result * self.gains.get(id(self.linear.weight), 1.0))
    for each in model.blocks:
        each.gains = {id(each.linear.weight): 0.5}
    return Case(model)


def list_by_identity():
    def loss(output, microbatch):
        decayed = (each for each in model.head.parameters() if not any(each is other for other in spared))
        return error(output, microbatch) + sum(each.square().sum() for each in decayed)

    model = net(forward=prediction)
    spared = [model.head.weight]
    return Case(model, loss)


def penalty_that_lowering_misses():
    def forward(self, x, y):
        hidden = self.embed(x)
        return self.head(self.run(hidden)), hidden

    def loss(output, microbatch):
        value = error(output[0], microbatch)
        if value.item() > 0.01:
            return value + torch.autograd.grad(value, output[1], create_graph=True)[0].norm()
        return value

    return Case(net(forward=forward), loss)


def table_by_address():
    gains = {}

    def block(self, x, result):
        return result * gains.setdefault(self.linear.weight.data_ptr(), 1 + len(gains) / 10)

    return Case(net(block=block))


def diagonal_at_an_offset():
    return Case(
        net(block=lambda self, x, result: result + self.linear.weight.as_strided([WIDTH], [WIDTH + 1], 0))
    )


def tie_through_data():
    model = net()
    return Case(model, edit=lambda step: setattr(model.head.weight, "data", model.embed.weight.data))


def refusals_that_leave_the_job_whole():
    for case, message in [
        (block_that_keeps_a_view, f"keeps a view of it .*{HERE}"),
        (block_that_takes_an_array, f"takes an array of it .*{HERE}"),
        (table_by_identity, "by its identity"),
        (list_by_identity, "by its identity"),
        (table_by_address, f"may keep its address .*{HERE}"),
        (diagonal_at_an_offset, f"at an offset in its storage .*{HERE}"),
    ]:
        with pytest.raises(sc.StagecutError, match=message):
            on_replicas(case, 3)
    model = net()
    sc.Pipeline(compiled(Case(model), 1), zero=3)
    weight = model.head.weight
    with pytest.raises(sc.StagecutError, match="keeps its shape and dtype"):
        weight.data = torch.zeros(WIDTH, 1)
    with pytest.raises(sc.StagecutError, match="a weight that trains"):
        weight[0].zero_()
    average = copy.deepcopy(weight)
    average.data = average.data + weight.data
    assert torch.equal(average.full_tensor(), 2 * weight.full_tensor())


def ids_stay_taken():
    model = net()
    ids = set(map(id, model.parameters()))
    pipe = sc.Pipeline(compiled(Case(model), 1), zero=1)
    gc.collect()
    model.others = {nn.Parameter(torch.zeros(1)) for _ in range(1000)}
    assert ids.isdisjoint(map(id, model.others))
    assert ids.isdisjoint(map(id, pipe.parameters()))


def test_no_new_object_is_taken_for_a_former_weight(ranks):
    ranks.run(2, ids_stay_taken)


def test_refused_before_a_step(ranks):
    ranks.run(2, refusals_that_leave_the_job_whole)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (hook_that_reads_another_blocks_weight, f"uses blocks.0.linear.weight .*{HERE}.*not gathered"),
        (tie_through_data, "head.weight was given the `data` of embed.weight"),
        (hook_that_clips_its_block, f"uses a weight's `.grad` .*{HERE}"),
        (accumulator_with_a_hook, "a hook on its accumulator"),
        (functools.partial(accumulator_with_a_hook, 1), "a hook on its accumulator"),
        (hook_for_several_weights, "a hook from register_multi_grad_hook"),
        (hook_that_counts_in_a_frozen_weight, "wrote to its parameter blocks.0.count"),
        (penalty_that_lowering_misses, "weights that ZeRO-3 has freed"),
    ],
)
def test_refused_in_a_step(ranks, case, message):
    with pytest.raises(sc.StagecutError, match=message):
        ranks.run(2, on_replicas, case, 3)


def test_a_weight_of_another_rank_keeps_its_class(ranks):
    ranks.run(2, matches, loop_that_picks_weights_by_their_class, 2)


def test_a_hook_for_several_weights_needs_them_in_one_piece():
    matches(hook_for_several_weights, 2)
    with pytest.raises(sc.StagecutError, match="a weight of another piece"):
        matches(functools.partial(hook_for_several_weights, "embed"), 2)


def test_a_model_in_bf16_may_not_become_fp32_between_steps():
    model = net().bfloat16()
    case = Case(model, batch=lambda step: tuple(each.bfloat16() for each in rows(seed=step)))
    pipe = sc.Pipeline(compiled(case, 1), microbatches=2)
    model.float()
    with pytest.raises(sc.StagecutError, match=r"converted to torch\.float32"):
        pipe.train_step(case.batch(0))


def test_a_list_that_has_the_master_adds_to_its_gradient():
    def gradients_with(listed):
        class Layer(Block):
            def forward(self, x):
                weight = self.decayed[0] if listed else self.linear.weight
                return super().forward(x) + weight.bfloat16().square().mean()

        model = with_lists_of_weights(Fp32Loss(block=Layer))
        pipe = sc.Pipeline(compiled(Case(model), 1), microbatches=1, precision="bf16")
        pipe.train_step(rows())
        return pipe.full_gradients()

    ours, expected = gradients_with(True), gradients_with(False)
    for name, each in expected.items():
        torch.testing.assert_close(ours[name], each, rtol=2**-7, atol=2**-9 * each.abs().max())


def test_a_model_that_reads_its_optimizers_rate_has_no_table_by_identity():
    class Rated(Fp32Loss):
        def run(self, x):
            rate = self.optimizers[0].param_groups[0]["lr"] if self.optimizers else 1.0
            for each in self.blocks:
                x = each(x) * (rate if each is self.blocks[0] else 1.0)
            return x

    model = Rated()
    model.optimizers = []
    pipe = sc.Pipeline(compiled(Case(model), 1), precision="bf16")
    model.optimizers.append(optimizer := torch.optim.Adam(pipe.parameters(), lr=0.01))
    pipe.train_step(rows())
    optimizer.step()
    assert pipe.train_step(rows(8)).isfinite()


def test_a_model_under_bf16_and_its_weights_can_be_pickled():
    model = Fp32Loss()
    pipe = sc.Pipeline(compiled(Case(model), 1), precision="bf16")
    pipe.train_step(rows())
    assert_same(pickle.loads(pickle.dumps(model)).state_dict(), model.state_dict())
    torch.save(dict(model.named_parameters()), file := io.BytesIO())
    file.seek(0)
    assert_same(torch.load(file, weights_only=True), dict(model.named_parameters()))


def test_a_write_to_a_buffer_that_bf16_casts_is_refused():
    class Tally(nn.LayerNorm):
        def forward(self, total, x):
            total += 1
            return super().forward(x)

    model = net(lambda self, x: self.tally(self.total, Stack.run(self, x)), tally=Tally(WIDTH))
    model.register_buffer("total", torch.zeros(()))
    with pytest.raises(sc.StagecutError, match="tally writes to total in place"):
        sc.Pipeline(compiled(Case(model), 1), precision="bf16").train_step(rows())


class Wide(Block):
    def __init__(self):
        super().__init__()
        self.linear = nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.Tanh(), nn.Linear(2 * WIDTH, WIDTH))


class Hooked(Stack):
    hook = None

    def run(self, x):
        if self.hook:
            x.register_hook(self.hook)
        return super().run(x)


def divided(on_a_weight=None, on_a_value=None):
    model = Hooked(block=Wide)
    if on_a_weight:
        model.blocks[0].linear[0].weight.register_hook(on_a_weight)
    if on_a_value:
        model.hook = lambda gradient: gradient * on_a_value(model.blocks[0].linear[0].weight)
    return Case(model, passes=[TensorParallel(2)])


def pruned():
    case = divided()
    prune.l1_unstructured(case.model.blocks[0].linear[0], "weight", 0.4)
    return case


def counted():
    def hook(gradient):
        calls.append(1)
        if gradient.abs().max() > 1e3:
            raise FloatingPointError("The gradient has exploded.")
        return gradient / total.add_(1)

    calls, total = [], torch.zeros(())
    case = divided(on_a_weight=hook)
    case.state = lambda: len(calls)
    return case


def with_slices(kind):
    cases = {
        "pruned": pruned,
        "clamp": lambda: divided(on_a_weight=lambda gradient: gradient.clamp(min=-0.01, max=0.01)),
        "normalise": lambda: divided(on_a_weight=lambda gradient: gradient / gradient.norm()),
        "triangle": lambda: divided(on_a_weight=lambda gradient: gradient.tril()),
        "columns": lambda: divided(on_a_weight=functools.partial(F.normalize, dim=0)),
        "counted": counted,
        "shape": lambda: divided(on_a_value=lambda weight: weight.shape[0]),
    }
    matches(cases[kind], 1, steps=2)


def test_a_weight_that_an_earlier_graph_has_can_be_sliced(ranks):
    ranks.run(2, with_slices, "pruned")


def test_only_a_hook_that_treats_all_elements_alike_gets_a_slice(ranks):
    ranks.run(2, with_slices, "clamp")
    ranks.run(2, with_slices, "counted")
    for kind in ("normalise", "triangle", "columns", "shape"):
        with pytest.raises(sc.StagecutError, match=f"({HERE}|normalize).*only a slice"):
            ranks.run(2, with_slices, kind)


def with_terms(is_linear):
    def case():
        model = net()
        halved, clamped = lambda each: each.mul(0.5), lambda each: each.clamp(-0.01, 0.01)
        model.head.weight.register_hook(halved if is_linear else clamped)
        return Case(model, passes=[ContextParallel(2)], batch=tokens)

    def tokens(step):
        return tuple(each.view(4, -1, WIDTH) for each in rows(24, seed=step))

    matches(case, 1, steps=2)


def test_only_a_linear_hook_gets_a_term_of_a_gradient(ranks):
    ranks.run(2, with_terms, True)
    with pytest.raises(sc.StagecutError, match=f"{HERE}.*not linear.*only a term"):
        ranks.run(2, with_terms, False)


def loss_that_asks_a_weight_for_the_device():
    def loss(output, microbatch):
        mixed = F.linear(output, torch.eye(WIDTH, device=next(model.parameters()).device))
        return error(mixed, microbatch) if output.sum().item() < 1e9 else output.sum()

    model = net(forward=prediction)
    return Case(model, loss)


def on_stages():
    matches(loss_that_asks_a_weight_for_the_device, 2, steps=2)
    matches(list_in_a_block, 2, steps=2)
    matches(conversions_and_copies_of_the_state, 2, steps=2)
    model = net()
    pipe = sc.Pipeline(compiled(Case(model), 2))
    own, other = (model.head, model.embed) if pipe.stage else (model.embed, model.head)
    for update in (
        lambda: own.weight.data.mul_(0.5).add_(other.weight.data, alpha=0.5),
        lambda: own.weight.add_(0.5 * other.weight),
        lambda: torch._foreach_lerp_([own.weight], [other.weight], 0.5),
    ):
        with torch.no_grad(), pytest.raises(sc.StagecutError, match=f"weight .*{HERE}.*another rank has"):
            update()
    with torch.no_grad():
        torch._foreach_lerp_([own.weight, other.weight], [own.weight, other.weight], 0.5)
        other.weight.copy_(torch.zeros(WIDTH, WIDTH))
    assert torch.ones(WIDTH).expand_as(other.weight).nbytes == other.weight.nbytes
    whole = copy.deepcopy(other).to_empty(device="cpu")
    assert type(whole.weight) is nn.Parameter
    assert whole.weight.is_cpu


def test_the_weights_of_another_rank_are_not_computed_with(ranks):
    ranks.run(2, on_stages)
