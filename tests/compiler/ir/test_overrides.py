import copy
import inspect

import pytest
import torch
from torch import nn

import stagecut as sc
from stagecut.passes import BlockGrouping, LeafFusion, StageAssignment
from stagecut.testing import check_pass
from tests.support.layouts import Trial
from tests.support.plain import Fp32Loss, Stack, rows
from tests.support.rewriting import touch_products


def doubled(module, forward, environment):
    return lambda x: 2 * forward(x)


def doubling(path):
    def double(ir):
        ir.override(path, "doubled", doubled)

    return double


def listed(*passes):
    return [LeafFusion(), BlockGrouping(), *passes, StageAssignment(2)]


@pytest.mark.parametrize("later", [(), (touch_products,)], ids=["own_forward", "graph"])
def test_an_override_holds_however_its_block_runs(later):
    trial = Trial(Stack(), listed(doubling("blocks.1.linear"), *later), rows(2))
    trial.reference.blocks[1].linear.register_forward_hook(lambda _, args, output: 2 * output)
    trial.step(rows())
    trial.step(rows(6))
    row = {"label": "doubled", "author": "double", "modules": {"blocks.1.linear": "Linear"}}
    assert trial.pipe.plan.to_dict()["overrides"] == [row]
    assert "override: doubled (from double): blocks.1.linear" in trial.pipe.plan._repr_html_()


def test_the_ir_shows_casts_and_the_split_backward_of_large_layers():
    model = nn.Sequential(nn.Linear(512, 256), nn.Linear(256, 512), nn.Linear(512, 256), nn.Linear(256, 1))
    model[2].requires_grad_(False)
    options = {"loss": lambda output, _: output.mean(), "target": sc.Target(precision="bf16")}
    assert str(sc.compile(model, example=(torch.ones(2, 512),), **options).ir).splitlines()[-2:] == [
        "# override: split backward (from the runtime): 3 Linear",
        "# override: inputs cast to bf16 (from precision): 4 Linear",
    ]


def test_check_pass_sees_an_override():
    with pytest.raises(AssertionError, match="the pass changes"):
        check_pass(Stack(), doubling("head"), rows())


@pytest.mark.parametrize(
    ("passes", "message"),
    [
        ([doubling("")], "overrides the forward of the model, which does not run"),
        ([touch_products, doubling("blocks.1.linear")], "forward of blocks.1.linear, which does not run"),
        ([doubling("hed")], "Nearest: head"),
        ([lambda ir: ir.override("head", "nothing", None)], "Give a function"),
    ],
)
def test_an_override_that_would_not_run_is_refused(passes, message):
    with pytest.raises(sc.StagecutError, match=message):
        sc.compile(Stack(), listed(*passes), example=rows(2))


def test_an_override_for_one_batch_alone_is_refused():
    trial = Trial(Stack(), listed(lambda ir: ir.pinned and doubling("head")(ir)), rows(2))
    with pytest.raises(sc.StagecutError, match="only for this batch"):
        trial.step(rows())


def test_an_overridden_module_keeps_its_signature_and_can_be_copied():
    model = Fp32Loss()
    sc.Pipeline(sc.compile(model, example=rows(2)), precision="bf16")
    assert list(inspect.signature(model.head.forward).parameters) == ["input"]
    twin = copy.deepcopy(model.head).requires_grad_(False)
    twin.weight.zero_()
    assert torch.equal(twin(rows(1)[0])[0], twin.bias)
