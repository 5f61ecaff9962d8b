import copy

import pytest
import torch
from torch import fx, nn
from torch.fx.passes.infra.pass_base import PassResult
from torch.nn import functional

import stagecut as sc
from stagecut.compiler.graph.primitives import add_hook
from stagecut.passes import BlockGrouping, LeafFusion, StageAssignment
from stagecut.testing import check_pass
from tests.support.layouts import Trial, passes_for
from tests.support.models import batch_for, tiny
from tests.support.plain import Stack, rows
from tests.support.research import net


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.act, self.down = nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4)

    def forward(self, x):
        hidden = self.up(x)
        return x + self.down(self.act(hidden) * (2 - hidden.sigmoid()))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(Block() for _ in range(4))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x.square().mean()


BATCH = (torch.linspace(-1, 1, 16).view(4, 4),)


def around(*extra, stages=2):
    return [LeafFusion(), BlockGrouping(), *extra, StageAssignment(stages)]


def compiled(*extra, stages=2):
    return sc.compile(Net(), around(*extra, stages=stages), example=BATCH)


def test_find_by_class_path_function_and_role():
    model = tiny("mixtral", num_hidden_layers=2, tie_word_embeddings=True)
    ir = sc.compile(model, around(), example=batch_for("mixtral")).ir

    def targets(*args, **kwargs):
        return [node.target for node in ir.find(*args, **kwargs)]

    layers = ["model.layers.0", "model.layers.1"]
    assert targets(role="block") == targets(type(model.model.layers[0])) == targets("*.layers.?") == layers
    assert targets(role="embedding") == ["model.embed_tokens"]
    assert targets(role="head") == ["lm_head"]
    assert targets(role="loss") == targets(functional.cross_entropy) == [functional.cross_entropy]
    with pytest.raises(sc.StagecutError, match=r"inside the node of model.layers.0.*ir.opened"):
        ir.find("*.self_attn")
    with pytest.raises(sc.StagecutError, match="Use one of: 'block'"):
        ir.find(role="blocks")
    with ir.opened("*.mlp"):
        assert targets(role="router") == [f"{layer}.mlp.gate" for layer in layers]
        assert targets(role="expert") == [f"{layer}.mlp.experts" for layer in layers]
        with pytest.raises(sc.StagecutError, match="blocks are open"):
            ir.find(role="block")
    assert targets(role="block") == layers


