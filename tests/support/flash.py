"""Plain torch in place of the flash-attn library's two kernels, under transformers' own flash path."""

import contextlib
from unittest import mock

import torch
from transformers import modeling_flash_attention_utils as library

from tests.support.models import tiny


def _attend(query, key, value, allowed, scale, causal, window, dropout):
    """On [..., tokens, heads, width]."""
    places = torch.arange(query.shape[-3], device=query.device)
    behind = places[:, None] - places
    allowed = allowed & (behind >= 0) if causal else allowed
    allowed = allowed & (behind.abs() <= window[0]) if window[0] >= 0 else allowed
    key, value = (each.repeat_interleave(query.shape[-2] // each.shape[-2], -2) for each in (key, value))
    scores = torch.einsum("...qhw,...khw->...hqk", query, key) * scale
    weights = torch.nn.functional.dropout(scores.masked_fill(~allowed, -torch.inf).softmax(-1), dropout)
    return torch.einsum("...hqk,...khw->...qhw", weights, value)


def flash_attn_func(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1)):
    allowed = torch.ones((), dtype=torch.bool, device=q.device)
    return _attend(q, k, v, allowed, softmax_scale, causal, window_size, dropout_p)


@torch.library.custom_op("stagecut_tests::same_sequence", mutates_args=())
def same_sequence(cu_seqlens: torch.Tensor, tokens: int, longest_q: int, longest_k: int) -> torch.Tensor:
    """A custom operator, as the library's kernel is. transformers may give it tensors for the lengths."""
    places = torch.arange(tokens, device=cu_seqlens.device)
    sequence = (places[:, None] >= cu_seqlens).sum(1)
    # The real kernel goes no further than the longest length that it is told, so a stale one shows.
    return (sequence[:, None] == sequence) & ((places[:, None] - places).abs() < min(longest_q, longest_k))


@same_sequence.register_fake
def _(cu_seqlens, tokens, longest_q, longest_k):
    return cu_seqlens.new_empty((tokens, tokens), dtype=torch.bool)


def flash_attn_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
    dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1),
):  # fmt: skip
    allowed = torch.ops.stagecut_tests.same_sequence(cu_seqlens_q, len(q), max_seqlen_q, max_seqlen_k)
    return _attend(q, k, v, allowed, softmax_scale, causal, window_size, dropout_p)


def flash_kernels():
    return mock.patch.multiple(
        library,
        _loaded_implementation="flash_attention_2",
        _flash_fn=flash_attn_func,
        _flash_varlen_fn=flash_attn_varlen_func,
        _pad_fn=library._pad_input,
        _unpad_fn=library._unpad_input,
        _process_flash_kwargs_fn=library._lazy_define_process_function(flash_attn_varlen_func),
    )


@contextlib.contextmanager
def flash_package():
    """The kernels, and transformers' belief that the library is installed, for code that builds a model."""
    found = {"general_availability_check": lambda: True}
    with flash_kernels(), mock.patch.dict(library.FLASH_ATTENTION_COMPATIBILITY_MATRIX[2], found):
        yield


@contextlib.contextmanager
def flash_model(name, **overrides):
    model = tiny(name, use_cache=False, **overrides)
    model.config._attn_implementation = "flash_attention_2"
    with flash_kernels():
        yield model
