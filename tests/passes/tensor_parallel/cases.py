"""Tiny models for each kind of block. Every weight is perturbed, so that zero biases hide nothing."""

import peft
import torch
import transformers

from stagecut.compiler import operation_name
from stagecut.passes import BlockGrouping, FuseKernels, LeafFusion, StageAssignment, TensorParallel
from stagecut.testing import turn_off_dropout
from tests.support.models import VOCABULARY, batch_for, tiny

_SIZES = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
_SIZES |= {"hidden_size": 16, "num_hidden_layers": 2}
_DENSE = {**_SIZES, "intermediate_size": 24, "num_attention_heads": 4}
_GROUPED = {**_DENSE, "num_key_value_heads": 2, "head_dim": 4}
_LINEAR = {"linear_key_head_dim": 4, "linear_value_head_dim": 4}
_LINEAR |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "mlp_only_layers": [0, 1]}
_BIASED = {"attention_bias": True, "mlp_bias": True, "intermediate_size": 25}

#: A model type and its config's options. Without options it is the suite's own tiny model.
CASES = {
    "three heads with biases": (
        "llama",
        {**_GROUPED, **_BIASED, "hidden_size": 12, "num_attention_heads": 3, "num_key_value_heads": 1},
    ),
    "groups that ranks cut": (
        "llama",
        {**_GROUPED, "hidden_size": 12, "num_attention_heads": 6, "num_key_value_heads": 3},
    ),
    "adapters": ("llama", {**_GROUPED, **_BIASED}),
    "fused projections": ("phi3", _GROUPED),
    "transposed weights": ("gpt2", None),
    "interleaved projections": (
        "falcon",
        {**_SIZES, "num_attention_heads": 4, "new_decoder_architecture": True, "num_kv_heads": 2},
    ),
    "biases on merged heads": ("bloom", {**_SIZES, "n_head": 4}),
    "norm over all heads": ("olmo2", _DENSE),
    "sinks and experts with biases": ("gpt_oss", None),
    "latent attention and shared experts": ("deepseek_v3", None),
    "state space": ("mamba", {**_SIZES, "state_size": 4}),
    "state space with heads": (
        "mamba2",
        {**_SIZES, "state_size": 4, "num_heads": 4, "head_dim": 8, "n_groups": 1, "chunk_size": 4},
    ),
    "linear attention": (
        "qwen3_next",
        {**_GROUPED, **_LINEAR, "layer_types": ["linear_attention", "full_attention"]},
    ),
    "encoder and decoder": ("t5", None),
    "norms after residuals": ("bert", None),
}


def build(case):
    kind, options = CASES[case]
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        if options is None:
            model = tiny(kind, **({} if kind == "t5" else {"num_hidden_layers": 2}))
        else:
            config = transformers.AutoConfig.for_model(kind, **options, use_cache=False)
            model = transformers.AutoModelForCausalLM.from_config(config)
        if case == "adapters":
            model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear"))
        with torch.no_grad():
            for weight in model.parameters():
                weight.add_(0.05 * torch.randn_like(weight))
    turn_off_dropout(model)
    return model.train()


def batch(case, **options):
    return batch_for(CASES[case][0], **options)


def passes(degree=2, sequence=False, stages=1, before=(), after=(), **options):
    tensor = TensorParallel(degree, sequence=sequence, **options)
    return [FuseKernels(), LeafFusion(), BlockGrouping(), *before, tensor, *after, StageAssignment(stages)]


def operations(ir, block=-1):
    """The names of a block's operations, in order."""
    names = [operation_name(node.target) for node in ir.inside(ir.find(role="block")[block]).nodes]
    return [getattr(each, "__name__", each) for each in names]
