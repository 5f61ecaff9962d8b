import pytest
import torch
from torch import nn
from transformers import AlbertConfig, AlbertForMaskedLM, SwinConfig, SwinForImageClassification
from transformers.models.t5.modeling_t5 import T5Block

import stagecut as sc
from stagecut.passes import BlockGrouping, ExpertPartition, LeafFusion
from tests.support.layouts import Trial, passes_for
from tests.support.models import batch_for, tiny
from tests.support.plain import Block, MoEBlock, Stack, Translator, UNet, rows


def calls(program):
    return [node.target for node in program.ir.graph.find_nodes(op="call_module")]


def blocks(model, **options):
    ir = sc.compile(model, **options).ir
    return [node.target for node in ir.graph.nodes if ir.info(node).block]


def test_a_block_reads_norm_attention_add_norm_mlp_add():
    graph = sc.compile(tiny("llama"), [LeafFusion()]).ir.graph
    steps = [
        str(node.target).removeprefix("model.layers.1.") for node in graph.nodes if node.op != "call_function"
    ]
    start = steps.index("input_layernorm")
    assert steps[start : start + 6] == [
        "input_layernorm",
        "self_attn",
        "add",
        "post_attention_layernorm",
        "mlp",
        "add",
    ]


@pytest.mark.parametrize("leaves", [[T5Block], ["*.block.?"], ["encoder.block", "decoder.block"], "T5Block"])
def test_leaves_stay_whole(leaves):
    found = [path for path in calls(sc.compile(tiny("t5"), [LeafFusion(leaves)])) if ".block." in path]
    assert found == ["encoder.block.0", "encoder.block.1", "decoder.block.0", "decoder.block.1"]


@pytest.mark.parametrize("leaves", [["encoder"], [""], [nn.Linear]])
def test_any_module_can_be_a_leaf(leaves):
    trial = Trial(tiny("t5"), passes_for(1 if leaves == [""] else 2, leaves=leaves))
    trial.step(batch_for("t5", padded=True))


@pytest.mark.parametrize(("selector", "near"), [("model.layer.*", "model.layers"), (T5Block, "Llama")])
def test_a_selector_that_matches_nothing_lists_near_matches(selector, near):
    with pytest.raises(sc.StagecutError, match=f"matches no module.*Nearest: .*{near}"):
        sc.compile(tiny("llama"), [LeafFusion([selector])])


def test_an_untraceable_module_becomes_a_leaf_and_the_plan_says_why():
    plan = sc.compile(Stack(block=MoEBlock), example=rows()).plan
    assert [leaf["path"] for leaf in plan.to_dict()["leaves"]] == [
        f"blocks.{index}.moe" for index in range(4)
    ]
    assert "depends on tensor values" in str(plan)
    assert "plain.py" in str(plan)


def test_mixed_blocks_and_several_stacks():
    assert blocks(tiny("deepseek_v3")) == [f"model.layers.{index}" for index in range(4)]
    assert blocks(tiny("llama", num_hidden_layers=1)) == ["model.layers.0"]
    tokens = torch.ones(2, 3, dtype=torch.long)
    expected = [f"transformer.{side}.layers.{index}" for side in ("encoder", "decoder") for index in range(2)]
    assert blocks(Translator(), example=(tokens, tokens)) == expected
    assert blocks(UNet(), example=(torch.rand(2, 1, 8, 8),)) == ["down1", "down2", "middle", "up2", "up1"]
    mixed = Stack(2)
    mixed.blocks[1] = MoEBlock()
    assert blocks(mixed, example=rows()) == ["blocks.0", "blocks.1"]


def test_one_block_called_repeatedly():
    sizes = {"hidden_size": 8, "embedding_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    model = AlbertForMaskedLM(AlbertConfig(vocab_size=16, num_hidden_layers=3, **sizes))
    assert blocks(model) == ["albert.encoder.albert_layer_groups.0.albert_layers.0"] * 3


def test_stages_of_blocks_are_not_blocks():
    config = SwinConfig(
        image_size=16, patch_size=2, embed_dim=8, depths=[2, 2], num_heads=[1, 1], window_size=2
    )
    found = blocks(SwinForImageClassification(config))
    assert found == [
        f"swin.encoder.layers.{stage}.blocks.{index}" for stage in range(2) for index in range(2)
    ]


def test_finer_and_coarser_groups():
    finer = Trial(tiny("llama"), passes_for(2, blocks=["*.self_attn", "*.mlp"], cuts=["model.layers.1.mlp"]))
    assert finer.pipe.plan.to_dict()["stages"][1]["modules"][0] == "model.layers.1.mlp"
    finer.step(batch_for("llama", padded=True))
    coarser = Trial(tiny("t5"), passes_for(2, blocks=["encoder", "decoder"]))
    assert [group["path"] for group in coarser.pipe.plan.to_dict()["groups"]] == [
        "encoder",
        "decoder",
        "lm_head",
    ]
    coarser.step(batch_for("t5", padded=True))


def test_groups_cannot_be_finer_than_a_leaf():
    with pytest.raises(sc.StagecutError, match=r"inside blocks\.0, which cannot be opened"):
        sc.compile(Stack(), [LeafFusion([Block]), BlockGrouping(["*.linear"])], example=rows())


def test_experts_are_found_inside_a_leaf_and_leave_the_rest_in_place():
    program = sc.compile(tiny("deepseek_v3"), passes_for(2, 2, leaves=["model.layers"]))
    experts = [layer["path"] for layer in program.plan.to_dict()["experts"]]
    assert experts == [f"model.layers.{index}.mlp.experts" for index in (1, 2, 3)]
    assert "expert exchange (from ExpertPartition): 3 DeepseekV3" in str(program.plan)
    roles = {name: each.role for name, each in sc.Pipeline(program).parameter_info().items()}
    prefix = "model.layers.1.mlp."
    assert roles[prefix + "experts.down_proj"] == "expert"
    assert roles[prefix + "gate.weight"] == "router"
    assert roles[prefix + "shared_experts.up_proj.weight"] == "matrix"
    assert (roles["model.embed_tokens.weight"], roles["lm_head.weight"]) == ("embedding", "head")


def test_only_active_experts_count_as_compute():
    def block_cost(**config):
        ir = sc.compile(tiny("mixtral", intermediate_size=512, **config), example=batch_for("mixtral")).ir
        return next(ir.info(node).cost.total for node in ir.graph.nodes if ir.info(node).block)

    assert block_cost(num_local_experts=16) == pytest.approx(block_cost(), rel=0.1)
    assert block_cost(num_experts_per_tok=4) > 1.5 * block_cost(num_experts_per_tok=2)


@pytest.mark.parametrize(
    ("name", "degree", "cause"),
    [
        ("llama", 2, "no MoE layer"),
        ("mixtral", 3, "does not divide the 4 experts.*1, 2, 4"),
        ("mixtral", 0, "at least 1"),
    ],
)
def test_expert_refusals(name, degree, cause):
    with pytest.raises(sc.StagecutError, match=cause):
        sc.compile(tiny(name), [LeafFusion(), ExpertPartition(degree)])


def test_a_stack_is_not_mistaken_for_experts():
    with pytest.raises(sc.StagecutError, match="no MoE layer"):
        sc.compile(Stack(depth=8), passes_for(1, 2), example=rows())
