"""`pipe.generate` for each kind of cache and each way to divide a model."""

import copy

import peft
import pytest
import torch
import transformers

import stagecut as sc
from stagecut.passes import (
    BlockGrouping,
    ContextParallel,
    ExpertPartition,
    FusedLoss,
    LeafFusion,
    StageAssignment,
    TensorParallel,
)
from stagecut.runtime.generation import weights
from stagecut.testing import turn_off_dropout
from tests.support.generation import MODES, assert_generates_alike, prompts, sharpened
from tests.support.layouts import Trial, passes_for
from tests.support.models import VOCABULARY, batch_for, tiny

_SIZES = {"vocab_size": VOCABULARY, "hidden_size": 16, "num_hidden_layers": 4, "intermediate_size": 16}
_SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8, "pad_token_id": 0}
CONFIGS = {
    # Layers 2 and 3 read the keys and values of layers 0 and 1, across the cut.
    "gemma3n_text": {
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "sliding_window": 6,
        "vocab_size_per_layer_input": VOCABULARY,
        "hidden_size_per_layer_input": 4,
        "laurel_rank": 4,
        "activation_sparsity_pattern": [0.0] * 4,
    },
    "lfm2": {"layer_types": ["conv", "conv", "full_attention", "conv"], "block_multiple_of": 8},
}


def built(name):
    if name not in CONFIGS:
        return sharpened(tiny(name))
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(name, **_SIZES, **CONFIGS[name])
    )
    turn_off_dropout(model)
    return sharpened(model)


def on_stages(name, options):
    model = built(name)
    reference = copy.deepcopy(model)
    pipe = sc.Pipeline(sc.compile(model, passes_for(2, **options), example=batch_for(name)))
    assert_generates_alike(pipe, reference, prompts(name), MODES)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gemma3n_text", {"cuts": ["model.layers.2"]}),
        ("lfm2", {"cuts": ["model.layers.2"]}),
        ("gpt2", {"chunks": 2}),
        ("t5", {"cuts": ["decoder.block.1"]}),
    ],
)
def test_each_kind_of_cache_crosses_a_cut(ranks, name, options):
    ranks.run(2, on_stages, name, options)


def in_layout(name, between, stages, zero, adapted=False, has_room=True):
    model = built(name)
    if adapted:
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False))
    passes = [LeafFusion(), BlockGrouping(), *between, StageAssignment(stages)]
    trial = Trial(model, passes, batch_for(name, rows=2), zero=zero)
    pipe = trial.pipe
    batches = [batch_for(name, seed=seed) for seed in range(pipe.data_size)]
    with pytest.MonkeyPatch.context() as patch:
        if not has_room:
            patch.setattr(weights, "room_for_weights", lambda device: 10_000)
        for _ in range(2):
            length = dict.fromkeys(["max_new_tokens", "min_new_tokens"], 3 + 2 * pipe.data_rank)
            assert_generates_alike(pipe, trial.reference, prompts(name, pipe.data_rank), ["beams"], **length)
            pipe.train_step(batches[pipe.data_rank])
            optimizer = torch.optim.SGD(pipe.parameters(), lr=0.1)
            optimizer.step()
            optimizer.zero_grad()
            trial.reference.load_state_dict(pipe.full_state_dict())


LAYOUTS = {
    "ZeRO-1, tied": (4, "gpt2", [], 2, 1),
    "ZeRO-2, LoRA": (2, "llama", [], 1, 2, True),
    "ZeRO-3, tied, streamed": (4, "gpt2", [FusedLoss()], 2, 3, False, False),
    "experts": (4, "mixtral", [ExpertPartition(2)], 2, 0),
    "tensor": (4, "gpt2", [TensorParallel(2, sequence=True)], 2, 0),
    "tensor, ZeRO-3, LoRA": (4, "llama", [TensorParallel(2)], 1, 3, True),
    "context": (2, "llama", [ContextParallel(2)], 1, 3),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_generates_with_its_latest_weights(ranks, layout):
    size, *options = LAYOUTS[layout]
    ranks.run(size, in_layout, *options)


def in_bf16(stages, zero):
    model = built("llama")
    reference = copy.deepcopy(model)
    for parameter in reference.parameters():
        parameter.data = parameter.data.bfloat16()
    program = sc.compile(model, passes_for(stages), example=batch_for("llama"))
    assert_generates_alike(sc.Pipeline(program, precision="bf16", zero=zero), reference, prompts())


def test_bf16_computes_as_the_rounded_model_does(ranks):
    in_bf16(2, 0)
    ranks.run(2, in_bf16, 2, 0)
    ranks.run(2, in_bf16, 1, 3)


def read_anothers_cache():
    model = built("llama")

    def peek(module, args, kwargs):
        for cache in (each for each in kwargs.values() if isinstance(each, transformers.Cache)):
            cache.layers[0].keys.sum()

    pipe = sc.Pipeline(sc.compile(model, passes_for(2, cuts=["model.layers.2"]), example=batch_for("llama")))
    model.model.layers[3].self_attn.register_forward_pre_hook(peek, with_kwargs=True)
    with pytest.raises(sc.StagecutError, match="reads a layer of its cache that a block on another rank"):
        pipe.generate(**prompts(), max_new_tokens=2)


def test_a_block_never_computes_with_the_shape_of_anothers_cache(ranks):
    ranks.run(2, read_anothers_cache)