class LowRank(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.left, self.right = nn.Linear(base.in_features, 2), nn.Linear(2, base.out_features)

    def forward(self, x):
        return self.base(x) + self.right(self.left(x))


def train_with_replacements(stages, zero):
    made = []

    def make(base):
        torch.manual_seed(len(made))
        made.append(LowRank(base))
        return made[-1]

    def adapt(ir):
        ir.replace_modules(nn.Linear, make)

    model, expected = Net(), Net()
    before = dict(model.named_modules())
    passes = [LeafFusion([Block]), BlockGrouping(), adapt, StageAssignment(stages)]
    assert sc.compile(model, passes, example=BATCH).plan.to_dict()["parameters"] > 4 * 76
    assert dict(model.named_modules()) == before
    made.clear()
    trial = Trial(model, passes, BATCH, zero=zero)
    for index, (block, name) in enumerate((b, n) for b in expected.blocks for n in ("up", "down")):
        torch.manual_seed(index)
        setattr(block, name, LowRank(getattr(block, name)))
    trial.reference = expected
    trial.train(*[BATCH] * trial.pipe.data_size, steps=2)
    trial.step(*[(BATCH[0].repeat(2, 1),)] * trial.pipe.data_size)
    torch.testing.assert_close(trial.pipe.eval_step(BATCH), expected(*BATCH))
    assert len(made) == 8
    assert model.blocks[3].down is made[-1]


def test_modules_inside_leaves_are_replaced_once_with_new_parameters():
    train_with_replacements(2, 0)


def test_replaced_modules_are_sharded(ranks):
    ranks.run(2, train_with_replacements, 1, 3)


def test_replacements_stack_and_follow_shared_modules():
    model = Net()
    for block in model.blocks:
        block.act = model.blocks[0].act

    def first(ir):
        ir.replace_modules(nn.Tanh, lambda old: nn.Sequential(nn.ReLU()))

    def second(ir):
        ir.replace_modules("blocks.0.act", lambda old: nn.Sequential(old, nn.Tanh()))

    sc.Pipeline(sc.compile(model, around(first, second), example=BATCH))
    assert len({block.act for block in model.blocks}) == 1
    assert [type(each) for each in model.blocks[0].act.modules()][2:] == [nn.ReLU, nn.Tanh]


def test_a_failed_compile_leaves_the_model_its_modules():
    model = Net()
    with pytest.raises(sc.StagecutError, match="fails on this microbatch"):
        sc.compile(
            model, around(lambda ir: ir.replace_modules(nn.Tanh, lambda _: nn.Linear(3, 3))), example=BATCH
        )
    assert all(type(block.act) is nn.Tanh for block in model.blocks)


def test_a_rerun_cannot_change_modules_or_placement():
    def is_long(ir):
        return ir.info(ir.find(role="block")[0]).value.shape[0] > 4

    def replace_if_long(ir):
        if is_long(ir):
            ir.replace_modules(nn.Linear, LowRank)

    def pin_by_shape(ir):
        ir.pin(ir.find("blocks.1")[0], int(is_long(ir)))

    for each, message in [(replace_if_long, "weights cannot move now"), (pin_by_shape, "pinned to stage 1")]:
        with pytest.raises(sc.StagecutError, match=message):
            sc.Pipeline(compiled(each), microbatches=1).train_step((torch.ones(5, 4),))


@pytest.mark.parametrize(
    ("pattern", "count"),
    [
        (lambda x: (2 - torch.sigmoid(x)) * torch.tanh(x), 4),
        (lambda x, y: x.tanh() * (2 - y.sigmoid()), 4),
        (lambda x: x.tanh() * (x.sigmoid() - 2), 0),
        (lambda x: x.tanh() * (3 - x.sigmoid()), 0),
        (lambda x, weight, bias: functional.linear(x, weight, bias).tanh(), 0),
    ],
)
def test_patterns_match_any_spelling_but_only_the_same_computation(pattern, count):
    def gate(x, y=None):
        return x.tanh() * (1 + (-x).sigmoid())

    def rewrite(ir):
        with ir.opened("*"):
            assert ir.replace_pattern(pattern, gate) == count

    assert str(check_pass(Net(), rewrite, BATCH).ir).count("= gate(") == count


def test_a_wrapper_sees_the_blocks_own_arguments_and_result():
    seen = []

    def watch(call, *args, **kwargs):
        result = call(*args, **kwargs)
        seen.append((args[0].shape, "position_embeddings" in kwargs, result.shape))
        return result

    def wrap_blocks(ir):
        for block in ir.find(role="block"):
            ir.wrap(block, watch)

    model = tiny("mixtral", num_hidden_layers=2, output_router_logits=True)
    Trial(model, around(wrap_blocks), batch_for("mixtral")).step(batch_for("mixtral"))
    assert seen == [((2, 8, 16), True, (2, 8, 16))] * 4


def pin_second_block(ir):
    ir.pin(ir.find("blocks.1")[0], 1)


def test_pins_and_costs_move_the_cut():
    def first_stage(program):
        return program.plan.to_dict()["stages"][0]["modules"]

    assert first_stage(compiled()) == ["blocks.0", "blocks.1"]
    assert first_stage(compiled(pin_second_block)) == ["blocks.0"]
    costly = compiled(lambda ir: ir.set_cost(ir.find("blocks.3")[0], forward=1e12))
    assert "blocks.2" in first_stage(costly)
    Trial(Net(), around(pin_second_block), BATCH).step((torch.ones(7, 4),))


@pytest.mark.parametrize("stages", [None, 1])
def test_pins_have_no_effect_on_one_stage(stages):
    passes = [LeafFusion(), BlockGrouping(), pin_second_block, StageAssignment(stages)]
    trial = Trial(Net(), passes, BATCH)
    trial.step((torch.ones(7, 4),))
    assert "pins to other stages have no effect" in str(trial.pipe.plan)


def test_pins_hold_when_only_the_schedule_or_a_plan_file_gives_the_stages():
    passes = [LeafFusion(), BlockGrouping(), pin_second_block, StageAssignment()]
    plan = sc.compile(Net(), passes, example=BATCH, target=sc.Target(schedule=["0F0 0B0", "1F0 1B0"])).plan
    assert plan.to_dict()["stages"][0]["modules"] == ["blocks.0"]
    with pytest.raises(sc.StagecutError, match="a pass pinned it to stage 1"):
        sc.compile(Net(), passes, example=BATCH, target=sc.Target(plan=compiled().plan.to_dict()))


def test_pins_inside_one_block_must_agree():
    def split_block(ir):
        ir.pin(ir.find("blocks.1.up")[0], 0)
        ir.pin(ir.find("blocks.1.down")[0], 1)

    with pytest.raises(sc.StagecutError, match=r"parts of blocks\.1 are pinned to stages 0 and 1"):
        sc.compile(Net(), passes_for(2, extra=[split_block]), example=BATCH)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda ir: ir.pin(ir.find(role="loss")[0], -1), "Stages count from 0"),
        (lambda ir: ir.pin(ir.find(role="loss")[0], 2), "stage 2"),
        (lambda ir: ir.set_cost(ir.find(role="loss")[0], flops=1), "Use one of: 'forward'"),
        (lambda ir: ir.set_cost(ir.find(role="loss")[0], forward=-1), "not negative"),
        (lambda ir: ir.wrap(ir.find(role="loss")[0], print), "cannot be wrapped"),
        (lambda ir: ir.replace_modules(nn.Tanh, lambda old: None), "Return a torch.nn.Module"),
        (lambda ir: ir.replace_modules(nn.GELU, lambda old: old), "matches no module"),
        (lambda ir: ir.add_module("blocks.0.up", nn.ReLU), "exists already"),
        (lambda ir: ir.add_module("blocks.9", nn.ReLU), "member of a list"),
        (lambda ir: ir.replace_pattern(lambda x, y: -x, print), "use all its arguments"),
    ],
)
def test_bad_requests_are_refused(edit, message):
    with pytest.raises(sc.StagecutError, match=message):
        compiled(edit)


