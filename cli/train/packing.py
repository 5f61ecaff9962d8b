"""Tries on a small model of the same structure whether the records of a packed row stay apart."""

import warnings
from typing import Any

import torch

from stagecut import StagecutError
from stagecut.adapter.shrink import shrink_config, special_tokens
from stagecut.cli.models import build_model
from stagecut.cli.train.options import TrainOptions

#: Longer than the small model's windows and chunks, and not in step with them.
_LENGTHS = (5, 11)


def require_records_apart(
    options: TrainOptions, config: Any, task: str, commit: str | None, is_flash: bool, length: int
) -> None:
    """Attention may not go by `position_ids`, and a convolution or a recurrence does not."""
    spec, fix = str(options.model), "Drop --pack."
    try:
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"), torch.enable_grad():
            torch.default_generator.manual_seed(0)
            small = build_model(
                spec,
                task=task,
                config=_small(config, length),
                trust_remote_code=options.trust_remote_code,
                device="cpu",
                attention="eager",
                commit=commit,
            )
            fault = _fault(small.eval())
            is_blind = is_flash and not _attention_gets_positions(small)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise StagecutError(
            f"--pack must keep records apart, and trying that on a small {spec} failed: {cause}. {fix}"
        ) from error
    if is_blind and not fault:
        fault, fix = (
            "its flash attention is not told where they begin",
            "Use --attention sdpa, or drop --pack.",
        )
    if fault:
        raise StagecutError(f"{spec} cannot keep the records of a packed row apart: {fault}. {fix}")


def _small(config: Any, length: int) -> Any:
    small = shrink_config(config, layers=2, expert_degree=1)
    # Chunks that a row of `length` tokens would cross must be crossed in the trial too.
    if (getattr(small.get_text_config(), "attention_chunk_size", None) or length) < length:
        small.get_text_config().attention_chunk_size = 8
    return small


def _fault(model: Any) -> str | None:
    (first, second), embedded = _LENGTHS, []
    table = model.get_input_embeddings()
    plain = sorted(set(range(table.weight.shape[0])) - special_tokens(model.config))
    ids = torch.tensor(plain)[torch.randint(len(plain), (1, first + second))]
    positions = torch.cat([torch.arange(first), torch.arange(second)])[None]
    alone = model(input_ids=ids[:, first:], use_cache=False, position_ids=positions[:, first:]).logits
    unnumbered = model(input_ids=ids[:, first:], use_cache=False).logits

    def keep(module: Any, args: Any, output: torch.Tensor) -> torch.Tensor:
        embedded.append(output)
        return output.clone()

    with table.register_forward_hook(keep):
        packed = model(input_ids=ids, position_ids=positions, use_cache=False).logits[:, first:]
    # However weak a path is in random weights, its gradient is not 0.
    [gradient] = torch.autograd.grad(packed, embedded[0], torch.randn_like(packed))
    if gradient[:, :first].any():
        return "a record's tokens reach the next one, although its positions start again"
    if not all(torch.allclose(packed, each, rtol=1e-3, atol=1e-4) for each in (alone, unnumbered)):
        return "a record's result depends on its place in the row"
    return None


def _attention_gets_positions(model: Any) -> bool:
    """A flash kernel gets no mask, and finds the records by this argument alone."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    calls, positions = [], torch.arange(_LENGTHS[0])[None]

    def watched(
        module: Any, query: torch.Tensor, key: Any, value: torch.Tensor, *_: Any, **kwargs: Any
    ) -> Any:
        calls.append(kwargs.get("position_ids") is not None)
        return query.new_zeros(*query.shape[:-1], value.shape[-1]).transpose(1, 2).contiguous(), None

    ALL_ATTENTION_FUNCTIONS["eager"] = watched
    try:
        model(input_ids=torch.zeros_like(positions), position_ids=positions, use_cache=False)
    finally:
        del ALL_ATTENTION_FUNCTIONS["eager"]
    return bool(calls) and all(calls)
