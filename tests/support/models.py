"""Tiny transformers models and batches for them. Only size, dropout and router jitter are not defaults."""

import copy

import torch
import transformers

DENSE = ["gpt2", "llama", "qwen3", "gemma3_text", "opt", "bert", "t5", "bart", "whisper", "vit"]
MOE = ["mixtral", "qwen3_moe", "deepseek_v3", "gpt_oss", "switch_transformers"]

VOCABULARY = 64
WIDTH = 16
POSITIONS = 64
IGNORED = -100
_FIRST_PLAIN_TOKEN = 3
_MEL_BINS, _AUDIO_FRAMES = 4, 16
_IMAGE_SIZE = 8

_TOKENS = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2}
_STACK = {"hidden_size": WIDTH, "intermediate_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2}
_DECODER = {**_TOKENS, **_STACK, "num_key_value_heads": 1, "head_dim": 8}
_NO_BERT_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
_T5 = {
    "vocab_size": VOCABULARY,
    "d_model": WIDTH,
    "d_kv": 8,
    "d_ff": 32,
    "num_layers": 2,
    "num_decoder_layers": 2,
    "num_heads": 2,
    "dropout_rate": 0.0,
    "decoder_start_token_id": 0,
}
_BART = {
    "vocab_size": VOCABULARY,
    "d_model": WIDTH,
    "encoder_layers": 2,
    "decoder_layers": 2,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 32,
    "decoder_ffn_dim": 32,
    "dropout": 0.0,
}

_SIZES = {
    "gpt2": {
        **_TOKENS,
        "n_embd": WIDTH,
        "n_layer": 4,
        "n_head": 2,
        "n_positions": POSITIONS,
        "resid_pdrop": 0.0,
        "embd_pdrop": 0.0,
        "attn_pdrop": 0.0,
    },
    "llama": _DECODER,
    "qwen3": _DECODER,
    "gemma3_text": _DECODER,
    "opt": {
        "vocab_size": VOCABULARY,
        "hidden_size": WIDTH,
        "word_embed_proj_dim": WIDTH,
        "ffn_dim": 32,
        "num_hidden_layers": 4,
        "num_attention_heads": 2,
        "max_position_embeddings": POSITIONS,
        "dropout": 0.0,
    },
    "bert": {"vocab_size": VOCABULARY, "max_position_embeddings": POSITIONS, **_STACK, **_NO_BERT_DROPOUT},
    "t5": _T5,
    "bart": {**_BART, "max_position_embeddings": POSITIONS},
    "whisper": {
        **_BART,
        **_TOKENS,
        "pad_token_id": 0,
        "decoder_start_token_id": 1,
        "begin_suppress_tokens": None,
        "num_mel_bins": _MEL_BINS,
        "max_source_positions": _AUDIO_FRAMES // 2,
        "max_target_positions": POSITIONS,
    },
    "vit": {**_STACK, **_NO_BERT_DROPOUT, "image_size": _IMAGE_SIZE, "patch_size": 4, "num_labels": 3},
    "mixtral": {**_DECODER, "num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": {**_DECODER, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
    "deepseek_v3": {
        **_TOKENS,
        **_STACK,
        "num_key_value_heads": 2,
        "first_k_dense_replace": 1,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 8,
        "n_group": 1,
        "topk_group": 1,
        "q_lora_rank": 8,
        "kv_lora_rank": 8,
        "qk_rope_head_dim": 4,
        "qk_nope_head_dim": 4,
        "v_head_dim": 8,
    },
    "gpt_oss": {**_DECODER, "num_local_experts": 4, "num_experts_per_tok": 2},
    "switch_transformers": {
        **_T5,
        "num_experts": 4,
        "num_sparse_encoder_layers": 1,
        "num_sparse_decoder_layers": 1,
        "router_jitter_noise": 0.0,
    },
}

_AUTO_CLASSES = {
    "bert": "AutoModelForMaskedLM",
    "t5": "AutoModelForSeq2SeqLM",
    "bart": "AutoModelForSeq2SeqLM",
    "switch_transformers": "AutoModelForSeq2SeqLM",
    "whisper": "AutoModelForSpeechSeq2Seq",
    "vit": "AutoModelForImageClassification",
}


def tiny_config(name, **overrides):
    return transformers.AutoConfig.for_model(name, **{**copy.deepcopy(_SIZES[name]), **overrides})


def tiny(name, **config_overrides):
    """The same weights on every call, in train mode. The caller's random state is kept."""
    auto_class = getattr(transformers, _AUTO_CLASSES.get(name, "AutoModelForCausalLM"))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return auto_class.from_config(tiny_config(name, **config_overrides)).train()


def batch_for(name, rows=4, length=8, seed=0, padded=False):
    """Inputs and labels. With `padded`, rows end in unequal runs of masked tokens and ignored labels."""
    generator = torch.Generator().manual_seed(seed)

    def tokens():
        return torch.randint(_FIRST_PLAIN_TOKEN, VOCABULARY, (rows, length), generator=generator)

    if name == "vit":
        images = torch.randn(rows, 3, _IMAGE_SIZE, _IMAGE_SIZE, generator=generator)
        return {"pixel_values": images, "labels": torch.randint(3, (rows,), generator=generator)}
    if name == "whisper":
        audio = torch.randn(rows, _MEL_BINS, _AUDIO_FRAMES, generator=generator)
        batch = {"input_features": audio, "labels": tokens()}
    else:
        inputs = tokens()
        batch = {"input_ids": inputs, "labels": tokens() if name in _AUTO_CLASSES else inputs.clone()}
    if padded:
        kept = length - (torch.arange(rows) + seed + 1) % max(length - 1, 1)
        mask = torch.arange(length) < kept[:, None]
        batch["labels"] = batch["labels"].masked_fill(~mask, IGNORED)
        if "input_ids" in batch:
            batch["attention_mask"] = mask.long()
    return batch