def sums_to_differences(module):
    for node in module.graph.find_nodes(op="call_method", target="add"):
        if len(node.all_input_nodes) == 2 and node.meta["val"].is_floating_point():
            with module.graph.inserting_before(node):
                node.target, node.args = "sub", (node.args[0], module.graph.call_method("neg", node.args[1:]))
    module.graph.lint()
    module.recompile()
    return PassResult(module, True)


@pytest.mark.parametrize("name", ["gpt2", "mixtral"])
def test_an_fx_pass_runs_through_the_adapter(name):
    model = tiny(name, num_hidden_layers=2, output_router_logits=name == "mixtral")
    adapter = sc.FxPass(sums_to_differences, inside=["*.h.?" if name == "gpt2" else "*.layers.?"])
    assert str(check_pass(model, adapter, batch_for(name, padded=True)).ir).count("= neg(") >= 4


def test_an_fx_pass_may_build_a_new_graph_and_new_modules():
    class Swap(fx.Transformer):
        def call_method(self, target, args, kwargs):
            return (
                torch.special.expit(*args)
                if target == "sigmoid"
                else super().call_method(target, args, kwargs)
            )

    def new_activation(module):
        module.add_submodule("blocks.0.act", nn.Sequential(nn.Tanh()))

    def rewrite(module):
        fx.replace_pattern(module, lambda x: x.square(), lambda x: x * x)
        return Swap(module).transform()

    passes = around(sc.FxPass(new_activation, "Block"), sc.FxPass(rewrite, Block))
    ir = check_pass(Net(), passes, BATCH).ir
    assert str(ir).count("expit(") == 4
    assert "square(" not in str(ir)
    assert type(ir.modules["blocks.0.act"]) is nn.Sequential


def test_an_fx_pass_cannot_edit_weights_that_it_does_not_have():
    def in_place(module):
        with torch.no_grad():
            module.get_submodule("blocks.0.up").weight.mul_(2)

    with pytest.raises(sc.StagecutError, match=r"in_place: it edits blocks\.0\.up in place"):
        compiled(sc.FxPass(in_place))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda result, training: result * 1.01, "train mode, the pass changes the output"),
        (lambda result, training: result if training else result + 1, "eval mode"),
        (lambda result, training: 2 * result - result.detach(), "gradient of blocks.0.up.weight"),
        (lambda result, training: result.detach(), "only the model has one"),
    ],
)
def test_check_pass_catches_a_wrong_pass(fault, message):
    def wrong(ir):
        training = ir.modules[""].training
        ir.wrap(ir.find("blocks.0")[0], lambda call, x: fault(call(x), training))

    model = Net()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(AssertionError, match=message):
        check_pass(model, wrong, BATCH)
    torch.testing.assert_close(model.state_dict(), before)
    assert all(each.grad is None for each in model.parameters())


@pytest.mark.parametrize("always", [False, True])
def test_check_pass_follows_a_hook_that_forward_registers(always):
    def run(self, x):
        keep, out = x > 0, Stack.run(self, x)
        if always or out.requires_grad:
            out.register_hook(lambda gradient: 3 * gradient * keep)
        return out

    def drop_hook(ir):
        for node in ir.graph.find_nodes(op="call_function", target=add_hook):
            node.replace_all_uses_with(node.args[0])
            ir.graph.erase_node(node)

    check_pass(net(run), lambda ir: None, rows())
    with pytest.raises(AssertionError, match="changes the gradient"):
        check_pass(net(run), drop_hook, rows())
