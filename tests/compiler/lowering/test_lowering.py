import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stagecut as sc
from stagecut.compiler.execution.environment import Environment
from stagecut.compiler.execution.interpreter import Interpreter
from stagecut.compiler.graph.nodes import specs
from stagecut.compiler.lowering import observer
from stagecut.compiler.partition.pieces import cut_into_pieces
from stagecut.compiler.structure import tensors_in
from tests.support.layouts import Trial, passes_for
from tests.support.models import batch_for, tiny
from tests.support.plain import Stack, UNet, rows


def fingerprint(model):
    return [
        (path, type(module), {name: repr(value) for name, value in vars(module).items()})
        for path, module in model.named_modules()
    ]


@pytest.mark.parametrize("name", ["mixtral", "unet"])
def test_compiling_leaves_no_trace(name):
    if name == "unet":
        model, options = (
            UNet(),
            {"example": (torch.rand(2, 1, 8, 8),), "loss": lambda output, _: output.mean()},
        )
    else:
        model, options = tiny(name, output_router_logits=True, attention_dropout=0.5), {}
    before, weights = fingerprint(model), copy.deepcopy(model.state_dict())
    states = torch.get_rng_state(), random.getstate()
    sc.compile(model, passes_for(2), **options)
    assert fingerprint(model) == before
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), states[0])
    assert random.getstate() == states[1]
    assert not torch.distributed.is_initialized()


@pytest.mark.parametrize("name", ["gpt2", "t5", "vit", "whisper", "mixtral"])
def test_a_meta_model_gets_the_same_plan_with_no_example(name):
    real = sc.compile(tiny(name), passes_for(2)).plan
    assert (
        sc.compile(tiny(name).to("meta"), passes_for(2)).plan.to_dict()["groups"] == real.to_dict()["groups"]
    )
    assert "assumed" in str(real)


def test_nodes_know_where_they_came_from():
    program = sc.compile(Stack(), passes_for(2), example=rows(3))
    nodes = {node.target: program.ir.info(node) for node in program.ir.graph.nodes}
    block, loss = nodes["blocks.3"], nodes[F.mse_loss]
    assert (block.origin.path, block.origin.module_class.__name__) == ("blocks.3", "Block")
    assert (block.value.shape, block.value.dtype) == ((3, 8), torch.float32)
    for details, code in ((block, "x = block(x)"), (loss, "F.mse_loss(")):
        file, line = details.origin.source.rsplit(":", 1)
        with open(file) as source:
            assert code in source.readlines()[int(line) - 1]


def test_alike_blocks_are_traced_once():
    ir = sc.compile(tiny("llama", num_hidden_layers=6)).ir
    blocks = [ir.info(node).call for node in ir.graph.nodes if ir.info(node).block]
    assert len(blocks) == 6
    assert len({id(call.body) for call in blocks}) == 1
    assert not any(call.as_graph for call in blocks)
    assert all(name.startswith("model.layers.5.") for name in blocks[5].parameters)


@pytest.mark.parametrize("name", ["gpt2", "llama", "t5", "vit"])
def test_shortcuts_agree_with_fake_tensors(name, monkeypatch):
    def recorded():
        def walk(graph):
            for node in graph.nodes:
                yield node.name, specs(node), ir.info(node).cost
                if ir.info(node).call:
                    yield from walk(ir.info(node).call.body)

        ir = sc.compile(tiny(name), example=batch_for(name)).ir
        return list(walk(ir.graph))

    quick = recorded()
    monkeypatch.setattr(observer, "quick_result", lambda *_: None)
    assert recorded() == quick


@pytest.mark.parametrize("name", ["opt", "t5", "vit"])
def test_no_device_is_baked_into_the_graph(name):
    model, batch = tiny(name), batch_for(name, padded=True)
    ir = sc.compile(model, example=batch).ir
    (piece,) = cut_into_pieces(ir, with_loss=True)
    # A mask builder reads real values, which meta tensors lack; its recorded body does not.
    for node in piece.nodes:
        if (call := ir.info(node).call) and call.optional:
            ir.info(node).call = type(call)(**{**vars(call), "as_graph": True})
    meta = torch.device("meta")
    run = Interpreter(
        piece.nodes,
        list(piece.batch.values()),
        piece.nodes,
        Environment(model.to(meta), meta),
        ir.lowered.context,
    )
    values = run(*(list(batch.values())[position].to(meta) for position in piece.batch))
    assert {tensor.device for tensor in tensors_in(values)} == {meta}


@pytest.mark.parametrize("padded", [False, True])
def test_attention_gets_a_mask_only_when_there_is_padding(padded):
    model, masks = tiny("llama"), []
    trial = Trial(model, passes_for(2))
    batch = batch_for("llama", padded=padded)
    batch.setdefault("attention_mask", torch.ones_like(batch["input_ids"]))
    model.model.layers[3].self_attn.register_forward_pre_hook(
        lambda module, args, kwargs: masks.append(kwargs["attention_mask"]), with_kwargs=True
    )
    trial.step(batch)
    assert any(mask is not None for mask in masks[-2:]) == padded


def test_a_mask_that_opened_attention_reads_is_always_built():
    passes = passes_for(3, blocks=["*_proj", "*norm"])
    Trial(tiny("llama", num_hidden_layers=2), passes).step(batch_for("llama"))


def test_masks_and_rotary_tables_are_recomputed_not_sent():
    plan = sc.compile(tiny("llama"), passes_for(4), example=batch_for("llama", padded=True)).plan.to_dict()
    assert [len(transfer["tensors"]) for transfer in plan["transfers"]] == [1, 1, 1]


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        (Stack(), {}, "Pass example="),
        (Stack(), {"example": rows()[:1]}, "missing 1 required positional argument"),
        (
            Stack(),
            {"example": (torch.rand(2, 5), torch.rand(2, 8))},
            r"embed \(Linear\) fails on this microbatch",
        ),
        (Stack(), {"example": "text"}, "example is a str"),
        (Stack(), {"example": rows(), "loss_keys": [1]}, "Pass loss= too"),
        (Stack(), {"example": rows(), "loss": lambda *_: 0, "loss_keys": ["y"]}, "which the batch lacks"),
        (Stack(), {"example": rows(), "loss": lambda _, batch: batch[0]}, "take the mean"),
        (nn.LazyLinear(3), {"example": rows()[:1]}, "lazy"),
        ("gpt2", {}, "torch.nn.Module"),
    ],
)
def test_refusals_name_the_cause(model, options, cause):
    with pytest.raises(sc.StagecutError, match=cause):
        sc.compile(model, **options)
